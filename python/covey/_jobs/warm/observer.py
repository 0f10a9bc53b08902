"""Watches one import in a warm server, and stops it before it does what only a job may do."""

import atexit
import builtins
import contextlib
import ctypes
import functools
import gc
import importlib.machinery
import inspect
import logging
import os
import random
import signal
import socket
import subprocess
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from covey._base import libwatch
from covey._base.bytecode import strings_in
from covey._base.libwatch import Saw, Sighting
from covey._base.torch_internals import GPU_COUNTERS
from covey._jobs.inputs import variables
from covey._jobs.inputs.incidental import ignored_starts, is_incidental_file, is_incidental_listing
from covey._jobs.pickling.shared_memory import memory_file
from covey._jobs.warm import warned
from covey._jobs.warm.contents import is_standard
from covey._jobs.warm.files import state_of
from covey._jobs.warm.loading import as_importlib
from covey._jobs.warm.step import Step, variables_like

_JOURNAL_BYTES = 32 << 20
_NO_FILES = b"/proc/\n/sys/\n/dev/null\n/dev/tty"
# These run a program only to ask what the machine has.
_ASK_THE_SYSTEM = ("ctypes.util", "platform")
# These list the search path for distributions, and a job's kind depends on those.
_LIST_DISTRIBUTIONS = ("importlib.metadata", "importlib_metadata", "pkg_resources")
# What these draw decides no result: temporary names, a key, ids for telemetry, docstrings, and a
# default argument that is never used.
_DRAW_HARMLESSLY = (
    *("tempfile", "multiprocessing.process", "multiprocess.process", "transformers.utils.hub"),
    *("diffusers.utils.hub_utils", "scipy.stats._distribution_infrastructure"),
    "sklearn.ensemble._hist_gradient_boosting.grower",
)


