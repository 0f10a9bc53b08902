"""Sees which variables of the environment the user's code reads."""

import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from covey._base.bytecode import code_objects
from covey._jobs.modules.installed import is_users_file

# These read a variable that their caller, or its configuration, has named.
_GO_BETWEENS = {
    *("os", "collections", "_collections_abc", "posixpath", "string"),
    *("decouple", "dotenv", "dynaconf", "environ", "environs", "pydantic", "pydantic_settings"),
}
# And these need not have been called by the user's code at all.
_CONFIGURERS = {"omegaconf", "hydra", "click", "configargparse"}


def reader(frame: types.FrameType | None) -> types.FrameType | None:
    """The frame on whose behalf the environment is read; None if that is a library's own affair."""
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _CONFIGURERS:
            return frame
        if package not in _GO_BETWEENS:
            return frame if is_users_file(frame.f_code.co_filename) else None
        frame = frame.f_back
    return None


def _is_spelled_out(name: str, frame: types.FrameType) -> bool:
    """Whether the code, its callers or its module has the name or a start such as "APP_"."""
    functions = [each for each in frame.f_globals.values() if type(each) is types.FunctionType]
    callers = [each.f_code for each, _ in traceback.walk_stack(frame)]
    outermost = [each.__code__ for each in functions] + [
        code for code in callers if is_users_file(code.co_filename)
    ]
    texts = (
        text
        for outer in outermost
        for code in code_objects(outer)
        for constant in code.co_consts
        for text in (constant if type(constant) in (tuple, frozenset) else (constant,))
        if type(text) is str
    )
    return any(text == name or (text.endswith("_") and name.startswith(text)) for text in texts)


def watch(note: Callable[[str], None]) -> None:
    kind: Any = type(os.environ)
    get, iterate = kind.__getitem__, kind.__iter__
    copiers: set[tuple[types.CodeType, int]] = set()

    def get_noted(self: Any, name: Any) -> Any:
        frame = reader(sys._getframe(1))
        if frame and isinstance(name, (str, bytes)):
            text = os.fsdecode(name)
            # A copy reads them all, and most differ from one login to the next.
            if (frame.f_code, frame.f_lineno) not in copiers or _is_spelled_out(text, frame):
                note(text)
        return get(self, name)

    def iterate_noted(self: Any) -> Iterator[Any]:
        if frame := reader(sys._getframe(1)):
            copiers.add((frame.f_code, frame.f_lineno))
        del frame
        yield from iterate(self)

    kind.__getitem__, kind.__iter__ = get_noted, iterate_noted
