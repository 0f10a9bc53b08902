"""Tells, in microseconds per member, that nothing which a snapshot read has changed."""

import collections
import ctypes
import gc
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from covey._words import Versions, Whereabouts

_MISSING = itertools.repeat(object())
_BOUNDARY = (object(),)  # or an item that moved from one list to the next would look the same
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def _identities(objects: tuple[Any, ...]) -> bytes:
    """Their addresses, read as CPython's tuple holds them. Comparing tuples would call `==`."""
    return ctypes.string_at(id(objects) + tuple.__basicsize__, tuple.__itemsize__ * len(objects))


class _Contents:
    """What containers hold, some entries of dicts, and the lengths of others."""

    def __init__(
        self, containers: Iterable[Any], entries: Iterable[tuple[Any, Any]], sized: Sequence[Any]
    ) -> None:
        listed = {id(container): container for container in containers}.values()
        self._containers = tuple(part for container in listed for part in (container, _BOUNDARY))
        self._dicts = [container for container in listed if isinstance(container, dict)]
        distinct = {(id(mapping), name): mapping for mapping, name in entries}
        self._mappings, self._names = list(distinct.values()), [name for _, name in distinct]
        self._sized, self._lengths = sized, list(map(len, sized))
        self.dicts = list({id(d): d for d in (*self._dicts, *self._mappings, *sized)}.values())
        self._held = self._read()  # so that no object's address is used again
        self._identities = _identities(self._held)

    def _read(self) -> tuple[Any, ...]:
        contents = gc.get_referents(*self._containers)
        contents += itertools.chain.from_iterable(map(dict.keys, self._dicts))
        contents += map(dict.get, self._mappings, self._names, _MISSING)
        return tuple(contents)

    def hold(self) -> bool:
        is_same = _identities(self._read()) == self._identities
        return is_same and list(map(len, self._sized)) == self._lengths


def _is_quiet(container: Any) -> bool:
    """A dict with no order of its own, other than a module's globals, which any loop writes."""
    return type(container) in (dict, collections.defaultdict) and "__builtins__" not in container


class Vigil:
    """Watches contents, and tensors but for their values."""

    def __init__(
        self,
        containers: Sequence[Any],
        entries: Sequence[tuple[Any, Any]] = (),
        tensors: Sequence[Tensor] = (),
        memory: Sequence[Tensor] = (),
        sized: Sequence[Any] = (),
    ) -> None:
        """Of those in `memory` only the whereabouts are watched, and of `sized` the lengths."""
        self._quiet, self._others = (
            _Contents(
                (container for container in containers if _is_quiet(container) == quiet),
                (entry for entry in entries if _is_quiet(entry[0]) == quiet),
                [mapping for mapping in sized if _is_quiet(mapping) == quiet],
            )
            for quiet in (True, False)
        )
        self._versions = Versions(self._quiet.dicts)
        self._tensors, self._whereabouts = tensors, Whereabouts([*tensors, *memory])
        self._trained = list(map(_REQUIRES_GRAD, tensors))

    def holds(self) -> bool:
        if not self._versions.hold():
            if not self._quiet.hold():
                return False
            self._versions.renew()
        return (
            self._others.hold()
            and self._whereabouts.hold()
            and list(map(_REQUIRES_GRAD, self._tensors)) == self._trained
        )
