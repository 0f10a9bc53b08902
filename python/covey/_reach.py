"""Whether code that runs ahead of the members could change what their steps will see."""

import bisect
import contextlib
import gc
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from covey._code import is_library
from covey._snapshot import Snapshot

_LONGEST = 10_000  # a longer list or dict is taken to hold data


class Reach(Snapshot):
    """All that an object's code can get at, the insides of its iterators included."""

    def _add_hidden(self, value: Any) -> None:
        if isinstance(value, types.GeneratorType):
            if value.gi_frame is not None:
                self._add_code(value.gi_code, value.gi_frame.f_globals, [])
                self._add(tuple(value.gi_frame.f_locals.values()))
        elif not isinstance(value, _BaseDataLoaderIter):
            self._add(tuple(gc.get_referents(value)))

    def _add_array(self, values: Any) -> None:
        """Its contents do not matter here, and may be the whole data set."""

    def _add_tensor(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)

    def _add_collection(self, values: Any) -> None:
        if len(values) <= _LONGEST:
            super()._add_collection(values)

    def _add_mapping(self, mapping: Any) -> None:
        if len(mapping) <= _LONGEST:
            super()._add_mapping(mapping)

    def _shares_memory(self, snapshots: Sequence[Snapshot]) -> bool:
        """As the entries of a state_dict do with its model, and their NumPy views."""
        starts = [start for start, _ in _extents(self.tensors)]
        starts += [value.ctypes.data for value in self.objects if isinstance(value, np.ndarray)]
        starts.sort()
        return any(
            bisect.bisect_left(starts, start) < bisect.bisect_left(starts, end)
            for snapshot in snapshots
            for start, end in _extents(snapshot.tensors)
        )

    def holds_a_module(self) -> bool:
        return any(isinstance(value, nn.Module) for value in self.objects)

    def may_change(self, snapshots: Sequence[Snapshot]) -> bool:
        if self.rebinds or self.optimizers or self.is_incomplete or self._shares_memory(snapshots):
            return True
        changeable = {id(value) for value in self.objects if _is_changeable(value)}
        return any(not changeable.isdisjoint(map(id, other.objects)) for other in snapshots)


class LoadingReach(Reach):
    """Also what is inside PyTorch's loaders and Datasets."""

    def _add_opaque(self, value: Any) -> None:
        if type(value).__module__.startswith("torch.utils.data"):
            self._add(getattr(value, "__dict__", None))

    def _add_hidden(self, value: Any) -> None:
        self._add_opaque(value)
        super()._add_hidden(value)


def _extents(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    for tensor in tensors:
        with contextlib.suppress(RuntimeError, ValueError):  # a sparse or lazy one has no storage
            storage = tensor.untyped_storage()
            yield storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _is_changeable(value: Any) -> bool:
    if isinstance(value, type):
        return not is_library(value.__module__)
    if isinstance(value, types.ModuleType):
        return not is_library(value.__name__)
    return not isinstance(value, types.FunctionType | types.BuiltinFunctionType)
