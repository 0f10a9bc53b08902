"""Tells, in microseconds per member, that nothing which a snapshot read has changed."""

import ctypes
import gc
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

_MISSING = itertools.repeat(object())
_TRAITS = operator.attrgetter(
    "shape", "dtype", "requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks"
)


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
    ) -> None:
        """Of the tensors in `memory` only the address is watched."""
        self._containers = tuple({id(c): c for c in containers}.values())
        distinct = {(id(mapping), name): mapping for mapping, name in entries}
        self._mappings, self._names = list(distinct.values()), [name for _, name in distinct]
        self._tensors = tensors
        self._placed = [*tensors, *memory]
        self._held = self._contents()  # so that no address is used again
        self._state = self._read(self._held)

    def _contents(self) -> tuple[Any, ...]:
        contents = gc.get_referents(*self._containers)
        contents += map(dict.get, self._mappings, self._names, _MISSING)
        return tuple(contents)

    def _read(self, contents: tuple[Any, ...]) -> tuple[Any, ...]:
        return (
            _identities(contents),
            list(map(Tensor.data_ptr, self._placed)),
            list(map(Tensor.stride, self._tensors)),
            list(map(_TRAITS, self._tensors)),
        )

    def holds(self) -> bool:
        return self._read(self._contents()) == self._state
