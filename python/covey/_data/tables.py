"""Data that is tensors, which are cut into blocks where they lie."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from covey._data.batches import Arrays, table_of
from covey._data.blocks import Block, size_to_pad_to
from covey._data.consumers import Consumer, DataSource
from covey._data.rounds import Round, Together, Window, side_by_side
from covey._members.structure import resized

_OUTLINED_ROWS = 64


class Table(DataSource):
    """Tensors, used in place."""

    rereads = False

    def __init__(self, data: Any, arrays: Arrays, rows: Tensor | None = None) -> None:
        super().__init__()
        self._structure, self._columns, self._unchosen, self.strays = table_of(data, arrays)
        self._rows = rows

    def _length(self) -> int:
        if self.strays:
            kinds = ", ".join(sorted({type(stray).__name__ for stray in self.strays}))
            raise self.error(f"expected tensors or arrays with a first axis of rows, not {kinds}")
        lengths = [column.shape[0] for column in self._columns]
        if len(set(lengths)) > 1:
            raise self.error(f"the data's tensors differ in length: {lengths} rows")
        length = max(lengths, default=0) if self._rows is None else len(self._rows)
        if length == 0:
            raise self.error("the data has no rows")
        return length

    def steps(self, consumer: Consumer) -> int:
        return consumer.steps_for(self._length())

    def repeats(self, consumer: Consumer) -> bool:
        full, left = divmod(self._length(), consumer.batch_size)
        return not self.rereads and (consumer.drops_last or not (full and left))

    def outline(self) -> str:
        length = self._length()
        rows = torch.arange(0, length, 1 + length // _OUTLINED_ROWS, device="cpu")
        rows = rows if self._rows is None else self._rows[rows]
        digest = hashlib.sha256(str(length).encode())
        for column in self._columns:
            digest.update(column[rows].cpu().double().numpy().tobytes())
        return digest.hexdigest()[:16]

    def _blocks(self, batch_size: int, order: tuple[int, int] | None, own: range) -> list[Block]:
        full, left = divmod(self._length(), batch_size)
        runs = (batch_size, len(own[: max(0, full - own.start)]), own.start)
        last = (left, int(full in own), full)
        return [
            Block(
                resized(self._structure, len(self._columns[0]), size),
                self._columns,
                [(size, *column.shape[1:]) for column in self._columns],
                steps,
                first=first * batch_size,
                rows=self._rows,
                order=order,
                is_fixed=not self.rereads,
                unchosen=self._unchosen,
                full_size=size_to_pad_to(size, batch_size, self._length()),
            )
            for size, steps, first in (runs, last)
            if size and steps
        ]

    def epoch(self) -> Iterator[Window]:
        blocks: dict[Any, list[Block]] = {}
        parts: list[list[Round]] = [[], []]  # the full batches, and then the smaller last ones
        rows = self._length()
        for consumer in self._waiting():
            steps, epochs = self._next_steps(consumer, rows), consumer.cursor.epochs
            if (key := (consumer.batch_size, consumer.order, steps, epochs)) not in blocks:
                blocks[key] = self._blocks(*key[:3])
                if epochs > 1:
                    (one,) = blocks[key]
                    blocks[key] = [replace(one, steps=one.steps * epochs, epoch_steps=one.steps)]
            for own, block in zip(parts, blocks[key], strict=False):
                own.append(Together(consumer.members, block))
        yield list(map(side_by_side, parts))


def tensor_backed(data: Any) -> tuple[tuple[Tensor, ...], Tensor | None] | None:
    """The tensors and the rows of them that a Dataset stands for, if it does no more than index."""
    for kind in (TensorDataset, Subset):
        methods = ("__getitem__", "__getitems__", "__len__")
        if isinstance(data, kind) and any(
            getattr(type(data), name, None) is not getattr(kind, name, None) for name in methods
        ):
            return None
    if isinstance(data, TensorDataset):
        return tuple(data.tensors), None
    inner = tensor_backed(data.dataset) if isinstance(data, Subset) else None
    if inner is None:
        return None
    tensors, rows = inner
    rows = torch.arange(len(tensors[0]), device="cpu") if rows is None else rows
    return tensors, rows[torch.as_tensor(data.indices, dtype=torch.int64, device="cpu")]
