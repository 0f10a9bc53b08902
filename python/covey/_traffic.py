"""Batches on their way to cards, and results on their way back."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from covey._cards import Card
from covey._data import Block
from covey._feeds import Feeds, edition_of

_RESIDENT_SHARE = 0.25  # of a card's free memory; a larger tensor stays where it is
_SURELY_FITS = 64 << 20  # bytes
_IN_FLIGHT = 3  # deliveries per card. More would delay Ctrl-C, and fewer leave the card idle


class Traffic:
    """That of one call."""

    def __init__(self) -> None:
        self.feeds = Feeds()  # the native engine's
        # Each lasts as long as its column, which for a loader's is one stretch.
        self._copies: dict[Card, Any] = collections.defaultdict(WeakIdKeyDictionary)
        self._arrivals: dict[Card, collections.deque[Callable[[], None]]] = {}

    def forget_copies(self) -> None:
        """A write through NumPy or `.data` leaves no mark, so any code may have made one."""
        self._copies.clear()
        self.feeds.forget_copies()

    def _resident(self, card: Card, column: Tensor) -> Tensor:
        """The card's one copy of the column, or else the column."""
        if column.device == card.device:
            return column
        version, copy = self._copies[card].get(column, (None, None))
        if version != edition_of(column):
            size = column.nbytes
            fits = size <= _SURELY_FITS or size <= _RESIDENT_SHARE * card.free_bytes()
            copy = card.upload(column) if fits else None
            self._copies[card][column] = (edition_of(column), copy)
        return column if copy is None else copy

    def leaves(
        self, card: Card, blocks: Sequence[Block], column: int, start: int, steps: int
    ) -> Tensor:
        """[blocks, steps, ...] on the card, perhaps a view. The blocks share this column."""
        values = self._resident(card, blocks[0].columns[column])
        rows: Any = [block.selection(column, start, steps) for block in blocks]
        if len(rows) == 1 and isinstance(rows[0], slice):
            picked = values[rows[0]]
        else:
            rows = torch.cat(
                [
                    torch.arange(r.start, r.stop, device="cpu") if isinstance(r, slice) else r
                    for r in rows
                ]
            )
            is_here = values.device == card.device
            picked = values.index_select(
                0, card.upload(rows) if is_here else rows.to(values.device)
            )
        shape = blocks[0].shapes[column]
        assert shape is not None
        return card.upload(picked).reshape(len(blocks), steps, *shape)

    def batch(self, card: Card, block: Block, step: int) -> Any:
        return block.batch(step, lambda *which: self.leaves(card, [block], *which)[0])

    def deliver(self, card: Card, results: Any, take: Callable[[Any], None]) -> None:
        """Gives `take` the results on the CPU, in order, without making the card wait."""
        results, wait = pytree.tree_map_only(Tensor, card.download, results), card.mark()

        def arrive() -> None:
            wait()
            take(results)

        queue = self._arrivals.setdefault(card, collections.deque())
        queue.append(arrive)
        while len(queue) > (_IN_FLIGHT if card.is_asynchronous else 0):
            queue.popleft()()

    def drain(self) -> None:
        for queue in self._arrivals.values():
            while queue:
                queue.popleft()()
