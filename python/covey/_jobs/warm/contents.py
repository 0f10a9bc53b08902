"""Looks into any object without running code of its class."""

import contextlib
import dis
import functools
import logging
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

from covey._jobs.identity import is_python_class

ABSENT = object()
_LARGEST_CONTAINER = 20_000
# The objects of Python's other modules, such as files, locks and types, hold no package's settings.
_OPEN_MODULES = ("argparse", "collections", "configparser", "types", "weakref", "_weakrefset")
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_CELL = {"cell_contents": vars(types.CellType)["cell_contents"]}
_REBINDS = dis.opmap["STORE_DEREF"]

# The parts of an object that can change, and the values that it holds for good.
Parts = tuple[Sequence[Any], Sequence[Any]]


def globals_of(module: Any) -> dict[str, Any]:
    """Any other way to its attributes would load a lazy module."""
    is_module = issubclass(type(module), types.ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def package_of(name: str) -> str:
    return name.partition(".")[0]


def is_standard(name: str) -> bool:
    return package_of(name) in sys.stdlib_module_names or name.startswith("_sysconfigdata")


class Fields:
    """An object's slots, or the value of a closure's variable."""

    __slots__ = ("_descriptors", "_owner")

    def __init__(self, owner: Any, descriptors: dict[str, Any]) -> None:
        self._owner, self._descriptors = owner, descriptors

    def read(self) -> dict[str, Any]:
        values = {}
        for name, descriptor in self._descriptors.items():
            try:  # noqa: SIM105, as there are many
                values[name] = descriptor.__get__(self._owner)
            except (AttributeError, ValueError):  # it has no value
                pass
        return values

    def put(self, name: str, value: Any) -> None:
        if value is not ABSENT:
            self._descriptors[name].__set__(self._owner, value)
        elif name in self.read():
            self._descriptors[name].__delete__(self._owner)


def contents(holder: Any) -> Any:
    """A holder is a dict of any kind, a list, a set, a class or `Fields`."""
    kind = type(holder)
    if kind is dict or kind is list or kind is set:
        return holder
    if kind is Fields:
        return holder.read()
    return vars(holder) if issubclass(kind, type) else dict(dict.items(holder))


def parts_of(value: Any) -> Parts:
    kind = type(value)
    if id(kind) not in _openers:  # by its id, since a class may refuse to be hashed
        _openers[id(kind)] = kind, _opener(kind)
    return _openers[id(kind)][1](value)


def _of_container(value: Any) -> Parts:
    return ((value,) if len(value) < _LARGEST_CONTAINER else ()), ()


def _of_function(function: types.FunctionType) -> Parts:
    """Its attributes, its defaults, and the variables of its closure that it can set."""
    holders: list[Any] = [function.__dict__] if function.__dict__ else []
    fixed = [*(function.__defaults__ or ())]
    if function.__closure__ and _REBINDS in function.__code__.co_code[::2]:
        fixed += function.__closure__
    else:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # the variable has no value yet
                fixed.append(cell.cell_contents)
    return holders, fixed


def _of_object(is_dict: bool, has_dict: bool, slots: dict[str, Any], value: Any) -> Parts:
    holders = [value] if is_dict and dict.__len__(value) < _LARGEST_CONTAINER else []
    if has_dict and type(attributes := object.__getattribute__(value, "__dict__")) is dict:
        holders.append(attributes)
    return ([*holders, Fields(value, slots)] if slots else holders), ()


_OPENERS: list[tuple[Any, Callable[[Any], Parts]]] = [
    (type, lambda kind: ((kind,) if is_python_class(kind) else (), ())),
    (types.FunctionType, _of_function),
    (types.CellType, lambda cell: ((Fields(cell, _CELL),), ())),
    (types.MethodType, lambda method: ((), (method.__self__,))),
    (types.ModuleType, lambda module: ((globals_of(module),), ())),
    (threading.local, lambda local: ((threading.local.__getattribute__(local, "__dict__"),), ())),
    (tuple, lambda items: ((), tuple.__getitem__(items, slice(_LARGEST_CONTAINER)))),
]
_openers: dict[int, tuple[type, Callable[[Any], Parts]]] = {}


def _opener(kind: type) -> Callable[[Any], Parts]:
    if kind is dict or kind is list or kind is set:
        return _of_container
    for base, opener in _OPENERS:
        if issubclass(kind, base):
            return opener
    home = str(vars(kind).get("__module__", "builtins"))
    is_open = not is_standard(home) or home in _OPEN_MODULES
    # loggers.py has the loggers.
    if issubclass(kind, logging.Logger):
        return lambda logger: ((), tuple(logger.handlers))
    if not (is_open or issubclass(kind, logging.Handler)):
        return lambda _: ((), ())
    bases = [vars(base) for base in kind.__mro__]
    slot = next((names["__dict__"] for names in bases if "__dict__" in names), None)
    slots = {
        name: descriptor
        for names in bases
        if "__slots__" in names
        for name, descriptor in names.items()
        if type(descriptor) is types.MemberDescriptorType
    }
    has_dict = isinstance(slot, _DESCRIPTORS)
    return functools.partial(_of_object, issubclass(kind, dict), has_dict, slots)
