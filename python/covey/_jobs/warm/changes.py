"""What an import changes in the objects that were there before it, and how to take that back."""

import collections
import contextlib
import contextvars
import operator
import sys
import types
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from covey._jobs.identity import ATOMS
from covey._jobs.warm.contents import ABSENT, Fields, contents, is_standard, parts_of

_LEFT_OUT = ("__main__", "__mp_main__", "covey._jobs.")
# Python writes these by itself.
_BOOKKEEPING = {"__warningregistry__", "__slotnames__", "__annotations__", "__abstractmethods__"}


def steering_lists() -> tuple[list[Any], ...]:
    return sys.path, sys.meta_path, sys.path_hooks, vars(warnings)["filters"]


def is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in ATOMS and first == second)


def _is_equal(first: Any, second: Any) -> bool:
    with contextlib.suppress(Exception):
        return first is second or (type(first) is type(second) and (first == second) is True)
    return False


class Change(NamedTuple):
    """An entry or an attribute. For a list or a set, `old` and `new` are copies of it all."""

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
        if type(self.holder) in (list, set):
            return True
        present = contents(self.holder).get(self.key, ABSENT)
        return is_same(present, self.old) or _is_equal(present, self.new)

    def redo(self, holder: Any) -> None:
        if type(holder) is set:
            holder -= self.old - self.new
            holder |= self.new - self.old
        elif type(holder) is list:
            _merge(holder, self.old, self.new)
        else:
            _put(holder, self.key, self.new)

    def undo(self, holder: Any) -> None:
        self._replace(old=self.new, new=self.old).redo(holder)


def _put(holder: Any, key: Any, value: Any) -> None:
    if type(holder) is Fields:
        holder.put(key, value)
    elif not issubclass(type(holder), type):
        is_ordered = issubclass(type(holder), collections.OrderedDict)
        base: Any = collections.OrderedDict if is_ordered else dict
        if value is not ABSENT:
            base.__setitem__(holder, key, value)
        elif dict.__contains__(holder, key):
            base.__delitem__(holder, key)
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
    copy: Any
    is_namespace: bool


class Snapshot:
    """Shallow copies of every object that can change and that a package's modules lead to.

    The standard library's modules are never hidden, so its own state is left as it is. There, only
    these count: a function or a class that is replaced, what a package adds to a registry, and the
    lists that steer imports and warnings.
    """

    def __init__(self) -> None:
        self._copies: dict[int, _Copy] = {}
        self._holders: dict[int, tuple[Any, ...]] = {}  # each object that was seen, and its holders
        for each in (sys.modules, sys.path_importer_cache, *steering_lists()):
            self._holders[id(each)] = (each,)
        for holder in steering_lists():
            self._copies[id(holder)] = _Copy("", holder, holder.copy(), False)
        self.add(sys.modules.copy().items(), [("", v) for v in contextvars.copy_context().values()])

    def add(self, modules: Iterable[tuple[str, Any]], others: Iterable[tuple[str, Any]]) -> None:
        """Breadth first, so that an object's home is the module that is nearest to it."""
        level = [(name, [module]) for name, module in modules if not name.startswith(_LEFT_OUT)]
        level.sort(key=lambda each: not is_standard(each[0]))
        level = self._add_level(level, depth=0) + [(home, [value]) for home, value in others]
        depth = 1
        while level := self._add_level(level, depth):
            depth += 1

    def _add_level(self, level: list[tuple[str, Any]], depth: int) -> list[tuple[str, Any]]:
        seen, copies, below = self._holders, self._copies, []
        for home, values in level:
            found: list[Any] = []
            is_of_python = is_standard(home)
            for value in values:
                kind = type(value)
                if kind in ATOMS or id(value) in seen or (depth and kind is types.ModuleType):
                    continue
                if is_of_python and depth and not (kind is dict or issubclass(kind, type)):
                    seen[id(value)] = (value,)
                    continue
                holders, fixed = parts_of(value)
                if holders or fixed:
                    seen[id(value)] = (value, *holders)
                found += fixed
                for holder in holders:
                    if id(holder) not in copies:
                        copy = contents(holder).copy()
                        is_namespace = holder is not value or issubclass(kind, type)
                        copies[id(holder)] = _Copy(home, holder, copy, is_namespace)
                        if is_namespace or not is_of_python:
                            found += copy.values() if isinstance(copy, dict) else copy
            if found:
                below.append((home, found))
        return below

    def holders_in(self, value: Any) -> list[_Copy]:
        """The copies of an object's contents and attributes."""
        found = self._holders.get(id(value), ())[1:]
        return [self._copies[id(holder)] for holder in found]

    def copy_of(self, holder: Any) -> Any:
        """None if the snapshot does not have it."""
        found = self._copies.get(id(holder))
        return found.copy if found else None

    def take_changes(self) -> list[Change]:
        changes = []
        for home, holder, copy, is_namespace in self._copies.values():
            live = holder if type(holder) is dict else contents(holder)
            if type(holder) is list:
                if len(live) == len(copy) and all(map(operator.is_, live, copy)):
                    continue
            else:
                try:  # Equality is fast, since it skips identical values.
                    if live == copy:
                        continue
                except Exception:  # others may refuse to be compared
                    pass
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
        if not is_standard(home) or _counts_in_python(home, key, old, new, is_namespace):
            yield Change(home, holder, key, old, new, is_namespace)


def _counts_in_python(home: str, key: Any, old: Any, new: Any, is_namespace: bool) -> bool:
    if callable(old) or home == "builtins" or (home == "logging" and not is_namespace):
        return True  # the last is a level's name
    kinds = (each for each in (key, new) if isinstance(each, (type, types.FunctionType)))
    return any(not is_standard(str(each.__module__)) for each in kinds)
