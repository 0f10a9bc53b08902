"""What jobs give back."""

import json
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from covey._base import labels, report_command, wire
from covey._base.report_command import File, Names
from covey._base.text import escape_directions
from covey._search import lineage
from covey._search.lineage import Copy, Values
from covey._search.policies import Mode

_FAILURES_LISTED = 10
_LOG_LINES = 20

# The one key of a stopped job's stored result.
STOPPED = "covey.stopped"

Report = dict[str, Any]


class Results(list[Any]):
    """The jobs' results in the order of their items, with `configs` and `reports` in the same.

    Under PBT, `configs` has the values that the jobs ended with, and `lineage` who copied whom.
    """

    # The policy's name, metric and mode, since the policy itself may not pickle.
    _ranking: tuple[str, str, Mode] | None = None

    def __init__(self, values: Iterable[Any] = ()) -> None:
        super().__init__(values)
        self.configs: list[Any] = []
        self.reports: list[list[Report]] = []
        self.lineage: list[Copy] = []
        self._origins: list[Values] = []

    def schedule(self, index: int) -> list[tuple[int, Values]]:
        """Under PBT, each set of values that this job's weights trained with, from which step."""
        return lineage.schedule(self.lineage, self._origins or [{}] * len(self), index)

    def report(
        self,
        html: File | None = None,
        *,
        csv: File | None = None,
        json: File | None = None,
        tensorboard: File | None = None,
        metric: str | None = None,
        mode: Mode | None = None,
        over: Names | None = None,
    ) -> str:
        """Gives the leaderboard as text, and writes the files that `covey report` would. It needs
        no folder, and so lacks the jobs' times, devices and logs.

        Args:
            html, csv, json: files to write.
            tensorboard: a folder for event files.
            metric, mode: what ranks the jobs, and whether "min" or "max" is best. By default the
                policy's, or else a guess from the names.
            over: a setting, or several. Jobs that differ only in these form a group, which is
                ranked by its mean. By default any named seed or fold; `[]` for no groups.
        """
        files = {"html": html, "csv": csv, "json": json, "tensorboard": tensorboard}
        flags = report_command.flags_for(files, metric, mode, report_command.names_in(over))
        return report_command.run(_describe(self), flags).rstrip("\n")


def _describe(results: Results) -> Iterator[bytes]:
    """The messages that `covey --report` reads."""
    if not len(results) == len(results.configs) == len(results.reports):
        raise ValueError("a report needs the results as map gave them, one for each config")
    yield wire.message("job", "step")
    for result, config, reports in zip(results, results.configs, results.reports, strict=True):
        state, message, summary = "stopped", "", ""
        if isinstance(result, Failure):
            state, message = "interrupted" if result == NOT_RUN else "failed", result.message
        elif not isinstance(result, Stopped):
            state, summary = "done", labels.summarize(result)
        label, settings = labels.describe(config)
        yield wire.message("job", state, label, message, settings, summary, *map(_packed, reports))
    for copy in results.lineage:
        donor = -1 if copy.donor is None else copy.donor
        values = json.dumps(labels.plain(copy.config))
        yield wire.message("copy", copy.member, donor, copy.step, copy.donor_step, values)
    if results._ranking:
        policy, metric, mode = results._ranking
        yield wire.message("policy", policy, metric, mode == "max")


def _packed(report: Report) -> bytes:
    return wire.pack(
        *(part for name, value in report.items() for part in (name, json.dumps(value)))
    )


def read_report(step: bytes, metrics: bytes) -> Report:
    report = {wire.text(name): json.loads(value) for name, value in wire.pairs(metrics)}
    return {"step": int(step)} | report if step else report


@dataclass(frozen=True)
class Failure:
    """Stands for the result of a job that has none.

    `traceback` is empty unless the job raised an exception. `log` is the end of its output.
    """

    message: str
    traceback: str = field(default="", repr=False)
    log: str = field(default="", repr=False)

    def __str__(self) -> str:
        return escape_directions(self.message)


NOT_RUN = Failure("not run: the run was stopped")


@dataclass(frozen=True)
class Stopped:
    """Stands for the result of a job that the policy stopped, with its last report.

    Under EarlyStopping, `state` has a `state_dict` for each name that the job reported.
    """

    metrics: dict[str, Any]
    step: int
    state: dict[str, Any] | None = field(default=None, repr=False, compare=False)


def account_of(failure: Failure) -> str:
    """The last lines of the log, and the traceback."""
    log = failure.log.rstrip()
    trace = failure.traceback.rstrip()
    if trace:
        log = "" if trace.endswith(log) else log.replace(trace, "").rstrip()
    # A progress bar counts as its last state.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in log.split("\n")][-_LOG_LINES:]
    return escape_directions("\n".join(part for part in ("\n".join(lines), trace) if part))


class JobsFailed(Exception):
    """Some jobs failed. `results` has every job's result or Failure, and `failures` the latter."""

    def __init__(self, message: str, results: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.results = results if isinstance(results, Results) else Results(results)
        self.failures = [result for result in self.results if isinstance(result, Failure)]


def describe_failures(failures: dict[str, Failure], total: int, logs: str) -> str:
    """The message of JobsFailed. The keys of `failures` are the jobs' names."""
    lines = [f"{len(failures)} of {total} jobs failed; their logs are in {logs}"]
    for name, failure in list(failures.items())[:_FAILURES_LISTED]:
        lines.append(f"  {name}: {textwrap.shorten(failure.message, 300, placeholder=' ...')}")
    if len(failures) > _FAILURES_LISTED:
        lines.append(f"  and {len(failures) - _FAILURES_LISTED} more")
    name, first = next(iter(failures.items()))
    if account := account_of(first):
        lines += ["", f"From {name}:", account]
    return escape_directions("\n".join(lines))
