"""Compares an engine with PyTorch, on scratch weights, before a member is trusted to it."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from covey._data import Block, copy_batch
from covey._library import SystemFault
from covey._member import Member, Purpose, without_autocast
from covey._messages import is_out_of_memory
from covey._trace import Trace, leaving_no_mark

# Two correct float32 programs now and then put a ReLU on different sides of zero, and then differ
# by over 1e-3. A wrong one differs every time.
ATTEMPTS = 4
TOLERANCE = 5e-3
# A deep network such as MobileNet has so many that it differs every time, but by less than this.
_EXPLICABLE = 0.1
_NUDGE = 2**-22
_SANE = 1e3  # larger weights are a diverged member's, and would prove nothing


@dataclass(frozen=True, eq=False)
class Subject:
    """A member, traced for a block."""

    member: Member
    purpose: Purpose
    block: Block
    trace: Trace
    tensors: Sequence[Tensor]

    @contextlib.contextmanager
    def holding(self, values: dict[int, Tensor]) -> Iterator[None]:
        """Within it, the member's tensors of these numbers hold these values."""
        with leaving_no_mark(self.member, self.purpose, []):
            for number, value in values.items():
                self.tensors[number].data = value
            yield


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(like.shape, generator=generator, dtype=like.dtype, device="cpu")
    return noise.to(like.device)


def _scratch(tensor: Tensor, generator: torch.Generator) -> Tensor:
    values = tensor.detach().contiguous()
    noise = _noise(values, generator)
    if not values.abs().max() < _SANE:
        return noise / math.sqrt(values[0].numel() if values.dim() else 1)
    # Without noise, a layer that starts at zero would hide all that comes before it.
    return values + noise * (0.1 * float(values.square().mean().sqrt()) or 0.02)


def norm(tensors: Sequence[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(t, dtype=torch.float64)) for t in tensors))


def _error(found: Sequence[Tensor], expected: Sequence[Tensor], floor: float = 1e-12) -> float:
    """The worst relative error. A tensor that is all rounding noise is measured by the others."""
    pairs = [(f.double(), e.double()) for f, e in zip(found, expected, strict=True)]
    if any((f.isfinite() != e.isfinite()).any() for f, e in pairs):
        return math.inf
    pairs = [(f[e.isfinite()], e[e.isfinite()]) for f, e in pairs]
    floor += 0.05 * norm([e for _, e in pairs])
    return max((norm([f - e]) / (norm([e]) + floor) for f, e in pairs), default=0)


class Attempt:
    tolerance = TOLERANCE

    def __init__(
        self, subject: Subject, used: Iterable[int], trained: Sequence[int], number: int
    ) -> None:
        self._subject, self._trained, self._seed = subject, trained, number
        self._trains = subject.purpose is Purpose.TRAIN
        block, trace, tensors = subject.block, subject.trace, subject.tensors
        # Not the batch that was traced, on which a frozen value would be right.
        self._block = block.part(1 + number % (block.steps - 1) if block.steps > 1 else 0, 1)
        generator = torch.Generator().manual_seed(number)
        self._start = {
            n: _scratch(tensors[n], generator)
            if tensors[n].requires_grad
            else tensors[n].detach().contiguous().clone()
            for n in sorted({*used, *trace.written})
        }
        for n in trace.written:  # statistics, perhaps diverged
            if self._start[n].is_floating_point():
                self._start[n].nan_to_num_(1).clamp_(-_SANE, _SANE)
        self.is_conclusive = False

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The engine's outputs; or in training, the loss and the gradients."""
        raise NotImplementedError

    def _same_draws(self) -> AbstractContextManager[Any]:
        """Within it, PyTorch draws what the engine does."""
        raise NotImplementedError

    def _update_error(self, tensors: Sequence[Tensor], gradients: list[Tensor]) -> float:
        return 0

    def _copies(self) -> list[Tensor]:
        tensors = self._subject.tensors
        return [self._start[n].clone() if n in self._start else t for n, t in enumerate(tensors)]

    def _run_pytorch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        subject, member, draws = self._subject, self._subject.member, self._same_draws()
        batch = copy_batch(self._block.batch(0), member.device())
        with subject.holding({number: tensors[number] for number in self._start}):
            with draws:
                result = member.compute(subject.purpose, batch)
            if not self._trains:
                leaves = zip(pytree.tree_leaves(result), subject.trace.outputs, strict=False)
                return [leaf.clone() for leaf, output in leaves if output.value]
            trained = [subject.tensors[n] for n in self._trained]
            others = {p for p in member.optimized() if p.requires_grad} - set(trained)
            with without_autocast():
                gradients = torch.autograd.grad(result, [*trained, *others], allow_unused=True)
        return [result.detach().reshape(()), *(g for g in gradients if g is not None)]

    def _gradient_error(self, found: list[Tensor], expected: list[Tensor]) -> float:
        """None at all, if rounding the weights differently moves PyTorch's own about as far."""
        error = _error(found, expected)
        if not self.tolerance < error < _EXPLICABLE:
            return error
        nudged, generator = self._copies(), torch.Generator().manual_seed(self._seed)
        for number in self._trained:
            nudged[number].add_(_noise(nudged[number], generator) * nudged[number], alpha=_NUDGE)
        return 0 if error < 3 * _error(self._run_pytorch(nudged)[1:], expected) else error

    def mismatch(self) -> str | None:
        try:
            return self._mismatch()
        except (ValueError, RuntimeError, IndexError) as error:
            if is_out_of_memory(error) or isinstance(error, SystemFault):
                raise
        # The model may count on its own weights, for instance for a probability to stay under 1.
        self._start = {
            n: self._subject.tensors[n].detach().contiguous().clone() for n in self._start
        }
        return self._mismatch()

    def _mismatch(self) -> str | None:
        reference, own = self._copies(), self._copies()
        expected, found = self._run_pytorch(reference), self._run(own)
        if [t.shape for t in found] != [t.shape for t in expected]:
            return "which parameters get gradients" if self._trains else "the shapes of the outputs"
        self.is_conclusive = not any(t.isnan().any() for t in expected)
        if not self.is_conclusive:
            return None if any(not t.isfinite().all() for t in found) else "whether there are NaNs"
        buffers = [(own[n], reference[n], "a buffer") for n in self._subject.trace.written]
        outputs = [(f, e, "an output") for f, e in zip(found, expected, strict=True)]
        errors = [
            (what, _error([f], [e], 1e-3))
            for f, e, what in (buffers if self._trains else outputs + buffers)
        ]
        if self._trains:
            errors.append(("the loss", _error(found[:1], expected[:1], floor=1e-3)))
            errors.append(("the gradients", self._gradient_error(found[1:], expected[1:])))
            errors.append(("the update", self._update_error(own, found[1:])))
        return next((what for what, error in errors if not error <= self.tolerance), None)


def verdict_of(make: Callable[[int], Attempt]) -> tuple[str | None, bool]:
    """Why the engine must not be used, if so; and whether the verdict is worth keeping."""
    for number in range(ATTEMPTS):
        attempt = make(number)
        mismatch = attempt.mismatch()
        if mismatch is None:
            return None, attempt.is_conclusive
    return f"the self-check disagreed with PyTorch {ATTEMPTS} times, on {mismatch}", True
