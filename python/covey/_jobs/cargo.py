"""The memory of the arrays and tensors in a pickle, which travels beside it.

It is laid out only when the whole pickle is known, so that views of one memory arrive as such.
"""

import collections
import ctypes
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from covey._jobs import segments
from covey._jobs.segments import Block, Place

SHARED_FROM = 64 << 10
# A view of less than this share of a large storage travels without the rest.
SLIVER = 1 / 16
_ALIGNMENT = 64

Extent = tuple[int, int]


class Arena:
    """Copies the same data only once. Unless it `is_frozen`, data may change between parcels."""

    def __init__(self, is_frozen: bool) -> None:
        self._is_frozen = is_frozen
        self._segment = segments.Segment()
        self._blocks: weakref.WeakValueDictionary[Any, Block] = weakref.WeakValueDictionary()
        self._owners: weakref.WeakKeyDictionary[Block, Any] = weakref.WeakKeyDictionary()
        self._sent: collections.Counter[int] = collections.Counter()

    def widen(self, owner: Any, part: Extent, whole: Extent) -> Extent:
        """To the whole, where one copy of that is likely to serve many items."""
        size, total = part[1] - part[0], whole[1] - whole[0]
        if total < SHARED_FROM or not whole[0] <= part[0] < part[1] <= whole[1]:
            return part
        self._sent[id(owner)] += size if self._is_frozen else 0
        return whole if size >= total * SLIVER or self._sent[id(owner)] > total else part

    def block_of_bytes(self, data: bytes) -> Block:
        block = self._blocks.get(key := hash(data))
        if block is None or not block.holds(data, len(data)):
            block = self._blocks[key] = Block(self._segment, data, len(data))
        return block

    def block_of_memory(self, owner: Any, address: int, size: int) -> Block:
        # A GPU's storage is read through a new copy each time.
        is_copy = isinstance(owner, torch.UntypedStorage) and owner.device.type != "cpu"
        block = self._blocks.get(key := (id(owner), 0 if is_copy else address, size))
        if not (
            block is not None
            and self._owners[block]() is owner
            and (self._is_frozen or block.holds(address, size))
        ):
            block = self._blocks[key] = Block(self._segment, address, size)
            self._owners[block] = weakref.ref(owner)
        return block


class Cargo:
    """The sender's side."""

    def __init__(self, arena: Arena, held: list[Any], earlier: "Cargo | None") -> None:
        self._arena, self._held = arena, held
        self._earlier_ranges = earlier._ranges if earlier else []
        self._pieces: list[Extent] = []
        self._wanted: dict[Extent, Any] = {}
        self._alive: list[Any] = []
        self._ranges: list[Extent] = []

    def add(self, value: Any, owner: Any, part: Extent, whole: Extent) -> int:
        """Gives the number by which the receiver asks for `part` of its owner's `whole` memory."""
        self._alive.append(value)
        self._pieces.append(part)
        if shared := segments.find_shared(part[0], part[1] - part[0]):
            start = ctypes.addressof(shared[0])
            self._wanted[start, start + len(shared[0])] = shared[0]
        elif segments.position_in(self._earlier_ranges, *part) is None:
            self._wanted[self._arena.widen(owner, part, whole)] = owner
        return len(self._pieces) - 1

    def lay_out(self) -> "Layout":
        self._ranges = segments.merged(self._wanted)
        owners = {low: owner for (low, _), owner in self._wanted.items()}
        sources = [self._source(owners[low], low, high) for low, high in self._ranges]
        return Layout(sources, [self._position(piece) for piece in self._pieces])

    def _position(self, piece: Extent) -> tuple[bool, int, int]:
        earlier = segments.position_in(self._earlier_ranges, *piece)
        if earlier is not None:
            return True, earlier, piece[0] - self._earlier_ranges[earlier][0]
        own = segments.position_in(self._ranges, *piece) or 0
        return False, own, piece[0] - self._ranges[own][0]

    def _source(self, owner: Any, low: int, high: int) -> Place | tuple[int, bytes]:
        if not isinstance(owner, ctypes.Array):
            if high - low < SHARED_FROM:
                return low % _ALIGNMENT, ctypes.string_at(low, high - low)
            owner = self._arena.block_of_memory(owner, low, high - low)
        self._held.append(owner)
        place: Place = owner.place
        return place


@dataclass
class Layout:
    # Each range is in shared memory, or is bytes with the padding that keeps their alignment.
    sources: list[Place | tuple[int, bytes]]
    # Whether a piece is in the earlier parcel, its range, and its offset there.
    pieces: list[tuple[bool, int, int]]


class Unloaded:
    """The receiver's side."""

    def __init__(self, layout: Layout, earlier: "Unloaded | None") -> None:
        self._pieces, self._earlier = layout.pieces, earlier
        by_segment = collections.defaultdict(list)
        for source in layout.sources:
            if isinstance(source, Place):
                by_segment[source.inode].append(source)
        # One mapping for all of a segment's blocks, since a process may have only 65,000.
        spans = {inode: segments.span_of(places) for inode, places in by_segment.items()}
        buffers = {inode: segments.attach(span) for inode, span in spans.items()}
        self._ranges = [
            (buffers[source.inode], source.offset - spans[source.inode].offset)
            if isinstance(source, Place)
            else (_filled(*source), source[0])
            for source in layout.sources
        ]

    def _find(self, piece: int) -> tuple[Any, int]:
        is_earlier, index, offset = self._pieces[piece]
        memory, start = (self._earlier if is_earlier and self._earlier else self)._ranges[index]
        return memory, start + offset

    def buffer(self, piece: int) -> tuple[Any, int]:
        memory, offset = self._find(piece)
        return memory.numpy() if isinstance(memory, torch.Tensor) else memory, offset

    def storage(self, piece: int, size: int) -> torch.UntypedStorage:
        memory, _ = self._find(piece)
        if isinstance(memory, torch.Tensor) and len(memory) == size:
            return memory.untyped_storage()  # which, unlike a view, can be resized
        return segments.storage_in(*self.buffer(piece), size)


def _filled(padding: int, data: bytes) -> torch.Tensor:
    memory = torch.empty(padding + len(data), dtype=torch.uint8, device="cpu")
    ctypes.memmove(memory.data_ptr() + padding, data, len(data))
    return memory
