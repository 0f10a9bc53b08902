"""Finds memory that one member writes and another tensor also covers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from covey._listener import is_plain
from covey._member import Member
from covey._snapshot import Snapshot


class Use(NamedTuple):
    tensor: Tensor
    member: Member
    writes: bool


def span_in_memory(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return start, start + (last + 1) * tensor.element_size()


def clashes(uses: Iterable[Use]) -> Iterator[tuple[Use, Use]]:
    """Pairs of a writer and another user of its memory. Each tensor in any clash is in one."""
    spans = [
        (*span_in_memory(use.tensor), use)
        for use in uses
        if is_plain(use.tensor) and use.tensor.data_ptr()
    ]
    spans.sort(key=lambda span: span[0])
    writer: tuple[int, Use] | None = None  # of those so far, the one that ends last
    readers: list[tuple[int, Use]] = []
    for start, end, use in spans:
        if writer is not None and start < writer[0]:
            yield writer[1], use
        if use.writes:
            yield from ((use, reader) for reader_end, reader in readers if start < reader_end)
            readers.clear()
            writer = (end, use) if writer is None or end > writer[0] else writer
        else:
            readers.append((end, use))


def entanglements(
    snapshots: Mapping[Member, Snapshot], written: Mapping[Member, set[int]], trains: bool
) -> dict[Member, str]:
    """The members whose steps change what they or others also reach in another way, and how."""
    uses, reasons = [], dict[Member, str]()
    for member, snapshot in snapshots.items():
        trained = {id(p) for p in member.optimized() if p.requires_grad} if trains else ()
        uses += [
            Use(tensor, member, id(tensor) in trained or number in written[member])
            for number, tensor in enumerate(snapshot.tensors)
        ]
    for writer, other in clashes(uses):
        reason = "two of its tensors share memory that a step writes"
        if writer.member is not other.member:
            reason = "one member reaches a tensor that another changes"
        for member in (writer.member, other.member):
            reasons.setdefault(member, reason)
    return reasons


def check_ownership(members: Sequence[Member]) -> None:
    """Each optimizer must train its own member, and no other's parameters."""
    uses = []
    for member in members:
        own = {id(p): p for p in member.model.parameters()}
        if any(map(nn.parameter.is_lazy, own.values())):
            raise ValueError(
                f"member {member.index}: it has lazy parameters; run a batch through it first"
            )
        optimized = {id(p): p for p in member.optimized()}
        strangers = optimized.keys() - own.keys()
        if strangers and (problem := _foreign(strangers, member, members)):
            raise ValueError(f"member {member.index}: {problem}")
        uses += [
            Use(p, member, key in optimized and p.requires_grad)
            for key, p in {**own, **optimized}.items()
        ]
    for writer, other in clashes(uses):
        if writer.member is not other.member:
            names = {id(p): name for name, p in writer.member.model.named_parameters()}
            low, high = sorted((writer.member.index, other.member.index))
            raise ValueError(
                f"member {low} and member {high} share the memory of the trainable parameter "
                f"{names.get(id(writer.tensor), 'of their loss')}; give each its own copy, "
                "or freeze it"
            )


def _foreign(strangers: set[int], member: Member, members: Sequence[Member]) -> str | None:
    """Parameters outside the model are the member's own if its loss or forward can reach them."""
    for other in members:
        if strangers & set(map(id, other.model.parameters())):
            return f"its optimizer belongs to another model, that of member {other.index}"
    if strangers <= set(map(id, Snapshot(member.model, member.loss, member.forward).tensors)):
        return None
    return (
        "its optimizer belongs to another model: it holds parameters that are in neither this "
        "member's model nor its loss"
    )
