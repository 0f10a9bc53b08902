"""Gives rounds to stacks: groups the members, feeds them, and splits a group that does not fit."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covey import _optimizers as optimizers
from covey._attempt import Subject
from covey._cards import Card
from covey._interrupt import Interrupts
from covey._library import Optimizer, array
from covey._member import Member, Purpose
from covey._messages import blaming, is_out_of_memory
from covey._recent import Recent
from covey._rounds import Taker, Watcher
from covey._traffic import Traffic
from covey._vmap import noise, update
from covey._vmap.program import Program
from covey._vmap.replay import ignoring_slow_rules
from covey._vmap.stack import Stack, arrange
from covey._vmap.tape import Tape

# A chunk's batches and settings reach the card together, and its results come back together.
_CHUNK_STEPS = 32
_CHUNK_BYTES = 32 << 20
_KEPT_STACKS = 4  # that begin with one member
_KEPT_PROGRAMS = 16  # per stack
_SETTINGS = np.dtype(Optimizer)


@dataclass(eq=False)
class Share:
    """One member's part of a round."""

    subject: Subject
    settings: list[Optimizer] = field(default_factory=list)  # [steps or 1][groups], flattened
    done: int = 0

    @property
    def member(self) -> Member:
        return self.subject.member

    @property
    def steps(self) -> int:
        return self.subject.block.steps

    @property
    def tape(self) -> Tape:
        assert self.subject.trace.tape is not None
        return self.subject.trace.tape

    @property
    def group_count(self) -> int:
        return (
            len(self.member.optimizer.param_groups)
            if self.settings and self.member.optimizer
            else 0
        )

    @functools.cached_property
    def table(self) -> NDArray[Any]:
        """[steps, groups] of covey_optimizer, as plain bytes, which NumPy copies far faster."""
        rows = np.frombuffer(array(Optimizer, self.settings), f"V{_SETTINGS.itemsize}").reshape(
            -1, self.group_count
        )
        return np.broadcast_to(rows, (self.steps, self.group_count))

    @functools.cached_property
    def groups(self) -> dict[int, int]:
        """The parameter group of each trained position."""
        numbers, positions = optimizers.group_numbers(self.member.optimizer), list(self.tape.state)
        tensors = self.subject.tensors
        return {positions.index(n): numbers[id(tensors[n])] for n in self.tape.trained}

    @functools.cached_property
    def rules(self) -> tuple[update.Rule, ...]:
        first = self.settings[: self.group_count]
        return tuple(update.Rule(own.algorithm, own.amsgrad or own.centered) for own in first)

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for shares that one stack can run."""
        card, signature = self.member.cards()[0], self.subject.block.signature
        return (card, self.tape.key, signature, self.rules, tuple(self.groups.items()))


def grouped(shares: Iterable[Share]) -> list[list[Share]]:
    groups: dict[Any, list[Share]] = {}
    for share in shares:
        groups.setdefault(share.key, []).append(share)
    return list(groups.values())


# Given the shares, whether each is still running, and a chunk's results as [steps, members, ...].
Receiver = Callable[[Sequence[Share], Sequence[bool], list[Tensor]], None]
# Given a stack and a step that it may run any number of times.
Trial = Callable[[Stack, Callable[[], Any]], None]


class Vmap:
    """Stacks stay on their cards from round to round, and hold the truth until `release`."""

    def __init__(
        self, purpose: Purpose, limits: dict[Any, int], trial: Trial | None = None
    ) -> None:
        """`limits` remembers how many members of a kind fit. A trial changes no member."""
        self._purpose, self._limits, self._trial = purpose, limits, trial
        self._stacks: dict[Member, Recent[tuple[Stack, Recent[Program]]]] = {}
        self._loaded: dict[Member, tuple[Any, Stack, Recent[Program]]] = {}
        self.notes: dict[Member, tuple[int, str]] = {}  # the steps of its longest block, and how

    def release(self, members: Iterable[Member] | None = None) -> None:
        """Writes back the stacks that hold these members, or else all."""
        if not self._loaded:
            return
        with Interrupts():
            for member in list(self._loaded) if members is None else members:
                if member in self._loaded:
                    stack = self._loaded[member][1]
                    with blaming(stack.members):
                        stack.store(range(len(stack.members)))
                    for other in stack.members:
                        del self._loaded[other]

    def forget(self) -> None:
        """Frees the cards' memory."""
        self._drop([*self._stacks])

    def _drop(self, members: Sequence[Member]) -> None:
        self.release(members)
        for member in members:
            self._stacks.pop(member, None)

    def train(
        self, shares: Sequence[Share], traffic: Traffic, watch: Watcher, interrupts: Interrupts
    ) -> None:
        def receive(own: Sequence[Share], running: Sequence[bool], results: list[Tensor]) -> None:
            steps, sums = len(results[0]), results[0].double().flatten(1).sum(0).tolist()
            news = [
                (s.member, s.subject.block, steps, loss) for s, loss in zip(own, sums, strict=True)
            ]
            watch(list(itertools.compress(news, running)), True)

        self.run(shares, traffic, receive, interrupts)

    def infer(self, shares: Sequence[Share], traffic: Traffic, take: Taker) -> None:
        starts = dict.fromkeys(shares, 0)

        def receive(own: Sequence[Share], running: Sequence[bool], results: list[Tensor]) -> None:
            for row, share in itertools.compress(enumerate(own), running):
                steps, block = len(results[0]), share.subject.block
                part = block.part(starts[share], steps)
                starts[share] += steps
                take(
                    share.member,
                    block,
                    share.subject.trace.results(part, [r[:, row] for r in results]),
                )

        with Interrupts() as interrupts:
            self.run(shares, traffic, receive, interrupts)

    def run(
        self, shares: Sequence[Share], traffic: Traffic, receive: Receiver, interrupts: Interrupts
    ) -> None:
        """Groups take steps in turn, which on GPUs only queues them, so that all cards work."""
        runs = [self._steps(group, traffic, receive) for group in grouped(shares)]
        with ignoring_slow_rules(), contextlib.ExitStack() as stack:
            for run in runs:
                stack.enter_context(contextlib.closing(run))
            for _ in itertools.zip_longest(*runs):
                interrupts.allow()

    def _limit(self, share: Share) -> int:
        """At first a guess, since Linux kills a process that takes too much instead of refusing."""
        if share.key not in self._limits:
            need = share.tape.bytes * (3 if share.settings else 1)
            self._limits[share.key] = max(1, share.key[0].free_bytes() // max(1, need))
        return self._limits[share.key]

    def _steps(self, shares: list[Share], traffic: Traffic, receive: Receiver) -> Any:
        """Yields after each step. A stack that fails is halved, until it fits or one member is
        left to blame; but a GPU that fails for another reason than memory is past use."""
        key, most = shares[0].key, len(shares)
        while shares := [share for share in shares if share.done < share.steps]:
            if len(shares) > (limit := min(most, self._limit(shares[0]))):
                parts = -(-len(shares) // limit)
                for first in range(parts):
                    self._drop([share.member for share in shares])
                    yield from self._steps(shares[first::parts], traffic, receive)
                continue
            with blaming([share.member for share in shares], shares[0].subject.block):
                try:
                    yield from self._phase(shares, traffic, receive)
                except (MemoryError, RuntimeError, IndexError) as error:
                    is_full, most = is_out_of_memory(error), -(-len(shares) // 2)
                    if len(shares) == 1 or (key[0].is_asynchronous and not is_full):
                        raise
                    if is_full:
                        self._limits[key] = most

    def _stack(self, shares: Sequence[Share]) -> tuple[Stack, Recent[Program]]:
        first, members = shares[0], [share.member for share in shares]
        rows = [[share.subject.tensors[n] for n in share.tape.state] for share in shares]
        written = [
            i for i, slot in enumerate(first.tape.state.values()) if slot in first.tape.written
        ]
        settings = [step for share in shares for step in share.settings]
        names = optimizers.state_names(settings, first.group_count)
        tensors = tuple(map(id, itertools.chain(*rows)))
        key = (*members, tensors, *written, first.key[3:], names)
        if members[0] in self._loaded and self._loaded[members[0]][0] == key:
            return self._loaded[members[0]][1:]
        self.release(members)
        layout, counts = arrange(members, rows, first.groups, first.rules)
        card: Card = first.key[0]
        stack, programs = self._stacks.setdefault(members[0], Recent(_KEPT_STACKS)).get(
            (key, layout),
            lambda: (
                Stack(card, members, rows, written, layout, first.rules, names),
                Recent(_KEPT_PROGRAMS),
            ),
        )
        stack.load(counts)
        self._loaded.update(dict.fromkeys(members, (key, stack, programs)))
        return stack, programs

    def _phase(self, shares: list[Share], traffic: Traffic, receive: Receiver) -> Iterator[None]:
        """Until half of the members have finished. Those that finish sooner run on, unheeded."""
        stack, programs = self._stack(shares)
        ends = sorted(share.steps for share in shares)
        done, end = shares[0].done, ends[(len(ends) - 1) // 2]
        forms = [
            shares[0].tape.forms[slot] for slot in (*shares[0].tape.inputs, *shares[0].tape.outputs)
        ]
        size = len(shares) * sum(form.shape.numel() * form.dtype.itemsize for form in forms)
        length = max(1, min(_CHUNK_STEPS, _CHUNK_BYTES // max(1, size)))
        try:
            while done < end:
                steps = min(length, min(stop for stop in ends if stop > done) - done)
                yield from self._chunk(shares, stack, programs, done, steps, traffic, receive)
                done += steps
                if done < end:
                    stack.store(row for row, share in enumerate(shares) if share.steps == done)
        finally:
            if ends[0] < ends[-1]:
                self.release(stack.members[:1])

    def _chunk(
        self,
        shares: list[Share],
        stack: Stack,
        programs: Recent[Program],
        start: int,
        steps: int,
        traffic: Traffic,
        receive: Receiver,
    ) -> Iterator[None]:
        card, running = stack.card, [share.steps > start for share in shares]
        stand_in = shares[running.index(True)]
        active = [share if runs else stand_in for share, runs in zip(shares, running, strict=True)]
        inputs = [card.upload(noise.keys_for(stack.members, self._purpose, steps))]
        settings, uses = np.empty(0), []
        if stack.slabs:
            rows = [share.table[start : start + steps] for share in active]
            settings = np.stack(rows, 1).view(_SETTINGS)
        for slab in stack.slabs:
            table = update.factors(slab, settings[..., slab.group])
            uses.append(update.needed(table))
            inputs.append(card.upload(torch.from_numpy(table).to(slab.values.dtype)[..., None]))
        batch, shares_batch = _batches(active, card, start, steps, traffic)
        tapes = [share.tape for share in shares]
        program = programs.get(
            (*tapes, shares_batch, *uses), lambda: Program(stack, tapes, shares_batch, uses)
        )
        results = [
            torch.empty(steps, len(shares), *form.shape, dtype=form.dtype, device=card.device)
            for form in (tapes[0].forms[slot] for slot in tapes[0].outputs)
        ]
        taken = 0
        try:
            for step in zip(*(tensor.unbind() for tensor in (*inputs, *batch)), strict=True):
                if self._trial is not None:
                    self._trial(stack, functools.partial(program, step))
                for kept, result in zip(results, program(step), strict=True):
                    kept[taken].copy_(result)
                taken += 1
                yield
        finally:
            for slab in stack.slabs:
                slab.counts = slab.counts + update.counted(settings[:taken, :, slab.group]).sum(0)
            note = ", ".join(
                filter(None, (f"in a stack of {len(shares)} on {card.device}", program.capture))
            )
            for row, share in itertools.compress(enumerate(shares), running):
                share.done += taken
                if taken and self._trial is None:
                    share.member.count_steps(self._purpose, taken)
                    stack.unsaved.add(row)
                    if share.steps >= self.notes.get(share.member, (0, ""))[0]:
                        self.notes[share.member] = (share.steps, note)
            if taken:
                arrived = [result[:taken] for result in results]
                traffic.deliver(card, arrived, functools.partial(receive, shares, running))


def _batches(
    shares: Sequence[Share], card: Card, start: int, steps: int, traffic: Traffic
) -> tuple[list[Tensor], bool]:
    """Each column as [steps, ...] if all members share it, or else as [steps, members, ...]."""
    blocks = [share.subject.block for share in shares]
    columns = range(len(blocks[0].columns))
    if len(set(blocks)) == 1:
        return [traffic.leaves(card, blocks[:1], c, start, steps)[0] for c in columns], True
    batch = []
    for column in columns:
        runs = itertools.groupby(blocks, lambda block: id(block.columns[column]))  # noqa: B023
        parts = [traffic.leaves(card, list(run), column, start, steps) for _, run in runs]
        batch.append(torch.cat([part.transpose(0, 1) for part in parts], 1))
    return batch, False
