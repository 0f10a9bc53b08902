"""The loops of a running function: which it is in, what they carry, and where a pass begins."""

import bisect
import dis
import functools
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from covey._base.bytecode import instructions, names_of

_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])
_OF_A_VARIABLE = frozenset([*dis.haslocal, *dis.hasfree])
_NEVER_FALL_THROUGH = (
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE"),
    *("RETURN_", "RAISE_", "RERAISE"),
)
_OF_A_TARGET = ("UNPACK_", "STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL")
_instructions = functools.lru_cache(maxsize=64)(instructions)


def _is_read(step: dis.Instruction, name: str) -> bool | None:
    """Whether the instruction reads the variable or replaces it. None if it does neither."""
    if step.opcode not in _OF_A_VARIABLE:
        return None
    # A comprehension only sets aside the variable that has its own one's name.
    verbs = re.findall("LOAD(?!_FAST_AND_CLEAR)|STORE|DELETE", step.opname)
    uses = zip(verbs, names_of(step), strict=False)
    return next((verb == "LOAD" for verb, each in uses if each == name), None)


def _uses(steps: list[dis.Instruction]) -> Iterator[tuple[str, bool]]:
    """Each name, with whether it is read or replaced. An attribute or a key begins with a dot."""
    for step, following in itertools.pairwise([*steps, *steps[-1:]]):
        is_store = step.opname.startswith("STORE_") or (
            step.opname == "LOAD_CONST" and following.opname == "STORE_SUBSCR"
        )
        for name in names_of(step):
            if step.opcode in _OF_A_VARIABLE:
                yield name, _is_read(step, name) is not False
            else:
                yield name if step.opname.endswith(("GLOBAL", "NAME")) else f".{name}", not is_store


def line_of(frame: types.FrameType) -> list[Any]:
    """The function's name and its line, counting only lines with code. So a new comment, after
    which a run still resumes, changes nothing."""
    lines = {line for *_, line in frame.f_code.co_lines() if line}
    return [frame.f_code.co_name, sum(line < frame.f_lineno for line in lines)]


