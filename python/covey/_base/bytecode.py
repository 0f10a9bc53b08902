"""What can be known of Python code without running it: whose it is, and what it names."""

import contextlib
import dis
import functools
import inspect
import itertools
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


@functools.lru_cache(maxsize=4096)
def is_library(module_name: Any) -> bool:
    """Whether the module is Python's, PyTorch's or NumPy's own."""
    package = str(module_name).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in ("torch", "numpy")
    path = getattr(sys.modules.get(package), "__file__", None)  # a user's package may shadow one
    return path is None or path.startswith((_STANDARD_LIBRARY, sys.base_exec_prefix))


@functools.lru_cache(maxsize=4096)
def is_installed(module_name: str) -> bool:
    package = sys.modules.get(module_name.partition(".")[0])
    path = inspect.getattr_static(package, "__file__", None)
    is_ours = module_name.partition(".")[0] == "covey"  # even where it is installed for editing
    return is_ours or is_library(module_name) or (type(path) is str and path.startswith(_INSTALLED))


@functools.lru_cache(maxsize=1024)
def own_classes(kind: Any) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__ if not is_library(base.__module__))


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code itself, and then that of the functions and classes within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=1 << 16)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that a function or its inner ones name, on any path."""
    return frozenset(name for inner in code_objects(code) for name in inner.co_names)


@functools.lru_cache(maxsize=1 << 16)
def strings_in(code: types.CodeType) -> frozenset[str]:
    """The string constants that are short enough to be names, as in `getattr(module, "name")`."""
    constants = (each for inner in code_objects(code) for each in inner.co_consts)
    return frozenset(each for each in constants if type(each) is str and len(each) < 200)


def names_of(step: dis.Instruction) -> list[str]:
    """From Python 3.13, one instruction may load or store two variables."""
    values = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return [value for value in values if type(value) is str]


def _loads_and_others(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    for step in instructions(code):
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            yield from (("LOAD_FAST", name) for name in names_of(step))
        else:
            yield step.opname, step.argval


@functools.lru_cache(maxsize=1024)
def computes_from(code: types.CodeType, attribute: str) -> bool:
    """Whether it does arithmetic with the attribute, or with a variable that it stores there."""
    steps, names, operands = list(_loads_and_others(code)), {attribute}, set()
    for (first, name), (second, other), (third, last) in zip(
        steps, steps[1:], steps[2:], strict=False
    ):
        if (first, second, third, last) == ("LOAD_FAST", "LOAD_FAST", "STORE_ATTR", attribute):
            names.add(name)
        if third.startswith(("BINARY_", "UNARY_NEGATIVE")) and second.startswith("LOAD_"):
            operands.add(other if second in ("LOAD_FAST", "LOAD_ATTR") else None)
            operands.add(name if first in ("LOAD_FAST", "LOAD_ATTR") else None)
    return not names.isdisjoint(operands)


def captured(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents


def used_globals(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    names = {
        instruction.argval: None
        for code in code_objects(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    return ((name, function.__globals__[name]) for name in names if name in function.__globals__)


class NameUses(NamedTuple):
    """The names in a function's code, and those whose value it passes on whole."""

    names: frozenset[str]
    passed_on: frozenset[str]

    @classmethod
    def of(cls, function: types.FunctionType) -> "NameUses":
        passed_on = set()
        for code in code_objects(function.__code__):
            for step, following in itertools.pairwise(instructions(code)):
                is_load = step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR")
                if is_load and following.opname not in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                    passed_on.add(step.argval)
        return cls(names_in(function.__code__), frozenset(passed_on))

    def through(self, name: str) -> "NameUses | None":
        """None if a module of this name may be used in any way."""
        return None if name in self.passed_on or "__dict__" in self.names else self