def _frames() -> Iterator[types.FrameType]:
    """The stack, from the innermost function to the module that is being run."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is not globals():
            yield frame
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back


def _callers() -> list[str]:
    return [str(frame.f_globals.get("__name__")) for frame in _frames()]


def _line_that_reads() -> tuple[types.CodeType, int]:
    passed = ("os", "collections.abc", "_collections_abc")
    frame = next(each for each in _frames() if each.f_globals.get("__name__") not in passed)
    return frame.f_code, frame.f_lineno


class _Wrapper:
    """A module may keep it, and use it in a later import or in a job. It is no function, since a
    class that holds a built-in one expects it to stay unbound."""

    def __init__(self, holder: Any, name: str) -> None:
        self._real, self._key = getattr(holder, name), (holder, name)
        functools.update_wrapper(self, self._real)

    @as_importlib
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if Observer.active:
            return Observer.active.instead[self._key](self._real, *arguments, **keywords)
        return self._real(*arguments, **keywords)


def _as_method(wrapper: _Wrapper) -> Callable[..., Any]:
    return lambda *arguments, **keywords: wrapper(*arguments, **keywords)


class Observer:
    active: "Observer | None" = None

    def __init__(self, step: Step, refuse: Callable[[str], NoReturn], gpus: str | None) -> None:
        """`gpus` is a job's CUDA_VISIBLE_DEVICES. The server itself sees none."""
        self._step, self._refuse, self._gpus = step, refuse, gpus
        self.instead: dict[tuple[Any, str], Callable[..., Any]] = {}
        self._wrapped: list[tuple[Any, str, Any, Any]] = []
        # What each import statement gave, with the statement's code and globals.
        self.imports: list[tuple[Any, types.CodeType, dict[str, Any]]] = []
        self.read_by_c: set[str] = set()
        self._copiers: set[tuple[types.CodeType, int]] = set()  # lines that list all variables
        self._copied: list[str] = []
        self._unseeded: list[tuple[random.Random, Any]] = []  # each job seeds these anew

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        journal, output, kept = memory_file(), memory_file(), os.dup(2)
        os.ftruncate(journal, _JOURNAL_BYTES)
        library = libwatch.library()
        if not (library and library.covey_watch_trial(b"/proc/self/fd/%d" % journal, _NO_FILES)):
            self._refuse("covey cannot watch its import")
        for fd in (1, 2):
            os.dup2(output, fd)
        self._wrap_all()
        with warned.watching(self._step.guards):
            Observer.active = self
            yield
            Observer.active = None
        self._unwrap_all()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        ctypes.CDLL(None).fflush(None)
        sightings = list(_sightings())
        library.covey_watch_trial(None, None)
        self._step.output = os.pread(output, os.fstat(output).st_size, 0)
        for fd in (1, 2):
            os.dup2(kept, fd)
        for fd in (journal, output, kept):
            os.close(fd)
        self._sort(sightings)
        if any(random.Random.getstate(each) != state for each, state in self._unseeded):
            self._refuse("its import draws random numbers")
        gc.collect()
        if any(sys.getrefcount(self._copied[at]) > 2 for at in range(len(self._copied))):
            self._refuse("its import keeps a copy of the environment")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        active, Observer.active = Observer.active, None
        try:
            with libwatch.searching():
                yield
        finally:
            Observer.active = active

    def _sort(self, sightings: list[tuple[Sighting, str]]) -> None:
        step, ignored = self._step, ignored_starts("/dev/null")
        sightings = [each for each in sightings if "/__pycache__" not in each[1]]
        written = {path for seen, path in sightings if seen.kind == Saw.WRITE}
        first = {name: seen for seen, name in reversed(sightings)}
        for seen, name in sightings:
            if seen.kind == Saw.VARIABLE:
                self.read_by_c.add(name)
            elif seen.kind == Saw.OVERWRITE or name in written:
                is_removed = first[name].kind == Saw.TEST and first[name].inode != state_of(name)
                if seen.kind == Saw.OVERWRITE or is_removed or os.path.lexists(name):
                    self._refuse(f"its import writes to {name}")
            elif seen.kind == Saw.TEST:
                step.files.add(name, seen.inode)
                step.folder = os.getcwd() if seen.size else step.folder
            elif seen.kind == Saw.READ:
                if not (name.startswith(ignored) or is_incidental_file(name)):
                    step.input_files.append(name)
            elif f"{name}/".startswith(ignored) or is_incidental_listing(name, False):
                stamp = (seen.size, seen.modified, seen.inode) if seen.size >= 0 else None
                step.files.add_listing(name, stamp)
            else:
                self._refuse(f"its import lists {name}")

    def _wrap(self, holder: Any, name: str, instead: Callable[..., Any]) -> None:
        self.instead[holder, name] = instead
        wrapper: Any = _Wrapper(holder, name)
        wrapper = _as_method(wrapper) if isinstance(holder, type) else wrapper
        self._wrapped.append((holder, name, vars(holder).get(name), wrapper))
        setattr(holder, name, wrapper)

    def _unwrap_all(self) -> None:
        for holder, name, real, wrapper in self._wrapped:
            if vars(holder).get(name) is not wrapper:
                self._refuse(f"its import replaces {name}")
            delattr(holder, name) if real is None else setattr(holder, name, real)

    def _forbid(self, holder: Any, name: str, deed: str, exempt: tuple[str, ...] = ()) -> None:
        def check(real: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if not any(caller in exempt for caller in _callers()):
                self._refuse(f"the import of {_callers()[-1]} {deed}")
            with self.paused():
                return real(*arguments, **keywords)

        self._wrap(holder, name, check)

    def _wrap_all(self) -> None:
        self._wrap(builtins, "__import__", self._import)
        environment = type(os.environ)
        self._wrap(environment, "__getitem__", self._read_variable)
        self._wrap(environment, "__iter__", self._list_variables)
        self._wrap(os, "putenv", self._set_variable)
        self._wrap(os, "unsetenv", self._set_variable)
        self._wrap(os, "getcwd", self._get_folder)
        self._wrap(atexit, "register", self._register)
        self._wrap(os, "register_at_fork", self._register)
        # The step has the names that were sought.
        self._wrap(importlib.machinery.PathFinder, "find_spec", self._search)
        self._wrap(inspect, "getmodule", self._search)  # which tests every module's file
        self._wrap(os, "listdir", self._list)
        self._wrap(ctypes, "_dlopen", self._load_library)
        loggers = self._step.loggers
        self._wrap(logging.Manager, "getLogger", loggers.on_get_logger)
        self._wrap(logging.Logger, "isEnabledFor", loggers.on_question)
        self._wrap(logging.Logger, "__getattribute__", loggers.on_read)
        self._wrap(logging.Logger, "__setattr__", loggers.on_write)
        self._wrap(random.Random, "seed", self._seed)
        self._wrap(socket.socket, "bind", self._bind)
        for holder, name in GPU_COUNTERS:
            self._wrap(holder, name, self._count_gpus)
        self._forbid(subprocess.Popen, "__init__", "starts a program", _ASK_THE_SYSTEM)
        for name in ("fork", "forkpty", "system", "posix_spawn", "posix_spawnp"):
            self._forbid(os, name, "starts a process", _ASK_THE_SYSTEM)
        for name in ("connect", "connect_ex", "sendto"):
            self._forbid(socket.socket, name, "uses the network")
        self._forbid(os, "urandom", "draws random numbers", _DRAW_HARMLESSLY)
        self._forbid(random, "_urandom", "draws random numbers", _DRAW_HARMLESSLY)
        self._forbid(torch, "initial_seed", "reads the seed")
        self._forbid(torch, "get_num_threads", "reads the number of threads")
        self._forbid(torch, "set_num_threads", "sets the number of threads")

    @as_importlib
    def _import(self, real: Any, /, *arguments: Any, **keywords: Any) -> Any:
        module = real(*arguments, **keywords)
        frame = sys._getframe(2)
        self.imports.append((module, frame.f_code, frame.f_globals))
        return module

    @as_importlib
    def _search(self, real: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with libwatch.searching():
            return real(*arguments, **keywords)

    def _list(self, real: Any, /, *arguments: Any, **keywords: Any) -> Any:
        is_search = _callers()[0].startswith(_LIST_DISTRIBUTIONS)
        return (libwatch.searching()(real) if is_search else real)(*arguments, **keywords)

    def _load_library(self, real: Any, name: Any, mode: int) -> Any:
        if name and "/" in os.fsdecode(name):
            os.access(name, os.F_OK)  # for the watch to see
        handle = real(name, mode)
        self._step.can_run_twice &= not name or bool(mode & os.RTLD_NOLOAD)
        return handle

    def _read_variable(self, real: Any, environment: Any, name: Any) -> Any:
        if self._copiers and _line_that_reads() in self._copiers:
            value = real(environment, name)
            self._copied += [value] if name == "COVEY_JOB" else []
            return value
        if (
            isinstance(name, (str, bytes))
            and (text := os.fsdecode(name)) not in self._step.assigned
        ):
            with self.paused():
                self._step.variables.setdefault(text, os.environ.get(text))
            if variables.reader(next(_frames())):
                self._step.input_variables.add(text)
        return real(environment, name)

    def _list_variables(self, real: Any, environment: Any) -> Any:
        """What counts of a copy is the names that the code spells out, whole or in part."""
        self._copiers.add(_line_that_reads())
        texts = {text for frame in _frames() for text in strings_in(frame.f_code)}
        affixes = (t.upper() for t in texts if len(t) > 2 and (t.isupper() or t != t.strip("_")))
        self._step.affixes += tuple(affixes)
        with self.paused():
            for name, value in variables_like(self._step.affixes).items():
                if name not in self._step.assigned:
                    self._step.variables.setdefault(name, value)
        return real(environment)

    def _set_variable(self, real: Any, name: Any, *value: Any) -> None:
        real(name, *value)
        self._step.assigned[os.fsdecode(name)] = os.fsdecode(value[0]) if value else None

    def _get_folder(self, real: Any) -> Any:
        if not _callers()[0].startswith("covey."):
            self._step.folder = real()
        return real()

    def _register(self, real: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if is_standard(_callers()[0]):  # which is never hidden
            return real(*arguments, **keywords)
        self._step.actions.append(functools.partial(real, *arguments, **keywords))
        return arguments[0] if arguments else None

    def _seed(self, real: Any, generator: Any, a: Any = None, version: int = 2) -> None:
        real(generator, a, version)
        if a is None and not set(_callers()) & set(_DRAW_HARMLESSLY):
            self._unseeded.append((generator, random.Random.getstate(generator)))
            self._step.actions.append(functools.partial(real, generator))

    def _bind(self, real: Any, endpoint: Any, address: Any) -> None:
        # Binding to any free port is how libraries look for IPv6.
        if not isinstance(address, tuple) or address[1]:
            self._refuse("its import uses the network")
        real(endpoint, address)

    def _count_gpus(self, real: Any) -> int:
        self._step.counts_gpus = True
        with self.paused():
            return _count_in_child(real, self._gpus)


@functools.cache
def _count_in_child(count: Callable[[], int], gpus: str | None) -> int:
    """Gives what a job would count. Counting may start CUDA, which spoils only the child."""
    if not (child := os.fork()):
        try:
            libwatch.library().covey_watch_trial(None, None)
            del os.environ["CUDA_VISIBLE_DEVICES"]
            os.environ.update({} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus})
            os._exit(count() + 1)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
        os._exit(1)
    return status - 1


def _sightings() -> Iterator[tuple[Sighting, str]]:
    length, position = ctypes.c_int64(), ctypes.c_int64()
    while at := libwatch.library().covey_watch_next(seen := Sighting(), length, position, True):
        yield seen, os.fsdecode(ctypes.string_at(at, length.value))
