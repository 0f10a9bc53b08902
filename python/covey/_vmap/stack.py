"""Copies of some members' tensors and optimizer state, stacked on a card during a call."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from covey import _optimizers as optimizers
from covey._cards import Card
from covey._library import Algorithm
from covey._member import Member
from covey._vmap.update import Rule, Slab

Layout = tuple[tuple[int, tuple[int, ...]], ...]  # each slab's group, and its positions


class _Moment(NamedTuple):
    """One piece of optimizer state, for one parameter of every member."""

    slab: Slab
    name: str
    parameters: Sequence[Tensor]
    held: list[Tensor]  # the members' own
    stacked: Tensor | None  # None for the count of steps


def _count(member: Member, parameter: Tensor, rule: Rule) -> float:
    assert member.optimizer is not None
    state = member.optimizer.state.get(parameter, {})
    if rule.algorithm == Algorithm.SGD:
        return state.get("momentum_buffer") is not None
    return float(state.get("step", 0))


def arrange(
    members: Sequence[Member],
    rows: Sequence[Sequence[Tensor]],
    groups: dict[int, int],
    rules: Sequence[Rule],
) -> tuple[Layout, list[Any]]:
    """Sorts the trained positions, the keys of `groups`, into slabs; and gives their counts."""
    slabs: dict[Any, list[int]] = {}
    for position, group in groups.items():
        pairs = zip(members, rows, strict=True)
        counts = tuple(_count(member, row[position], rules[group]) for member, row in pairs)
        slabs.setdefault((group, rows[0][position].dtype, counts), []).append(position)
    layout = tuple((key[0], tuple(positions)) for key, positions in slabs.items())
    return layout, [np.array(key[2], np.float64) for key in slabs]


class Stack:
    def __init__(
        self,
        card: Card,
        members: Sequence[Member],
        rows: Sequence[Sequence[Tensor]],
        written: Sequence[int],
        layout: Layout,
        rules: Sequence[Rule],
        names: optimizers.StateNames,
    ) -> None:
        """Each member has a row of tensors; `written` holds the positions of changing buffers."""
        self.card, self.members, self.written = card, members, written
        self._columns, self._names = list(zip(*rows, strict=True)), names
        self.slabs = [self._new_slab(group, list(own), rules[group]) for group, own in layout]
        trained = {p: view for s in self.slabs for p, view in self._views(s, s.values).items()}
        self.gradients = {p: v for s in self.slabs for p, v in self._views(s, s.gradient).items()}
        changing = {*trained, *written}
        self.shared = [
            position not in changing and all(t is column[0] for t in column)
            for position, column in enumerate(self._columns)
        ]
        self.state = [
            trained[position]
            if position in trained
            else self._empty((*([] if shared else [len(members)]), *first.shape), first)
            for position, (shared, (first, *_)) in enumerate(
                zip(self.shared, self._columns, strict=True)
            )
        ]
        self.backups = [torch.empty_like(self.state[position]) for position in written]
        self._moments: list[_Moment] = []
        self.unsaved: set[int] = set()  # the rows that hold steps which their members lack

    def _empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return torch.empty(shape, dtype=like.dtype, device=self.card.device)

    def _new_slab(self, group: int, positions: list[int], rule: Rule) -> Slab:
        firsts = [self._columns[position][0] for position in positions]
        values = self._empty((len(self.members), sum(map(Tensor.numel, firsts))), firsts[0])
        fields = [field for field, _ in self._names[group] if field != "updates"]
        moments = {field: torch.empty_like(values) for field in fields}
        scratch = torch.empty_like(values) if rule.algorithm == Algorithm.RMSPROP else None
        gradient = torch.empty_like(values)
        return Slab(rule, group, positions, values, gradient, moments, scratch, np.zeros(0))

    def _views(self, slab: Slab, flat: Tensor) -> dict[int, Tensor]:
        shapes = [self._columns[position][0].shape for position in slab.positions]
        parts = zip(
            slab.positions, flat.split(list(map(math.prod, shapes)), 1), shapes, strict=True
        )
        return {position: part.view(len(flat), *shape) for position, part, shape in parts}

    @torch.no_grad()
    def load(self, counts: Sequence[Any]) -> None:
        """Also makes the state that members lack, so that storing cannot run out of memory."""
        for stacked, column, shared in zip(self.state, self._columns, self.shared, strict=True):
            _copy([stacked] if shared else stacked.unbind(), column[: 1 if shared else None])
        self._moments = []
        for slab, own in zip(self.slabs, counts, strict=True):
            slab.counts = own
            for field, name in self._names[slab.group]:
                views = {} if field == "updates" else self._views(slab, slab.moments[field])
                for position in slab.positions:
                    moment = _Moment(slab, name, self._columns[position], [], views.get(position))
                    for member, parameter in zip(self.members, moment.parameters, strict=True):
                        moment.held.append(
                            optimizers.state_tensor(member.optimizer, parameter, name)[0]
                        )
                    if moment.stacked is not None:
                        _copy(moment.stacked.unbind(), moment.held)
                    self._moments.append(moment)

    @torch.no_grad()
    def store(self, chosen: Iterable[int]) -> None:
        """Writes these rows back to their members, if they have taken steps."""
        wanted = sorted(self.unsaved.intersection(chosen))
        if not wanted:
            return
        pairs: list[tuple[Sequence[Tensor], Tensor]] = [
            (self._columns[p], self.state[p]) for p in (*self.written, *self.gradients)
        ]
        for moment in self._moments:
            counts = torch.from_numpy(moment.slab.counts)
            pairs.append((moment.held, counts if moment.stacked is None else moment.stacked))
            for row in wanted:
                optimizer: Any = self.members[row].optimizer
                if _is_in_use(moment, row, optimizer.param_groups[moment.slab.group]):
                    optimizer.state[moment.parameters[row]][moment.name] = moment.held[row]
        for own, stacked in pairs:
            rows = stacked.unbind()
            _copy([own[row] for row in wanted], [rows[row] for row in wanted])
        self.unsaved.difference_update(wanted)


def _is_in_use(moment: _Moment, row: int, group: dict[str, Any]) -> bool:
    """A member without momentum may share a stack with those that have it."""
    if moment.name != "momentum_buffer":
        return True
    is_sgd = moment.slab.rule.algorithm == Algorithm.SGD
    return bool(moment.slab.counts[row] if is_sgd else group["momentum"])


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))
