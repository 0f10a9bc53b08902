"""The data of one call, as rounds of blocks in the precision that each member needs."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from covey._base.each import holds_each, spread, spread_numbers, spread_within
from covey._data.batches import Arrays, block_of, column_of
from covey._data.consumers import DataSource
from covey._data.rounds import Round, Window
from covey._data.sources import (
    Batches,
    consumer_for,
    merged,
    open_source,
    whole_batch,
)
from covey._data.tables import Table
from covey._members.member import ForMetrics, Member, Purpose, name_members
from covey._members.structure import wrapped
from covey._trace.precision import Precision


def _identity(data: Any) -> Any:
    return tuple(map(id, data)) if type(data) is tuple else id(data)


def _runs(
    members: Sequence[Member], data: Any, batch_size: Any, shuffle: Any, drop_last: Any
) -> Iterator[tuple[tuple[Member, ...], tuple[Any, ...]]]:
    """Neighbouring members that are given the same, and what that is."""
    count = len(members) if holds_each((data, batch_size, shuffle, drop_last)) else 1
    given = zip(
        spread_within(data, count, "data"),
        spread_numbers(batch_size, count, "batch_size"),
        spread(shuffle, count, "shuffle"),
        spread(drop_last, count, "drop_last"),
        strict=True,
    )
    if count == 1:
        yield tuple(members), next(given)
        return
    pairs = zip(members, given, strict=True)
    for _, run in itertools.groupby(pairs, lambda pair: list(map(_identity, pair[1]))):
        own, arguments = zip(*run, strict=True)
        yield own, arguments[0]


class CallData:
    """The data of one call, for all of its members."""

    def __init__(
        self, sources: list[DataSource], precision: Precision, for_metrics: bool = False
    ) -> None:
        self.sources, self._precision, self._for_metrics = sources, precision, for_metrics
        self.rereads = any(source.rereads for source in sources)
        self.loaders = [source.data for source in sources if source.runs_code]  # the user's code

    @classmethod
    def of(
        cls,
        members: Sequence[Member],
        data: Any,
        batch_size: Any,
        shuffle: Any = None,
        drop_last: Any = False,
        *,
        purpose: Purpose = Purpose.TRAIN,
        lenient: bool = False,
        for_metrics: bool = False,
    ) -> "CallData":
        """If `lenient`, an iterable ignores the batch size instead of refusing it. For
        prediction, the data is `Inputs`."""
        opened: dict[Any, DataSource] = {}
        arrays = Arrays()
        for run, (own, size, *options) in _runs(members, data, batch_size, shuffle, drop_last):
            if (key := _identity(own)) not in opened:
                opened[key] = (Table if purpose is Purpose.PREDICT else open_source)(own, arrays)
            source = opened[key]
            size = None if lenient and type(source) is Batches else size
            consumer = consumer_for(run, source, own, size, *options)
            if purpose is Purpose.TRAIN:
                source.consumers += consumer.divided(run)
            else:
                source.consumers.append(consumer._replace(shuffle=False))
        for source in opened.values():
            if isinstance(source, Batches):
                source.require_batches()
        return cls(list(opened.values()), Precision(purpose), for_metrics)

    def _with(self, sources: list[DataSource]) -> "CallData":
        return CallData(sources, self._precision, self._for_metrics)

    def only_for(self, members: Container[Member]) -> "CallData":
        """It also parts the members that are no longer at one place."""
        narrowed = [
            source.only_for(
                [
                    part
                    for own in source.consumers
                    for part in own.divided(tuple(filter(members.__contains__, own.members)))
                ]
            )
            for source in self.sources
        ]
        return self._with([source for source in narrowed if source.consumers])

    def batch_sizes(self) -> dict[Member, int]:
        consumers = (own for source in self.sources for own in source.consumers)
        return {member: own.batch_size for own in consumers for member in own.members}

    def rebatched(self, sizes: Mapping[Member, int]) -> "CallData":
        return self._with(
            [
                source.only_for([part for own in source.consumers for part in own.rebatched(sizes)])
                for source in self.sources
            ]
        )

    def require_rebatching(self, largest: int) -> None:
        """Refuses data that PBT could not cut into batches of any size up to this."""
        for source in self.sources:
            if type(source) is Batches:
                raise source.error(
                    f"PBT cannot vary 'batch_size', since a {type(source.data).__name__} makes its "
                    "own batches; pass a Dataset, such as loader.dataset, or a tuple of tensors"
                )
            whole = (own._replace(batch_size=largest) for own in source.consumers if own.drops_last)
            if 0 in map(source.steps, whole):
                raise source.error(
                    f"PBT cannot vary 'batch_size' up to {largest}, since drop_last would then "
                    "leave no batch"
                )

    def in_place(self) -> "CallData":
        """The sources whose reading runs none of the user's code."""
        return self._with([source for source in self.sources if not source.rereads])

    def begin_epoch(self, interferes: Callable[[Any], bool]) -> None:
        for source in self.sources:
            source.prefetch.reads_ahead, source.prefetch.interferes = False, interferes

    def allow_reading_ahead(self, is_free: Callable[[Any], bool]) -> None:
        for source in self.sources:
            if source.runs_code:
                source.prefetch.reads_ahead = is_free(source.data)

    def reads_ahead(self) -> bool:
        return all(source.prefetch.reads_ahead for source in self.sources if source.runs_code)

    def has_paused(self) -> bool:
        return any(source.prefetch.has_paused for source in self.sources)

    @contextlib.contextmanager
    def while_training(self) -> Iterator[None]:
        """Within it, reading runs none of the members' code."""
        self._precision.may_run = False
        try:
            yield
        finally:
            self._precision.may_run = True

    def outline(self) -> list[str]:
        return [source.outline() for source in self.sources]

    def require_rereading(self, purpose: str) -> None:
        for source in self.sources:
            if source.is_spent_after_one_epoch():
                raise source.error(
                    f"an iterator gives its batches once, not for {purpose}; "
                    "pass a list or a DataLoader"
                )

    def epoch(self) -> Iterator[Window]:
        for window in merged([source.epoch() for source in self.sources]):
            rounds = map(_for_metrics, window) if self._for_metrics else window
            yield [self._precision.settled(work) for work in rounds]


def one_round(
    members: Sequence[Member], batch: tuple[Any, ...], purpose: Purpose, full_size: int = 0
) -> Round:
    """The work of one `step` or `apply`. Members that are given the same batch share its block."""
    name = "batch" if purpose is Purpose.TRAIN else "an argument"
    batches = spread_within(batch, len(members), name)
    groups: dict[tuple[int, ...], tuple[Any, list[Member]]] = {}
    for member, own in zip(members, batches, strict=True):
        groups.setdefault(tuple(map(id, own)), (own, []))[1].append(member)
    # One copy of a tensor that is in several batches, so that what follows from it is shared.
    blocks, copied = {}, functools.cache(column_of) if len(groups) > 1 else column_of
    for own, group in groups.values():
        if (block := block_of(whole_batch(own), group, copied)) is None:
            raise ValueError(f"{name_members(group)}: a batch has no rows")
        block = replace(block, full_size=full_size) if full_size else block
        blocks.update(dict.fromkeys(group, block))
    return Precision(purpose).settled([(member, blocks[member]) for member in members])


def _for_metrics(work: Round) -> Round:
    """Marks the batches as wanted for metrics, which gives them their own signature and trace."""
    blocks = {block: None for _, block in work}
    marked = {b: replace(b, structure=wrapped(b.structure, ForMetrics)) for b in blocks}
    return [(member, marked[block]) for member, block in work]
