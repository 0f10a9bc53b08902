"""What an import may have read in its process, which must be the same in a job that takes it."""

import contextlib
import contextvars
import functools
import itertools
import logging
import operator
import sys
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from covey._jobs.identity import ATOMS
from covey._jobs.warm.changes import Snapshot, is_same
from covey._jobs.warm.contents import ABSENT, contents, globals_of, is_standard, parts_of

_SMALL_CONTAINER = 100
OUTPUT = "warnings.showwarning"  # the setting that an import depends on if it prints


class Condition(NamedTuple):
    name: str
    read: Callable[[], Any]
    value: Any

    @classmethod
    def as_now(cls, name: str, read: Callable[[], Any]) -> "Condition":
        return cls(name, read, read())

    def names(self) -> Iterable[str]:
        return [self.name]

    def changed(self) -> str | None:
        with contextlib.suppress(Exception):  # it may refuse to be compared
            if (present := self.read()) is self.value or present == self.value:
                return None
        return self.name


class Guard(NamedTuple):
    """Some entries or attributes of an object that was there before the import."""

    name: str
    holder: Any
    keys: tuple[Any, ...]
    values: tuple[Any, ...]
    size: int
    wanted: set[str]  # the names that the import may have looked for
    others: frozenset[str]  # those of them that were there, but that it did not take from here

    def names(self) -> Iterable[str]:
        return (f"{self.name}.{key}" for key in self.keys)

    def changed(self) -> str | None:
        live = contents(self.holder)
        if not all(map(operator.is_, map(live.get, self.keys), self.values)):
            for key, value in zip(self.keys, self.values, strict=True):
                if not is_same(live.get(key, ABSENT), value):
                    return f"{self.name}.{key}"
        if len(live) != self.size:
            for key in (live.keys() & self.wanted).difference(self.keys, self.others):
                if type(live[key]) in ATOMS and key[:2] != "__":
                    return f"{self.name}.{key}"
        return None


class WholeGuard(NamedTuple):
    """All that a small container holds."""

    name: str
    holder: Any
    copy: Any

    def names(self) -> Iterable[str]:
        return [self.name]

    def changed(self) -> str | None:
        live = contents(self.holder)
        if isinstance(live, dict) and len(live) > len(self.copy):
            # A lazy package notes the modules that it has imported.
            are_old = (
                k in self.copy or not isinstance(v, types.ModuleType) for k, v in live.items()
            )
            live = dict(itertools.compress(live.items(), are_old))
        try:
            return None if live == self.copy else self.name
        except Exception:  # something new in it refuses to be compared
            return self.name


AnyGuard = Condition | Guard | WholeGuard


def _tf32() -> Any:
    with contextlib.suppress(RuntimeError):  # its old and its new settings were mixed
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    return None


def _output() -> Any:
    return sys.stdout, sys.stderr, warnings.showwarning, vars(warnings)["_showwarnmsg_impl"]


# Settings that no module's globals show, each under the names of the code that reads or sets it.
# An import that changes one is refused, but it may also set the value that the server has.
_SETTINGS: dict[str, Callable[[], Any]] = {
    "argv": lambda: sys.argv[:],
    "stdout": lambda: sys.stdout,
    "stderr": lambda: sys.stderr,
    OUTPUT: _output,
    "getrecursionlimit setrecursionlimit": sys.getrecursionlimit,
    "resetwarnings": lambda: warnings.filters[:],
    "getLogger": logging.getLoggerClass,
    "getLevelName": lambda: vars(logging)["_levelToName"].copy(),
    "geterr seterr": np.geterr,
    "get_printoptions set_printoptions": np.get_printoptions,
    "is_grad_enabled set_grad_enabled": torch.is_grad_enabled,
    "is_anomaly_enabled set_detect_anomaly": torch.is_anomaly_enabled,
    "are_deterministic_algorithms_enabled use_deterministic_algorithms": (
        torch.get_deterministic_debug_mode
    ),
    "allow_tf32 fp32_precision get_float32_matmul_precision set_float32_matmul_precision": _tf32,
    "cudnn": functools.partial(
        operator.attrgetter("enabled", "benchmark", "deterministic"), torch.backends.cudnn
    ),
    "get_sharing_strategy set_sharing_strategy": torch.multiprocessing.get_sharing_strategy,
}


def settings() -> list[Condition]:
    return [Condition.as_now(names, read) for names, read in _SETTINGS.items()]


