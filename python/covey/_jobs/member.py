"""A job as a member of its run's population: it publishes, copies, resumes and stops."""

import contextlib
import json
import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from covey._jobs import labels, publishing, wire
from covey._jobs.results import read_report
from covey._population import lineage, sketches, states
from covey._population.knobs import Knobs, find_option
from covey._population.options import Option, is_number
from covey._population.policies import PBT, Policy, space_of
from covey._population.states import Parts, State

_PLAIN = (bool, int, float, str)


class Stop(SystemExit):
    """Ends a job that the policy has stopped. `except Exception` lets it pass."""


class Member:
    def __init__(
        self, ask: Callable[..., list[bytes]], folder: Path, seed: int, policy: Policy | None
    ) -> None:
        self._ask, self._folder, self._seed = ask, folder, seed
        self._policy, self._space = policy, space_of(policy)
        self.config: Any = {}
        self.is_stopped = False
        self.final_state: State | None = None
        self._steps = self._reports = self._states_reported = 0
        self._first: dict[str, Any] = {}  # the step and sketch of its first report
        self._has_begun = False
        self._parts: Parts = {}
        self._knobs: Knobs | None = None
        self._bystanders: dict[str, Option] = {}
        self._told_config: list[Any] | None = None
        self._last: dict[str, Any] = {}
        # A job that starts again without `resume` is held at its state until it has caught up.
        self._held_at = b""
        self._reports_to_skip = 0

    def _notice(self, text: str) -> None:
        self._ask("notice", text)

    def _meet(self, parts: Parts) -> Knobs:
        """Looks into the objects once, and again if they are replaced."""
        is_known = parts.keys() == self._parts.keys() and all(
            part is self._parts[name] for name, part in parts.items()
        )
        if self._knobs is None or not is_known:
            self._knobs = Knobs(self._space, parts, self.config if self._space else None)
            self._parts = dict(parts)
            if isinstance(self._policy, PBT) and parts:
                self._check_layout(parts)
                self._find_bystanders(parts)
        return self._knobs

    def _check_layout(self, parts: Parts) -> None:
        own, label = states.layout_of(parts), labels.describe(self.config)[0]
        first, first_label = json.loads(self._ask("layout", json.dumps([own, label]))[0])
        if difference := states.difference(own, first):
            raise ValueError(
                f"PBT needs members of one shape, so no key may change a shape; but with {label}, "
                f"{difference} as with {first_label}"
            )

    def _find_bystanders(self, parts: Parts) -> None:
        """Options outside the space come with a donor's optimizer, and the config must follow."""
        self._bystanders = {}
        for key, value in self.config.items():
            if isinstance(key, str) and key not in self._space and is_number(value):
                option = find_option(key, parts, value)
                if option and option.unscheduled() == value:
                    self._bystanders[key] = option

    def _config_if_changed(self) -> str:
        if not isinstance(self.config, dict):
            return ""
        entries, told = [*self.config, *self.config.values()], self._told_config
        self._told_config = entries
        if told is not None and len(told) == len(entries) and all(map(operator.is_, told, entries)):
            return ""
        return labels.describe(self.config)[1]

    def _publish(self, parts: Parts) -> int:
        config = self.config if isinstance(self.config, dict) else {}
        contents = self._last | {
            "config": json.loads(labels.describe(self.config)[1]),
            "plain": {key: value for key, value in config.items() if type(value) in _PLAIN},
            "values": lineage.encode(self._meet(parts).read(), self._space),
            "state": states.state_of(parts),
            "first": self._first,
        }
        return publishing.publish(contents, self._folder)

    def _publish_if_due(self, parts: Parts | None) -> int:
        if isinstance(self._policy, PBT):
            if (self._steps + 1) % self._policy.every or (parts is None and self._parts):
                return 0
            if parts is None:
                self._notice("a report has no state=, so PBT can copy only the config")
            return self._publish(parts or {})
        if parts is None or self._policy:
            return 0 if parts is None else self._publish(parts)
        try:
            return self._publish(parts)
        except Exception as error:  # without a policy, the job may not even want it
            self._notice(f"a job's state is not published: {error}"[:300])
            return 0

    def report(
        self, step: int | None, metrics: Mapping[str, Any], packed: bytes, parts: Parts | None
    ) -> bool:
        if self.is_stopped:
            raise Stop
        if parts is not None:
            self._meet(parts)
        if self._policy and not self._has_begun:
            self._first = {"step": step, "sketch": sketches.of(states.state_of(parts or {}))}
            with contextlib.suppress(ValueError):  # another of the job's processes has reported
                self._rejoin()
        self._has_begun = True
        if self._reports_to_skip:
            self._reports_to_skip -= 1
            return self._hold(parts)
        counts = self._policy is None or self._policy.metric in metrics
        self._states_reported += parts is not None
        self._last = {
            "step": self._reports + 1 if step is None else step,
            "metrics": packed,
            "counts": [self._reports + 1, self._states_reported],
        }
        name = self._publish_if_due(parts) if counts else 0
        answer = self._ask(
            "report", "" if step is None else step, packed, name, self._config_if_changed()
        )
        self._steps, self._reports = self._steps + counts, self._reports + 1
        if answer and answer[0] == b"stop":
            self._stop(answer[1], parts)
        return bool(answer) and self._copy(answer[1], parts or {})

    def _stop(self, best: bytes, parts: Parts | None) -> None:
        self.is_stopped = True
        saved = self._read(best) if best and getattr(self._policy, "restore_best", True) else None
        if saved is not None:
            self.final_state = saved["state"]
            if saved["state"].keys() == self._parts.keys():
                states.take_over(self._parts, states.copy_of(saved["state"]))
        elif parts is not None:
            self.final_state = states.copy_of(states.state_of(parts), "cpu")
        raise Stop

    def _read(self, path: bytes, verifies: bool = True) -> dict[str, Any] | None:
        try:
            if verifies:
                publishing.verify(path)
            return publishing.read(path)
        except Exception as error:  # as after a power cut
            self._notice(f"the state {wire.text(path)} cannot be read, and is passed over: {error}")
            return None

    def _copy(self, path: bytes, parts: Parts) -> bool:
        donor = self._read(path, verifies=publishing.may_be_damaged(path))
        if donor is None:
            return False
        if donor["state"].keys() != parts.keys():
            self._notice("PBT passed over a copy, since only one of the two reports had state=")
            return False
        knobs = self._meet(parts)
        states.take_over(parts, donor["state"])
        values = knobs.explore(
            lineage.decode(donor["values"], self._space), self._seed, self._steps
        )
        for key, option in self._bystanders.items():
            if option.unscheduled() != self.config.get(key):
                values[key] = self.config[key] = option.unscheduled()
        self._last["metrics"] = donor["metrics"]
        changes = json.dumps(lineage.encode(values, self._space))
        self._ask("copied", self._publish(parts), changes, labels.describe(self.config)[1])
        return True

    def _return_to(self, own: dict[str, Any], parts: Parts) -> None:
        if own["state"].keys() != parts.keys():
            raise ValueError(
                f"this job saved the state of {list(own['state'])}, and now gives {list(parts)}"
            )
        knobs = self._meet(parts)
        states.take_over(parts, own["state"])
        # A value that could not be stored is none of the choices, and so still the item's own.
        stored = {
            key: value
            for key, value in own["values"].items()
            if not isinstance(value, dict) or value["choice"] is not None
        }
        knobs.write(knobs.read() | lineage.decode(stored, self._space))
        if isinstance(self.config, dict):
            self.config.update(own["plain"])

    def _hold(self, parts: Parts | None) -> bool:
        own = publishing.read(self._held_at)
        if parts is None and own["state"]:
            return False
        self._return_to(own, parts or {})
        return True

    def _saved(self) -> dict[str, Any] | None:
        (self._held_at,) = self._ask("fetch", "")
        return self._read(self._held_at) if self._held_at else None

    def _carry_on_from(self, saved: dict[str, Any]) -> None:
        self._steps = int(self._ask("resume")[0])
        self._reports, self._states_reported = saved["counts"]
        self._first = saved["first"]

    def _rejoin(self) -> None:
        """At the first report of a job that has not called `resume`. Holding one that has a
        checkpoint of its own would undo its training, so it must be seen to have begun again."""
        saved = self._saved()
        if saved is None:
            return
        step, sketch, first = self._first["step"], self._first["sketch"], saved["first"]
        if (
            first
            and step == first["step"]
            and sketches.is_back_at(sketch, first["sketch"], sketches.of(saved["state"]))
        ):
            self._carry_on_from(saved)
            self._reports_to_skip = self._reports
            self._notice("a job repeats epochs to reach its saved state; job.resume skips them")
        elif step is not None and step > saved["step"]:
            self._carry_on_from(saved)
        else:
            self._notice("a job did not call job.resume, so it is ranked as a new one")

    def resume(self, parts: Parts) -> int:
        if self._has_begun:
            raise RuntimeError("resume must come once, before the job's first report")
        self._has_begun = True
        self._meet(parts)
        if saved := self._saved():
            self._carry_on_from(saved)
            self._return_to(saved, parts)
        return self._states_reported

    def board(self) -> list[publishing.Standing]:
        rows = map(wire.unpack, self._ask("board"))
        return [
            publishing.Standing(
                index,
                wire.text(status),
                int(step or int(last) + 1),
                read_report(b"", metrics),
                json.loads(config),
            )
            for index, (status, config, last, step, metrics) in enumerate(rows)
        ]

    def fetch(self, index: int) -> publishing.Published | None:
        tried = None
        while path := self._ask("fetch", index)[0]:
            try:
                found = publishing.read(path)
            except FileNotFoundError:  # a newer one has just taken its place
                if path == tried:
                    raise
                tried = path
                continue
            metrics = read_report(b"", found["metrics"])
            return publishing.Published(found["step"], metrics, found["config"], found["state"])
        return None
