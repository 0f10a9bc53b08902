"""`fit`: epochs, validation, schedulers and the policy."""

import math
import operator
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from covey import _optimizers as optimizers
from covey import _report
from covey._engine import Engine
from covey._inference import Inference, Metrics, evaluate
from covey._interrupt import Interrupts
from covey._member import Member, Purpose
from covey._messages import blaming, warn
from covey._population import lineage
from covey._population.fleets import Population, Standing
from covey._population.lineage import Copy, Values
from covey._population.policies import Mode, Policy
from covey._progress import Progress
from covey._sources import Sources
from covey._training import Tally, report_divergence, train_epoch, training_routing, with_gradients


@dataclass(frozen=True, eq=False)
class History:
    """What `Fleet.fit` returns. A policy's epochs count from its first call.

    Attributes:
        loss: `[epochs, members]`: each epoch's batch losses, averaged by their rows. NaN after a
            member stops.
        validation: likewise, for each name that `Fleet.evaluate` gives.
        configs: each member's optimizer options (those of its first group) when the call began.
            Under PBT they are those at its end, with the other keys of the space.
        stopped: for each member that the policy has stopped, after how many epochs.
        lineage: under PBT, who copied whom.
    """

    loss: Tensor
    validation: dict[str, Tensor]
    configs: list[dict[str, Any]]
    stopped: dict[int, int] = field(default_factory=dict)
    lineage: list[Copy] = field(default_factory=list)
    _origins: list[Values] = field(default_factory=list, repr=False)
    # The policy's name, metric and mode, since the policy itself may not pickle.
    _ranking: tuple[str, str, Mode] | None = field(default=None, repr=False)
    _epochs_before: Sequence[int] = field(default=(), repr=False)

    def schedule(self, member: int) -> list[tuple[int, Values]]:
        """Under PBT, each set of values that its weights trained with, and from which epoch."""
        return lineage.schedule(self.lineage, self._origins or [{}] * len(self.configs), member)

    def report(
        self,
        html: _report.File | None = None,
        *,
        csv: _report.File | None = None,
        json: _report.File | None = None,
        tensorboard: _report.File | None = None,
        configs: Sequence[Mapping[str, Any]] | None = None,
        metric: str | None = None,
        mode: Mode | None = None,
    ) -> str:
        """Gives the leaderboard as text, and writes the files that `covey report` would.

        Args:
            html, csv, json: files to write.
            tensorboard: a folder for event files.
            configs: for each member, settings that its optimizer does not show, such as a width.
            metric, mode: what ranks the members, and whether "min" or "max" is best. By default
                the policy's, or else the validation's accuracy, or else the loss.
        """
        files = {"html": html, "csv": csv, "json": json, "tensorboard": tensorboard}
        return _report.report(self, files, configs, metric, mode)

    def _repr_html_(self) -> str:
        return _report.for_notebook(self)


def _plateau_metric(member: Member) -> str | None:
    if not isinstance(member.scheduler, ReduceLROnPlateau):
        return None
    return "accuracy" if member.scheduler.mode == "max" else "loss"


def _require_metrics(members: Sequence[Member], names: Container[str]) -> None:
    for member in members:
        if (name := _plateau_metric(member)) and name not in names:
            raise ValueError(
                f'member {member.index}: ReduceLROnPlateau(mode="max") watches the validation '
                'accuracy, and there is none; pass validation=, or a metric named "accuracy"'
            )


def _count_epoch(members: Sequence[Member], scores: dict[str, Tensor]) -> None:
    for position, member in enumerate(members):
        member.epochs += 1
        if member.is_scheduled_each("epoch"):
            name = _plateau_metric(member)
            metric = [float(scores[name][position])] if name else []
            with blaming(member):
                optimizers.step_scheduler(member.optimizer, member.scheduler, *metric)


def _config(member: Member) -> dict[str, Any]:
    assert member.optimizer is not None
    options = member.optimizer.param_groups[0]
    return {
        name: value.item() if isinstance(value, Tensor) else value
        for name, value in options.items()
        if name in member.optimizer.defaults
    }


