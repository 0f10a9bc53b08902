"""Whether a group may use the vmap engine: it must agree with PyTorch, and for "auto" be faster."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from covey import _optimizers as optimizers
from covey._attempt import TOLERANCE, Attempt, Subject, verdict_of
from covey._cards import Card
from covey._data import copy_batch
from covey._interrupt import Interrupts
from covey._loop import train_step
from covey._member import Member, Purpose, without_autocast
from covey._messages import first_line, is_out_of_memory
from covey._recent import Recent
from covey._traffic import Traffic
from covey._vmap.drawing import drawing
from covey._vmap.engine import Share, Vmap
from covey._vmap.program import WARM_UPS
from covey._vmap.replay import Replay, ignoring_slow_rules
from covey._vmap.stack import Stack
from covey._vmap.tape import Tape, portable_ops

_TIMED_STEPS = 3
_KEY = (0x2545F491, 0x4F6CDD1D)
# With 8 or 10 bits of mantissa, as in bfloat16 or the TF32 of a GPU's convolutions.
_COARSE_TOLERANCE = 20 * TOLERANCE


class _VmapAttempt(Attempt):
    def __init__(self, subject: Subject, tape: Tape, rows: int, number: int) -> None:
        super().__init__(subject, tape.state, tape.trained, number)
        self._tape, self._rows, self._card = tape, rows, subject.member.cards()[0]
        self._key = torch.tensor(_KEY, dtype=torch.int32, device=self._card.device)
        is_half = any(form.dtype in (torch.float16, torch.bfloat16) for form in tape.forms)
        if is_half or self._card.may_round(any(op.name == "convolution" for op in tape.ops)):
            self.tolerance = _COARSE_TOLERANCE

    def _same_draws(self) -> AbstractContextManager[None]:
        return drawing(self._key, {}) if self._tape.draws else portable_ops()

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The member's row comes last, behind one whose weights differ."""
        state, device = {}, self._card.device
        for number in self._tape.state:
            own, is_trained = tensors[number].detach().to(device), number in self._trained
            state[number] = torch.stack([own / 2 if is_trained else own, own][-self._rows :])
            state[number].requires_grad_(is_trained)
        batch = pytree.tree_leaves(copy_batch(self._block.batch(0), device))
        keys = torch.stack([self._key + 2, self._key][-self._rows :])
        replay = Replay([self._tape] * self._rows, self._card)
        with without_autocast():
            outputs = replay(list(state.values()), [False] * len(state), batch, True, keys)
            for number in self._subject.trace.written:
                tensors[number].copy_(state[number][-1])
            if not self._trains:
                return [output[-1] for output in outputs]
            gradients = torch.autograd.grad(outputs[0].sum(), [state[n] for n in self._trained])
        return [outputs[0][-1].detach().reshape(()), *(gradient[-1] for gradient in gradients)]


def _failure(error: Exception) -> str:
    return f"it fails under vmap ({first_line(error)})"


def _self_check(share: Share, rows: int = 2) -> tuple[str | None, bool]:
    try:
        with ignoring_slow_rules():
            return verdict_of(functools.partial(_VmapAttempt, share.subject, share.tape, rows))
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        if rows == 1 or not is_out_of_memory(error):
            return _failure(error), False
    return _self_check(share, 1)


def _seconds(card: Card, step: Callable[[], Any]) -> float:
    """The best of a few, once any capture is done."""
    times = []
    for _ in range(WARM_UPS * card.is_asynchronous + 1 + _TIMED_STEPS):
        start = time.perf_counter()
        step()
        card.mark()()
        times.append(time.perf_counter() - start)
    return min(times[-_TIMED_STEPS:])


