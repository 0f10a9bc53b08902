"""The members that read one source of data, and what all kinds of source have in common."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from covey._data.cursors import Cursor
from covey._data.rounds import Window
from covey._members.member import Member, name_members

_Source = TypeVar("_Source", bound="DataSource")

_PLACE_NAMES = ("batches", "data", "abandoned", "every", "row_steps")
_PLACE = operator.attrgetter("epochs", *(f"position.{name}" for name in _PLACE_NAMES))
_SEED = operator.attrgetter("seed")


class Consumer(NamedTuple):
    """Neighbouring members that take the same batches, so that reading costs once for them all."""

    members: tuple[Member, ...]
    batch_size: int
    shuffle: bool
    drops_last: bool
    cursor: Cursor

    @property
    def member(self) -> Member:
        """The first, which stands for all."""
        return self.members[0]

    def divided(self, members: tuple[Member, ...]) -> list["Consumer"]:
        """Those of its members, in runs that are at one place in their training."""
        places = list(map(_PLACE, members))
        if self.shuffle:
            places = list(zip(places, map(_SEED, members), strict=True))
        if members == self.members and places.count(places[0]) == len(places):
            return [self]
        runs = itertools.groupby(zip(places, members, strict=True), operator.itemgetter(0))
        return [
            self._replace(members=tuple(member for _, member in run), cursor=copy.copy(self.cursor))
            for _, run in runs
        ]

    def rebatched(self, sizes: Mapping[Member, int]) -> list["Consumer"]:
        """Its members, in runs that have one of these batch sizes."""
        return [
            self._replace(members=tuple(run), batch_size=size, cursor=copy.copy(self.cursor))
            for size, run in itertools.groupby(self.members, sizes.__getitem__)
        ]

    @property
    def order(self) -> tuple[int, int] | None:
        member = self.member
        return (member.seed, member.epochs + member.position.abandoned) if self.shuffle else None

    @property
    def cut(self) -> str:
        """How it makes batches of the rows."""
        return f"by {self.batch_size}{', shuffled' * self.shuffle}{', whole' * self.drops_last}"

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for those that take the same batches next."""
        cursor = self.cursor
        return self.batch_size, self.order, self.drops_last, cursor.start, cursor.limit

    def steps_for(self, rows: int) -> int:
        return rows // self.batch_size if self.drops_last else -(-rows // self.batch_size)


class Prefetch:
    """Whether a source may be read ahead of the steps, as the call finds out."""

    def __init__(self) -> None:
        self.reads_ahead = False  # of the members' steps, and while they train
        self.has_paused = False  # whether the latest reading could have gone on
        self.signatures: set[Any] = set()  # of the batches so far
        # Whether reading this data could see or change what a step does.
        self.interferes: Callable[[Any], bool] = lambda _: True


class DataSource:
    rereads = True  # whether each epoch may bring other batches
    runs_code = False  # whether reading runs the user's code
    data: Any = None

    def __init__(self) -> None:
        self.consumers: list[Consumer] = []
        self.prefetch = Prefetch()

    def members(self) -> Iterator[Member]:
        return itertools.chain.from_iterable(own.members for own in self.consumers)

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{name_members(self.members())}: {problem}")

    def steps(self, consumer: Consumer) -> int | None:
        """Those in an epoch."""
        raise NotImplementedError

    def epoch(self) -> Iterator[Window]:
        """As much of an epoch as the consumers' cursors say."""
        raise NotImplementedError

    def outline(self) -> str:
        """Tells most sets of data apart, in any process, without running the user's code."""
        raise NotImplementedError

    def repeats(self, consumer: Consumer) -> bool:
        """Whether one block can hold several epochs."""
        return False

    def is_indexed(self) -> bool:
        """Whether a batch can be read without those before it."""
        return True

    def is_spent_after_one_epoch(self) -> bool:
        return isinstance(self.data, Iterator)

    def _waiting(self) -> list[Consumer]:
        return [consumer for consumer in self.consumers if consumer.cursor.limit != 0]

    def only_for(self: _Source, consumers: list[Consumer]) -> _Source:
        narrowed = copy.copy(self)
        narrowed.consumers = consumers
        return narrowed

    def _next_steps(self, consumer: Consumer, rows: int) -> range:
        if rows and not consumer.steps_for(rows):
            raise ValueError(
                f"member {consumer.member.index}: drop_last leaves no batch, since the data has "
                f"{rows} rows and a batch has {consumer.batch_size}"
            )
        return consumer.cursor.within(consumer.steps_for(rows))