class Fit:
    def __init__(
        self,
        engine: Engine,
        members: Sequence[Member],
        sources: Sources,
        validation: Inference | None,
        metrics: Metrics,
        policy: Policy | None,
    ) -> None:
        self._engine, self._members, self._metrics = engine, members, metrics
        # These four shrink as members stop.
        self._active, self._sources, self._validation = members, sources, validation
        self._routing = training_routing(engine, members)
        scored_on = sources if validation is None else validation.sources
        self._population = None if policy is None else Population(members, policy, scored_on)
        # The user's code may anneal something between epochs, and then the traces are stale.
        self._may_change_data = sources.rereads or (
            validation is not None and (validation.runs_user_code or bool(metrics))
        )
        self._runs_user_code = self._may_change_data or any(
            m.scheduler is not None for m in members
        )
        self._ranking = (
            (policy._options()["policy"], policy.metric, policy.mode) if policy else None
        )
        self._epochs_before = [
            self._population.epochs() if self._population else m.epochs for m in members
        ]
        self._losses: list[Tensor] = []
        self._scores: list[dict[str, Tensor]] = []

    def run(self, epochs: int, show_progress: bool | None) -> History:
        configs = [_config(member) for member in self._members]
        with with_gradients():
            try:
                self._vet()
                self._train(epochs, show_progress)
            finally:
                self._routing.close()
            if self._population and self._losses:
                with Interrupts():
                    self._population.restore_best()
        return self._history(epochs, configs)

    def _vet(self) -> None:
        population = self._population
        if population and self._validation is None:
            population.check_metric(["loss"], "; the others need validation=")
        elif population:
            population.check_metric(dict.fromkeys(["loss", "accuracy", *self._metrics]))
        if not self._drop_stopped():
            warn("the policy has stopped every member; a fit without it lets them train again")
            return
        if population:
            population.restore_choices()
        self._routing.vet(self._sources)
        if self._validation is None:
            _require_metrics(self._active, ["loss"])
        else:
            self._validation.vet()
        if population:
            population.begin()
        else:
            Standing.drop(self._members)

    def _drop_stopped(self) -> bool:
        """False if none is left."""
        active = self._population.active() if self._population else self._active
        if active and len(active) < len(self._active):
            self._routing.retire()
            self._routing = training_routing(self._engine, active)
            self._sources = self._sources.only_for(set(active))
            if self._validation is not None:
                self._validation.routing.retire()
                rows = self._validation.sources.only_for(set(active))
                self._validation = Inference(self._engine, active, rows, Purpose.EVALUATE)
            self._active = active
        return bool(active)

    def _train(self, epochs: int, show_progress: bool | None) -> None:
        losses: list[float] = []
        with Progress.open(show_progress, epochs, self._sources.steps()) as progress:
            for epoch in range(epochs):
                if not self._drop_stopped():
                    break
                if progress is not None:
                    progress.begin_epoch(epoch, self._sources.steps())
                losses = self._epoch(epoch, progress)
        self._routing.release()
        if losses:  # the last update may be the one that overflowed
            sums = [float(sum(p.detach().sum().cpu() for p in m.optimized())) for m in self._active]
            report_divergence(self._active, list(map(operator.add, sums, losses)), "a weight")

    def _epoch(self, epoch: int, progress: Progress | None) -> list[float]:
        routing, validation, population = self._routing, self._validation, self._population
        copies = population is not None and population.has_copies_to_make()
        if copies or (self._runs_user_code and (epoch > 0 or validation is not None)):
            routing.close()
        if self._may_change_data and epoch > 0:
            routing.engine.traffic.forget_copies()
            routing.engine.threads.trim()
        if population and copies:
            with Interrupts():
                population.make_copies()
        losses = train_epoch(routing, self._sources, Tally(self._active, progress))
        if self._runs_user_code or validation is not None or population:
            routing.release()
        self._losses.append(self._for_all(torch.tensor(losses, device="cpu")))
        report_divergence(self._active, losses, "the loss", f" in epoch {epoch + 1}")
        scores = {"loss": torch.tensor(losses, device="cpu")}
        if validation is not None:
            if self._runs_user_code or copies:
                validation.routing.close()
            scores = evaluate(validation, self._metrics)
            self._scores.append({name: self._for_all(own) for name, own in scores.items()})
        _require_metrics(self._active, scores)
        with Interrupts():
            _count_epoch(self._active, scores)
            if population:
                population.end_epoch(self._active, scores)
        return losses

    def _for_all(self, values: Tensor) -> Tensor:
        """With NaN for the members that have stopped."""
        if len(self._active) == len(self._members):
            return values
        active = set(self._active)
        whole = values.new_full([len(self._members)], math.nan)
        whole[torch.tensor([member in active for member in self._members], device="cpu")] = values
        return whole

    def _history(self, epochs: int, configs: list[dict[str, Any]]) -> History:
        blank = torch.full([len(self._members)], math.nan, device="cpu")

        def table(rows: list[Tensor]) -> Tensor:
            return (
                torch.stack([*rows, *[blank] * (epochs - len(rows))]) if epochs else blank[None][:0]
            )

        names = list(self._scores[0]) if self._scores else []
        population = self._population
        if population and self._validation and epochs and not names:
            names = [population.metric]
        loss = table(self._losses)
        validation = {name: table([row.get(name, blank) for row in self._scores]) for name in names}
        if population is None:
            return History(loss, validation, configs, _epochs_before=self._epochs_before)
        if values := population.values():
            configs = [_config(m) | own for m, own in zip(self._members, values, strict=True)]
        return History(
            loss,
            validation,
            configs,
            population.stopped,
            population.lineage(),
            population.origins(),
            self._ranking,
            self._epochs_before,
        )
