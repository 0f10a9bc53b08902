"""Long lists of text, packed into two arrays that processes can share.

Python's own strings cannot be shared, since reading one writes its reference count. So an item is
made when it is read, and only items that cannot change are packed.
"""

import dis
import itertools
import operator
import pathlib
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from covey._base.torch_internals import register_pytree_as
from covey._jobs.identity import ATOMS

LONG, LARGE = 1000, 1 << 20  # a sequence is packed from this many items, or bytes of text
_PATHS = {pathlib.PosixPath, pathlib.PurePosixPath}
_TEXTS = {str, bytes, np.str_, *_PATHS}
_ADVICE = "a library reads a list from covey.share directly; give it list(...) of that"


def _is_constant(value: Any) -> bool:
    kind = type(value)
    return kind in ATOMS or kind in _TEXTS or (kind is tuple and all(map(_is_constant, value)))


def _texts_in(values: Any) -> Iterator[Any]:
    for value in values:
        if type(value) in _TEXTS:
            yield value
        elif type(value) is tuple:
            yield from _texts_in(value)


def is_worth_packing(value: Any) -> bool:
    if type(value) not in (list, tuple) or not all(map(_is_constant, value)):
        return False
    if len(value) >= LONG:
        return next(_texts_in(value), None) is not None
    return sum(len(text) for text in _texts_in(value) if type(text) not in _PATHS) >= LARGE


class Packed:
    """The items' pickles, one after another, and where each item's begins."""

    __slots__ = ("_bytes", "_starts", "arrays")

    def __init__(self, data: np.ndarray[Any, Any], starts: np.ndarray[Any, Any]) -> None:
        self.arrays = data, starts
        self._bytes, self._starts = data.data, starts.data

    @classmethod
    def of(cls, items: Sequence[Any]) -> "Packed":
        data, places = bytearray(), {}
        for item in items:
            if id(item) not in places:
                places[id(item)] = len(data)
                data += pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        starts = np.fromiter((places[id(item)] for item in items), np.int64, len(items))
        return cls(np.frombuffer(data, np.uint8), starts)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, self.arrays

    def __getitem__(self, index: int) -> Any:
        return pickle.loads(self._bytes[self._starts[index] :])


class _NotHere:
    """Fills the real list, so that C code which skips a subclass's methods fails, and says why."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<{_ADVICE}>"

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(_ADVICE)

    __bool__ = __eq__ = __gt__ = __hash__ = __iter__ = __len__ = __lt__ = __str__ = _refuse
    __getitem__ = __reduce_ex__ = _refuse


def _on_copy(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any) -> Any:
        plain = (plain_type(a)(a) if isinstance(a, SharedTexts) else a for a in (self, *arguments))
        return getattr(plain_type(self), name)(*plain)

    return method


def _unsharing(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if self.__class__ is not _ChangedList:  # a bound method may be kept, and called again
            list.__setitem__(self, slice(None), list(self))
            self.__class__ = _ChangedList
        return getattr(self, name)(*arguments, **keywords)

    return method


class SharedTexts:
    packed: Packed
    __len__: Callable[[], int]

    def __new__(cls, *items: Any) -> Any:
        """Code that rebuilds a container, by `type(old)(items)`, gets a plain one."""
        return _PLAIN_TYPES[cls](*items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self, list) and type(self) is not _SharedList:  # changed since it was bound
            return self[index]
        if isinstance(index, slice):
            return plain_type(self)(map(self.packed.__getitem__, range(len(self))[index]))
        name = plain_type(self).__name__
        if not hasattr(index, "__index__"):
            raise TypeError(
                f"{name} indices must be integers or slices, not {type(index).__name__}"
            )
        try:
            return self.packed[operator.index(index)]
        except IndexError:
            raise IndexError(f"{name} index out of range") from None

    def __iter__(self) -> Iterator[Any]:
        index = 0
        while index < len(self):  # the loop's body may change the list
            yield self.packed[index] if isinstance(self, SharedTexts) else self[index]
            index += 1

    def __reversed__(self) -> Iterator[Any]:
        return (self[index] for index in reversed(range(len(self))) if index < len(self))

    def __contains__(self, value: Any) -> bool:
        return value in iter(self)

    def count(self, value: Any) -> int:
        return operator.countOf(iter(self), value)

    def index(self, value: Any, start: int = 0, stop: int | None = None, /) -> int:
        for index in range(len(self))[start:stop]:
            if self[index] == value:
                return index
        raise ValueError(f"{value!r} is not in {plain_type(self).__name__}")

    def __radd__(self, other: Any) -> Any:
        # A plain list's `+=` comes here first, and must go on to extend that list in place.
        kind = plain_type(self)
        if kind is list and _is_in_place_addition():
            return NotImplemented
        return other + kind(self) if isinstance(other, kind) else NotImplemented

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """Only a job gets the shared memory. Any other pickle or copy is of a plain sequence."""
        return plain_type(self), (list(self),)

    __add__, __mul__, __rmul__ = map(_on_copy, ("__add__", "__mul__", "__rmul__"))
    __lt__, __le__, __gt__, __ge__ = map(_on_copy, ("__lt__", "__le__", "__gt__", "__ge__"))
    __eq__, __ne__, __repr__ = map(_on_copy, ("__eq__", "__ne__", "__repr__"))


def _is_in_place_addition() -> bool:
    frame = sys._getframe(2)
    step = next(s for s in dis.get_instructions(frame.f_code) if s.offset >= frame.f_lasti)
    return step.opname == "INPLACE_ADD" or step.argrepr == "+="


class _ChangedList(list[Any]):
    """What a shared list becomes in a process that changes it."""

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return list, (), None, iter(self)


class _SharedList(SharedTexts, _ChangedList):  # type: ignore[misc]
    copy = _on_copy("copy")
    append, extend, insert, remove = map(_unsharing, ("append", "extend", "insert", "remove"))
    pop, clear, sort, reverse = map(_unsharing, ("pop", "clear", "sort", "reverse"))
    __setitem__, __delitem__ = map(_unsharing, ("__setitem__", "__delitem__"))
    __iadd__, __imul__ = map(_unsharing, ("__iadd__", "__imul__"))


class _SharedTuple(SharedTexts, tuple[Any, ...]):  # type: ignore[misc]
    def __hash__(self) -> int:
        return hash(tuple(self))


_PLAIN_TYPES: dict[type, type] = {_SharedList: list, _ChangedList: list, _SharedTuple: tuple}
# PyTorch's tree_map goes by exact types, and would take the whole list for one item.
for _shared, _plain in _PLAIN_TYPES.items():
    register_pytree_as(_shared, _plain)


def plain_type(value: Any) -> Any:
    """The type that the value had before it was shared."""
    return _PLAIN_TYPES.get(type(value), type(value))


def unpacking(kind: type, packed: Packed) -> Any:
    """A list or a tuple of these items."""
    filling = itertools.repeat(_NotHere(), len(packed.arrays[1]))
    made: Any
    if kind is list:
        list.extend(made := list.__new__(_SharedList), filling)
    else:
        made = tuple.__new__(_SharedTuple, filling)
    made.packed = packed
    return made
