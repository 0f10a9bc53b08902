"""Reads tensors, Datasets and iterables as rounds of blocks, each source once for all members."""

import copy
import hashlib
import itertools
import numbers
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from covey._data import Block, as_tensor, shuffled
from covey._each import spread, spread_numbers, spread_within
from covey._member import Member, Purpose, name_members
from covey._reach import LoadingReach, Reach
from covey._rounds import Stretch
from covey._trace import snapshot_of

DEFAULT_BATCH_SIZE = 32

# How far a Dataset or an iterable is read ahead of the members.
_AHEAD_BYTES = 32 << 20
_AHEAD_SECONDS = 1.0
_OVERLAPPED_SECONDS = 0.2  # shorter, since nothing trains during the first reading

_OUTLINED_ROWS = 64


@dataclass(frozen=True)
class Reader:
    member: Member
    batch_size: int
    shuffle: bool

    @property
    def order(self) -> tuple[int, int] | None:
        return (self.member.seed, self.member.epochs) if self.shuffle else None


class Source:
    rereads = True  # whether reading runs the user's code
    interferes = False  # whether that code may change what the members' steps see
    overlaps = False  # whether it cannot even see them, and so may run while they train

    def __init__(self, float_dtype: torch.dtype) -> None:
        self.readers: list[Reader] = []
        self._float_dtype = float_dtype

    def _flatten(self, batch: Any) -> tuple[list[Any], Any]:
        if isinstance(batch, Mapping) and not isinstance(batch, dict):
            batch = dict(batch)
        leaves, structure = pytree.tree_flatten(batch)
        return [as_tensor(leaf, self._float_dtype) for leaf in leaves], structure

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{name_members(r.member for r in self.readers)}: {problem}")

    def steps(self) -> int | None:
        """In an epoch, over all readers."""
        raise NotImplementedError

    def epoch(self) -> Iterator[Stretch]:
        raise NotImplementedError

    def outline(self) -> str:
        """Tells most sets of data apart, in any process, without running the user's code."""
        raise NotImplementedError

    def _steps_for(self, rows: int) -> int:
        return sum(-(-rows // reader.batch_size) for reader in self.readers)


class Table(Source):
    """Tensors, used in place."""

    rereads = False

    def __init__(self, data: Any, float_dtype: torch.dtype, rows: Tensor | None = None) -> None:
        super().__init__(float_dtype)
        self._columns, self._structure = self._flatten(data)
        self._rows = rows

    def _length(self) -> int:
        if not all(isinstance(column, Tensor) and column.dim() for column in self._columns):
            kinds = ", ".join(sorted({type(column).__name__ for column in self._columns}))
            raise self.error(f"expected tensors or arrays with a first axis of rows, not {kinds}")
        lengths = [len(column) for column in self._columns]
        if len(set(lengths)) > 1:
            raise self.error(f"the data's tensors differ in length: {lengths} rows")
        length = max(lengths, default=0) if self._rows is None else len(self._rows)
        if length == 0:
            raise self.error("the data has no rows")
        return length

    def steps(self) -> int:
        return self._steps_for(self._length())

    def outline(self) -> str:
        length = self._length()
        rows = torch.arange(0, length, 1 + length // _OUTLINED_ROWS, device="cpu")
        rows = rows if self._rows is None else self._rows[rows]
        digest = hashlib.sha256(str(length).encode())
        for column in self._columns:
            digest.update(column[rows].cpu().double().numpy().tobytes())
        return digest.hexdigest()[:16]

    def _blocks(self, batch_size: int, order: tuple[int, int] | None) -> list[Block]:
        full, left = divmod(self._length(), batch_size)
        return [
            Block(
                self._structure,
                self._columns,
                [(size, *column.shape[1:]) for column in self._columns],
                steps,
                first=first,
                rows=self._rows,
                order=order,
                is_fixed=not self.rereads,
            )
            for size, steps, first in ((batch_size, full, 0), (left, 1, full * batch_size))
            if size and steps
        ]

    def epoch(self) -> Iterator[Stretch]:
        blocks: dict[Any, list[Block]] = {}
        stretch: Stretch = [[], []]
        for reader in self.readers:
            key = (reader.batch_size, reader.order)
            if key not in blocks:
                blocks[key] = self._blocks(*key)
            for work, block in zip(stretch, blocks[key], strict=False):
                work.append((reader.member, block))
        yield stretch


class Batches(Source):
    """An iterable of batches."""

    def __init__(self, data: Any, float_dtype: torch.dtype) -> None:
        super().__init__(float_dtype)
        self._data: Any = data

    def _length(self) -> int | None:
        try:
            return len(self._data)
        except TypeError:
            return None

    def steps(self) -> int | None:
        length = self._length()
        return None if length is None else length * len(self.readers)

    def outline(self) -> str:
        return f"{type(self._data).__name__} of {self._length()}"

    def inspect(self, members: Sequence[Member], trains: bool) -> None:
        """A generator may well set a rate or a loss's weight; then it is not read ahead."""
        if not isinstance(self._data, list | tuple):
            # A DataLoader itself reads ahead, as it would of a Dataset.
            is_read_ahead = type(self._data) is DataLoader or isinstance(self, Samples)
            if is_read_ahead and not trains:
                return
            snapshots = [snapshot_of(member, Purpose.TRAIN) for member in members]
            self.interferes = not is_read_ahead and Reach(self._data).may_change(snapshots)
            self.overlaps = trains and not LoadingReach(self._data).may_change(snapshots)
        elif self._data and self.readers[0].member.forward is None:
            last = self._flatten(self._data[0])[0][-1:]
            if _is_column(self._data[0]) or (last and not getattr(last[0], "ndim", 0)):
                raise self.error(
                    "a list is taken as batches, and this one holds tensors or single rows; pass "
                    "a tuple of tensors or arrays such as (x, y), or a Dataset"
                )

    def is_spent_after_one_epoch(self) -> bool:
        return isinstance(self._data, Iterator)

    def epoch(self) -> Iterator[Stretch]:
        return self._stretches(self._data)

    def _stretches(self, batches: Iterable[Any]) -> Iterator[Stretch]:
        remaining, empty = iter(batches), True
        while blocks := self._read_ahead(remaining):
            empty = False
            yield [[(reader.member, block) for reader in self.readers] for block in blocks]
        if empty:
            raise self.error("the data has no rows")

    def _read_ahead(self, batches: Iterator[Any]) -> list[Block]:
        seconds = _OVERLAPPED_SECONDS if self.overlaps else _AHEAD_SECONDS
        singles, size, deadline = [], 0, time.monotonic() + seconds
        for batch in batches:
            singles.append(self._single(batch))
            size += sum(c.nbytes for c in singles[-1].columns if isinstance(c, Tensor))
            if self.interferes or size > _AHEAD_BYTES or time.monotonic() > deadline:
                break
        return [
            _joined(list(alike)) for _, alike in itertools.groupby(singles, lambda b: b.signature)
        ]

    def _single(self, batch: Any) -> Block:
        leaves, structure = self._flatten(batch)
        shapes = [tuple(leaf.shape) if isinstance(leaf, Tensor) else None for leaf in leaves]
        if not any(shape is not None and 0 not in shape[:1] for shape in shapes):
            raise self.error("a batch has no rows")
        # A copy, because an iterable may fill the same tensors again.
        columns = [
            torch.atleast_1d(leaf).clone() if isinstance(leaf, Tensor) else [leaf]
            for leaf in leaves
        ]
        return Block(structure, columns, shapes, 1)


def _joined(singles: list[Block]) -> Block:
    if len(singles) == 1:
        return singles[0]
    columns = [
        torch.cat(parts) if isinstance(parts[0], Tensor) else [part[0] for part in parts]
        for parts in zip(*(single.columns for single in singles), strict=True)
    ]
    return replace(singles[0], columns=columns, steps=len(singles))


class Samples(Batches):
    """A Dataset, read anew each epoch so that its augmentation stays live."""

    def steps(self) -> int | None:
        length = self._length()
        return None if length is None else self._steps_for(length)

    def _collated(self, samples: Sequence[Any]) -> Any:
        try:
            batch = default_collate(list(samples))
        except (RuntimeError, TypeError) as error:
            raise self.error(f"the Dataset's rows do not stack into a batch: {error}") from error
        # As with arrays: nobody chose the float64 that Python's and NumPy's numbers collate to.
        tensors = {t.dtype for t in pytree.tree_leaves(samples[0]) if isinstance(t, Tensor)}
        return pytree.tree_map_only(Tensor, lambda t: t if t.dtype in tensors else t.numpy(), batch)

    def _samples(self, order: tuple[int, int] | None) -> Iterator[Any]:
        if isinstance(self._data, IterableDataset):
            return iter(self._data)
        rows = len(self._data)
        indices = range(rows) if order is None else shuffled(0, rows, rows, *order).tolist()
        return (self._data[index] for index in indices)

    def _batches(self, size: int, order: tuple[int, int] | None) -> Iterator[Any]:
        samples = self._samples(order)
        while chunk := list(itertools.islice(samples, size)):
            yield self._collated(chunk)

    def epoch(self) -> Iterator[Stretch]:
        wanted = {(reader.batch_size, reader.order) for reader in self.readers}
        if len(wanted) == 1:
            return self._stretches(self._batches(*wanted.pop()))
        # Members that batch it differently can share one reading only if all of it is kept.
        samples = list(self._samples(None))
        if not samples:
            raise self.error("the data has no rows")
        table = Table(self._collated(samples), self._float_dtype)
        table.readers, table.rereads = self.readers, True
        return table.epoch()


def _tensor_backed(data: Any) -> tuple[tuple[Tensor, ...], Tensor | None] | None:
    """The tensors and the rows of them that a Dataset stands for, if it does no more than index."""
    for kind in (TensorDataset, Subset):
        methods = ("__getitem__", "__getitems__", "__len__")
        if isinstance(data, kind) and any(
            getattr(type(data), name, None) is not getattr(kind, name, None) for name in methods
        ):
            return None
    if isinstance(data, TensorDataset):
        return tuple(data.tensors), None
    inner = _tensor_backed(data.dataset) if isinstance(data, Subset) else None
    if inner is None:
        return None
    tensors, rows = inner
    rows = torch.arange(len(tensors[0]), device="cpu") if rows is None else rows
    return tensors, rows[torch.as_tensor(data.indices, dtype=torch.int64, device="cpu")]


def _is_column(value: Any) -> bool:
    return hasattr(value, "__array__")


def _open(data: Any, float_dtype: torch.dtype) -> Source:
    if _is_column(data):
        return Table((data,), float_dtype)
    if isinstance(data, Mapping) or (isinstance(data, tuple) and any(map(_is_column, data))):
        return Table(data, float_dtype)
    if backing := _tensor_backed(data):
        return Table(backing[0], float_dtype, backing[1])
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if isinstance(data, Dataset) or (is_indexed and not isinstance(data, Iterable)):
        return Samples(data, float_dtype)
    if isinstance(data, Iterable) and not isinstance(data, str | bytes):
        return Batches(data, float_dtype)
    raise TypeError(
        "data must be a tuple of tensors or arrays, a Dataset, or an iterable of batches, "
        f"not {type(data).__name__}"
    )


def _float_dtype(members: Sequence[Member]) -> torch.dtype:
    first = next(members[0].model.parameters(), None)
    return torch.float32 if first is None else first.dtype


def _reader(member: Member, source: Source, data: Any, size: Any, shuffle: Any) -> Reader:
    if type(source) is Batches and not (size is None and shuffle is None):
        raise ValueError(
            f"member {member.index}: batch_size and shuffle do not apply to an iterable of "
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
    return Reader(member, int(size), can_shuffle and (shuffle is None or bool(shuffle)))


class Sources:
    """The data of one call, for all of its members."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.rereads = any(source.rereads for source in sources)
        self.interferes = any(source.interferes for source in sources)
        self.overlaps = (
            self.rereads
            and not self.interferes
            and all(s.overlaps or not s.rereads for s in sources)
        )

    @classmethod
    def of(
        cls,
        members: Sequence[Member],
        data: Any,
        batch_size: Any,
        shuffle: Any = None,
        *,
        in_order: bool = False,
        lenient: bool = False,
        as_rows: bool = False,
    ) -> "Sources":
        """If `lenient`, an iterable ignores the batch size instead of refusing it. If
        `as_rows`, the data can only be tensors, however they nest."""
        opened: dict[Any, Source] = {}
        count, float_dtype = len(members), _float_dtype(members)
        converted: dict[int, Any] = {}  # one copy of an array, however many tuples hold it
        for member, own, size, shuffled_too in zip(
            members,
            spread_within(data, count, "data"),
            spread_numbers(batch_size, count, "batch_size"),
            spread(shuffle, count, "shuffle"),
            strict=True,
        ):
            key = tuple(map(id, own)) if type(own) is tuple else id(own)
            if key not in opened:
                for entry in own if type(own) is tuple else ():
                    if id(entry) not in converted:
                        converted[id(entry)] = as_tensor(entry, float_dtype)
                shared = tuple(converted[id(e)] for e in own) if type(own) is tuple else own
                opened[key] = (Table if as_rows else _open)(shared, float_dtype)
            source = opened[key]
            size = None if lenient and type(source) is Batches else size
            reader = _reader(member, source, own, size, shuffled_too)
            source.readers.append(replace(reader, shuffle=False) if in_order else reader)
        for source in opened.values():
            if isinstance(source, Batches):
                source.inspect(members, trains=not in_order)
        return cls(list(opened.values()))

    @classmethod
    def of_one_batch(cls, members: Sequence[Member], batch: tuple[Any, ...]) -> "Sources":
        opened: dict[tuple[int, ...], Source] = {}
        float_dtype = _float_dtype(members)
        for member, own in zip(members, spread_within(batch, len(members), "batch"), strict=True):
            key = tuple(map(id, own))
            if key not in opened:
                is_whole = len(own) == 1 and isinstance(own[0], tuple | list | Mapping)
                opened[key] = Batches([own[0] if is_whole else own], float_dtype)
                opened[key].rereads = False
            opened[key].readers.append(Reader(member, 0, False))
        return cls(list(opened.values()))

    def only_for(self, members: Container[Member]) -> "Sources":
        narrowed = [copy.copy(source) for source in self.sources]
        for source in narrowed:
            source.readers = [reader for reader in source.readers if reader.member in members]
        return Sources([source for source in narrowed if source.readers])

    def only_block(self) -> Block:
        """For one batch that all members share."""
        return next(self.sources[0].epoch())[0][0][1]

    def steps(self) -> int | None:
        counts = [source.steps() for source in self.sources]
        return None if None in counts else sum(count or 0 for count in counts)

    def outline(self) -> list[str]:
        return [source.outline() for source in self.sources]

    def require_epochs(self, epochs: int) -> None:
        for source in self.sources:
            if epochs > 1 and isinstance(source, Batches) and source.is_spent_after_one_epoch():
                raise source.error(
                    f"an iterator gives its batches once, not for {epochs} epochs; "
                    "pass a list or a DataLoader"
                )

    def epoch(self) -> Iterator[Stretch]:
        for stretches in itertools.zip_longest(*(s.epoch() for s in self.sources), fillvalue=()):
            merged = itertools.zip_longest(*stretches, fillvalue=())
            yield [work for parts in merged if (work := list(itertools.chain(*parts)))]
