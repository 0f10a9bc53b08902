"""One fit of a trainer: when it reports, what it saves, and how it finds its place again.

A trainer still has work to do after it validates: it saves checkpoints, and steps schedulers. So a
report waits until the trainer is about to begin an epoch or a batch, or to end. A resumed fit comes
back to that very position before it loads the state. Within an epoch, it gets there by reading the
same batches again without training on them.
"""

import abc
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from covey._jobs.process.generators import Generators
from covey._search.policies import PBT
from covey._search.states import Parts, State, is_optimizer
from covey._trainers.frozen_base import FrozenBase
from covey._trainers.patching import replaced
from covey._trainers.reporter import OWN_PART, Ignored, Reporter
from covey._trainers.settings import Settings

Position = tuple[int, int]  # the epoch, and the number of its batches that are done
BEFORE_EPOCH = -1  # in place of a number of batches


def numbered(name: str, parts: Sequence[Any]) -> dict[str, Any]:
    return {name if len(parts) == 1 else f"{name}.{i}": part for i, part in enumerate(parts)}


class Fit(abc.ABC):
    """It is itself one part of the state that it reports."""

    def __init__(self, reporter: Reporter, model: nn.Module) -> None:
        self._reporter, self._model = reporter, model
        # `saved` is empty once the fit has loaded it, and if there is nothing to load.
        self.saved = reporter.begin_fit()
        # With another name, early stopping will not load an earlier fit's best state into this one.
        name = f"{OWN_PART}.{len(reporter.sites)}" if reporter.names else OWN_PART
        self._name = self.saved.get("name", name)
        self._is_pbt = isinstance(reporter.job._policy, PBT)
        self._position: Position = (0, BEFORE_EPOCH)
        self._step_offset = 0
        self._generators = Generators()
        # The generators as they were at a few positions of this epoch, by their periods.
        self._marks: dict[int, tuple[int, bytes]] = {}
        self._settings: Settings | None = None
        self.base = FrozenBase(model)
        self.is_due = False
        self.undo = contextlib.ExitStack()

    @abc.abstractmethod
    def _step(self) -> int:
        """The trainer's count of steps."""

    @abc.abstractmethod
    def _take_metrics(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _optimization(self) -> dict[str, Any]:
        """The optimizers, the schedulers and the scaler, by name."""

    @abc.abstractmethod
    def _find_settings(self, parts: Parts) -> Settings: ...

    @abc.abstractmethod
    def _trainers_state(self) -> State: ...

    @abc.abstractmethod
    def _load_own(self, state: State) -> None: ...

    @abc.abstractmethod
    def _load_other(self, state: State) -> None:
        """Takes what belongs with the weights of a donor, or of this job's best report."""

    def intercept(self, holder: Any, name: str, function: Callable[..., Any]) -> None:
        """Until the fit ends, `function` is called for this method, and gets it as an argument."""
        in_place = functools.partial(function, getattr(holder, name))
        self.undo.enter_context(replaced(holder, name, in_place))

    def _parts(self) -> dict[str, Any]:
        return {self._name: self, "model": self._model, **self._optimization()}

    def begin(self, position: Position, holders: Iterable[Any]) -> None:
        """Call it once the optimizers and loaders exist. `holders` may hold random generators."""
        self._step_offset = max(self._reporter.step - self._step(), self._step_offset)
        self._generators.find_own(holders)
        if self._is_pbt:
            self._settings = self._find_settings(self._parts())
        if not self.saved:
            with self.base.left_out():
                self._reporter.join(self._parts())
        elif position > self.saved["position"]:
            if self._is_pbt:
                raise ValueError(
                    "under PBT covey resumes the job, so leave out resume_from_checkpoint"
                )
            self._resume_reports_only()

    def _resume_reports_only(self) -> None:
        """For a trainer that has loaded a later checkpoint of its own."""
        self._reporter.resume_reports_only(self.saved)
        self._step_offset, self.saved = self.saved["reports"][0], {}

    def reach(self, position: Position, periods: Iterable[int] = ()) -> bool:
        """Reports or resumes, if that is due. Gives whether the saved position is still ahead.

        `periods` are the numbers of batches after which a loader starts over within an epoch.
        """
        self._position = position
        if self.saved and position < self.saved["position"]:
            self._repeat_draws()
            return True
        if self.saved:
            self._resume()
        elif self.is_due:
            self._report()
        self._mark(periods)
        return False

    def _report(self) -> None:
        self.is_due = False
        metrics, step = self._take_metrics(), self._step_offset + self._step()
        with self.base.left_out():
            is_replaced = self._reporter.report(metrics, step, self._parts())
        if is_replaced and self._settings:
            self._settings.update()

    def _resume(self) -> None:
        if self._position != self.saved["position"]:
            epoch, batches = self.saved["position"]
            raise ValueError(
                f"this job saved its state after {batches} batches of epoch {epoch}, "
                "and its data now ends before that"
            )
        parts, names = self._parts(), self.saved["parts"]
        # Weight averaging replaces the schedulers as an epoch begins, and restores its own.
        parts = {k: part for k, part in parts.items() if k in names or "scheduler" not in k}
        parts |= {k: Ignored() for k in names if k not in parts and "scheduler" in k}
        generators = self.saved["generators"]
        with self.base.left_out():
            self._reporter.resume(parts)
        # The job may have saved those of an earlier fit's data, under the same names.
        self._generators.restore(generators, 0)
        if self._settings:
            self._settings.update()

    def _mark(self, periods: Iterable[int]) -> None:
        """A loader draws its order as it starts, and may read and augment one batch ahead."""
        batch = self._position[1]
        mark = batch, self._generators.save()
        if batch == BEFORE_EPOCH:
            self._marks = {0: mark}
        else:
            self._marks |= {each: mark for each in (1, sys.maxsize, *periods) if batch % each == 0}

    def _repeat_draws(self) -> None:
        epoch, batch = self._position
        marks = dict(self.saved["marks"].values())
        if epoch == self.saved["position"][0] and batch in marks:
            self._generators.restore(marks[batch], 0)

    def _outside_weights(self) -> list[Tensor]:
        """What is trained and is no part of the model, such as the weights of a loss."""
        inside = set(map(id, self._model.parameters()))
        optimizers = filter(is_optimizer, self._optimization().values())
        groups = (group for each in optimizers for group in each.param_groups)
        return [each.data for group in groups for each in group["params"] if id(each) not in inside]

    def state_dict(self) -> State:
        return {
            "sites": self._reporter.sites,
            "outside": self._outside_weights(),
            "position": self._position,
            "reports": (self._step_offset, self._reporter.step, sorted(self._reporter.names)),
            "generators": self._generators.save(),
            "marks": self._marks,
            "frozen": [k for k, each in self._model.named_parameters() if not each.requires_grad],
            "evaluating": [k for k, each in self._model.named_modules() if not each.training],
            "base": self.base.samples(),
            **self._trainers_state(),
        }

    def load_state_dict(self, state: State) -> None:
        self.base.check(state["base"])
        for weight, saved in zip(self._outside_weights(), state["outside"], strict=False):
            weight.copy_(saved)
        if not self.saved:
            with self.base.left_out():  # since a policy may stop the job outside a report
                self._load_other(state)
            return
        # Within this same call of `resume`, a donor's state may follow and be published again.
        self.saved = {}
        self._step_offset, self._reporter.step, names = state["reports"]
        self._reporter.names.update(names)
        self._marks = state["marks"]
        self._load_own(state)
        self._generators.restore(state["generators"], 0)
        frozen, evaluating = set(state["frozen"]), set(state["evaluating"])
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for name, module in self._model.named_modules():
            module.training = name not in evaluating
