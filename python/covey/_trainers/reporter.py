"""A job's reports, over all the fits and evaluations that it runs."""

import atexit
import contextlib
import functools
import time
from collections.abc import Mapping
from typing import Any

from covey._jobs.job import Job, job
from covey._jobs.process import state_files
from covey._jobs.process.generators import Generators
from covey._search.policies import PBT
from covey._search.states import Parts, State
from covey._trainers.call_sites import call_site
from covey._trainers.patching import replaced

OWN_PART = "trainer"
# Without a policy, a state serves only to resume, and gets this much of the job's time.
_SECONDS_FOR_STATES, _SHARE_FOR_STATES = 10, 0.1


class Ignored:
    """Stands in for a part whose saved state is not to be loaded."""

    def load_state_dict(self, state: Any) -> None:
        pass


class Reporter:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.step = 0  # of the last report
        self.names: set[str] = set()  # of the metrics that fits have reported
        self.sites: list[list[Any]] = []  # from where each fit so far was called
        self._before_fits: dict[str, Any] = {}
        self._start, self._seconds_saving = time.monotonic(), 0.0
        self._saved: State = {}  # until the fit that saved it comes again
        self._muted = contextlib.ExitStack()
        self._is_fresh = True

    def _read_saved(self) -> None:
        member = self.job._member
        if member._reports:
            self.job._ask("notice", "a job that reports before its first fit cannot resume it")
        (path,) = self.job._ask("fetch", "")
        try:
            state = state_files.read(path)["state"] if path else {}
        except (OSError, ValueError):  # job.resume says that it is damaged
            return
        self._is_fresh = not state
        for name, part in state.items():
            if name.partition(".")[0] == OWN_PART and "sites" in part:
                self._saved = part | {"name": name, "parts": list(state)}
                # Until the job resumes, it repeats reports that stand, and one would discard them.
                self._muted.enter_context(replaced(member, "report", lambda *_: False))

    def begin_fit(self) -> State:
        """Gives what an earlier attempt saved of this fit."""
        if self.names and isinstance(self.job._policy, PBT):
            raise ValueError(
                "under PBT a job may train only once, since its donor could be in another fit"
            )
        self._before_fits.clear()
        if not self.sites:
            self._read_saved()
        site, ahead = call_site(), self._saved.get("sites", [])[len(self.sites) :]
        if site not in ahead:
            self._muted.close()
            if self._saved:
                self._pass_over_saved()
            self.sites.append(site)
            return {}
        self.sites += ahead[: ahead.index(site) + 1]
        if self.sites != self._saved["sites"]:
            return {}
        saved, self._saved = self._saved, {}
        return saved

    def _pass_over_saved(self) -> None:
        """The job has skipped the fit that saved, or has been edited. A policy ranks it anew."""
        self.job._ask(
            "notice", "a job has not come back to the fit that it saved, so a new one begins"
        )
        saved, self._saved = self._saved, {}
        if not self.job._policy:
            self.resume_reports_only(saved)
            self.sites = saved["sites"]

    def join(self, parts: Parts) -> None:
        """A job resumes even with nothing to load, which shows PBT that it can be paused."""
        if self._is_fresh:
            self._is_fresh = False
            with contextlib.suppress(RuntimeError):  # the job has made a report of its own
                self.job.resume(parts)

    def resume(self, parts: Parts) -> None:
        self._muted.close()
        self.job.resume(parts)

    def resume_reports_only(self, saved: State) -> None:
        generators = Generators()
        generators.find_own()
        drawn = generators.save()
        self.resume(dict.fromkeys(saved["parts"], Ignored()))
        generators.restore(drawn, 0)  # which belong with the weights
        _, self.step, names = saved["reports"]
        self.names.update(names)

    def _may_save(self) -> bool:
        allowed = _SECONDS_FOR_STATES + _SHARE_FOR_STATES * (time.monotonic() - self._start)
        return self.job._policy is not None or self._seconds_saving < allowed

    def _send(self, metrics: Mapping[str, Any], parts: Parts | None) -> bool:
        # Lightning's users log a "step" of their own to choose the axis.
        step = None if "step" in metrics else self.step
        return self.job.report(metrics, step=step, state=parts)

    def report(self, metrics: Mapping[str, Any], step: int, parts: Parts) -> bool:
        """Gives whether PBT has replaced the parts' state."""
        self.names.update(metrics)
        self.step, start = step, time.monotonic()
        try:
            return self._send(metrics, parts if self._may_save() else None)
        finally:
            self._seconds_saving += time.monotonic() - start

    def report_evaluation(self, metrics: Mapping[str, Any]) -> None:
        """An evaluation outside a fit may be on other data, so it must not pass for a score."""
        metrics = {name: value for name, value in metrics.items() if name not in ("epoch", "step")}
        if not self.sites:
            if not self._before_fits:
                atexit.register(self._report_if_never_fit)
            self._before_fits.update(metrics)
        elif metrics:
            named = {f"final_{k}" if k in self.names else k: v for k, v in metrics.items()}
            self._send(named, None)

    def _report_if_never_fit(self) -> None:
        if self._before_fits:
            self.job.report(self._before_fits)


_reporter_of = functools.cache(Reporter)


def reporter() -> Reporter | None:
    """None outside a job."""
    return _reporter_of(job()) if job()._address else None
