"""A job as a member of its run's population: it publishes, copies, pauses, resumes and stops."""

import contextlib
import json
import operator
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from torch.optim import Optimizer

from covey._base import labels, nested, wire
from covey._base.heap import instances_of
from covey._jobs.process import pauses, state_files
from covey._jobs.process.generators import Generators
from covey._jobs.process.positions import Moment
from covey._jobs.results import STOPPED, read_report
from covey._search import lineage, state_samples, states
from covey._search.hyperparameters import Hyperparameters, find_option, floats_in, options_holding
from covey._search.optimizer_options import Option, is_number
from covey._search.policies import PBT, Policy, space_of
from covey._search.states import Parts, State
from covey._search.step_hook import before_steps
from covey._search.value_use import ValueUse

_PLAIN = (bool, int, float, str)


class PolicyStop(SystemExit):
    """Ends a job that the policy has stopped or paused. `except Exception` lets it pass."""


class PopulationJob:
    def __init__(
        self, ask: Callable[..., list[bytes]], folder: Path, seed: int, policy: Policy | None
    ) -> None:
        self._ask, self._folder, self._seed = ask, folder, seed
        self._policy, self._space = policy, space_of(policy)
        self._config: Any = {}
        self._value_use = ValueUse(self._reject_copy)
        self._generators = Generators()
        self._must_stop = self._is_stopped = False
        self._final_state: State | None = None
        # The last copy, until a score shows that it is in use.
        self._copied: dict[str, Any] | None = None
        self._failure: str | None = None
        self._steps = self._reports = self._states_reported = 0
        self._first: dict[str, Any] = {}  # the step and state sample of the first report
        self._has_begun = False
        self._parts: Parts = {}
        self._hyperparameters: Hyperparameters | None = None
        self._other_options: dict[str, Option] = {}
        self._sent_config: list[Any] | None = None
        self._last: dict[str, Any] = {}
        # A job that starts again without `resume` is held at its state until it has caught up.
        self._held_at = b""
        self._reports_to_skip = 0
        self._is_synchronous = isinstance(policy, PBT) and policy.synchronous
        self._pausing = pauses.Pausing(self._fail_to_pause, self._notice)
        self._must_pause = False

    @contextlib.contextmanager
    def with_config(self, config: Any) -> Iterator[None]:
        """Within it, covey's own reads of the config do not count as the job's."""
        with self._value_use.paused():
            self._config = config
            yield

    def _notice(self, text: str) -> None:
        self._ask("notice", text)

    def _inspect(self, parts: Parts) -> Hyperparameters:
        """Finds the hyperparameters in the parts once, and again if the parts are replaced."""
        is_known = parts.keys() == self._parts.keys() and all(
            part is self._parts[name] for name, part in parts.items()
        )
        if self._hyperparameters is None or not is_known:
            config = self._config if self._space else None
            earlier = self._hyperparameters
            self._hyperparameters = Hyperparameters(self._space, parts, config, earlier)
            self._parts = dict(parts)
            if isinstance(self._policy, PBT) and parts:
                self._check_layout(parts)
                self._find_other_options(parts)
        return self._hyperparameters

    def _check_layout(self, parts: Parts) -> None:
        own, label = states.layout_of(parts), labels.describe(self._config)[0]
        first, first_label = json.loads(self._ask("layout", json.dumps([own, label]))[0])
        if difference := states.difference(own, first):
            raise ValueError(
                f"PBT needs members of one shape, so no key may change a shape; but with {label}, "
                f"{difference} as with {first_label}"
            )

    def _find_other_options(self, parts: Parts) -> None:
        """Options outside the space come with a donor's optimizer, and the config must follow."""
        self._other_options, floats = {}, floats_in(self._config)
        varied = [nested.read(self._config, key) for key in self._space]
        for key, value in nested.leaves(self._config):
            if key in self._space or not is_number(value):
                continue
            if option := find_option(key, parts, value):
                is_given = option.unscheduled() == value
            else:  # as "optim.momentum", where an equal number could be a coincidence
                option = find_option(key.rpartition(".")[2], parts, value)
                is_given = type(value) is float and option and option.is_made_from(value)
            if option and is_given:
                self._other_options[key] = option
            elif type(value) is float and not any(value is each for each in varied):
                for holder in options_holding(value, parts, floats):
                    self._other_options.setdefault(key, holder)

    def _config_json(self) -> str:
        config = labels.describe(self._config)[1]
        if isinstance(self._config, dict) or not self._hyperparameters:
            return config
        values = self._hyperparameters.read()
        lacking = {
            k: labels.plain(v) for k, v in values.items() if not nested.path_to(self._config, k)
        }
        return json.dumps(json.loads(config) | lacking)

    def _config_if_changed(self) -> str:
        if not isinstance(self._config, dict):
            is_due, self._sent_config = self._space and self._sent_config is None, []
            return self._config_json() if is_due else ""
        entries, sent = [*self._config, *self._config.values()], self._sent_config
        self._sent_config = entries
        if sent is not None and len(sent) == len(entries) and all(map(operator.is_, sent, entries)):
            return ""
        return self._config_json()

    def _publish(self, parts: Parts) -> int:
        config = self._config if isinstance(self._config, dict) else {}
        contents = self._last | {
            "config": json.loads(self._config_json()),
            "plain": {key: value for key, value in config.items() if type(value) in _PLAIN},
            "options": {key: nested.read(self._config, key) for key in self._other_options},
            "values": lineage.encode(self._inspect(parts).read(), self._space),
            "state": states.state_of(parts),
            "first": self._first,
            "generators": self._generators.save(),
            "copied": self._copied,
        }
        return state_files.publish(contents, self._folder)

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
        except Exception as error:  # without a policy, the job may never need its state
            self._notice(f"a job's state is not published: {error}"[:300])
            return 0

    def report(
        self, step: int | None, metrics: Mapping[str, Any], packed: bytes, parts: Parts | None
    ) -> bool:
        if self._is_stopped:
            raise PolicyStop
        if self._failure:
            raise ValueError(self._failure)
        if parts is not None:
            self._inspect(parts)
        if self._policy and not self._has_begun:
            self._first = {"step": step, "sketch": state_samples.of(states.state_of(parts or {}))}
            with contextlib.suppress(ValueError):  # another of the job's processes has reported
                self._rejoin()
        self._has_begun = True
        if self._reports_to_skip:
            self._reports_to_skip -= 1
            return self._hold(parts)
        counts = self._policy is None or self._policy.metric in metrics
        if counts and self._must_pause:
            self._pause(Moment.SCORE)
        if counts:
            self._check_value_use()
        if counts and self._pausing.positions:
            self._pausing.positions.at_score()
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
        if answer == [b"outdone"]:
            self._await_stop(parts)
        elif answer and answer[0] == b"stop":
            self._stop(answer[1])
        elif answer:
            return self._copy(answer[1], parts or {})
        return counts and self._end_generation(parts)

    def _end_generation(self, parts: Parts | None) -> bool:
        """Waits for the other members. Gives whether this one has then copied another."""
        policy = self._policy
        if not (isinstance(policy, PBT) and policy.synchronous) or self._steps % policy.every:
            return False
        answer = self._ask("await", self._config_if_changed())
        if answer == [b"pause"]:
            self._must_pause = True
            self._pausing.prepare(parts, self._states_reported, self._pause)
            return False
        return bool(answer) and self._copy(answer[1], parts or {})

    def _pause(self, moment: Moment) -> None:
        if self._is_stopped or self._failure:
            return
        if obstacle := self._pausing.obstacle(moment):
            self._fail_to_pause(obstacle)
        self._is_stopped = True
        self._ask("paused", moment == Moment.PASS, self._pausing.position(moment))
        raise PolicyStop

    def _fail_to_pause(self, problem: str) -> NoReturn:
        self._failure = f"synchronous PBT must pause a job to make room for another, but {problem}"
        self._notice(self._failure)  # since the others may train on for hours
        raise ValueError(self._failure)

    def _await_stop(self, parts: Parts | None) -> None:
        """This report may be the job's last, so it is stopped only when it would train on."""
        self._must_stop = True
        if parts is not None:
            self._final_state = states.copy_of(states.state_of(parts), "cpu")
        before_steps(instances_of(Optimizer), self._stop_before_step)

    def _stop_before_step(self) -> None:
        if not self._is_stopped:
            self._stop(self._ask("stop")[1])

    def _stop(self, best: bytes) -> NoReturn:
        self._is_stopped = True
        if best and getattr(self._policy, "restore_best", True):
            saved = self._read(best, "the stopped job has no state")
            self._final_state = saved and saved["state"]
            if saved and saved["state"].keys() == self._parts.keys():
                states.take_over(self._parts, states.copy_of(saved["state"]))
        raise PolicyStop

    def is_stopped_by(self, error: BaseException) -> bool:
        """Whether this error ends the job as stopped. A job that has diverged may fail before its
        next step, and must keep its best state."""
        if not self._must_stop or self._is_stopped or isinstance(error, PolicyStop):
            return isinstance(error, PolicyStop)
        traceback.print_exception(error)
        self._notice(f"a job was stopped by the policy, and then raised {error!r}"[:300])
        with contextlib.suppress(PolicyStop):
            self._stop_before_step()
        return True

    def finish(self, result: Any) -> Any:
        """Gives what the run is to keep of a job whose function has ended."""
        if self._failure:
            raise ValueError(self._failure)
        if self._pausing.positions and not self._is_stopped:
            self._pausing.positions.at_end()
        with self._value_use.paused():
            unread = self._value_use.unread()
        if unread and self._copied:  # copied at the last report, so the new values were never used
            donors = {key: self._copied["donors"][key] for key in unread}
            nested.update(self._config, lineage.decode(donors, self._space))
            values = json.dumps(self._copied["values"] | donors)
            self._ask("revise", values, self._config_json())
        return {STOPPED: self._final_state} if self._is_stopped else result

    def _check_value_use(self) -> None:
        if unread := self._value_use.unread():
            self._reject_copy(
                f"PBT changed {', '.join(map(repr, unread))}, but the job trained on without "
                f"reading it; read config[{unread[0]!r}] again after job.resume and each "
                "job.report, or let the key name an optimizer's option, such as 'lr', or an "
                "attribute, such as 'model.drop.p'"
            )
        self._copied = None

    def _reject_copy(self, cause: str) -> NoReturn:
        self._failure = cause
        if self._copied:
            self._ask("revise", "", "")
        raise ValueError(cause)

    def _read(self, path: bytes, consequence: str) -> dict[str, Any] | None:
        try:
            return state_files.read(path)
        except Exception as error:  # as after a power cut
            self._notice(f"a state cannot be read, so {consequence}: {error}")
            return None

    def _expect_reads(self, hyperparameters: Hyperparameters, before: dict[str, Any]) -> None:
        now = lineage.encode(hyperparameters.read(), self._space)
        changed = [key for key in now if now[key] != before[key]]
        self._value_use.expect_reads(self._config, hyperparameters, changed)

    def _copy(self, path: bytes, parts: Parts) -> bool:
        donor = self._read(path, "PBT passed over a copy")
        if donor is None:
            return False
        if donor["state"].keys() != parts.keys():
            self._notice("PBT passed over a copy, since only one of the two reports had state=")
            return False
        hyperparameters = self._inspect(parts)
        before = lineage.encode(hyperparameters.read(), self._space)
        if self._pausing.positions:
            self._pausing.positions.before_copy()
        states.take_over(parts, donor["state"])
        values = hyperparameters.explore(
            lineage.decode(donor["values"], self._space), self._seed, self._steps
        )
        for key, option in self._other_options.items():
            if option.unscheduled() != nested.read(self._config, key):
                values[key] = option.unscheduled()
                nested.update(self._config, {key: values[key]})
        self._last["metrics"] = donor["metrics"]
        self._copied = {"values": lineage.encode(values, self._space), "donors": donor["values"]}
        changes = json.dumps(self._copied["values"])
        self._ask("copied", self._publish(parts), changes, self._config_json())
        self._expect_reads(hyperparameters, before)
        self._value_use.expect_steps(hyperparameters, self._space)
        return True

    def _return_to(self, own: dict[str, Any], parts: Parts) -> None:
        if own["state"].keys() != parts.keys():
            raise ValueError(
                f"this job saved the state of {list(own['state'])}, and now gives {list(parts)}"
            )
        hyperparameters = self._inspect(parts)
        before = lineage.encode(hyperparameters.read(), self._space)
        states.take_over(parts, own["state"])
        # A value that could not be stored is none of the choices, and so still the item's own.
        stored = {
            key: value
            for key, value in own["values"].items()
            if not isinstance(value, dict) or value["choice"] is not None
        }
        values = hyperparameters.read() | lineage.decode(stored, self._space)
        hyperparameters.write(values, values)
        if isinstance(self._config, dict):
            self._config.update(own["plain"])
        options = own.get("options", {}).items()
        nested.update(self._config, {k: v for k, v in options if v != nested.read(self._config, k)})
        self._expect_reads(hyperparameters, before)
        self._copied = own.get("copied")
        if "generators" in own:  # run folders up to version 3 have none
            self._generators.restore(own["generators"], self._steps)

    def _hold(self, parts: Parts | None) -> bool:
        own = state_files.read(self._held_at)
        if parts is None and own["state"]:
            return False
        self._return_to(own, parts or {})
        return True

    def _saved(self) -> dict[str, Any] | None:
        (self._held_at,) = self._ask("fetch", "")
        return self._read(self._held_at, "its job begins again") if self._held_at else None

    def _resume_counters(self, saved: dict[str, Any]) -> int:
        """Gives how many of the job's reports stand."""
        self._steps, must_stop, reports = map(int, self._ask("resume"))
        if must_stop:
            self._must_stop, self._final_state = True, states.copy_of(saved["state"]) or None
        self._reports, self._states_reported = saved["counts"]
        self._first = saved["first"]
        return reports

    def _rejoin(self) -> None:
        """Finds where a job stands that reports without having called `resume`.

        Holding a job that has loaded a checkpoint of its own would undo its training, so a job is
        held at its saved state only if it is seen to have begun again.
        """
        saved = self._saved()
        if saved is None:
            return
        step, sample, first = self._first["step"], self._first["sketch"], saved["first"]
        if (
            first
            and step == first["step"]
            and state_samples.is_back_at(sample, first["sketch"], state_samples.of(saved["state"]))
        ):
            self._resume_counters(saved)
            self._reports_to_skip = self._reports
            self._notice("a job repeats epochs to reach its saved state; job.resume skips them")
        elif step is not None and step > saved["step"]:
            self._resume_counters(saved)
        else:
            self._notice("a job did not call job.resume, so it is ranked as a new one")

    def resume(self, parts: Parts, caller: types.FrameType) -> int:
        if self._has_begun:
            raise RuntimeError("resume must come once, before the job's first report")
        self._has_begun = True
        self._inspect(parts)
        self._generators.find_own()
        saved = self._saved()
        if self._is_synchronous:
            self._pausing.note_resume(caller)
        if saved:
            reports = self._resume_counters(saved)
            self._return_to(saved, parts)
        if saved and self._is_synchronous:
            self._reports = reports
            self._last = {name: saved[name] for name in ("step", "metrics", "counts")}
            if not pauses.has_several_ranks():  # which must all load one state
                self._end_generation(parts)
        if self._must_pause:
            self._pause(Moment.PASS)
        if self._is_synchronous:
            self._pausing.follow(caller, parts, self._states_reported)
        if saved and self._pausing.positions and (position := self._ask("position")[0]):
            self._pausing.positions.expect(position, is_copy=self._copied is not None)
        if self._must_stop:
            self._await_stop(None)
        return self._states_reported

    def board(self) -> list[state_files.BoardRow]:
        rows = map(wire.unpack, self._ask("board"))
        return [
            state_files.BoardRow(
                index,
                wire.text(status),
                int(step or int(last) + 1),
                read_report(b"", metrics),
                json.loads(config),
            )
            for index, (status, config, last, step, metrics) in enumerate(rows)
        ]

    def fetch(self, index: int) -> state_files.Published | None:
        tried = None
        while path := self._ask("fetch", index)[0]:
            try:
                found = state_files.read(path)
            except FileNotFoundError:  # a newer state has just replaced it
                if path == tried:
                    raise
                tried = path
                continue
            metrics = read_report(b"", found["metrics"])
            return state_files.Published(found["step"], metrics, found["config"], found["state"])
        return None
