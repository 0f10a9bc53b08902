"""Finds, by name, the part of an object that cannot be pickled."""

import contextlib
import dis
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def captured(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # of a variable that has no value yet
            yield name, cell.cell_contents


def used_globals(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    names = {
        instruction.argval: None
        for code in code_objects(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    return ((name, function.__globals__[name]) for name in names if name in function.__globals__)


def _parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        for name, inner in (*captured(value), *used_globals(value)):
            yield f"{value.__name__}'s {name}", inner
        yield f"{value.__name__}'s defaults", value.__defaults__
        yield f"{value.__name__}'s defaults", value.__kwdefaults__
    elif isinstance(value, types.MethodType):
        yield f"{path}'s self", value.__self__
    elif isinstance(value, functools.partial):
        yield from (
            (f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords")
        )
    elif isinstance(value, dict):
        yield from ((f"{path}[{key!r}]", inner) for key, inner in value.items())
    elif isinstance(value, (list, tuple)):
        yield from ((f"{path}[{index}]", inner) for index, inner in enumerate(value))
    elif hasattr(value, "__dict__"):
        for name, inner in vars(value).items():
            if not isinstance(inner, (types.GetSetDescriptorType, types.MemberDescriptorType)) and (
                name != "_abc_impl"
            ):
                yield f"{path}.{name}", inner
        yield type(value).__name__, type(value)


def explain(value: Any, path: str, dump: Callable[[Any], object]) -> str:
    seen = {id(value)}

    def failure(part: Any) -> Exception | None:
        try:
            dump(part)
        except Exception as error:
            return error
        return None

    def descend() -> tuple[str, Any] | None:
        for name, inner in _parts(value, path):
            if id(inner) not in seen and failure(inner):
                seen.add(id(inner))
                return name, inner
        return None

    while not isinstance(failure(value), RecursionError) and (deeper := descend()):
        path, value = deeper
        if isinstance(value, types.FunctionType) and hasattr(value, "_torchdynamo_orig_callable"):
            return (
                f"{path} is compiled; call torch.compile in the job, or in a module that it imports"
            )
    return f"{path}, a {type(value).__qualname__}, cannot be pickled ({failure(value)})"
