"""Where a job can be paused under synchronous PBT, and whether it would lose anything by that.

A job that must pause runs on until it would train again. So the code after its report still runs,
and a job that has done its last epoch returns.
"""

import types
import weakref
from collections.abc import Callable

from torch import distributed, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from covey._base.heap import instances_of
from covey._base.torch_internals import nested_schedulers
from covey._jobs.process import frames
from covey._jobs.process.loops import Place
from covey._jobs.process.positions import Moment, Positions, scheduler_steps
from covey._search import state_samples
from covey._search.states import Parts, state_of
from covey._search.step_hook import before_steps

_SCHEDULER = LRScheduler | ReduceLROnPlateau
_HOW_TO_RESUME = "write `for epoch in range(job.resume(state), epochs)`"
_HOW_BACK = (
    "job.resume gives the number of reports with state=, so compute each counter from that, or "
    "keep it in an object in state="
)


def has_several_ranks() -> bool:
    is_on = distributed.is_available() and distributed.is_initialized()
    return is_on and distributed.get_world_size() > 1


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


def _sample(parts: Parts) -> str:
    return repr(state_samples.of(state_of(parts)))  # as text, a NaN equals itself


class Pausing:
    def __init__(self, fail: Callable[[str], None], notice: Callable[[str], None]) -> None:
        self._fail, self._notice = fail, notice
        self._caller: types.CodeType | None = None  # and not the frame, which holds its variables
        self._training: _Training | None = None
        self._parts: Parts | None = None
        self._resumes_at = 0
        self._scheduler_steps: dict[str, int] = {}
        self._sample: str | None = None
        self.positions: Positions | None = None

    def note_resume(self, caller: types.FrameType) -> None:
        self._caller, self._training = caller.f_code, _Training()

    def follow(self, caller: types.FrameType, parts: Parts, start: int) -> None:
        """The trainers' callbacks find their own way back."""
        if not frames.is_coveys(caller):
            self.positions = Positions(lambda what: self._fail(f"{what}; {_HOW_BACK}"), self._warn)
            self.positions.begin(caller, parts, start)

    def _warn(self, variable: str) -> None:
        self._notice(
            f"a job's variable {variable} starts afresh after each pause of synchronous PBT; "
            "if it must last, keep it in an object in state="
        )

    def prepare(
        self, parts: Parts | None, resumes_at: int, pause: Callable[[Moment], None]
    ) -> None:
        """`pause` is called when the job would train on."""
        self._parts, self._scheduler_steps = parts, scheduler_steps(parts or {})
        self._resumes_at = resumes_at
        before_steps(instances_of(Optimizer), lambda: pause(Moment.STEP))
        if self.positions is None:
            return
        self.positions.at_report()
        if frame := next((each for each in frames.stack() if each.f_code is self._caller), None):
            self._sample = _sample(parts or {})
            Place(frame).before_next_pass(frame, lambda: pause(Moment.PASS))

    def obstacle(self, moment: Moment) -> str | None:
        if has_several_ranks():
            return "this one has several processes, and only one of them would get a copy"
        if self._training is None:
            return f"this one has not called job.resume, so it would begin again; {_HOW_TO_RESUME}"
        if self._parts is None:
            return "this one's report has no state= to go on from"
        if lost := self._training.left_out(self._parts):
            return f"this one would lose {lost}; put that in state="
        if moment != Moment.PASS:
            return None
        if scheduler_steps(self._parts) != self._scheduler_steps:
            return "this one would lose a step of its scheduler; call that before job.report"
        if self._sample and self._sample != _sample(self._parts):
            return "this one would lose a change of its state; make that before job.report"
        return None

    def position(self, moment: Moment) -> str:
        return self.positions.at_pause(moment, self._resumes_at) if self.positions else ""
