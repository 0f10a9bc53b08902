"""What an import changes in the modules that were there before it, and how to take that back."""

import argparse
import contextlib
import sys
import types
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from covey._jobs.identity import ATOMS, is_python_class
from covey._jobs.modules.patches import CONTAINERS

ABSENT = object()
_LARGEST_CONTAINER = 20_000
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
# Python writes these by itself.
_BOOKKEEPING = {"__warningregistry__", "__slotnames__", "__annotations__", "__abstractmethods__"}


def globals_of(module: Any) -> dict[str, Any]:
    """Any other way to its attributes would load a lazy module."""
    is_module = issubclass(type(module), types.ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def package_of(name: str) -> str:
    return name.partition(".")[0]


def is_standard(name: str) -> bool:
    return package_of(name) in sys.stdlib_module_names or name.startswith("_sysconfigdata")


def steering_lists() -> tuple[list[Any], ...]:
    return sys.path, sys.meta_path, sys.path_hooks, vars(warnings)["filters"]


def is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in ATOMS and first == second)


def contents(holder: Any) -> Any:
    return vars(holder) if issubclass(type(holder), type) else holder


def attributes_of(value: Any) -> dict[str, Any]:
    """Those of an object such as a package's settings, without running any code of its class."""
    kind = type(value)
    if issubclass(kind, (type, types.ModuleType)):
        return {}
    if kind not in _NAMESPACES and is_standard(str(vars(kind).get("__module__", "builtins"))):
        return {}
    slot = next((vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)), None)
    is_plain = isinstance(slot, (types.GetSetDescriptorType, types.MemberDescriptorType))
    attributes = object.__getattribute__(value, "__dict__") if is_plain else None
    return attributes if type(attributes) is dict else {}


class Change(NamedTuple):
    """An entry of a dict or a class. For a list or a set, `old` and `new` are copies of it all."""

    home: str  # the module
    holder: Any
    key: Any
    old: Any
    new: Any
    is_attribute: bool

    @property
    def replaces(self) -> bool:
        return type(self.holder) not in (list, set) and self.old is not ABSENT

    def fits(self) -> bool:
        """False if the import would have met another value here than it did."""
        if not self.is_attribute or self.old is None:  # which may be made at its first use
            return True
        present = contents(self.holder).get(self.key, ABSENT)
        return is_same(present, self.old) or is_same(present, self.new)

    def redo(self, holder: Any) -> None:
        if type(holder) is set:
            holder -= self.old - self.new
            holder |= self.new - self.old
        elif type(holder) is list:
            _merge(holder, self.old, self.new)
        elif self.is_attribute or self.replaces or self.key not in holder:
            _put(holder, self.key, self.new)

    def undo(self, holder: Any) -> None:
        self._replace(old=self.new, new=self.old).redo(holder)


def _put(holder: Any, key: Any, value: Any) -> None:
    if not issubclass(type(holder), type):
        holder.pop(key, None) if value is ABSENT else holder.update({key: value})
    elif value is not ABSENT:
        try:
            type.__setattr__(holder, key, value)
        except TypeError:  # its metaclass is written in C
            setattr(holder, key, value)
    elif key in vars(holder):
        try:
            type.__delattr__(holder, key)
        except TypeError:
            delattr(holder, key)


def _merge(present: list[Any], old: list[Any], new: list[Any]) -> None:
    if len(present) == len(old) and all(map(is_same, present, old)):
        present[:] = new
        return
    had, has = set(map(id, old)), set(map(id, new))
    first = next((at for at, item in enumerate(new) if id(item) in had), 0)
    kept = [item for item in present if id(item) in has or id(item) not in had]
    present[:] = *new[:first], *kept, *(item for item in new[first:] if id(item) not in had)


class _Copy(NamedTuple):
    home: str
    holder: Any
    live: Any
    copy: Any
    is_namespace: bool


class Snapshot:
    """Shallow copies of modules, of their classes and objects, and of the containers in those.

    The standard library's modules are never hidden, so its own state is left as it is. There, only
    a function or a class that is replaced counts, and the lists that steer imports and warnings.
    """

    def __init__(self) -> None:
        self._copies: dict[int, _Copy] = {}
        for holder in steering_lists():
            self._add("", holder, is_namespace=False)
        self.add(sys.modules.copy().items())

    def add(self, modules: Iterable[tuple[str, Any]]) -> None:
        named = [(n, globals_of(m)) for n, m in modules if n not in ("__main__", "__mp_main__")]
        # Modules first, since one may hold another's globals. Standard classes stay standard.
        named.sort(key=lambda each: not is_standard(each[0]))
        for home, names in [each for each in named if self._add(*each, is_namespace=True)]:
            self._add_within(home, names)
            for value in list(names.values()):
                is_class = issubclass(type(value), type) and is_python_class(value)
                if is_class and self._add(home, value, is_namespace=True):
                    self._add_within(home, vars(value))
                elif not is_standard(home) and (attributes := attributes_of(value)):
                    self._add(home, attributes, is_namespace=True)
                    self._add_within(home, attributes)

    def _add_within(self, home: str, names: Any) -> None:
        for value in () if is_standard(home) else list(names.values()):
            is_small = type(value) in CONTAINERS and len(value) < _LARGEST_CONTAINER
            if is_small and value is not sys.modules and value is not sys.path_importer_cache:
                self._add(home, value, is_namespace=False)

    def _add(self, home: str, holder: Any, is_namespace: bool) -> bool:
        if id(holder) in self._copies:
            return False
        live = contents(holder)
        self._copies[id(holder)] = _Copy(home, holder, live, live.copy(), is_namespace)
        return True

    def copy_of(self, holder: Any) -> Any:
        """None if the snapshot does not have it."""
        found = self._copies.get(id(holder))
        return found.copy if found else None

    def take_changes(self) -> list[Change]:
        changes = []
        for home, holder, live, copy, is_namespace in self._copies.values():
            # Equality is fast, since it skips identical values. Others may refuse to be compared.
            with contextlib.suppress(Exception):
                if live == copy:
                    continue
            if type(holder) in (list, set):
                changes.append(Change(home, holder, None, copy.copy(), live.copy(), False))
            else:
                changes += _entries(home, holder, copy, is_namespace)
            copy.clear()
            copy.extend(live) if type(copy) is list else copy.update(live)
        return changes


def _entries(home: str, holder: Any, copy: dict[Any, Any], is_namespace: bool) -> Iterable[Change]:
    live = contents(holder).copy()
    for key in copy | live:
        old, new = copy.get(key, ABSENT), live.get(key, ABSENT)
        if is_same(old, new) or (is_namespace and key in _BOOKKEEPING):
            continue
        if not is_standard(home) or callable(old) or home == "builtins":
            yield Change(home, holder, key, old, new, is_namespace)
