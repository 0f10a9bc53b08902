"""Lends a member's tensors to the C library, which reads and writes them where they are."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _optimizers as optimizers
from covey._feeds import is_within_reach
from covey._library import State
from covey._plan import Plan
from covey._trace import Trace


class Binding:
    """The states of one member for one plan. Optimizer state that is missing is made."""

    def __init__(
        self,
        trace: Trace,
        plan: Plan,
        tensors: Sequence[Tensor],
        optimizer: torch.optim.Optimizer | None = None,
        names: optimizers.StateNames = (),
        gpu: int | None = None,
    ) -> None:
        self._gpu = gpu
        self.states = (State * len(trace.graph.slots))()
        self._held: list[Any] = [
            trace.graph.slots
        ]  # so that no memory is freed under the C threads
        self._repacked: list[tuple[Tensor, Tensor]] = []
        self.written: list[Tensor] = []
        self._new_state: list[tuple[Any, Tensor, str, Tensor]] = []
        self.counters = [(tensors[number], step) for number, step in trace.counters.items()]
        self._is_in_place = True
        groups = optimizers.group_numbers(optimizer)
        for state, slot, trained in zip(self.states, trace.graph.slots, plan.trained, strict=True):
            if isinstance(slot, ctypes.c_float):
                state.data = ctypes.addressof(slot)
                continue
            tensor = tensors[slot] if isinstance(slot, int) else slot
            written = trained or (isinstance(slot, int) and slot in trace.written)
            state.data = self._lend(tensor, written)
            if written:
                self.written.append(tensor)
            if trained:
                state.group = groups[id(tensor)]
                self._lend_state(state, optimizer, tensor, names[state.group])

    def _lend(self, tensor: Tensor, written: bool) -> int:
        if not (
            tensor.dtype == torch.float32
            and tensor.is_contiguous()
            and is_within_reach(tensor, self._gpu)
        ):
            self._is_in_place = False
            original, tensor = tensor, tensor.detach().to("cpu", torch.float32).contiguous()
            if written:
                self._repacked.append((original, tensor))
        self._held.append(tensor.untyped_storage())
        return tensor.data_ptr()

    def _lend_state(self, state: State, optimizer: Any, parameter: Tensor, names: Any) -> None:
        for field, name in names:
            value, is_new = optimizers.state_tensor(optimizer, parameter, name)
            if is_new:
                self._new_state.append((optimizer, parameter, name, value))
            setattr(state, field, self._lend(value, True))
        if names and not state.updates:  # SGD only needs to know whether its buffer is new
            self._held.append(
                ctypes.c_float(
                    optimizer.state.get(parameter, {}).get("momentum_buffer") is not None
                )
            )
            state.updates = ctypes.addressof(self._held[-1])

    @property
    def lasts(self) -> bool:
        """A copy, or state that is not yet the optimizer's, goes stale if another route trains."""
        return self._is_in_place and not self._new_state

    def count(self, steps: int) -> None:
        for counter, step in self.counters:
            counter.add_(step * steps)

    def settle(self, steps: int) -> None:
        """Makes the user's objects show the steps that were taken."""
        if steps == 0:
            return
        for original, packed in self._repacked:
            original.data.copy_(packed)
        for optimizer, parameter, name, value in self._new_state:
            optimizer.state[parameter][name] = value
        self._new_state.clear()
        self.count(steps)
        # So that autograd notices if a graph that saved the old values is used.
        if self.written:
            torch.autograd.graph.increment_version(self.written)
