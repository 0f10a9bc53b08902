"""Tells, in microseconds per member, that nothing which a snapshot read has changed."""

import ctypes
import gc
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from covey._whereabouts import Whereabouts

_MISSING = itertools.repeat(object())
_BOUNDARY = (object(),)  # or an item that moved from one list to the next would look the same
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def _identities(objects: tuple[Any, ...]) -> bytes:
    """Their addresses, read as CPython's tuple holds them. Comparing tuples would call `==`."""
    return ctypes.string_at(id(objects) + tuple.__basicsize__, tuple.__itemsize__ * len(objects))


class Vigil:
    """Watches what containers hold, some entries of dicts, and tensors but for their values."""

    def __init__(
        self,
        containers: Sequence[Any],
        entries: Sequence[tuple[Any, Any]] = (),
        tensors: Sequence[Tensor] = (),
        memory: Sequence[Tensor] = (),
        sized: Sequence[Any] = (),
    ) -> None:
        """Of those in `memory` only the whereabouts are watched, and of `sized` the lengths."""
        listed = {id(container): container for container in containers}.values()
        self._containers = tuple(part for container in listed for part in (container, _BOUNDARY))
        self._dicts = [container for container in listed if isinstance(container, dict)]
        distinct = {(id(mapping), name): mapping for mapping, name in entries}
        self._mappings, self._names = list(distinct.values()), [name for _, name in distinct]
        self._tensors, self._whereabouts = tensors, Whereabouts([*tensors, *memory])
        self._sized, self._lengths = sized, list(map(len, sized))
        self._held = self._contents()  # so that no object's address is used again
        self._identities = _identities(self._held)

    def _contents(self) -> tuple[Any, ...]:
        """No container is made per tensor, since thousands would wake the garbage collector."""
        contents = gc.get_referents(*self._containers)
        contents += itertools.chain.from_iterable(map(dict.keys, self._dicts))
        contents += map(dict.get, self._mappings, self._names, _MISSING)
        contents += map(_REQUIRES_GRAD, self._tensors)
        return tuple(contents)

    def holds(self) -> bool:
        return (
            _identities(self._contents()) == self._identities
            and list(map(len, self._sized)) == self._lengths
            and self._whereabouts.hold()
        )
