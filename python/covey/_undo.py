"""Puts Python state back. Each function returns the name of what had changed, or None."""

import functools
import random
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor


def state_accessors(source: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if isinstance(source, random.Random):
        return source.getstate, source.setstate
    if isinstance(source, np.random.Generator):
        bits = source.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    return source.get_state, source.set_state


def state_token(state: Any) -> Any:
    if isinstance(state, Tensor | np.ndarray):
        return np.asarray(state).tobytes()
    if isinstance(state, Mapping):
        return tuple(map(state_token, state.values()))
    if isinstance(state, tuple) and set(map(type, state)) != {int}:
        return tuple(map(state_token, state))
    return state


_MISSING = object()


def entries(mapping: Any, before: dict[Any, Any], names: Any) -> str | None:
    changed = [
        name
        for name in ({**before, **mapping} if names is None else names)
        if mapping.get(name, _MISSING) is not before.get(name, _MISSING)
    ]
    for name in changed:
        if name in before:
            mapping[name] = before[name]
        else:
            del mapping[name]
    return f"`{changed[0]}`" if changed else None


def class_attributes(kind: type, before: dict[str, Any]) -> str | None:
    changed = [
        name for name, value in vars(kind).items() if before.get(name, _MISSING) is not value
    ]
    for name in changed:
        if name in before:
            setattr(kind, name, before[name])
        else:
            delattr(kind, name)
    return f"`{kind.__name__}.{changed[0]}`" if changed else None


def slot(owner: Any, name: str, before: Any) -> str | None:
    if getattr(owner, name, None) is before:
        return None
    setattr(owner, name, before)
    return f"`{name}`"


def cell(name: str, cell: types.CellType, before: Any) -> str | None:
    return slot(cell, "cell_contents", before) and f"`{name}`"


def collection(values: Any, before: list[Any]) -> str | None:
    if list(map(id, values)) == list(map(id, before)):
        return None
    values.clear()
    (values.update if isinstance(values, set) else values.extend)(before)
    return f"a {type(values).__name__}"


def array(values: Any, before: Any) -> str | None:
    if values.tobytes() == before.tobytes():
        return None
    values[...] = before
    return "an array"


def generator(get: Callable[[], Any], put: Callable[[Any], Any], before: Any) -> str | None:
    if state_token(get()) == state_token(before):
        return None
    put(before)
    return "the state of a random generator"
