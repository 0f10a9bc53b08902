"""Checks a new plan against PyTorch, on scratch weights, before a member is trusted to it."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from covey import _optimizers as optimizers
from covey._aten import RULES, Kind
from covey._binding import Binding, feed_of
from covey._data import Block, copy_batch
from covey._interrupt import Interrupts
from covey._library import Optimizer, Task, array, lib
from covey._member import Member, Purpose
from covey._plan import Plan, Threads
from covey._trace import Trace, leaving_no_mark

# Two correct float32 programs now and then put a ReLU on different sides of zero, and then differ
# by over 1e-3. A wrong one differs every time.
ATTEMPTS = 4
TOLERANCE = 5e-3
_UPDATE_TOLERANCE = 1e-3
_SANE = 1e3  # larger weights are a diverged member's, and would prove nothing


class _Masks(TorchDispatchMode):
    """Gives PyTorch's random ops the values that the native engine drew."""

    def __init__(self, masks: Sequence[Tensor]) -> None:
        TorchDispatchMode.__init__(self)
        self._masks = iter(masks)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        rule = RULES.get(func.overloadpacket.__name__.removesuffix("_"))
        if rule is not None and rule.kind is Kind.RANDOM:
            result.copy_(next(self._masks, result))
        return result


def _scratch(tensor: Tensor, generator: torch.Generator) -> Tensor:
    values = tensor.detach().contiguous()
    noise = torch.randn(values.shape, generator=generator, dtype=values.dtype)
    if not values.abs().max() < _SANE:
        return noise / math.sqrt(values[0].numel() if values.dim() else 1)
    # Without noise, a layer that starts at zero would hide all that comes before it.
    return values + noise * (0.1 * float(values.square().mean().sqrt()) or 0.02)


def _norm(tensors: Sequence[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(t, dtype=torch.float64)) for t in tensors))


def _error(found: Sequence[Tensor], expected: Sequence[Tensor], floor: float = 1e-12) -> float:
    """The worst relative error. A tensor that is all rounding noise is measured by the others."""
    pairs = [(f.double(), e.double()) for f, e in zip(found, expected, strict=True)]
    if any((f.isfinite() != e.isfinite()).any() for f, e in pairs):
        return math.inf
    pairs = [(f[e.isfinite()], e[e.isfinite()]) for f, e in pairs]
    floor += 0.05 * _norm([e for _, e in pairs])
    return max((_norm([f - e]) / (_norm([e]) + floor) for f, e in pairs), default=0)