class Place:
    """The instruction at which a function stands. It does not keep the function's variables."""

    def __init__(self, frame: types.FrameType) -> None:
        self.code, self._offset = frame.f_code, frame.f_lasti

    @functools.cached_property
    def _steps(self) -> list[dis.Instruction]:
        return _instructions(self.code)

    def _line_at(self, offset: int) -> int | None:
        return next(line for start, end, line in self.code.co_lines() if start <= offset < end)

    def _for_loops(self) -> Iterator[tuple[list[str], set[str]]]:
        for at, loop in enumerate(self._steps):
            if loop.opname == "FOR_ITER" and loop.offset < self._offset < loop.argval:
                body, line = self._steps[at + 1 :], self._line_at(loop.offset)
                stores = itertools.takewhile(lambda s: s.opname.startswith(_OF_A_TARGET), body)
                start = min(start for start, _, each in self.code.co_lines() if each == line)
                header = [step for step in self._steps[:at] if step.offset >= start]
                yield (
                    [name for step in stores for name in names_of(step)],
                    {name for step in header for name in names_of(step)},
                )

    def loop_variables(self) -> dict[str, set[str]]:
        """The variables of the `for` loops around it, each with the names in its loop's header."""
        return {name: header for targets, header in self._for_loops() for name in targets}

    def will_read(self, name: str) -> bool:
        """Whether the function may read the variable before it assigns to it."""
        offsets = [step.offset for step in self._steps]
        pending, seen = [bisect.bisect(offsets, self._offset) - 1], set()
        is_replaced = False
        while pending:
            if (at := pending.pop()) in seen or at == len(self._steps):
                continue
            seen.add(at)
            if is_read := _is_read(step := self._steps[at], name):
                return True
            if is_read is not None:
                is_replaced = True
            elif step.opname == "GET_ITER" and self._steps[at + 1].opname == "FOR_ITER":
                pending.append(at + 2)  # a loop is taken to run at least once
            else:
                if step.opcode in _JUMPS:  # perhaps to an EXTENDED_ARG, which is left out
                    pending.append(bisect.bisect_left(offsets, step.argval))
                pending += [] if step.opname.startswith(_NEVER_FALL_THROUGH) else [at + 1]
        is_shared = name in (*self.code.co_cellvars, *self.code.co_freevars)
        return not is_replaced and (is_shared or name not in self.code.co_varnames)

    def _jumps(self) -> list[dis.Instruction]:
        return [step for step in self._steps if step.opcode in _JUMPS]

    def names_in_conditions(self) -> set[str]:
        """The attributes and keys in the statements that decide whether it is reached."""
        past = (jump for jump in self._jumps() if jump.offset < self._offset < jump.argval)
        lines = {self._line_at(jump.offset) for jump in past}
        spans = [range(start, end) for start, end, line in self.code.co_lines() if line in lines]
        steps = (step for step in self._steps if any(step.offset in span for span in spans))
        return {name for s in steps if s.opcode not in _OF_A_VARIABLE for name in names_of(s)}

    def reassigned(self) -> set[str]:
        """What the loops around it reset or choose, as they do a best epoch, and not only count."""
        back = [jump for jump in self._jumps() if jump.argval <= self._offset <= jump.offset]
        steps = [s for s in self._steps if any(j.argval <= s.offset <= j.offset for j in back)]
        lines = {at: line for start, end, line in self.code.co_lines() for at in range(start, end)}
        names = set()
        for _, group in itertools.groupby(steps, lambda step: lines[step.offset]):
            uses = set(_uses(line := list(group)))
            chooses = any(
                step.argval in ("max", "min") or ("JUMP" in step.opname and "IF" in step.opname)
                for step in line
            )
            replaced = {name for name, is_read in uses if not is_read}
            names |= {name for name in replaced if chooses or (name, True) not in uses}
        return names

    def replaced_at_once(self) -> set[str]:
        """What it replaces before any other code can read that, as in `self.epoch = epoch`."""
        steps = itertools.takewhile(
            lambda step: "CALL" not in step.opname and step.opcode not in _JUMPS,
            (step for step in self._steps if step.offset >= self._offset),
        )
        first_uses = dict(reversed(list(_uses(list(steps)))))
        return {name for name, is_read in first_uses.items() if not is_read}

    def later_loops(self) -> list[range]:
        """The offsets of the loops that begin after it, and that report, if any plainly does."""
        backward = (jump for jump in self._jumps() if self._offset < jump.argval <= jump.offset)
        loops = [range(jump.argval, jump.offset + 1) for jump in backward]
        reports = [step.offset for step in self._steps if "report" in names_of(step)]
        return [loop for loop in loops if any(offset in loop for offset in reports)] or loops

    def before_next_pass(self, frame: types.FrameType, action: Callable[[], None]) -> None:
        exits = [jump.offset for jump in self._jumps() if jump.argval > self._offset]
        back = [jump.offset for jump in self._jumps() if jump.argval <= self._offset]
        last = max([self._offset, *back])
        tests = set(map(self._line_at, exits))  # these lines may yet leave the loop

        def on_line(frame: types.FrameType) -> bool:
            if frame.f_lasti <= self._offset and frame.f_lineno not in tests:
                action()
            return frame.f_lasti <= last

        Tracing(frame, on_line)


class Tracing:
    """Calls `on_line` before each line of one frame, for as long as that gives True."""

    def __init__(self, frame: types.FrameType, on_line: Callable[[types.FrameType], bool]) -> None:
        self._frame: types.FrameType | None = frame
        self._on_line, self._earlier = on_line, sys.gettrace()
        frame.f_trace = self._on_event
        sys.settrace(lambda *_: None)  # without which no frame's own function is called

    def _on_event(self, frame: types.FrameType, event: str, _: Any) -> None:
        if event == "return" or (event == "line" and not self._on_line(frame)):
            self.stop()

    def stop(self) -> None:
        """Tracing slows down all Python code."""
        if self._frame:
            self._frame.f_trace, self._frame = None, None
            sys.settrace(self._earlier)
