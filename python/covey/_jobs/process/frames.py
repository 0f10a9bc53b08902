"""What the functions on the stack hold, read without running any of the job's code."""

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

_LONGEST_COLLECTION = 256
_HOLD_NOTHING = (str, int, float, type, types.ModuleType, types.FunctionType, torch.Tensor)


def is_coveys(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("covey.")


def stack() -> Iterator[types.FrameType]:
    """The frames that are not covey's own, innermost first."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if not is_coveys(frame):
            yield frame
        frame = frame.f_back


def local_variables(frame: types.FrameType) -> dict[str, Any]:
    names = frame.f_locals
    variables = dict(names)
    # Before Python 3.13 this is a copy, which would keep alive what the job deletes. Tracing
    # writes the copy back.
    is_copy = type(names) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(names) <= 3 and not frame.f_trace:
        names.clear()
    return variables


def contents(value: Any) -> dict[Any, Any]:
    """What a short container or an object holds."""
    if issubclass(type(value), _HOLD_NOTHING):
        return {}
    if type(value) in (list, tuple):
        return dict(enumerate(value)) if len(value) <= _LONGEST_COLLECTION else {}
    try:
        held = (
            value if issubclass(type(value), dict) else object.__getattribute__(value, "__dict__")
        )
    except AttributeError:
        return {}
    is_short = isinstance(held, dict) and dict.__len__(held) <= _LONGEST_COLLECTION
    return {k: v for k, v in dict.items(held) if type(k) in (str, int)} if is_short else {}
