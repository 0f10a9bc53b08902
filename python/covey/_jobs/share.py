"""Moves the arrays, tensors and lists of text within an object to shared memory."""

import collections
import contextlib
import ctypes
import functools
import itertools
import logging
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from covey._base.tensors import span_in_memory, span_of_array
from covey._base.text import escape_directions
from covey._jobs.identity import ATOMS
from covey._jobs.pickling import shared_memory, texts
from covey._jobs.pickling.mapped import Mappings

T = TypeVar("T")

# How the holder names a value, the value, and the way to replace it if there is one.
_Slot = tuple[Any, Any, Callable[[Any], None] | None]
_HOLD_NOTHING = (np.ndarray, torch.Tensor, type, types.ModuleType, ctypes.Array, texts.SharedTexts)
_MOST_NAMED, _SAMPLE = 5, 100


def share(obj: T) -> T:
    """Gives `obj` with its arrays, tensors and long lists of text in shared memory, which jobs read
    without a copy. It logs a warning that names any large part which it cannot share.

    It looks inside containers, objects such as Datasets, and closures, and changes them in place.
    Arrays, tuples and lists of text cannot be changed so; keep what it returns.
    """
    reached = _Reach(obj)
    mappings = Mappings()
    packed = {key: texts.Packed.of(value) for key, value in reached.texts.items()}
    values = (*reached.values.values(), *(a for each in packed.values() for a in each.arrays))
    movable = [(v, extent) for v in values if (extent := _movable_extent(v, mappings))]
    _warn_of_unshared(reached)
    if not movable:
        return obj
    moved = _SharedCopy([extent for _, extent in movable])
    new = {}
    for value, extent in movable:
        if isinstance(value, np.ndarray):
            new[id(value)] = moved.array(value)
        else:
            moved.repoint(value, extent)
    for key, each in packed.items():
        shared = texts.Packed(*(new[id(array)] for array in each.arrays))
        new[key] = texts.unpacking(type(reached.texts[key]), shared)
    for value in reached.values.values() if new else ():
        for _, inner, put in _slots(value):
            if put is not None and (replacement := _replaced(inner, new)) is not inner:
                put(replacement)
    result: T = _replaced(obj, new)
    return result


def _movable_extent(value: Any, mappings: Mappings) -> tuple[int, int] | None:
    if shared_memory.is_plain_array(value) and not mappings.of(value):
        low, high = span_of_array(value)
    elif shared_memory.is_dense_tensor(value) and value.is_cpu and value.is_leaf:
        if mappings.of(value.untyped_storage()):
            return None
        low, high = span_in_memory(value)
    else:
        return None
    return None if shared_memory.find_shared(low, high - low) else (low, high)


