"""Opens the user's data, and reads a Dataset or an iterable once for all its members."""

import collections
import contextlib
import itertools
import numbers
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Subset

from covey._data.batches import Arrays, block_of, collated, is_array, joined
from covey._data.blocks import Block, Streak, shuffled
from covey._data.consumers import Consumer, DataSource
from covey._data.cursors import Cursor, Reader
from covey._data.fingerprints import fingerprint
from covey._data.rounds import Together, Window, side_by_side
from covey._data.tables import Table, tensor_backed
from covey._members.member import Member

DEFAULT_BATCH_SIZE = 32

# How far a Dataset or an iterable is read ahead of the members.
_AHEAD_BYTES = 32 << 20
_AHEAD_SECONDS = 0.2
_KEPT_SIGNATURES = 1024


class Batches(DataSource):
    """An iterable of batches."""

    def __init__(self, data: Any) -> None:
        super().__init__()
        self.data, self.runs_code = data, type(data) not in (list, tuple)

    def _length(self) -> int | None:
        try:
            return len(self.data)
        except TypeError:
            return None

    def steps(self, consumer: Consumer) -> int | None:
        return self._length()

    def is_indexed(self) -> bool:
        return False

    def outline(self) -> str:
        return f"{type(self.data).__name__} of {self._length()}"

    def require_batches(self) -> None:
        if not isinstance(self.data, list | tuple) or not self.data:
            return
        first = self.data[0]
        target = first[-1] if isinstance(first, tuple | list) and first else None
        is_row = isinstance(target, numbers.Number | str) or getattr(target, "ndim", None) == 0
        member = self.consumers[0].member
        is_row = is_row and member.step is None  # whose batch may end in a number
        if member.forward is None and (is_array(first) or is_row):
            raise self.error(
                "a list is taken as batches, and this one holds tensors or single rows; pass "
                "a tuple of tensors or arrays such as (x, y), or a Dataset"
            )

    def epoch(self) -> Iterator[Window]:
        return self._streamed(self.data) if self._waiting() else iter(())

    def _mark(self, reader: Reader) -> str:
        """An iterable is known by its first batch. An iterator has its own position."""
        if self.is_spent_after_one_epoch():
            return "an iterator"
        first = sum(fingerprint(self._single(batch)) for batch in reader.peek())
        return f"{self.outline()} from {first % 2**64:016x}"

    def _reader(self, batches: Iterable[Any]) -> Reader:
        """One that is at the cursors, which go back to the start unless it can be."""
        cursors = [consumer.cursor for consumer in self.consumers]
        kept, length = cursors[0].kept, self.steps(self.consumers[0]) or 0
        is_kept = isinstance(kept, Reader) and all(cursor.kept is kept for cursor in cursors)
        # A loader with persistent workers has one iterator, which another loop may have used up.
        if is_kept and (kept.count >= length or kept.peek()):
            reader: Reader = kept
            return reader
        reader = Reader(batches)
        if all(cursor.is_whole for cursor in cursors):
            return reader
        mark, start = self._mark(reader), cursors[0].start
        if any((cursor.data, cursor.start) != (mark, start) for cursor in cursors):
            start = 0
        if self.is_spent_after_one_epoch():
            reader.count = start
        for batch in itertools.islice(reader, start - reader.count):
            reader.streak.add(self._single(batch).batch_size)
        for cursor in cursors:
            cursor.data, cursor.start, cursor.kept = mark, start, reader
        return reader

    def _streamed(self, batches: Iterable[Any]) -> Iterator[Window]:
        reader, first = self._reader(batches), self.consumers[0]
        yield from self._windows(itertools.islice(reader, first.cursor.limit), reader.streak)
        if reader.count == self.steps(first) and not self.is_spent_after_one_epoch():
            reader.peek()  # which lets it end, as a plain loop would
        for consumer in self.consumers:
            consumer.cursor.stop(reader.has_ended)

    def _windows(self, remaining: Iterator[Any], streak: Streak) -> Iterator[Window]:
        empty, members = not self.consumers[0].cursor.start, tuple(self.members())
        while blocks := self._read_ahead(remaining, streak):
            empty = False
            yield [Together(members, block) for block in blocks]
        if empty:
            raise self.error("the data has no rows")

    def _read_ahead(self, batches: Iterator[Any], streak: Streak) -> list[Block]:
        singles, size, deadline, prefetch = [], 0, time.monotonic() + _AHEAD_SECONDS, self.prefetch
        for batch in batches:
            singles.append(self._single(batch))
            if full_size := streak.add(singles[-1].batch_size):
                singles[-1] = replace(singles[-1], full_size=full_size)
            size += singles[-1].nbytes
            # What a step does with a new kind of batch is not known until it has been traced.
            is_known = prefetch.reads_ahead and singles[-1].signature in prefetch.signatures
            if len(prefetch.signatures) < _KEPT_SIGNATURES:
                prefetch.signatures.add(singles[-1].signature)
            is_full = size > _AHEAD_BYTES or time.monotonic() > deadline
            prefetch.has_paused = self.runs_code and not (is_known or is_full)
            if is_full or prefetch.has_paused:
                break
        alike = itertools.groupby(singles, lambda block: (block.signature, block.unchosen))
        return [joined(list(blocks)) for _, blocks in alike]

    def _single(self, batch: Any) -> Block:
        block = block_of(batch, self.members())
        if block is None:
            raise self.error("a batch has no rows")
        return block


