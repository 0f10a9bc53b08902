"""Lends blocks of data to the C library."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from covey import _gpus as gpus
from covey._data import Block
from covey._library import Column, Dtype, Feed, Shape, array
from covey._rounds import Round, in_parts

_DTYPES = {
    torch.float32: Dtype.FLOAT32,
    torch.float64: Dtype.FLOAT64,
    torch.int64: Dtype.INT64,
    torch.int32: Dtype.INT32,
    torch.uint8: Dtype.UINT8,
    torch.bool: Dtype.UINT8,
}

_SURELY_FITS = 1 << 20  # bytes
_SHARE_OF_A_CARD = 4  # the host's data may take one part in so many of its free memory
_versions = itertools.count(1)


def is_within_reach(tensor: Tensor, gpu: int | None) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and tensor.device.index == gpu)


def edition_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _span(column: Tensor) -> int:
    steps = zip(column.shape, column.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * column.element_size()


def _pointing_at(block: Block, tensors: Sequence[Tensor], versions: Sequence[int]) -> Feed:
    first = block.first + block.start * block.batch_size
    if block.rows is None and block.order is None:  # their batches may differ in length
        sizes = [shape[0] if shape else 1 for shape in block.shapes]
        tensors = [t[block.first + block.start * n :] for t, n in zip(tensors, sizes, strict=True)]
        first = 0
    columns = [
        Column(
            t.data_ptr(),
            _DTYPES[t.dtype],
            Shape.of(t.shape),
            array(ctypes.c_int64, t.stride()),
            version,
        )
        for t, version in zip(tensors, versions, strict=True)
    ]
    feed = Feed(array(Column, columns), len(columns), first=first)
    feed.held = block, tensors
    if block.rows is not None:
        feed.rows, feed.row_count = block.rows.data_ptr(), len(block.rows)
    if block.order is not None:
        feed.shuffle, (feed.seed, feed.epoch) = True, block.order
    return feed


def gathered_feed(block: Block) -> Feed:
    """Of a copy of only the rows that the block reads."""
    leaves = [block.leaves(n, 0, block.steps).cpu().contiguous() for n in range(len(block.columns))]
    columns = [leaf.flatten(0, 1) if leaf.dim() > 1 else leaf for leaf in leaves]
    copy = Block(block.structure, columns, block.shapes, block.steps)
    return _pointing_at(copy, columns, [0] * len(columns))


class Feeds:
    """Those of one call. A GPU keeps its copy of a column for as long as the version stays."""

    def __init__(self) -> None:
        self._lent: Any = WeakIdKeyDictionary()
        self._rooms: dict[int, int] = {}

    def forget_copies(self) -> None:
        self._lent.clear()

    def _room(self, gpu: int) -> int:
        if gpu not in self._rooms:
            self._rooms[gpu] = gpus.free_bytes(gpu) // _SHARE_OF_A_CARD
        return self._rooms[gpu]

    def _is_too_large(self, block: Block, gpu: int | None) -> bool:
        if gpu is None:
            return False
        size = sum(_span(c) for c in block.columns if c.is_cpu or not is_within_reach(c, gpu))
        return size > _SURELY_FITS and size > self._room(gpu)

    def _lend(self, column: Tensor, gpu: int | None, is_fixed: bool) -> tuple[Tensor, int]:
        is_reached = is_within_reach(column, gpu)
        if not is_fixed or (is_reached and gpu is None):
            return column if is_reached else column.cpu(), 0
        edition, version, copy = self._lent.get(column, (None, 0, None))
        if edition != edition_of(column):
            version, copy = next(_versions), None
        if copy is None and not is_reached:
            copy = column.cpu()
        self._lent[column] = edition_of(column), version, copy
        return column if is_reached else copy, version

    def of(self, block: Block, gpu: int | None) -> Feed:
        if self._is_too_large(block, gpu):
            return gathered_feed(block)
        lent = [self._lend(column, gpu, block.is_fixed) for column in block.columns]
        return _pointing_at(block, [tensor for tensor, _ in lent], [version for _, version in lent])

    def in_fitting_parts(self, work: Round, places: Sequence[int | None]) -> list[Round]:
        """Data that is too large for its GPU goes there some batches at a time."""
        pairs = {(block, gpu) for (_, block), gpu in zip(work, places, strict=True)}
        large = [(b, gpu) for b, gpu in pairs if gpu is not None and self._is_too_large(b, gpu)]
        if not large:
            return [work]
        step_bytes = sum(
            block.batch_size * c[0].nbytes for block, _ in large for c in block.columns
        )
        return in_parts(work, max(1, min(self._room(gpu) for _, gpu in large) // step_bytes))
