"""Checks that a job which was paused comes back to where it was.

`job.resume` gives a count of reports, and only the job knows what it makes of that. So covey does
not predict it. A *position* has the lines at which the job's functions stood when it was paused,
and the variables that had changed as it trained. The next process must come to the same position
before it trains.
"""

import dataclasses
import enum
import json
import numbers
import os
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_pre_hook

from covey._base.bytecode import is_library, names_in, strings_in
from covey._jobs.process import frames
from covey._jobs.process.loops import Place, Tracing, line_of
from covey._search.states import Parts

_DEEPEST = 3
_LEAST_CLOCK = 10**9  # a whole number from here on is a time, rather than a count
_BAR = "tqdm"  # whose count lags behind by a time

Values = dict[str, Any]  # by "function:variable.attribute"
Moment = enum.IntEnum("Moment", "PASS STEP SCORE")  # what the job is about to begin


def scheduler_steps(parts: Parts) -> Values:
    """These belong to no function."""
    kinds = LRScheduler | ReduceLROnPlateau
    return {
        f":{k}.last_epoch": part.last_epoch for k, part in parts.items() if isinstance(part, kinds)
    }


def _summary(value: Any) -> Any:
    kind = type(value)
    if kind is bool:
        return str(value)
    if issubclass(kind, numbers.Integral) and abs(value) < _LEAST_CLOCK:
        return int(value)
    if issubclass(kind, float):
        return repr(float(value))
    if kind is range:
        return repr(value)
    if kind.__name__.startswith(_BAR):
        return f"{_BAR} of {_summary(frames.contents(value).get('total'))}"
    return f"a list of {len(value)}" if kind is list else kind.__name__


def _walk(path: str, value: Any, names: set[str], skipped: set[int]) -> Iterator[tuple[str, Any]]:
    yield path, _summary(value)
    if path.count(".") < _DEEPEST and id(value) not in skipped:
        for name, inner in frames.contents(value).items():
            if name in names:
                yield from _walk(f"{path}.{name}", inner, names, skipped)


def _stack() -> list[types.FrameType]:
    return [frame for frame in frames.stack() if not is_library(frame.f_globals.get("__name__"))]


def _names(stack: Iterable[types.FrameType]) -> set[str]:
    return {name for each in stack for name in names_in(each.f_code) | strings_in(each.f_code)}


@dataclasses.dataclass
class Position:
    resumes_at: int
    moment: int
    lines: list[list[Any]]  # each function's name and line, innermost first
    values: Values
    first: Values  # as they were when that process began its loop
    # For a loop that made one pass for each report: the values in its header, or None if it calls
    # `resume` there. If those differ next time, it may count the passes that are left.
    headers: dict[str, Values | None]
    # Attributes that do not steer the loop. Code that covey does not read may reset them in each
    # pass, so they may start afresh where another counter is right.
    unsure: list[str]
    # What the loop resets or chooses, such as a count of bad epochs. It tells nothing of the place.
    reassigned: list[str]
    has_copied: bool

    def _counts_the_rest(self, key: str, now: Values) -> bool:
        header = self.headers.get(key, {})
        is_other = header is None or any(now.get(name) != old for name, old in header.items())
        return is_other and now[key] == self.first.get(key)

    def differences(self, now: Values, is_copy: bool) -> tuple[list[str], list[str]]:
        """The counters that are wrong, and the other variables that have started afresh."""
        keys = [key for key in self.values if key in now and not self._counts_the_rest(key, now)]
        other = [key for key in keys if now[key] != self.values[key]]
        afresh = [key for key in other if now[key] == self.first.get(key)]
        counters = [key for key in other if type(self.values[key]) is int]
        own = {key for key in self.values if key in now and not key.startswith(":")}
        if is_copy or self.has_copied:  # with another batch size, a pass has more or fewer steps
            plain = (self.resumes_at, self.resumes_at + 1)
            counters = [k for k in counters if k in afresh or now[k] in plain or k not in own]
        if any(type(self.values[key]) is int for key in own - {*other, *self.reassigned}):
            excused = {*self.reassigned, *(key for key in afresh if key in self.unsure)}
            counters = [key for key in counters if key not in excused]
        chosen = {key for key in self.reassigned if type(self.values.get(key)) is int}
        lost = {*afresh, *(() if is_copy else chosen.difference(self.unsure))}
        return counters, [key for key in other if key in lost and key not in counters]


