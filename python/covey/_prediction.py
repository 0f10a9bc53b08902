"""`predict`."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from covey._inference import Inference
from covey._joining import whole_of, with_rows_first
from covey._member import Member
from covey._native import Native
from covey._route import Route


def _row_form(route: Route, rows: int) -> Any:
    """The structure and a row's shapes, if all that it returns is natively computed rows."""
    outputs = route.trace.outputs
    if route.plan and all(
        o.value and o.dtype == torch.float32 and o.value.shape[:1] == (rows,) for o in outputs
    ):
        return str(route.trace.structure), tuple(shape[1:] for shape in route.plan.output_shapes)
    return None


def _in_place(inference: Inference) -> Any:
    """Usually the native engine, on the CPU, writes straight into the result. Else None."""
    with inference.evaluating():
        rounds = [work for _, work in inference.routing.rounds(inference.sources)]
        router, pairs = inference.routing.router(), list(itertools.chain(*rounds))
        routes = {router.route(member, block).trace: (member, block) for member, block in pairs}
        forms = {_row_form(router.route(*pair), pair[1].batch_size) for pair in routes.values()}
        lengths = {len(block.columns[0]) for block in {block for _, block in pairs}}
        if None in forms or len(forms) > 1 or len(lengths) > 1:
            return None
        if any(router.route(*pair).plan is None for pair in pairs):
            return None
        if any(router.route(*pair).gpu is not None for pair in pairs):
            return None  # whole results may not fit on the card
        positions = {member: position for position, member in enumerate(inference.members)}
        # NumPy asks for huge pages, which take a fraction of the time to touch.
        arrays = [np.empty((len(positions), *lengths, *row), np.float32) for row in forms.pop()[1]]
        layouts = [(array.ctypes.data, *array.strides[:2]) for array in arrays]
        for work in rounds:
            addresses = [
                [base + positions[member] * each + block.first * row for base, each, row in layouts]
                for member, block in work
            ]
            Native(router).write(work, addresses)
        return pytree.tree_unflatten(map(torch.from_numpy, arrays), next(iter(routes)).structure)


def _joined_shapes(member: Member, parts: Sequence[Any]) -> Any:
    """What `whole_of` would give, with the shape of each tensor in its place."""
    if all(type(part) is Tensor and part.dim() > 1 for part in parts):
        rows, rest = sum(part.shape[0] * part.shape[1] for part in parts), parts[0].shape[2:]
        if all(part.shape[2:] == rest for part in parts):
            return str([rows, *rest])
    whole = whole_of(
        member, [pytree.tree_map_only(Tensor, lambda t: t.to("meta"), p) for p in parts]
    )
    return pytree.tree_map_only(Tensor, lambda t: str(list(t.shape)), whole)


def _stacked(leaves: list[list[Tensor]]) -> Tensor:
    """[members, rows, ...] from each member's parts, in one copy."""
    leaves = [[leaf.flatten(0, 1) if leaf.dim() > 1 else leaf for leaf in own] for own in leaves]
    shape = (len(leaves), sum(map(len, leaves[0])), *leaves[0][0].shape[1:])
    dtype = functools.reduce(torch.promote_types, {leaf.dtype for own in leaves for leaf in own})
    stack = torch.empty(shape, dtype=dtype, device="cpu")
    for row, own in zip(stack, leaves, strict=True):
        torch.cat(own, out=row)
    return stack


def predict(inference: Inference) -> Any:
    if (outputs := _in_place(inference)) is not None:
        return outputs
    taken: dict[Member, list[Any]] = {member: [] for member in inference.members}
    inference.run(lambda _, member, block, result: taken[member].append((block.batch_size, result)))
    parts = {member: with_rows_first(own) for member, own in taken.items()}
    first = inference.members[0]
    expected = _joined_shapes(first, parts[first])
    for member, own in parts.items():
        if (found := _joined_shapes(member, own)) != expected:
            raise ValueError(
                f"member {member.index}: its output {found} does not stack with member "
                f"{first.index}'s {expected}; predict them apart, through fleet[indices]"
            )

    def stack(*leaves: Any) -> Tensor | None:
        remaining = iter(leaves)
        by_member = [list(itertools.islice(remaining, len(own))) for own in parts.values()]
        return None if leaves[0] is None else _stacked(by_member)

    return pytree.tree_map(stack, *itertools.chain(*parts.values()))