class _SharedCopy:
    """A copy of these ranges of memory, packed in one shared segment."""

    def __init__(self, extents: list[tuple[int, int]]) -> None:
        self._ranges = shared_memory.merged(extents)
        segment = shared_memory.Segment()
        self._places = [segment.append(low, high - low, False) for low, high in self._ranges]
        self._buffer = shared_memory.map_shared(segment, shared_memory.span_of(self._places))

    def _offset_of(self, address: int) -> int:
        index = shared_memory.position_in(self._ranges, address, address) or 0
        return self._places[index].offset + address - self._ranges[index][0]

    def array(self, old: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        offset = self._offset_of(old.ctypes.data)
        new: Any = np.ndarray(old.shape, old.dtype, self._buffer, offset, old.strides)
        new.flags.writeable = old.flags.writeable
        return new  # type: ignore[no-any-return]

    def repoint(self, tensor: torch.Tensor, extent: tuple[int, int]) -> None:
        low, high = extent
        storage = shared_memory.storage_in(self._buffer, self._offset_of(low), high - low)
        with torch.inference_mode(tensor.is_inference()):
            empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
            tensor.data = empty.set_(storage, 0, tensor.shape, tensor.stride())


class _Reach:
    """All that an object holds, by id. The lists of text are apart, and their items left out."""

    def __init__(self, start: Any) -> None:
        self.values: dict[int, Any] = {}
        self.texts: dict[int, Any] = {}
        self.holders: dict[int, tuple[Any, Any]] = {}  # each with its key for the value
        waiting = [start]
        for value in waiting:
            if texts.is_worth_packing(value):
                self.texts[id(value)] = value
                continue
            self.values[id(value)] = value
            for key, inner, _ in _slots(value):
                if id(inner) not in self.holders and inner is not start:
                    self.holders[id(inner)] = value, key if type(key) in ATOMS else ...
                    waiting.append(inner)

    def name(self, value: Any) -> str:
        if id(value) not in self.holders:
            return "obj"
        holder, key = self.holders[id(value)]
        above = self.holders.get(id(holder), (None, None))[1]
        if key == "__dict__":
            return self.name(holder)
        is_item = isinstance(holder, (dict, list, tuple, collections.deque)) and above != "__dict__"
        return self.name(holder) + (f"[{key!r}]" if is_item else f".{key}")


def _private_bytes(value: Any, reached: _Reach, depth: int = 0) -> int:
    """About how much of the value each job must copy. Only a long container's items count."""
    if id(value) in reached.texts or isinstance(value, (texts.SharedTexts, ctypes.Array)):
        return 0
    if isinstance(value, torch.Tensor):
        is_strided = value.layout == torch.strided
        return value.nbytes if is_strided and not (value.is_cpu or value.is_meta) else 0
    if isinstance(value, np.ndarray):
        return _bytes_of(value.flat, value.size, reached, depth) if value.dtype.hasobject else 0
    size = 0
    with contextlib.suppress(Exception):
        size = sys.getsizeof(value)
    if isinstance(value, dict) and (depth or len(value) >= texts.LONG):
        parts = itertools.chain.from_iterable(dict.items(value))
        return size + _bytes_of(parts, 2 * len(value), reached, depth)
    if isinstance(value, (list, tuple, set, frozenset)) and (depth or len(value) >= texts.LONG):
        return size + _bytes_of(value, len(value), reached, depth)
    if depth and type(attributes := getattr(value, "__dict__", None)) is dict:
        return size + _bytes_of(attributes.values(), len(attributes), reached, depth)
    return size


def _bytes_of(items: Iterable[Any], count: int, reached: _Reach, depth: int) -> int:
    first = itertools.islice(items, _SAMPLE if depth < 3 else 0)
    sample = {id(item): item for item in first}.values()
    size = sum(_private_bytes(item, reached, depth + 1) for item in sample)
    return size * count // max(min(count, _SAMPLE), 1)


def _warn_of_unshared(reached: _Reach) -> None:
    sizes = ((_private_bytes(value, reached), value) for value in reached.values.values())
    large = sorted((each for each in sizes if each[0] >= texts.LARGE), key=lambda each: -each[0])
    parts = [
        f"{reached.name(value)} ({type(value).__name__}, about {size / 1e6:,.0f} MB)"
        for size, value in large[:_MOST_NAMED]
    ]
    parts += [f"{len(large) - _MOST_NAMED} more"] if len(large) > _MOST_NAMED else []
    if parts:
        logging.getLogger("covey").warning(
            "covey: each job gets its own copy of what cannot be shared: %s. Arrays, tensors on "
            "the CPU, and lists of text or of tuples with text can be.",
            escape_directions(", ".join(parts)),
        )


def _slots(value: Any) -> Iterator[_Slot]:
    if isinstance(value, _HOLD_NOTHING):
        return
    if isinstance(value, dict):
        yield from _items(value, list(dict.items(value)), dict.__setitem__)
    elif isinstance(value, (list, collections.deque)):
        base = list if isinstance(value, list) else collections.deque
        yield from _items(value, list(enumerate(value)), base.__setitem__)
    elif isinstance(value, (tuple, set, frozenset)):
        yield from ((at, inner, None) for at, inner in enumerate(value) if _matters(inner))
    elif isinstance(value, types.FunctionType):
        yield from _attributes(value, ["__closure__", "__defaults__", "__kwdefaults__"])
    elif isinstance(value, types.CellType):
        yield from _attributes(value, ["cell_contents"])
    elif isinstance(value, types.MethodType):
        yield "__self__", value.__self__, None
    elif isinstance(value, functools.partial):
        yield from ((name, getattr(value, name), None) for name in ("func", "args", "keywords"))
    slots = [
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    yield from _attributes(value, ["__dict__", *slots])


def _matters(value: Any) -> bool:
    return type(value) not in ATOMS or (type(value) in (str, bytes) and len(value) >= texts.LARGE)


def _items(holder: Any, items: list[tuple[Any, Any]], put: Callable[..., None]) -> Iterator[_Slot]:
    for key, inner in items:
        if _matters(inner):
            yield key, inner, functools.partial(put, holder, key)


def _attributes(holder: Any, names: list[str]) -> Iterator[_Slot]:
    for name in names:
        try:
            inner = object.__getattribute__(holder, name)
        except (AttributeError, ValueError):
            continue
        yield from _items(holder, [(name, inner)], object.__setattr__)


def _replaced(value: Any, new: dict[int, Any]) -> Any:
    is_tuple = type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields"))
    if not is_tuple or id(value) in new:
        return new.get(id(value), value)
    inner = [_replaced(item, new) for item in value]
    if all(now is old for now, old in zip(inner, value, strict=True)):
        return value
    return tuple.__new__(type(value), inner)
