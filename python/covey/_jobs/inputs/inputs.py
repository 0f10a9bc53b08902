"""What a job reads and writes, which it tells its run, so that a later call can see a change.

src/jobs/watch sees the files. The run's supervisor reads and compares them.
"""

import contextlib
import ctypes
import functools
import importlib.machinery
import importlib.metadata
import itertools
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from covey._base import wire
from covey._base.libwatch import Saw, Sighting, library, note, searching
from covey._jobs.inputs import variables
from covey._jobs.inputs.incidental import ignored_starts, is_incidental_file, is_incidental_listing
from covey._jobs.modules.installed import is_users_file
from covey._jobs.pickling.shared_memory import memory_file

# A hundred bytes or so for each file, and memory only as it is used.
_JOURNAL_BYTES = 1 << 30
_BATCH = 20_000
# The clock that dates files, which lags the usual one by up to a tick. Python has no name for it.
_CLOCK_REALTIME_COARSE = 5


def _note_command(words: Any, folder: Any, ignored: tuple[str, ...]) -> None:
    with contextlib.suppress(TypeError, OSError):  # the call itself will say what is wrong
        place = os.fsencode(os.path.abspath(folder or "."))
        since = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        texts = list(map(os.fsdecode, words))
        for index, text in enumerate(texts[1:], 1):  # as when PyTorch runs a compiler on its cache
            if text.startswith("/") and (text.startswith(ignored) or is_incidental_file(text)):
                texts[index] = ""
        note(Saw.COMMAND, wire.pack(since, place, *map(os.fsencode, texts)))


def _watch_programs(ignored: tuple[str, ...]) -> None:
    """Another program is not watched from within, so it counts as a command of `covey run` does."""
    start, system = subprocess.Popen.__init__, os.system

    @functools.wraps(start)
    def start_noted(self: Any, args: Any, *more: Any, **options: Any) -> None:
        args = list(args) if isinstance(args, Iterator) else args
        words = [args] if isinstance(args, (str, bytes, os.PathLike)) else args
        shell = ["sh", "-c"] if options.get("shell") else []
        _note_command(itertools.chain(shell, words), options.get("cwd"), ignored)
        start(self, args, *more, **options)

    @functools.wraps(system)
    def system_noted(command: Any) -> int:
        _note_command(["sh", "-c", command], None, ignored)
        return system(command)

    subprocess.Popen.__init__, os.system = start_noted, system_noted  # type: ignore[method-assign]


def _mark_searches() -> None:
    finder: Any = importlib.machinery.FileFinder
    plug_ins = vars(importlib.metadata)["FastPath"]
    finder._fill_cache = searching()(finder._fill_cache)
    plug_ins.children = searching()(plug_ins.children)


def _renamed(path: bytes, inode: int) -> list[tuple[Sighting, bytes]]:
    """What became of a draft of Rust's, as in safetensors, which is renamed without libc."""
    if os.path.basename(path).startswith(b".tmp"):
        with contextlib.suppress(OSError), os.scandir(os.path.dirname(path)) as entries:
            return [(Sighting(Saw.WRITE), each.path) for each in entries if each.inode() == inode]
    return []


class _Scope(NamedTuple):
    sees: bool
    ignored: tuple[str, ...]
    given: set[str]  # modules that the job may take from its caller, with no file opened
    script: str