class Reach:
    """Finds what the code of an import can have reached, by the names and strings in that code."""

    def __init__(self, snapshot: Snapshot, codes: Iterable[types.CodeType]) -> None:
        """`codes` have run. The snapshot must be as the import found things."""
        self._snapshot = snapshot
        self._codes: set[int] = set()
        self._by_file: dict[str, set[str]] = {}
        for code in codes:
            self._codes.add(id(code))
            names = self._by_file.setdefault(code.co_filename, set())
            names.update(code.co_names, (each for each in code.co_consts if type(each) is str))
        self._names = {n for each in self._by_file.values() for n in each if n[:2] != "__"}
        self._modules: dict[int, tuple[Any, set[str]]] = {}  # each with the globals that were named

    def has_any(self, names: Iterable[str]) -> bool:
        return not self._names.isdisjoint(names)

    def follow(self, module: Any, file: str) -> None:
        """The code of that file had the module at hand."""
        names = self._by_file.get(file)
        if names is None or (copy := self._snapshot.copy_of(globals_of(module))) is None:
            return
        known = self._modules.setdefault(id(module), (module, set()))[1]
        new = (names & copy.keys()) - known
        known |= new
        for value in map(copy.get, new):
            if issubclass(type(value), types.ModuleType):
                self.follow(value, file)

    def guards(self, context: dict[Any, Any]) -> list[AnyGuard]:
        """`context` is the one that the import found."""
        while True:  # an alias may lead to more names
            count = len(self._names)
            guards = self._guards(context)
            if count == len(self._names):
                return guards

    def _guards(self, context: dict[Any, Any]) -> list[AnyGuard]:
        seen: set[int] = set()
        guards: list[AnyGuard] = []
        queue: list[tuple[str, Any]] = []
        for module, named in self._modules.values():
            held = globals_of(module)
            home, copy = str(held.get("__name__")), self._snapshot.copy_of(held)
            if is_standard(home):
                guards += self._guards_in_python(home, held, named & self._names)
            elif type(module) is not types.ModuleType:  # its class has code, as PyTorch's configs
                queue.append((home, module))
            else:
                guards.append(self._guard(home, held, copy, named & self._names, queue))
        for name, value in queue:  # which grows
            if id(value) not in seen:
                seen.add(id(value))
                guards += self._guards_within(name, value, context, queue)
        return guards

    def _guards_in_python(self, home: str, held: Any, named: set[str]) -> Iterable[AnyGuard]:
        """Only functions, classes and registries, since the rest is Python's own affair."""
        copy = self._snapshot.copy_of(held)
        # covey's own watch of a job replaces os.system.
        keys = [key for key in named if callable(copy[key]) and (home, key) != ("os", "system")]
        yield self._guard(home, held, copy, keys, [])._replace(wanted=set())
        for key in named.difference(keys) if home != "sys" else ():
            if key[:1] != "_" and (items := self._snapshot.copy_of(copy[key])) is not None:
                yield WholeGuard(f"{home}.{key}", copy[key], items.copy())

    def _guard(self, name: str, holder: Any, copy: Any, keys: Any, queue: list[Any]) -> Guard:
        values = (*map(copy.get, keys),)
        for key, value in zip(keys, values, strict=True):
            if type(value) not in ATOMS and not issubclass(type(value), types.ModuleType):
                queue.append((f"{name}.{key}", value))
            elif key == "alias" and type(value) is str:  # as a setting of PyTorch's may have
                module, _, target = value.rpartition(".")
                queue.append((module, sys.modules.get(module)))
                self._names.add(target)
        unnamed = (copy.keys() & self._names).difference(keys)
        return Guard(name, holder, (*keys,), values, len(copy), self._names, frozenset(unnamed))

    def _guards_within(
        self, name: str, value: Any, context: dict[Any, Any], queue: list[Any]
    ) -> Iterable[AnyGuard]:
        kind = type(value)
        if kind is contextvars.ContextVar:
            yield Condition(name, functools.partial(value.get, ABSENT), context.get(value, ABSENT))
            queue.append((name, context.get(value)))
        elif kind is types.FunctionType and id(value.__code__) not in self._codes:
            return
        elif kind is types.FunctionType:
            queue += [(name, each) for each in (*parts_of(value)[1], *(value.__closure__ or ()))]
        elif kind is types.MethodType:
            queue += [(name, value.__func__), (name, value.__self__)]
        elif issubclass(kind, type):
            queue += [(name, base) for base in value.__bases__]
        elif self._snapshot.holders_in(value) and not issubclass(kind, types.ModuleType):
            queue.append((name, kind))
        for home, holder, copy, is_namespace in self._snapshot.holders_in(value):
            if is_standard(home):
                continue
            is_small = len(copy) <= _SMALL_CONTAINER
            if is_small and not is_namespace:
                yield WholeGuard(name, holder, copy.copy())
            if kind is types.CellType:
                yield self._guard(name, holder, copy, list(copy), queue)
            elif isinstance(copy, dict):
                keys = [key for key in copy if type(key) is str and key in self._names]
                guard = self._guard(name, holder, copy, keys, queue)
                if is_namespace or not is_small:
                    yield guard
