"""`step`'s short cut: runs the tasks of the step before on a new batch."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from covey import _cards as cards
from covey import _optimizers as optimizers
from covey._bounds import check_bounds
from covey._data import Block
from covey._feeds import Feeds
from covey._interrupt import Interrupts
from covey._library import Optimizer, Task, array
from covey._member import Member
from covey._messages import blaming
from covey._native import Native
from covey._router import Router

_PROGRESS = np.dtype(
    {
        "names": (
            names := ["seed", "stream", "first_step", "cuda_stream", "steps_done", "loss_sum"]
        ),
        "formats": [np.uint64, np.uint64, np.uint64, np.uint64, np.int64, np.float64],
        "offsets": [getattr(Task, name).offset for name in names],
        "itemsize": ctypes.sizeof(Task),
    }
)


class Repeat:
    """Good while its router is. The members share the batch, and run natively in one place."""

    def __init__(self, router: Router, members: Sequence[Member], block: Block) -> None:
        self._survey, self._threads = router.survey, router.engine.threads
        self._members, self._signature = members, block.signature
        self._settings = router.survey.settings()
        self._names = self._state_names(self._settings)
        routes = [router.route(member, block) for member in members]
        native = Native(router)
        self._bindings = [
            native.bind(member, route, self._settings[member])
            for member, route in zip(members, routes, strict=True)
        ]
        traces = {
            route.trace: member for route, member in zip(routes[::-1], members[::-1], strict=True)
        }
        self._bounded = [(member, trace.bounds) for trace, member in traces.items()]
        self._written = [tensor for binding in self._bindings for tensor in binding.written]
        self._counting = [binding for binding in self._bindings if binding.counters]
        self._scheduled = [member for member in members if member.is_scheduled_each("step")]
        self._gpu, self._feeds = routes[0].gpu, Feeds()
        self._feed = self._feeds.of(block, self._gpu)
        self._tasks = (Task * len(members))()
        self._progress = np.frombuffer(memoryview(self._tasks).cast("B"), _PROGRESS)
        for task, member, route, binding in zip(
            self._tasks, members, routes, self._bindings, strict=True
        ):
            assert route.plan is not None
            task.plan, task.feed, task.steps = route.plan.handle, ctypes.pointer(self._feed), 1
            task.gpu = self._gpu or 0
            task.states, task.state_count = binding.states, len(binding.states)
            task.optimizers = array(Optimizer, self._settings[member])
            task.group_count, task.clip_norm = len(self._settings[member]), member.clip_norm or 0
        self._routes = routes  # which keep the plans and the traces' numbers alive

    @classmethod
    def of(cls, router: Router, members: Sequence[Member], block: Block) -> "Repeat | None":
        routes = [router.route(member, block) for member in members]
        if any(route.gpu != routes[0].gpu for route in routes):
            return None
        if not all(route.plan and not route.trace.integer_limits for route in routes):
            return None
        repeat = cls(router, members, block)
        return repeat if all(binding.lasts for binding in repeat._bindings) else None

    def _state_names(self, settings: dict[Member, list[Optimizer]]) -> list[optimizers.StateNames]:
        return [optimizers.state_names(settings[m], len(settings[m])) for m in self._members]

    def _follow_settings(self) -> bool:
        """False if they now need other state."""
        settings = self._survey.settings()
        if settings is not self._settings:
            if self._state_names(settings) != self._names:
                return False
            for task, member in zip(self._tasks, self._members, strict=True):
                task.optimizers = array(Optimizer, settings[member])
            self._settings = settings
        return True

    def run(self, block: Block) -> list[float] | None:
        """The losses; or None, with nothing changed, if this step is not like the one before."""
        if block.signature != self._signature or not self._follow_settings():
            return None
        vetted: dict[Any, Any] = {}
        for member, bounds in reversed(self._bounded):
            check_bounds(member, block, bounds, vetted)
        feed, progress = self._feeds.of(block, self._gpu), self._progress
        self._feed.columns = feed.columns
        if self._gpu is not None:
            progress["cuda_stream"] = cards.stream_of(self._gpu)
        progress["seed"] = [member.seed for member in self._members]
        progress["stream"] = [member.stream for member in self._members]
        progress["first_step"] = [member.steps for member in self._members]
        with Interrupts() as interrupts:
            try:
                self._threads.run(self._tasks, self._members, interrupts)
            finally:
                self._settle(progress["steps_done"].tolist())
        losses: list[float] = progress["loss_sum"].tolist()
        return losses

    def _settle(self, steps: list[int]) -> None:
        for member, taken in zip(self._members, steps, strict=True):
            member.steps += taken
        torch.autograd.graph.increment_version(self._written)
        if not (self._counting or self._scheduled):
            return
        for member, binding, taken in zip(self._members, self._bindings, steps, strict=True):
            binding.count(taken)
            if taken and member.is_scheduled_each("step"):
                with blaming(member):
                    optimizers.step_scheduler(member.optimizer, member.scheduler)
