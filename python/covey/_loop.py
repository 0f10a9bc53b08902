"""The loop engine: plain PyTorch, member by member. It can run anything."""

import contextlib
import functools
import hashlib
import inspect
import struct
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from covey._cards import Card
from covey._data import copy_batch
from covey._interrupt import Interrupts
from covey._member import Member, Purpose, without_autocast
from covey._messages import blaming
from covey._rounds import Round, Taker, Watcher
from covey._traffic import Traffic
from covey._vmap.drawing import drawing
from covey._vmap.noise import keys_for

Compute = Callable[[Member, Purpose, Any], Any]


def _needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def train_step(member: Member, batch: Any, needs_closure: bool, compute: Compute) -> Tensor:
    optimizer: Any = member.optimizer
    losses = []

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = compute(member, Purpose.TRAIN, batch)
        with without_autocast():
            loss.backward()
            if member.clip_norm is not None:
                torch.nn.utils.clip_grad_norm_(list(member.optimized()), member.clip_norm)
        losses.append(loss.detach().reshape(()))
        return loss

    buffers = [(buffer, buffer.clone()) for buffer in member.model.buffers()]
    try:
        if not needs_closure:
            closure()
        with Interrupts():
            if needs_closure:
                optimizer.step(closure)
            else:
                with without_autocast():
                    optimizer.step()
            buffers.clear()
            member.count_steps(Purpose.TRAIN, 1)
            if member.is_scheduled_each("step"):
                member.scheduler.step()
    finally:
        for buffer, before in buffers:  # the step was cut short, so it leaves no statistics
            buffer.data.copy_(before)
        optimizer.zero_grad()  # or memory would grow with the members by their gradients too
    return losses[0]


def _seed(member: Member, purpose: Purpose) -> int:
    key = struct.pack("<3Q", member.seed, member.stream, member.next_step(purpose))
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")


class Loop:
    """Runs one round. No member waits for its card, so cards and lanes work side by side."""

    def __init__(
        self, work: Round, traffic: Traffic, alone: Container[Member], drawing: Container[Member]
    ) -> None:
        """Members that run `alone` change what others may see. Those `drawing` draw as on vmap."""
        self._work, self._traffic, self._drawing = work, traffic, drawing
        self._cards = {member: member.cards() for member, _ in work}
        self._overlapping = {
            m for m, own in self._cards.items() if len(own) == 1 and m not in alone
        }
        self._tables: dict[Card, dict[Any, Tensor]] = {}
        self._generators = {member: member.generators() for member, _ in work}

    def _compute(self, member: Member, purpose: Purpose, batch: Any) -> Any:
        if member not in self._drawing:
            return member.compute(purpose, batch)
        card = self._cards[member][0]
        key = card.upload(keys_for([member], purpose, 1)[0, 0])
        with drawing(key, self._tables.setdefault(card, {})):
            return member.compute(purpose, batch)

    @contextlib.contextmanager
    def _borrowing_generators(self) -> Iterator[None]:
        generators = {g: None for own in self._generators.values() for g in own}
        states = [(generator, generator.get_state()) for generator in generators]
        try:
            yield
        finally:
            for generator, state in states:
                generator.set_state(state)

    def _steps(
        self, purpose: Purpose, compute: Callable[[Member, Any], Any]
    ) -> Iterator[tuple[Card, Round, list[Any]]]:
        """Step by step, what `compute` gave for each card's members."""
        for step in range(max((block.steps for _, block in self._work), default=0)):
            done: dict[Card, tuple[Round, list[Any]]] = {}
            batches: dict[Any, Any] = {}  # kept until the lanes that read them have joined
            try:
                for member, block in self._work:
                    if step >= block.steps:
                        continue
                    card = self._cards[member][0]
                    pairs, results = done.setdefault(card, ([], []))
                    if (card, block) not in batches:
                        batches[card, block] = (
                            self._traffic.batch(card, block, step)
                            if member.device() is not None
                            else block.batch(step)
                        )
                    for generator in self._generators[member]:
                        generator.manual_seed(_seed(member, purpose))
                    overlaps = member in self._overlapping
                    if pairs and not overlaps:
                        card.join()
                    with (
                        card.lane(len(pairs)) if overlaps else card.current(),
                        blaming(member, block),
                    ):
                        results.append(compute(member, copy_batch(batches[card, block], None)))
                    pairs.append((member, block))
            finally:
                for card in done:
                    card.join()
            yield from ((card, *own) for card, own in done.items())

    def train(self, watch: Watcher) -> None:
        closures = {member: _needs_closure(member.optimizer) for member, _ in self._work}

        def compute(member: Member, batch: Any) -> Tensor:
            return train_step(member, batch, closures[member], self._compute)

        def report(pairs: Round, losses: list[Tensor]) -> None:
            watch([(*pair, 1, float(loss)) for pair, loss in zip(pairs, losses, strict=True)], True)

        with self._borrowing_generators():
            for card, pairs, losses in self._steps(Purpose.TRAIN, compute):
                self._traffic.deliver(card, losses, functools.partial(report, pairs))

    def infer(self, purpose: Purpose, take: Taker) -> None:
        def compute(member: Member, batch: Any) -> Any:
            result = self._compute(member, purpose, batch)
            member.count_steps(purpose, 1)
            # A copy, since a model may return a buffer that its next step overwrites.
            return pytree.tree_map_only(Tensor, lambda t: t.clone()[None], result)

        def hand_over(pairs: Round, results: list[Any]) -> None:
            for pair, result in zip(pairs, results, strict=True):
                take(*pair, result)

        with self._borrowing_generators():
            for card, pairs, results in self._steps(purpose, compute):
                self._traffic.deliver(card, results, functools.partial(hand_over, pairs))
