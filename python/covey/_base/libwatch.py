"""The declarations of src/jobs/watch/watch.h."""

import contextlib
import ctypes
import enum
import functools
from collections.abc import Iterator
from typing import Any

Saw = enum.IntEnum(
    "Saw",
    "READ WRITE UPDATE LISTING SEARCH MODULE VARIABLE COMMAND TOO_LITTLE OVERWRITE PRODUCT TEST",
)


class Sighting(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("kind", "size", "modified", "changed", "inode")
    )


class Restart(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_int64),
        ("run", ctypes.c_char_p),
        ("questions", ctypes.c_char_p),
        ("answers", ctypes.c_char_p),
        ("length", ctypes.c_int64),
        ("answers_length", ctypes.c_int64),
    )


@functools.cache
def library() -> Any:
    """None unless it was preloaded."""
    loaded = ctypes.CDLL(None)
    if not hasattr(loaded, "covey_watch_start"):
        return None
    number = ctypes.POINTER(ctypes.c_int64)
    loaded.covey_watch_start.argtypes = ctypes.c_char_p, ctypes.c_char_p
    loaded.covey_watch_trial.argtypes = ctypes.c_char_p, ctypes.c_char_p
    loaded.covey_watch_note.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_int64
    loaded.covey_watch_next.argtypes = ctypes.POINTER(Sighting), number, number, ctypes.c_bool
    loaded.covey_watch_next.restype = ctypes.c_void_p
    loaded.covey_watch_searching.restype = loaded.covey_watch_trial.restype = ctypes.c_bool
    loaded.covey_watch_start.restype = loaded.covey_watch_is_full.restype = ctypes.c_bool
    loaded.covey_watch_state.restype = loaded.covey_watch_first_changed.restype = ctypes.c_int64
    loaded.covey_watch_first_changed.argtypes = ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64
    loaded.covey_watch_had_effect.restype = ctypes.c_bool
    loaded.covey_watch_hold.argtypes = ctypes.POINTER(Restart), ctypes.c_int
    loaded.covey_watch_start_again.argtypes = (ctypes.POINTER(Restart),)
    return loaded


def note(kind: Saw, name: bytes) -> None:
    library().covey_watch_note(kind, name, len(name))


@contextlib.contextmanager
def searching() -> Iterator[None]:
    """Hides listings, tests and effects that are covey's or the import system's, not the job's."""
    was_searching = library() and library().covey_watch_searching(True)
    try:
        yield
    finally:
        if library():
            library().covey_watch_searching(was_searching)
