"""Blocks: runs of batches of one shape, as all engines take them."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey._base.libcovey import check, lib
from covey._members.structure import (
    Layout,
    Parts,
    copy_value,
    flat_layout,
    is_dense,
    is_flat,
    rebuild,
)


def from_array(value: Any) -> Tensor | None:
    """Without a copy where it can. None for an array of text or objects.

    NumPy's integers are rarely chosen, so they become the int64 that losses take.
    """
    values = np.asarray(value)
    if values.dtype.kind not in "biufc":
        return None
    dtype = values.dtype.newbyteorder("=")
    is_too_large = dtype == np.uint64 and values.size and values.max() >= 2**63
    if dtype.kind in "iu" and dtype != np.uint8 and not is_too_large:
        dtype = np.dtype(np.int64)
    misaligned = any(s < 0 or s % values.itemsize for s in values.strides)
    if dtype != values.dtype or misaligned or not values.flags.aligned:
        values = values.astype(dtype, order="C")
    if values.flags.writeable:
        return torch.from_numpy(values)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nor written
        return torch.from_numpy(values)


def own_tensor(tensor: Tensor, device: torch.device | None) -> Tensor:
    if not is_dense(tensor):
        return tensor.to(device, copy=True)
    if device is None:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)


def _own_leaf(tensor: Tensor, device: torch.device | None) -> Tensor:
    if not (tensor.requires_grad and tensor.is_leaf):
        return own_tensor(tensor, device)
    return own_tensor(tensor.detach(), device).requires_grad_()


def copy_batch(batch: Any, device: torch.device | None) -> Any:
    """A member gets its own, since a model may change its input in place."""
    if flat_layout(batch):
        return type(batch)([own_tensor(tensor, device) for tensor in batch])
    parts = Parts(batch)
    tensors = [_own_leaf(tensor, device) for tensor in parts.tensors]
    return rebuild(parts.layout, tensors, [copy_value(value) for value in parts.values])


def shuffled(first: int, count: int, rows: int, seed: int, epoch: int) -> Tensor:
    order = torch.empty(count, dtype=torch.int64, device="cpu")
    check(lib.covey_shuffle(order.data_ptr(), first, count, rows, seed, epoch))
    return order


def size_to_pad_to(size: int, full_size: int, rows: int) -> int:
    """Padding spares a short last batch its compile, but must add little to the epoch's work."""
    is_short = size == rows % full_size and rows > full_size
    return full_size if is_short and 4 * (full_size - size) <= rows else 0


class Streak:
    """Finds the short batch among those of a source that does not tell its batch size."""

    __slots__ = ("_count", "_rows")

    def __init__(self, size: int = 0, count: int = 0) -> None:
        """So many batches of that size have just gone by."""
        self._rows, self._count = size, count

    def add(self, size: int) -> int:
        """Notes the next batch, and gives the size to pad it to, or 0."""
        full_size, count = self._rows, self._count
        if size == full_size:
            self._count += 1
            return 0
        self._rows, self._count = size, 1
        # Where each batch has another size, none is a full one.
        is_short = count > 1 and 0 < size < full_size
        return size_to_pad_to(size, full_size, count * full_size + size) if is_short else 0


class Signature:
    """A kind of batch. There is one object for each, since it is looked up for every member."""

    __slots__ = ("__weakref__", "digest")

    def __init__(self, digest: int) -> None:
        self.digest = digest  # which outlasts the object


_signatures = weakref.WeakValueDictionary[tuple[Any, ...], Signature]()


