"""Which batches of an epoch a member takes next."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from covey._data.blocks import Streak


class Reader(Iterator[Any]):
    """One epoch of an iterable. It may last for several calls, and reads only what they take."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = iter(batches)
        self._next: list[Any] = []
        self.count, self.has_ended, self.streak = 0, False, Streak()

    def peek(self) -> list[Any]:
        """The next batch, if there is one."""
        if not (self._next or self.has_ended):
            self._next += itertools.islice(self._batches, 1)
            self.has_ended = not self._next
        return self._next

    def __next__(self) -> Any:
        if not self.peek():
            raise StopIteration
        self.count += 1
        return self._next.pop()


@dataclass(eq=False)
class Cursor:
    """By default it stands for a whole epoch. A source says in it how far the reading got."""

    start: int = 0
    limit: int | None = None  # the most batches to take
    epochs: int = 1  # so many whole ones at once, if the source `repeats`
    data: str = ""  # in which `start` counts, as a `Position` has it
    has_ended: bool = False  # whether the epoch has
    kept: Any = None  # for the rest of the epoch: a reader, or all rows of a Dataset

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.limit is None

    def within(self, batches: int) -> range:
        """The batches to take, from an epoch of so many."""
        self.stop(self.limit is None or self.start + self.limit >= batches)
        return range(batches)[self.start :][: self.limit]

    def stop(self, has_ended: bool) -> None:
        self.has_ended = has_ended
        if has_ended:
            self.kept = None