class Witness:
    """Keeps the journal that all of a job's processes share. A spawned one unpickles its own."""

    def __init__(self, run_folder: str, given: Iterable[str]) -> None:
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        size = _JOURNAL_BYTES if limit < 0 else min(limit, _JOURNAL_BYTES)
        fd = memory_file()
        os.ftruncate(fd, size)
        journal, ignored = f"/proc/{os.getpid()}/fd/{fd}", ignored_starts(run_folder)
        lines = os.fsencode("\n".join(ignored))
        sees = bool(library() and library().covey_watch_start(journal.encode(), lines))
        if sees:
            _mark_searches()
        script = os.path.abspath(vars(sys.modules["__main__"]).get("__file__") or ".")
        self.__setstate__(_Scope(sees, ignored, set(given), script))

    def __getstate__(self) -> _Scope:
        return self.scope

    def __setstate__(self, scope: _Scope) -> None:
        global _witness
        self.scope = scope
        if _witness:  # a queue may bring another copy
            return
        _witness = self
        self._position = ctypes.c_int64()
        # Touching the server's modules would copy a thousand of its pages into each job.
        self._last_old_module, self._module_count = next(reversed(sys.modules)), len(sys.modules)
        self._imported: set[str] = set()
        self._open_to_write: dict[str, int] = {}  # with the times at which they were last modified
        if scope.sees:
            variables.watch(lambda name: note(Saw.VARIABLE, os.fsencode(name)))
            _watch_programs(scope.ignored)

    def news(self, is_last: bool) -> Iterator[tuple[Sighting, bytes]]:
        if is_last or len(sys.modules) != self._module_count:
            yield from self._new_modules()
        length = ctypes.c_int64()
        while at := library().covey_watch_next(seen := Sighting(), length, self._position, is_last):
            name = ctypes.string_at(at, length.value)
            if seen.kind >= Saw.VARIABLE or self._sort(seen, os.fsdecode(name)):
                yield seen, name
                if seen.kind == Saw.WRITE and seen.inode:
                    yield from _renamed(name, seen.inode)
        yield from self._updated()
        if library().covey_watch_is_full():
            yield Sighting(Saw.TOO_LITTLE), b"a job opened more files than covey can list"

    def _sort(self, seen: Sighting, path: str) -> bool:
        """Settles its kind, and gives whether it is worth telling."""
        if seen.kind in (Saw.LISTING, Saw.SEARCH):
            is_search, seen.kind = seen.kind == Saw.SEARCH, Saw.LISTING
            return not is_incidental_listing(path, is_search)
        if is_incidental_file(path):
            return False
        if seen.kind == Saw.UPDATE:
            self._open_to_write.setdefault(path, seen.modified)
            seen.kind = Saw.READ
        if seen.kind == Saw.READ and path.endswith(".py"):
            seen.kind = Saw.MODULE
            # The function is compared by itself, and a traceback reads the script.
            return seen.size >= 0 and not self._is_callers(path)
        return True

    def _is_callers(self, path: str) -> bool:
        is_script = os.path.normpath(path) == self.scope.script
        return "/ipykernel_" in path or (is_script and self.scope.script not in self._imported)

    def _updated(self) -> Iterator[tuple[Sighting, bytes]]:
        for path, modified in list(self._open_to_write.items()):
            with contextlib.suppress(OSError):
                if os.stat(path).st_mtime_ns != modified:
                    del self._open_to_write[path]
                    yield Sighting(Saw.WRITE), os.fsencode(path)

    def _new_modules(self) -> Iterator[tuple[Sighting, bytes]]:
        """Some come by no open() of their file: compiled ones, and the caller's copies."""
        self._module_count = len(sys.modules)
        try:
            names = list(itertools.takewhile(self._last_old_module.__ne__, reversed(sys.modules)))
        except RuntimeError:  # another thread has just imported one
            names = list(sys.modules)
        for name in names:
            path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if isinstance(path, str) and path not in self._imported and is_users_file(path):
                self._imported.add(path := os.path.abspath(path))
                if path.endswith(".py") and name in self.scope.given:
                    yield Sighting(Saw.MODULE), os.fsencode(path)
                else:
                    note(Saw.READ, os.fsencode(path))


_witness: Witness | None = None


def note_product(folder: str, run_folder: os.PathLike[str]) -> None:
    """The job's result stands only while this folder exists. It may move with the run's folder."""
    if _witness and _witness.scope.sees and os.path.isdir(folder):
        place = os.path.relpath(os.path.realpath(folder), os.path.realpath(run_folder))
        note(Saw.PRODUCT, os.fsencode(place))


def tell(ask: Callable[..., Any], is_last: bool = False) -> None:
    """Sends the run what is new, if this job is watched."""
    if not _witness:
        return
    if not _witness.scope.sees:
        reason = b"covey could not watch a job's files"
        ask("inputs", wire.pack(bytes(Sighting(Saw.TOO_LITTLE)), reason))
        return
    news = _witness.news(is_last)
    while True:
        with searching():
            batch = list(itertools.islice(news, _BATCH))
        if not batch:
            return
        # Writes go first, so that the run does not read what it wrote itself.
        batch.sort(key=lambda each: each[0].kind != Saw.WRITE)
        ask("inputs", wire.pack(*(part for seen, name in batch for part in (bytes(seen), name))))
