"""The files that an import opened, tested or listed, which a job must find in the same state."""

import array
import contextlib
import os

from covey._base import libwatch

Stamp = tuple[int, int, int] | None
_ENTRIES = "/./"  # with this end, a folder's state includes its entries
_UNKNOWN = 0  # a state in which no job finds a file


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino


def state_of(path: str) -> int:
    return int(libwatch.library().covey_watch_state(os.fsencode(path)))


def _entries(folder: str) -> int | None:
    """A digest. Any import from a folder may add the compiled files, so those are left out."""
    with contextlib.suppress(OSError), libwatch.searching():
        return hash(frozenset(os.listdir(folder)) - {"__pycache__"})
    return None


class Files:
    def __init__(self) -> None:
        self._states: dict[str, int] = {}
        self._listings: dict[str, int | None] = {}
        self._packed = b"", b""

    def __contains__(self, path: str) -> bool:
        return path in self._states

    def add(self, path: str, state: int) -> None:
        is_steady = self._states.get(path, state) == state
        self._states[path] = state if is_steady else _UNKNOWN

    def add_listing(self, folder: str, stamp: Stamp) -> None:
        """`stamp` is the folder's, as it was listed."""
        path = folder + _ENTRIES
        state, entries = state_of(path), _entries(folder)
        if stamp_of(folder) == stamp or os.path.isdir(f"{folder}/__pycache__"):
            self._listings[path] = entries
        else:
            state = _UNKNOWN
        self.add(path, state)

    def pack(self) -> None:
        """A job then checks thousands of files in one call."""
        paths = b"".join(os.fsencode(path) + b"\0" for path in self._states)
        self._packed = paths, array.array("q", self._states.values()).tobytes()

    def changed(self) -> str | None:
        paths, states = self._packed
        first_changed = libwatch.library().covey_watch_first_changed
        while (at := first_changed(paths, states, len(states) // 8)) >= 0:
            *_, found, paths = paths.split(b"\0", at + 1)
            states, path = states[8 * (at + 1) :], os.fsdecode(found)
            if path not in self._listings or self._listings[path] != _entries(path):
                return os.path.normpath(path)
        return None
