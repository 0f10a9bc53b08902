"""Checks a new native plan against PyTorch."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from covey import _optimizers as optimizers
from covey._aten import RULES, Kind
from covey._attempt import TOLERANCE, Attempt, Subject, norm, verdict_of
from covey._binding import Binding
from covey._feeds import gathered_feed
from covey._interrupt import Interrupts
from covey._library import Optimizer, Task, array, lib
from covey._plan import Plan, Threads

_UPDATE_TOLERANCE = 1e-3


class _Draws(TorchDispatchMode):
    """Gives PyTorch's random ops the values that the native engine drew."""

    def __init__(self, draws: Sequence[Tensor]) -> None:
        TorchDispatchMode.__init__(self)
        self._draws = iter(draws)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        rule = RULES.get(func.overloadpacket.__name__.removesuffix("_"))
        if rule is not None and rule.kind is Kind.RANDOM:
            result.copy_(next(self._draws, result))
        return result


class _NativeAttempt(Attempt):
    def __init__(
        self, subject: Subject, plan: Plan, threads: Threads, gpu: int | None, number: int
    ) -> None:
        slots = zip(subject.trace.graph.slots, plan.trained, strict=True)
        used = {slot: trained for slot, trained in slots if isinstance(slot, int)}
        super().__init__(subject, used, [slot for slot in used if used[slot]], number)
        self._plan, self._threads, self._gpu = plan, threads, gpu
        self._optimizer: Any = None

    def _optimizer_over(self, tensors: Sequence[Tensor]) -> torch.optim.Optimizer:
        copies = {id(self._subject.tensors[n]): tensors[n] for n in self._trained}
        return optimizers.fresh_copy(self._subject.member, copies)

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self._optimizer = self._optimizer_over(tensors) if self._trains else None
        return self._step(self._plan, tensors, self._optimizer)

    def _step(self, plan: Plan, tensors: Sequence[Tensor], optimizer: Any = None) -> list[Tensor]:
        settings = optimizers.settings_of(optimizer) if optimizer else []
        names = optimizers.state_names(settings, len(settings))
        binding = Binding(self._subject.trace, plan, tensors, optimizer, names)
        outputs = [
            torch.empty(shape, dtype=torch.float32, device="cpu") for shape in plan.output_shapes
        ]
        gradients = [torch.empty_like(tensors[n]) for n in self._trained if optimizer]
        trained = [s for s, trains in zip(binding.states, plan.trained, strict=True) if trains]
        for state, gradient in zip(trained, gradients, strict=True):
            state.gradient = gradient.data_ptr()
        task = Task(
            plan.handle,
            ctypes.pointer(gathered_feed(self._block)),
            1,
            binding.states,
            len(binding.states),
            len(settings),
            array(Optimizer, settings),
            seed=self._seed,
            gpu=self._gpu or 0,
            outputs=array(ctypes.c_void_p, [output.data_ptr() for output in outputs]),
        )
        tasks = array(Task, [task])
        with Interrupts() as interrupts:
            self._threads.run(tasks, [self._subject.member], interrupts)
        binding.settle(1)
        return [torch.tensor(tasks[0].loss_sum, device="cpu"), *gradients] if optimizer else outputs

    def _same_draws(self) -> contextlib.AbstractContextManager[Any]:
        graph = self._subject.trace.graph
        if not graph.draws:
            return contextlib.nullcontext()
        # A plan for the CPU, which draws the same and needs no compiler.
        return _Draws(self._step(Plan(graph, None, graph.draws), self._copies()))

    def _update_error(self, tensors: Sequence[Tensor], gradients: list[Tensor]) -> float:
        """Two steps, so that the state matters. PyTorch gets the native gradients."""
        reference = self._copies()
        expected = self._optimizer_over(reference)
        for step in (gradients, self._step(self._plan, tensors, self._optimizer)[1:]):
            for number, gradient in zip(self._trained, step, strict=True):
                reference[number].grad = gradient
            expected.step()
        moved = norm([reference[n] - self._start[n] for n in self._trained])
        rounding = 1e-3 * norm([self._start[n] for n in self._trained])
        error = norm([tensors[n] - reference[n] for n in self._trained])
        error = error / (moved + rounding + 1e-30) if math.isfinite(moved) else 0
        return error * TOLERANCE / _UPDATE_TOLERANCE


def self_check(
    subject: Subject, plan: Plan, threads: Threads, gpu: int | None
) -> tuple[str | None, bool]:
    """Why the plan must not be used, if so; and whether the verdict is worth keeping."""
    # PyTorch keeps more than the plan does.
    if 3 * plan.bytes > 2**26 and 3 * plan.bytes > (free := lib.covey_available_memory()):
        raise MemoryError(
            f"its plan needs {plan.bytes / 1e9:.3g} GB of memory, and three times that to be "
            f"checked, but {free / 1e9:.3g} GB is free; try a smaller batch_size"
        )
    return verdict_of(functools.partial(_NativeAttempt, subject, plan, threads, gpu))