class Samples(Batches):
    """A Dataset, read anew each epoch so that its augmentation stays live."""

    def steps(self, consumer: Consumer) -> int | None:
        length = self._length()
        return None if length is None else consumer.steps_for(length)

    def is_indexed(self) -> bool:
        return not isinstance(self.data, IterableDataset)

    def _collated(self, samples: Any) -> Any:
        try:
            return collated(samples)
        except (RuntimeError, TypeError) as error:
            raise self.error(f"the Dataset's rows do not stack into a batch: {error}") from error

    def _chunks(self) -> Iterator[Any]:
        """The batches of an IterableDataset."""
        samples, own = iter(self.data), self.consumers[0]
        least = own.batch_size if own.drops_last else 1
        while len(chunk := list(itertools.islice(samples, own.batch_size))) >= least:
            yield self._collated(chunk)

    def _fetched(self, data: Any) -> Iterator[Any]:
        rows, fetch = len(data), getattr(data, "__getitems__", None)
        for consumer in self.consumers:  # all take the same, and each cursor must know
            steps = self._next_steps(consumer, rows)
        size, order = self.consumers[0].batch_size, self.consumers[0].order
        span = range(rows)[steps.start * size : steps.stop * size]
        indices = list(span)
        if order is not None and span:
            indices = shuffled(span.start, len(span), rows, *order).tolist()
        for first in range(0, len(indices), size):
            own = indices[first : first + size]
            yield self._collated(fetch(own) if fetch else [data[index] for index in own])

    def _keep_all_rows(self, consumers: list[Consumer]) -> None:
        """Members that batch it differently can share one reading only if all of it is kept."""
        data, is_indexed = self.data, self.is_indexed()
        if (
            len({consumer.key for consumer in consumers}) < 2
            or not (is_indexed or all(c.cursor.is_whole for c in consumers))  # it may be endless
            or _fetches_batches(data)
            or self.prefetch.interferes(data)
        ):
            return
        kept: Any = [data[index] for index in range(len(data))] if is_indexed else list(data)
        if not kept:
            raise self.error("the data has no rows")
        with contextlib.suppress(ValueError, TypeError):  # single batches may yet stack
            table = Table(self._collated(kept), Arrays())
            table.rereads = True
            kept = kept if table.strays else table
        for consumer in consumers:
            consumer.cursor.kept = kept

    def _read_for(self, consumers: list[Consumer]) -> Iterator[Window]:
        kept, own = consumers[0].cursor.kept, self.only_for(consumers)
        if isinstance(kept, Table):
            return kept.only_for(consumers).epoch()
        if isinstance(kept, list) or self.is_indexed():
            streak = Streak(consumers[0].batch_size, consumers[0].cursor.start)
            return own._windows(own._fetched(kept or self.data), streak)
        return own._streamed(own._chunks())

    def epoch(self) -> Iterator[Window]:
        waiting, groups = self._waiting(), collections.defaultdict(list)
        self._keep_all_rows([consumer for consumer in waiting if consumer.cursor.kept is None])
        for consumer in waiting:
            kept = consumer.cursor.kept
            groups[id(kept), isinstance(kept, Table) or consumer.key].append(consumer)
        return merged([self._read_for(group) for group in groups.values()])


def _fetches_batches(data: Any) -> bool:
    """Whether a row may depend on the others in its batch, as with padding."""
    fetch = getattr(type(data), "__getitems__", None)
    return _fetches_batches(data.dataset) if fetch is Subset.__getitems__ else fetch is not None


def merged(epochs: Sequence[Iterator[Window]]) -> Iterator[Window]:
    for windows in itertools.zip_longest(*epochs, fillvalue=()):
        merged = itertools.zip_longest(*windows)
        yield [work for parts in merged if (work := side_by_side([own for own in parts if own]))]


def open_source(data: Any, arrays: Arrays) -> DataSource:
    if is_array(data):
        return Table((data,), arrays)
    if isinstance(data, Mapping) or (isinstance(data, tuple) and any(map(is_array, data))):
        return Table(data, arrays)
    if backing := tensor_backed(data):
        return Table(backing[0], arrays, backing[1])
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if isinstance(data, Dataset) or (is_indexed and not isinstance(data, Iterable)):
        return Samples(data)
    if isinstance(data, Iterable) and not isinstance(data, str | bytes):
        return Batches(data)
    raise TypeError(
        "data must be a tuple of tensors or arrays, a Dataset, or an iterable of batches, "
        f"not {type(data).__name__}"
    )


def whole_batch(batch: tuple[Any, ...]) -> Any:
    """The batch that `step`'s arguments stand for."""
    return batch[0] if len(batch) == 1 and not is_array(batch[0]) else batch


def consumer_for(
    members: tuple[Member, ...],
    source: DataSource,
    data: Any,
    size: Any,
    shuffle: Any,
    drop_last: Any,
) -> Consumer:
    member = members[0]
    if type(source) is Batches and (drop_last or not (size is None and shuffle is None)):
        options = "drop_last does" if drop_last else "batch_size and shuffle do"
        raise ValueError(
            f"member {member.index}: {options} not apply to an iterable of "
            f"batches ({type(data).__name__}); for rows, pass a tuple such as (x, y)"
        )
    if shuffle and isinstance(data, IterableDataset):
        raise ValueError(f"member {member.index}: an IterableDataset cannot be shuffled")
    size = DEFAULT_BATCH_SIZE if size is None else size
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
        raise ValueError(
            f"member {member.index}: batch_size must be a positive integer, or covey.each of "
            f"them, not {size!r}"
        )
    can_shuffle = type(source) is not Batches and not isinstance(data, IterableDataset)
    shuffles = can_shuffle and (shuffle is None or bool(shuffle))
    return Consumer(members, int(size), shuffles, bool(drop_last), Cursor())
