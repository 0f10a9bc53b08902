"""Joins the results of batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from covey._member import Member


@dataclass(frozen=True)
class _Leaves:
    leaves: Sequence[Any]


def with_rows_first(parts: Sequence[tuple[int, Any]]) -> list[Any]:
    """Results and their batch sizes, as results that join along their first axes.

    A tensor whose rows lie along another axis, such as an RNN's last state, is joined here instead.
    The first result gets all of it, and the others none.
    """
    sizes, results = zip(*parts, strict=True)
    if all(type(r) is Tensor and r.shape[1:2] == (size,) for size, r in parts):
        return list(results)

    def arrange(*leaves: Any) -> _Leaves:
        if not all(isinstance(leaf, Tensor) and leaf.dim() > 2 for leaf in leaves):
            return _Leaves(leaves)
        ratios = [
            {leaf.shape[axis] / size for leaf, size in zip(leaves, sizes, strict=True)}
            for axis in range(1, min(map(Tensor.dim, leaves)))
        ]
        if {1} not in ratios or (len(ratios[0]) == 1 and ratios[0].pop().is_integer()):
            return _Leaves(leaves)
        axis = ratios.index({1})
        whole = torch.cat([step for leaf in leaves for step in leaf], axis)[None]
        return _Leaves([whole] + [whole[:0]] * (len(leaves) - 1))

    try:
        arranged = pytree.tree_map(arrange, *results)
    except (RuntimeError, ValueError):  # which joining them will put into words
        return list(results)
    return [pytree.tree_map(lambda own, i=i: own.leaves[i], arranged) for i in range(len(parts))]


def whole_of(member: Member, parts: Sequence[Any]) -> Any:
    """Joins batches along their rows."""

    def join(*leaves: Any) -> Any:
        if leaves[0] is None:
            return None
        if not isinstance(leaves[0], Tensor):
            raise ValueError(f"it returns a {type(leaves[0]).__name__}, not a tensor")
        return torch.cat([leaf.flatten(0, 1) if leaf.dim() > 1 else leaf for leaf in leaves])

    try:
        return pytree.tree_map(join, *parts)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"member {member.index}: its batches cannot be joined: {error}") from error
