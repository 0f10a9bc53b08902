"""Moves state between the members of a population, and to and from their best states.

Where both sides are stock and alike, tensors are copied in place, so that guards and bindings
last. All else goes through `state_dict` and `load_state_dict`.
"""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from covey._fleet.inventory import Inventory, Stock
from covey._guards.unchanged import ChangeCheck
from covey._members.member import Member
from covey._members.optimizers import SWITCHES, separate_state
from covey._search.states import State, copy_of, copy_options, take_over
from covey._search.tensor_copies import copy_all


def shared_keys(weights: Sequence[Mapping[str, Any]]) -> tuple[frozenset[str], list[str]]:
    """The keys under which all hold one and the same parameter, and those where only some do."""
    counts = {
        key: len({id(own.get(key)) for own in weights})
        for key, first in weights[0].items()
        if isinstance(first, nn.Parameter) and len(weights) > 1
    }
    common = frozenset(key for key, count in counts.items() if count == 1)
    return common, [key for key, count in counts.items() if 1 < count < len(weights)]


def _alike(own: Stock | None, other: Stock | None) -> tuple[Stock, Stock] | None:
    """The two, if one can be copied to the other in place."""
    return (own, other) if own and other and own.layout == other.layout else None


class Copier:
    """It lasts from call to call, and asks each member's guards before it touches that member."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = self._fleet = members
        self.inventories: dict[int, Inventory] = {}
        self._check = ChangeCheck[int]()
        self._guarded: set[int] = set()  # those whose inventories last while their guards hold
        self._common: frozenset[str] = frozenset()
        self._partly_shared: list[str] | None = None  # None once a member has changed
        self._optimizers: list[Any] = []  # the whole fleet's
        self._states: list[Any] = []  # theirs, when they last shared no tensor

    def begin_call(self, fleet: Sequence[Member]) -> None:
        """The members may be only some of the `fleet`."""
        self._fleet = fleet
        self._optimizers = [own for member in fleet for own in member.optimizers]
        self.refresh(range(len(self._members)))
        if self._partly_shared is None:
            self._common, self._partly_shared = shared_keys(self._weights())
            for inventory in self.inventories.values():
                inventory.leave_out(self._common)

    def _weights(self) -> list[dict[str, Any]]:
        return [self.inventories[position].weights for position in range(len(self._members))]

    def _stale(self, positions: Collection[int]) -> set[int]:
        failed = self._check.changed(among=self._guarded.intersection(positions))
        if failed is None:
            self._guarded, self._check = set(), ChangeCheck()
        self._guarded.difference_update(failed or ())
        return set(positions) - self._guarded

    def refresh(self, positions: Collection[int]) -> None:
        """Makes these members' inventories true."""
        states = [getattr(optimizer, "state", None) for optimizer in self._optimizers]
        is_same = len(states) == len(self._states) and all(map(operator.is_, states, self._states))
        if is_same and not self._stale(positions):
            return
        # The user may have loaded one optimizer from another, and a copy must not write to both.
        separate_state(self._fleet)
        self._states = states
        new = {p: Inventory(self._members[p], self._common) for p in sorted(self._stale(positions))}
        self._partly_shared = None
        self.inventories |= new
        self._check.watch({position: own.guards for position, own in new.items()})
        self._guarded.update(position for position, own in new.items() if own.guards)

    def check_sharing(self) -> None:
        """A copy into a weight that only some share would change those as well."""
        for key in self._partly_shared or ():
            first, *others = {id(own[key]): own[key] for own in self._weights()}.values()
            if not all(torch.equal(first.cpu(), other.cpu()) for other in others):
                raise ValueError(
                    f"PBT cannot copy {key}, which some members share and others do not"
                )

    def begin_copies(self, donors: Mapping[int, int]) -> None:
        """Copies the tensors of all at once. `finish_copy` must follow for each."""
        self.refresh({*donors, *donors.values()})
        known = self.inventories
        pairs = (_alike(known[own].stock(), known[donor].stock()) for own, donor in donors.items())
        copy_all((own.tensors, theirs.tensors) for own, theirs in filter(None, pairs))

    def finish_copy(self, position: int, donor: int) -> bool:
        """Gives whether the copy has changed more than tensors' values and optimizers' numbers."""
        own, theirs = self.inventories[position], self.inventories[donor]
        if (pair := _alike(own.stock(), theirs.stock())) is None:
            take_over(own.parts, copy_of(theirs.state(theirs.parts)))
            return True
        changed = copy_options(pair[0].groups, pair[1].groups)
        if own.rest:
            take_over(own.rest, copy_of(theirs.state(theirs.rest)))
        return bool(own.rest) or not changed.isdisjoint(SWITCHES)


class BestStates:
    """Each member's best state, on the CPU. A better one is written over it."""

    def __init__(self, states: dict[int, State]) -> None:
        self.states = states
        # Of the states that were made here. A call within a callback may have replaced one.
        self._stocks: dict[int, tuple[State, Stock | None]] = {}

    def _pairs(self, copier: Copier, positions: Collection[int]) -> dict[int, tuple[Stock, Stock]]:
        """A member's stock and that of its best state, for those where the two are alike."""
        copier.refresh(positions)
        pairs = {}
        for position in self._stocks.keys() & positions:
            state, best = self._stocks[position]
            is_current = state is self.states.get(position)
            if is_current and (pair := _alike(copier.inventories[position].stock(), best)):
                pairs[position] = pair
        return pairs

    def keep(self, copier: Copier, positions: Collection[int]) -> None:
        pairs = self._pairs(copier, positions)
        copy_all(((best.tensors, own.tensors) for own, best in pairs.values()), are_private=True)
        for position in positions:
            member = copier.inventories[position]
            if position in pairs:
                own, best = pairs[position]
                copy_options(best.groups, own.groups)
                if member.rest:
                    self.states[position] |= copy_of(member.state(member.rest), "cpu")
            else:
                state = self.states[position] = copy_of(member.state(member.parts), "cpu")
                self._stocks[position] = state, member.stock_in(state)

    def restore(self, copier: Copier, positions: Collection[int]) -> bool:
        """Gives whether it has called a `load_state_dict`, which may be the user's code."""
        pairs, has_loaded = self._pairs(copier, positions), False
        copy_all((own.tensors, best.tensors) for own, best in pairs.values())
        for position in positions:
            member, state = copier.inventories[position], self.states[position]
            if position in pairs:
                own, best = pairs[position]
                copy_options(own.groups, best.groups)
            if parts := member.rest if position in pairs else member.parts:
                take_over(parts, copy_of({name: state[name] for name in parts}))
                has_loaded = True
        return has_loaded

    def forget_addresses(self) -> None:
        self._stocks.clear()

    def drop(self, positions: Iterable[int]) -> None:
        for position in positions:
            del self.states[position]
            self._stocks.pop(position, None)
