"""Blocks: runs of batches of one shape, as all engines take them."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from covey._library import check, lib
from covey._recent import Key


def as_tensor(value: Any, float_dtype: torch.dtype) -> Any:
    """Arrays become tensors, without a copy where they can. Anything else is returned as it is.

    NumPy's dtypes are rarely chosen, so its float64 follows the models and its integers become
    the int64 that losses take. A tensor's dtype is taken at its word.
    """
    if isinstance(value, Tensor):
        return value.detach().resolve_neg() if value.requires_grad or value.is_neg() else value
    if not hasattr(value, "__array__"):
        return value
    values = np.asarray(value)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"an array of dtype {values.dtype} cannot become a tensor")
    dtype = values.dtype.newbyteorder("=")
    if dtype == np.float64 and float_dtype == torch.float32:
        dtype = np.dtype(np.float32)
    elif dtype.kind in "iu" and dtype != np.uint8:
        dtype = np.dtype(np.int64)
    misaligned = any(s < 0 or s % values.itemsize for s in values.strides)
    if dtype != values.dtype or misaligned or not values.flags.aligned:
        values = values.astype(dtype, order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nor written
        return torch.from_numpy(values)


def copy_batch(batch: Any, device: torch.device | None) -> Any:
    """A member gets its own, since a model may change its input in place."""
    return pytree.tree_map_only(
        Tensor, lambda t: t.to(device, copy=True, memory_format=torch.contiguous_format), batch
    )


def shuffled(first: int, count: int, rows: int, seed: int, epoch: int) -> Tensor:
    order = torch.empty(count, dtype=torch.int64, device="cpu")
    check(lib.covey_shuffle(order.data_ptr(), first, count, rows, seed, epoch))
    return order


@dataclass(frozen=True, eq=False)
class Block:
    structure: Any  # how the columns nest to make a batch
    # Tensors of rows, which the steps read in turn; for other leaves, a list with one per step.
    columns: list[Any]
    shapes: list[tuple[int, ...] | None]  # of each column's leaf in one batch
    steps: int
    start: int = 0  # steps already taken from these columns
    first: int = 0  # the position of step 0's first row
    rows: Tensor | None = None  # only these
    order: tuple[int, int] | None = None  # the seed and epoch of a shuffle
    is_fixed: bool = False  # whether the columns are the user's own tensors, the same each epoch

    @functools.cached_property
    def signature(self) -> Key:
        """Equal for batches that one trace serves."""
        kinds = [(c.dtype, c.device) if isinstance(c, Tensor) else None for c in self.columns]
        return Key(str(self.structure), *self.shapes, *kinds)

    @functools.cached_property
    def batch_size(self) -> int:
        return next((shape[0] for shape in self.shapes if shape), 1)

    def part(self, start: int, steps: int) -> "Block":
        return replace(self, start=self.start + start, steps=min(steps, self.steps - start))

    def selection(self, column: int, start: int, steps: int) -> slice | Tensor:
        """The rows of a column that some steps read."""
        shape = self.shapes[column]
        size = shape[0] if shape else 1
        first, count = self.first + (self.start + start) * size, steps * size
        where: slice | Tensor = slice(first, first + count)
        if self.order is not None:
            total = len(self.columns[column] if self.rows is None else self.rows)
            where = shuffled(first, count, total, *self.order)
        return where if self.rows is None else self.rows[where]

    def leaves(self, column: int, start: int, steps: int) -> Tensor:
        """One column's leaves for some steps, as [steps, ...]."""
        shape = self.shapes[column]
        assert shape is not None
        leaves: Tensor = self.columns[column][self.selection(column, start, steps)]
        return leaves.reshape(steps, *shape)

    def batch(self, step: int, read: Callable[[int, int, int], Tensor] | None = None) -> Any:
        """`read` stands in for `leaves`."""
        leaves = [
            self.columns[column][self.start + step]
            if shape is None
            else (read or self.leaves)(column, step, 1)[0]
            for column, shape in enumerate(self.shapes)
        ]
        return pytree.tree_unflatten(leaves, self.structure)