class _Attempt:
    def __init__(
        self,
        member: Member,
        purpose: Purpose,
        trace: Trace,
        plan: Plan,
        tensors: Sequence[Tensor],
        block: Block,
        threads: Threads,
        number: int,
    ) -> None:
        self._member, self._purpose, self._trace, self._plan = member, purpose, trace, plan
        self._tensors, self._threads, self._seed = tensors, threads, number
        # Not the batch that was traced, on which a frozen value would be right.
        self._block = block.part(1 + number % (block.steps - 1) if block.steps > 1 else 0, 1)
        slots = list(zip(trace.graph.slots, plan.trained, strict=True))
        self._trained = [slot for slot, trained in slots if trained and isinstance(slot, int)]
        used = {slot for slot, _ in slots if isinstance(slot, int)} | set(trace.written)
        generator = torch.Generator().manual_seed(number)
        self._start = {
            n: _scratch(tensors[n], generator)
            if tensors[n].requires_grad
            else tensors[n].detach().contiguous().clone()
            for n in sorted(used)
        }
        for n in set(trace.written) - set(trace.counters):  # statistics, perhaps diverged
            self._start[n].nan_to_num_(1).clamp_(-_SANE, _SANE)
        self.is_conclusive = False

    def _copies(self) -> list[Tensor]:
        return [
            self._start[n].clone() if n in self._start else t for n, t in enumerate(self._tensors)
        ]

    def _optimizer_over(self, tensors: Sequence[Tensor]) -> torch.optim.Optimizer:
        original: Any = self._member.optimizer
        copies = {id(self._tensors[n]): tensors[n] for n in self._trained}
        groups = [
            {**group, "params": [copies[id(p)] for p in group["params"] if id(p) in copies]}
            for group in original.param_groups
        ]
        optimizer: torch.optim.Optimizer = type(original)(groups)
        return optimizer

    def _run_native(
        self, plan: Plan, tensors: Sequence[Tensor], optimizer: Any = None
    ) -> list[Tensor]:
        """One step. Returns the outputs; or with an optimizer, the loss and the gradients."""
        settings = optimizers.settings_of(optimizer) if optimizer else []
        names = [optimizers.state_names([group]) for group in settings]
        binding = Binding(self._trace, plan, tensors, optimizer, names)
        outputs = [torch.empty(shape, dtype=torch.float32) for shape in plan.output_shapes]
        gradients = [torch.empty_like(tensors[n]) for n in self._trained if optimizer]
        trained = [s for s, trains in zip(binding.states, plan.trained, strict=True) if trains]
        for state, gradient in zip(trained, gradients, strict=True):
            state.gradient = gradient.data_ptr()
        task = Task(
            plan.handle,
            ctypes.pointer(feed_of(self._block)),
            1,
            binding.states,
            len(binding.states),
            len(settings),
            array(Optimizer, settings),
            seed=self._seed,
            outputs=array(ctypes.c_void_p, [output.data_ptr() for output in outputs]),
        )
        tasks = array(Task, [task])
        with Interrupts() as interrupts:
            self._threads.run(tasks, [self._member], interrupts)
        binding.settle(1)
        return [torch.tensor(tasks[0].loss_sum), *gradients] if optimizer else outputs

    def _run_pytorch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        trace, masks = self._trace, []
        if trace.graph.draws:
            masks = self._run_native(Plan(trace.graph, None, trace.graph.draws), self._copies())
        with leaving_no_mark(self._member, self._purpose, []):
            for number in self._start:
                self._tensors[number].data = tensors[number]
            # Any function mode turns off the shortcuts that transformers take in inference.
            with BaseTorchFunctionMode(), _Masks(masks):
                result = self._member.compute(self._purpose, copy_batch(self._block.batch(0), None))
            if self._purpose is not Purpose.TRAIN:
                leaves = zip(pytree.tree_leaves(result), trace.outputs, strict=False)
                return [leaf.clone() for leaf, output in leaves if output.value]
            trained = [self._tensors[n] for n in self._trained]
            others = {p for p in self._member.optimized() if p.requires_grad} - set(trained)
            gradients = torch.autograd.grad(result, [*trained, *others], allow_unused=True)
        return [result.detach().reshape(()), *(g for g in gradients if g is not None)]

    def _update_error(self, native: Sequence[Tensor], optimizer: Any, first: list[Tensor]) -> float:
        """Two steps, so that the state matters. PyTorch gets the native gradients."""
        reference = self._copies()
        expected = self._optimizer_over(reference)
        for gradients in (first, self._run_native(self._plan, native, optimizer)[1:]):
            for number, gradient in zip(self._trained, gradients, strict=True):
                reference[number].grad = gradient
            expected.step()
        moved = _norm([reference[n] - self._start[n] for n in self._trained])
        rounding = 1e-3 * _norm([self._start[n] for n in self._trained])
        error = _norm([native[n] - reference[n] for n in self._trained])
        return error / (moved + rounding + 1e-30) if math.isfinite(moved) else 0

    def mismatch(self) -> str | None:
        reference, native = self._copies(), self._copies()
        expected = self._run_pytorch(reference)
        trains = self._purpose is Purpose.TRAIN
        optimizer = self._optimizer_over(native) if trains else None
        found = self._run_native(self._plan, native, optimizer)
        if [t.shape for t in found] != [t.shape for t in expected]:
            return "which parameters get gradients" if trains else "the shapes of the outputs"
        self.is_conclusive = not any(t.isnan().any() for t in expected)
        if not self.is_conclusive:
            return None if any(not t.isfinite().all() for t in found) else "whether there are NaNs"
        pairs = [(f, e, "an output") for f, e in zip(found, expected, strict=True) if not trains]
        pairs += [(native[n], reference[n], "a buffer") for n in self._trace.written]
        errors = {
            what: error for f, e, what in pairs if (error := _error([f], [e], 1e-3)) > TOLERANCE
        }
        if trains:
            errors["the loss"] = _error(found[:1], expected[:1], floor=1e-3)
            errors["the gradients"] = _error(found[1:], expected[1:])
            update = self._update_error(native, optimizer, found[1:])
            errors["the update"] = update * TOLERANCE / _UPDATE_TOLERANCE
        return next((what for what, error in errors.items() if not error <= TOLERANCE), None)


def self_check(
    member: Member,
    purpose: Purpose,
    trace: Trace,
    plan: Plan,
    tensors: Sequence[Tensor],
    block: Block,
    threads: Threads,
) -> tuple[str | None, bool]:
    """Why the plan must not be used, if so; and whether the verdict is worth keeping."""
    # PyTorch keeps more than the plan does.
    if 3 * plan.bytes > 2**26 and 3 * plan.bytes > (free := lib.covey_available_memory()):
        raise MemoryError(
            f"its plan needs {plan.bytes / 1e9:.3g} GB of memory, and three times that to be "
            f"checked, but {free / 1e9:.3g} GB is free; try a smaller batch_size"
        )
    for number in range(ATTEMPTS):
        attempt = _Attempt(member, purpose, trace, plan, tensors, block, threads, number)
        mismatch = attempt.mismatch()
        if mismatch is None:
            return None, attempt.is_conclusive
    return f"the self-check disagreed with PyTorch {ATTEMPTS} times, on {mismatch}", True
