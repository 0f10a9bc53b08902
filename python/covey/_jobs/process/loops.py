"""Finds the training loop of the function that called `job.resume`, and follows its passes."""

import dis
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from covey._base.bytecode import instructions

_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])
_ARGUMENTS = ("LOAD_", "BUILD_", "BINARY_SUBSCR", "FORMAT_", "PRECALL", "PUSH_NULL", "KW_NAMES")
_OF_A_VARIABLE = re.compile("(LOAD|STORE)_(FAST|DEREF|NAME|GLOBAL)")
_Code = list[dis.Instruction]


def _names_of(step: dis.Instruction) -> tuple[Any, ...]:
    """From Python 3.13, one instruction may load or store two variables."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _uses_of_value(code: _Code, at: int) -> Iterator[int]:
    """Where the value of the instruction `at` is on the stack: there, or wherever the variable
    that takes it is read."""
    if not code[at + 1].opname.startswith("STORE_"):
        yield at
        return
    name = _names_of(code[at + 1])[0]
    for later in range(at + 1, len(code)):
        names = _names_of(code[later])[later == at + 1 :]
        if not (_OF_A_VARIABLE.match(code[later].opname) and name in names):
            continue
        if "LOAD_" not in code[later].opname:
            return
        yield later


def _name_before(code: _Code, at: int) -> Any:
    """What was loaded just before the expression that ends at `at`."""
    pushed = 0
    for step in reversed(code[: at + 1]):
        if pushed > 0 and step.opname != "PUSH_NULL":
            return step.argval
        pushed += dis.stack_effect(step.opcode, step.arg)
    return None


def _adds_one(code: _Code, at: int) -> bool:
    is_add = code[at + 1].opname == "BINARY_ADD" or code[at + 1].argrepr == "+"
    return is_add and code[at].argval == 1 and code[at].opname in ("LOAD_CONST", "LOAD_SMALL_INT")


def _end_of_calls(code: _Code, at: int) -> int:
    """The last instruction of the calls to which the value of `at` is passed."""
    while at + 2 < len(code):
        if _adds_one(code, at + 1):
            at += 2
        elif code[at + 1].opname.startswith((*_ARGUMENTS, "CALL", "GET_ITER")):
            at += 1
        else:
            break
    return at


def _loop_that_starts_at(code: _Code, call: int) -> tuple[int | None, int]:
    """The offset of the `for` loop whose range plainly starts at the call's value, and whether it
    adds one to that. A progress bar may wrap the range."""
    for at in _uses_of_value(code, call):
        if _name_before(code, at) not in ("range", "trange", "count"):
            continue
        is_alone = _names_of(code[at])[-1] == _names_of(code[call + 1])[0] or at == call
        for use in _uses_of_value(code, _end_of_calls(code, at)):
            if (loop := code[_end_of_calls(code, use) + 1]).opname == "FOR_ITER":
                return loop.offset, int(is_alone and _adds_one(code, at + 1))
    return None, 0


class Loop:
    """The loop of the function that called `resume`."""

    def __init__(self, caller: types.FrameType) -> None:
        self._code = caller.f_code  # and not the frame, which would keep its variables alive
        code = instructions(self._code)
        call = sum(step.offset <= caller.f_lasti for step in code) - 1
        self.ignores_start = code[call + 1].opname == "POP_TOP"
        self._from_start, self._first_epoch = _loop_that_starts_at(code, call)

    def _frame(self) -> types.FrameType | None:
        frame: types.FrameType | None = sys._getframe()
        while frame and frame.f_code is not self._code:
            frame = frame.f_back
        return frame

    def counters(self) -> dict[int | None, int]:
        """The variables of the `for` loops that the function is in, by the loops' offsets."""
        if (frame := self._frame()) is None:
            return {}
        values: dict[int | None, Any] = {
            loop.offset: frame.f_locals.get(_names_of(store)[0])
            for loop, store in itertools.pairwise(instructions(self._code))
            if loop.opname == "FOR_ITER" and store.opname.startswith("STORE_")
            if loop.offset < frame.f_lasti < loop.argval
        }
        return {offset: value for offset, value in values.items() if type(value) is int}

    def epoch(self) -> int | None:
        """The pass, from 0, of the loop that starts at what `resume` gave."""
        counter = self.counters().get(self._from_start)
        return None if counter is None else counter - self._first_epoch

    def before_next_pass(self, action: Callable[[], None]) -> None:
        """Does nothing if the report comes from elsewhere, as from a trainer's callback."""
        if (frame := self._frame()) is None:
            return
        report = frame.f_lasti
        jumps = [each for each in instructions(self._code) if each.opcode in _JUMPS]
        exits = [jump.offset for jump in jumps if jump.argval > report]
        loop_end = max((jump.offset for jump in jumps if jump.argval <= report), default=0)
        # These lines may yet leave the loop.
        tests = {
            line
            for start, end, line in self._code.co_lines()
            if any(start <= offset < end for offset in exits)
        }

        def on_event(frame: types.FrameType, event: str, _: Any) -> Any:
            if frame.f_lasti > max(loop_end, report):
                sys.settrace(None)  # which would slow down what follows the loop
            elif event == "line" and frame.f_lasti <= report and frame.f_lineno not in tests:
                action()
            return on_event

        frame.f_trace = on_event
        sys.settrace(lambda *_: None)  # without which no frame's own function is called