def _loop_seconds(subject: Subject) -> float:
    member, card = subject.member, subject.member.cards()[0]
    batch = copy_batch(subject.block.batch(0), card.device)
    step: Any = functools.partial(member.compute, subject.purpose)
    if subject.purpose is Purpose.TRAIN:
        optimizer = optimizers.fresh_copy(member, {id(p): p for p in member.optimized()})
        twin = dataclasses.replace(member, optimizer=optimizer, scheduler=None)
        step = functools.partial(train_step, twin, needs_closure=False, compute=Member.compute)
    assert subject.trace.tape is not None
    changing = (*subject.trace.tape.trained, *subject.trace.written)
    with subject.holding({n: subject.tensors[n].detach().clone() for n in changing}):
        return _seconds(card, lambda: step(copy_batch(batch, None)))


def _vmap_seconds(shares: Sequence[Share], limits: dict[Any, int], is_single: bool) -> float:
    """A single step also pays for copying its members in and out."""
    blocks = {block: block.part(0, 1) for block in {share.subject.block for share in shares}}
    trial = [
        Share(dataclasses.replace(s.subject, block=blocks[s.subject.block]), s.settings)
        for s in shares
    ]
    times: list[float] = []

    def time_step(stack: Stack, step: Callable[[], Any]) -> None:
        times.append(_seconds(stack.card, step))
        if is_single:
            counts = [slab.counts for slab in stack.slabs]
            times.append(2 * _seconds(stack.card, lambda: stack.load(counts)))

    vmap = Vmap(shares[0].subject.purpose, limits, time_step)
    with Interrupts() as interrupts:
        vmap.run(trial, Traffic(), lambda *_: None, interrupts)
    return sum(times)


def _race(shares: Sequence[Share], limits: dict[Any, int], is_single: bool) -> tuple[bool, str]:
    if len(shares) == 1 and not shares[0].member.cards()[0].is_asynchronous:
        return False, "there is no member like it for vmap to stack it with"
    try:
        stacked = _vmap_seconds(shares, limits, is_single)
    except (MemoryError, ValueError) as error:
        return False, _failure(error.__cause__ if isinstance(error.__cause__, Exception) else error)
    looped = _loop_seconds(shares[0].subject) * len(shares)
    return stacked < looped, (
        f"a step of {len(shares)} took {stacked * 1e3:.3g} ms on vmap and "
        f"{looped * 1e3:.3g} ms on loop"
    )


def _race_native(
    shares: Sequence[Share], limits: dict[Any, int], is_single: bool, native: Callable[[], float]
) -> tuple[bool, str]:
    try:
        stacked = _vmap_seconds(shares, limits, is_single)
    except (MemoryError, ValueError):
        return False, "vmap cannot run it"
    try:
        own = native()
    except MemoryError:
        return True, "the native engine ran out of memory"
    return stacked < own, (
        f"a step of {len(shares)} took {own * 1e3:.3g} ms on native and "
        f"{stacked * 1e3:.3g} ms on vmap"
    )


class Auditions:
    """Remembers the verdicts."""

    def __init__(self, capacity: int) -> None:
        self.limits: dict[Any, int] = {}  # how many members of a kind fit on their card
        self.for_single_steps = False
        self._checks = Recent[tuple[str | None, bool]](capacity)
        self._races = Recent[tuple[bool, str]](capacity)

    def fault(self, share: Share) -> str | None:
        """Why its tape must not be used, if so."""
        key = (share.key, type(share.member.model), type(share.member.loss))
        fault, lasts = self._checks.get(key, lambda: _self_check(share))
        if not lasts:
            del self._checks.entries[key]
        return fault

    def race(self, shares: Sequence[Share]) -> tuple[bool, str]:
        """Whether vmap is the faster, and what was measured."""
        key = (shares[0].key, len(shares), self.for_single_steps)
        return self._races.get(key, lambda: _race(shares, self.limits, self.for_single_steps))

    def race_native(
        self, shares: Sequence[Share], seconds: Callable[[], float]
    ) -> tuple[bool, str]:
        """The same, against the native engine on a GPU."""
        single = self.for_single_steps
        key = (shares[0].key, len(shares), single, shares[0].member.gpu())
        return self._races.get(key, lambda: _race_native(shares, self.limits, single, seconds))
