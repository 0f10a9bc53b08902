"""Tells a job's fits apart, since a later attempt may skip those whose results it has kept."""

import collections
import dis
import itertools
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any

from covey._base.bytecode import instructions
from covey._jobs.modules.installed import is_users_file


def _loop_variables(frame: types.FrameType) -> Iterator[Any]:
    """The values of the variables of the `for` loops that the frame is in."""
    code = instructions(frame.f_code)
    for at, loop in enumerate(code):
        if loop.opname == "FOR_ITER" and loop.offset < frame.f_lasti < loop.argval:
            for store in itertools.takewhile(
                lambda step: step.opname.startswith(("STORE_", "UNPACK_")), code[at + 1 :]
            ):
                # From Python 3.13, one instruction may name two variables.
                names = store.argval if isinstance(store.argval, tuple) else (store.argval,)
                yield from map(frame.f_locals.get, names[: store.opname.count("STORE_")])


def _described(code: types.CodeType, line: int) -> list[Any]:
    """The function's name, the names in that line, and how many earlier lines have the same.

    A line's number would change with any edit above it, and the file may be edited as jobs run.
    """
    starts, at = dict(dis.findlinestarts(code)), 0
    names = collections.defaultdict(list)
    for step in dis.get_instructions(code):
        at = starts.get(step.offset) or at
        if isinstance(step.argval, str):
            names[at].append(step.argval)
    own = names[line]
    return [code.co_name, *own, sum(at < line and each == own for at, each in names.items())]


def call_site() -> list[Any]:
    """The user's lines on the stack, and the numbers or names of the passes of their loops."""
    site: list[Any] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        if is_users_file(frame.f_code.co_filename):
            site += _described(frame.f_code, line)
            site += [each for each in _loop_variables(frame) if type(each) in (int, str)]
    return site