class Positions:
    """It follows a job from its call of `resume`."""

    def __init__(self, fail: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._fail, self._warn = fail, warn
        self._owner = os.getpid(), threading.get_ident()
        self._names = _names(_stack())
        self._parts: Parts = {}
        self._first: Values = {}
        self._latest: Values = {}
        self._changed: set[str] = set()
        self._began_at = 0
        self._reported: dict[types.FrameType, Place] = {}
        self._expected: Position | None = None
        self._is_copy = self._has_copied = self._has_stepped = False
        self._problem = ""
        self._tracing: Tracing | None = None
        self._hook: Any = None

    def _values(self, with_parts: bool = True) -> Values:
        stack, values = _stack(), scheduler_steps(self._parts) if with_parts else {}
        names = self._names | _names(stack)
        ids = set() if with_parts else set(map(id, self._parts.values()))
        for frame in stack:
            shared = {k: frame.f_globals[k] for k in frame.f_code.co_names if k in frame.f_globals}
            for name, value in (shared | frames.local_variables(frame)).items():
                values.update(_walk(f"{frame.f_code.co_name}:{name}", value, names, ids))
        return values

    def _note(self) -> Values:
        values = self._values()
        self._changed.update(k for k, old in self._latest.items() if values.get(k, old) != old)
        self._first, self._latest = values | self._first, self._latest | values
        return values

    def begin(self, caller: types.FrameType, parts: Parts, start: int) -> None:
        """Call it as `resume` returns `start`."""
        self._parts, self._began_at = parts, start
        self._hook = register_optimizer_step_pre_hook(self._on_step)
        loops = Place(caller).later_loops()

        def on_line(frame: types.FrameType) -> bool:
            if not self._first and any(frame.f_lasti in loop for loop in loops):
                self._note()
            expected = self._expected if self._is_due(Moment.PASS) else None
            if expected and expected.lines[0] == line_of(frame):
                self._compare(expected)  # a job may skip passes until it is back
            return self._is_due(Moment.PASS) or bool(loops and not self._first)

        self._tracing = Tracing(caller, on_line)

    def expect(self, text: bytes, is_copy: bool) -> None:
        """`text` is the position of the job's latest pause."""
        try:
            position = Position(**json.loads(text))
        except ValueError:  # as after a power cut
            return
        if position.resumes_at == self._began_at:
            self._expected, self._is_copy = position, is_copy
            self._problem = "this one did not come back to the line at which it was paused"

    def _is_due(self, moment: Moment) -> bool:
        return self._expected is not None and self._expected.moment == moment

    def _compare(self, expected: Position) -> None:
        now = self._values(with_parts=not self._is_copy)
        wrong, afresh = expected.differences(now, self._is_copy)
        lines = list(map(line_of, _stack()))
        if wrong:
            name, old, new = wrong[0].partition(":")[2], expected.values[wrong[0]], now[wrong[0]]
            self._problem = f"this one was paused with {name} at {old}, and came back with {new}"
        elif self._is_copy or lines[-len(expected.lines) :] == expected.lines:
            self._expected = None
            for key in afresh:
                self._warn(key.partition(":")[2])

    def _arrive(self, moment: Moment) -> None:
        if self._tracing:
            self._tracing.stop()
        if (expected := self._expected) and expected.moment == moment:
            self._compare(expected)
        if self._expected and self._expected.moment <= moment:
            self._fail(self._problem)
        self._note()

    def _on_step(self, *_: Any) -> None:
        if not self._has_stepped and self._owner == (os.getpid(), threading.get_ident()):
            self._has_stepped = True
            self._arrive(Moment.STEP)

    def at_score(self) -> None:
        if self._hook:
            self._hook = self._hook.remove()
            self._arrive(Moment.SCORE)

    def at_end(self) -> None:
        """A copy may rightly end a job, as when it brings a score that is good enough."""
        if self._expected and not self._is_copy:
            self._fail(self._problem)

    def before_copy(self) -> None:
        """What follows a copy, such as a new batch size, is no progress."""
        self._note()
        self._latest, self._has_copied = {}, True

    def at_report(self) -> None:
        """Call it at the report from which the job is to go on."""
        self._reported = {frame: Place(frame) for frame in _stack()}

    def at_pause(self, moment: Moment, resumes_at: int) -> str:
        """Gives the position. Only what lasts from the report to the pause can be lost."""
        now = self._note()
        steps = scheduler_steps(self._parts)
        position = Position(resumes_at, moment, [], steps, {}, {}, [], [], self._has_copied)
        for frame in filter(self._reported.__contains__, _stack()):
            position.lines.append(line_of(frame))
            self._add_variables(position, now, self._reported[frame], Place(frame))
        position.first = {key: self._first.get(key) for key in position.values}
        return json.dumps(dataclasses.asdict(position))

    def _add_variables(self, position: Position, now: Values, before: Place, place: Place) -> None:
        start, loops = f"{place.code.co_name}:", before.loop_variables()
        lasting = loops.keys() & place.loop_variables().keys()
        steering = before.names_in_conditions()
        reassigned, replaced = before.reassigned(), place.replaced_at_once()
        own = {key: key.removeprefix(start) for key in now if key.startswith(start)}
        for key, name in own.items():
            if name in lasting:
                if type(now[key]) is not int:
                    continue
                position.values[key] = now[key]
                if now[key] - position.resumes_at + self._began_at == self._first.get(key):
                    header = {k: now[k] for k in own if own[k].rpartition(".")[2] in loops[name]}
                    position.headers[key] = None if "resume" in loops[name] else header
            elif key in self._changed:
                variable, (_, dot, last) = name.partition(".")[0], name.rpartition(".")
                if dot and last not in steering:
                    if dot + last in replaced or str(now[key.rpartition(".")[0]]).startswith(_BAR):
                        continue
                    position.unsure.append(key)
                if before.will_read(variable) and place.will_read(variable):
                    position.values[key] = now[key]
                if dot + last in reassigned:
                    position.reassigned.append(key)