@dataclass(eq=False, slots=True)
class Block:
    """Consecutive batches of one shape. A block never changes once it is made."""

    structure: Layout  # how the columns and values nest to make a batch
    columns: list[Tensor]  # of rows, which the steps read in turn
    shapes: list[tuple[int, ...]]  # of each column's tensor in one batch
    steps: int
    start: int = 0  # steps already taken from these columns
    first: int = 0  # the position of step 0's first row
    rows: Tensor | None = None  # the rows to read, if not all
    order: tuple[int, int] | None = None  # the seed and epoch of a shuffle
    epoch_steps: int = 0  # if it goes through the rows several times: after how many steps
    is_fixed: bool = False  # whether the columns are the user's own tensors, the same each epoch
    values: Sequence[Sequence[Any]] = ()  # for each step, its numbers, text and other leaves
    unchosen: tuple[int, ...] = ()  # the columns that are float64 only because NumPy's default is
    inputs: int = 0  # how many columns, at the end, one trace has computed from the values
    full_size: int = 0  # for an epoch's short last batch: the size to which a GPU pads it

    fed: dict[Any, "Block"] = field(default_factory=dict, init=False)  # by `Uses.fed`
    _signature: Signature | None = field(default=None, init=False)

    def describe(self) -> str:
        shapes = ", ".join(
            f"{str(column.dtype).removeprefix('torch.')}{list(shape)}"
            for column, shape in zip(self.columns, self.shapes, strict=True)
        )
        lengths = {shape[0] for shape in self.shapes if shape}
        return f"a batch of {shapes}{', which differ in length' if len(lengths) > 1 else ''}"

    @property
    def width(self) -> int:
        """How many columns the batch itself has."""
        return len(self.columns) - self.inputs

    @property
    def signature(self) -> Signature:
        """Equal for batches that one trace serves, if `Uses.misfit` agrees."""
        if self._signature is None:
            width = self.width
            kinds = [(column.dtype, column.device) for column in self.columns[:width]]
            others = map(type, self.values[0]) if self.values else ()
            parts = (self.structure, self.full_size, *self.shapes[:width], *kinds, *others)
            self._signature = _signatures.setdefault(parts, Signature(hash(parts)))
        return self._signature

    @property
    def batch_size(self) -> int:
        for shape in self.shapes:
            if shape:
                return shape[0]
        sparse = (v for v in self.values_of(0) if isinstance(v, Tensor) and v.dim())
        return next((tensor.size(0) for tensor in sparse), 1)

    @property
    def nbytes(self) -> int:
        """The size of its columns, and of the arrays and tensors among its values."""
        values = [value for own in self.values for value in own]
        arrays = [value for value in values if isinstance(value, np.ndarray)]
        others = [value for value in values if isinstance(value, Tensor)]
        dense = sum(column.nbytes for column in self.columns) + sum(a.nbytes for a in arrays)
        return int(dense + sum(tensor.numel() * tensor.element_size() for tensor in others))

    def part(self, start: int, steps: int) -> "Block":
        return replace(self, start=self.start + start, steps=min(steps, self.steps - start))

    def repeating(self, steps: int) -> "Block":
        """One whose every step has this one's first batch."""
        batches = (torch.cat([self.leaves(n, 0, 1)] * steps) for n in range(len(self.columns)))
        columns = [own.flatten(0, 1) if own.dim() > 1 else own for own in batches]
        values = [self.values_of(0)] * steps if self.values else ()
        plain = Block(self.structure, columns, self.shapes, steps, values=values)
        return replace(plain, inputs=self.inputs, full_size=self.full_size)

    def selection(self, column: int, start: int, steps: int) -> slice | Tensor:
        """The rows of a column that some steps read."""
        shape = self.shapes[column]
        size = shape[0] if shape else 1
        first, count = self.first + (self.start + start) * size, steps * size
        where: slice | Tensor = slice(first, first + count)
        if self.epoch_steps:
            where = self._through_epochs(first, count)
        elif self.order is not None:
            where = shuffled(first, count, self._length(), *self.order)
        return where if self.rows is None else self.rows[where]

    def _length(self) -> int:
        return len(self.columns[0] if self.rows is None else self.rows)

    def _through_epochs(self, first: int, count: int) -> Tensor:
        used = self.epoch_steps * self.batch_size  # of an epoch's rows
        if self.order is None:
            return torch.arange(first, first + count, device="cpu") % used
        (seed, epoch), length = self.order, self._length()
        spanned = range(epoch + first // used, epoch + (first + count - 1) // used + 1)
        orders = torch.empty((len(spanned), used), dtype=torch.int64, device="cpu")
        for row, own in enumerate(spanned):
            check(lib.covey_shuffle(orders.data_ptr() + 8 * used * row, 0, used, length, seed, own))
        return orders.view(-1)[first % used :][:count]

    @property
    def is_in_order(self) -> bool:
        """Whether it reads its columns straight through. If not, all have the same rows."""
        return self.rows is None and self.order is None and not self.epoch_steps

    def leaves(self, column: int, start: int, steps: int) -> Tensor:
        """One column's tensors for some steps, as [steps, ...]."""
        leaves = self.columns[column][self.selection(column, start, steps)]
        return leaves.reshape(steps, *self.shapes[column])

    def tensors_of(self, step: int) -> list[Tensor]:
        """One batch's tensors, which may be views of the columns."""
        if not self.is_in_order:
            rows: Any = self.selection(0, step, 1)
            return [c.index_select(0, rows) if c.is_cpu else c[rows] for c in self.columns]
        tensors, step = [], self.start + step
        for column, shape in zip(self.columns[: self.width], self.shapes, strict=False):
            if not shape:
                tensors.append(column[step])
            elif column.shape == shape:
                tensors.append(column)
            else:
                first = self.first + step * shape[0]
                tensors.append(column[first : first + shape[0]])
        return tensors

    def copy_of(self, batch: Any) -> Any:
        """As `copy_batch`, but faster, for one of its batches that is already on its device."""
        if not is_flat(self.structure):
            return copy_batch(batch, None)
        return type(batch)([t.clone(memory_format=torch.contiguous_format) for t in batch])

    def values_of(self, step: int) -> Sequence[Any]:
        return self.values[self.start + step] if self.values else ()

    def batch(self, step: int, read: Callable[[int, int, int], Tensor] | None = None) -> Any:
        """One batch, nested as the user gave it. `read` stands in for `leaves`."""
        if read is None:
            tensors = self.tensors_of(step)
        else:
            tensors = [read(column, step, 1)[0] for column in range(self.width)]
        if not is_flat(self.structure):  # rebuilding may mark them as needing a gradient
            tensors = [tensor.detach() for tensor in tensors]
        return rebuild(self.structure, tensors, self.values_of(step))
