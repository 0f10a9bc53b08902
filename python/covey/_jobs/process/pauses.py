"""Where a job can be paused under synchronous PBT, and whether it would lose anything by that.

A job that must pause runs on until it would train again. So the code after its report still runs,
and a job that has done its last epoch returns.
"""

import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import distributed, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from covey._base.heap import instances_of
from covey._base.torch_internals import nested_schedulers
from covey._jobs.process.loops import Loop
from covey._search.states import Parts
from covey._search.step_hook import before_steps

_SCHEDULER = LRScheduler | ReduceLROnPlateau
_HOW_TO_RESUME = "write `for epoch in range(job.resume(state), epochs)`"


def has_several_ranks() -> bool:
    is_on = distributed.is_available() and distributed.is_initialized()
    return is_on and distributed.get_world_size() > 1


def _scheduler_steps(parts: Parts) -> dict[str, int]:
    return {name: part.last_epoch for name, part in parts.items() if isinstance(part, _SCHEDULER)}


class _Training:
    """The optimizers and schedulers that a job has as it calls `resume`."""

    def __init__(self) -> None:
        kinds = Optimizer, LRScheduler, ReduceLROnPlateau
        self._objects = [weakref.ref(each) for kind in kinds for each in instances_of(kind)]

    def left_out(self, parts: Parts) -> str | None:
        """What a pause would lose, if that is sure. A part of another kind may hold anything."""
        given = list(parts.values())
        if not all(isinstance(part, nn.Module | Optimizer | _SCHEDULER) for part in given):
            return None
        given += [
            inner for p in given if isinstance(p, _SCHEDULER) for inner in nested_schedulers(p)
        ]
        weights = {
            id(w) for part in given if isinstance(part, nn.Module) for w in part.parameters()
        }
        # A wrapper shares its groups with the optimizer within it.
        groups = {id(g) for part in given if isinstance(part, Optimizer) for g in part.param_groups}
        for each in filter(None, (reference() for reference in self._objects)):
            name = type(each).__name__
            if isinstance(each, _SCHEDULER):
                if each.last_epoch > 0 and not any(each is part for part in given):
                    return f"its scheduler, a {name}"
            elif each.state and not groups.issuperset(map(id, each.param_groups)):
                return f"its optimizer, a {name}"
            elif any(id(w) not in weights for g in each.param_groups for w in g["params"]):
                return f"weights that its {name} trains"
        return None


class Pausing:
    def __init__(self) -> None:
        self._loop: Loop | None = None
        self._training: _Training | None = None
        self._parts: Parts | None = None
        self._resumes_at = 0
        self._scheduler_steps: dict[str, int] = {}
        self.start: list[Any] | None = None  # the step and loop counters of the job's first score
        self._has_scored = False

    def note_resume(self, caller: types.FrameType, start: list[Any] | None) -> None:
        self._loop, self._training, self.start = Loop(caller), _Training(), start

    def repetition(self, step: int | None) -> str | None:
        """Call it at each score. A job that began anew after each pause would never end."""
        if self._has_scored or self._loop is None:
            return None
        counters = self._loop.counters() if self._loop.ignores_start else {}
        self._has_scored, position = True, [step, list(counters.values())]
        if position == self.start and position != [None, []]:
            return f"this one began again at its first step after job.resume; {_HOW_TO_RESUME}"
        self.start = self.start or position
        return None

    def prepare(self, parts: Parts | None, resumes_at: int, pause: Callable[[bool], None]) -> None:
        """`pause` is called when the job would train on, with whether its loop begins a pass."""
        self._parts, self._scheduler_steps = parts, _scheduler_steps(parts or {})
        self._resumes_at = resumes_at
        before_steps(instances_of(Optimizer), lambda: pause(False))
        if self._loop:
            self._loop.before_next_pass(lambda: pause(True))

    def obstacle(self, is_between_passes: bool) -> str | None:
        if has_several_ranks():
            return "this one has several processes, and only one of them would get a copy"
        if self._loop is None or self._training is None:
            return f"this one has not called job.resume, so it would begin again; {_HOW_TO_RESUME}"
        if self._parts is None:
            return "this one's report has no state= to go on from"
        if lost := self._training.left_out(self._parts):
            return f"this one would lose {lost}; put that in state="
        if is_between_passes and _scheduler_steps(self._parts) != self._scheduler_steps:
            return "this one would lose a step of its scheduler; call that before job.report"
        if is_between_passes and (epoch := self._loop.epoch()) not in (None, self._resumes_at):
            return (
                f"this one is at pass {epoch} of its loop, and would go on at {self._resumes_at}; "
                "report with state= once in each pass"
            )
        return None
