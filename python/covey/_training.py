"""`fit` and `step`."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from covey import _loop as loop
from covey import _optimizers as optimizers
from covey._data import Block
from covey._inference import Inference, Metrics, evaluate
from covey._interrupt import Interrupts
from covey._member import Member, Purpose, name_members
from covey._native import Native
from covey._progress import Progress
from covey._router import Engine, Router, warn
from covey._sharing import check_ownership
from covey._sources import Sources


@dataclass(frozen=True, eq=False)
class History:
    """What `Fleet.fit` returns.

    Attributes:
        loss: `[epochs, members]`: each epoch's batch losses, averaged by their rows.
        validation: `[epochs, members]` for each name that `Fleet.evaluate` gives.
        configs: each member's optimizer options (those of its first group) when the call began.
    """

    loss: Tensor
    validation: dict[str, Tensor]
    configs: list[dict[str, Any]]


class _Tally:
    """Each member's mean loss over an epoch, so far."""

    def __init__(self, members: Sequence[Member], progress: Progress | None) -> None:
        self._sums = dict.fromkeys(members, (0.0, 0))
        self._progress = progress

    def watch(self, news: Sequence[tuple[Member, Block, int, float]], is_final: bool) -> None:
        if not is_final and self._progress is None:
            return
        sums = self._sums if is_final else dict(self._sums)
        for member, block, steps, loss in news:
            total, rows = sums[member]
            sums[member] = (total + loss * block.batch_size, rows + steps * block.batch_size)
        if self._progress is not None:
            steps = sum(entry[2] for entry in news)
            self._progress.show(steps, is_final, (t / rows for t, rows in sums.values() if rows))

    def losses(self) -> list[float]:
        return [total / rows for total, rows in self._sums.values()]


class _Training:
    def __init__(self, engine: Engine, members: Sequence[Member], sources: Sources) -> None:
        for member in members:
            if member.optimizer is None or member.loss is None:
                missing = "optimizers" if member.optimizer is None else "a loss"
                raise ValueError(f"member {member.index}: without {missing} a fleet only infers")
        self._engine, self._members, self._sources = engine, members, sources
        self.route_anew()

    def route_anew(self) -> None:
        check_ownership(self._engine.members)
        self._router = Router(self._engine, self._members, Purpose.TRAIN)
        self._native = Native(self._router)
        self._is_vetted = self._is_separate = False

    def vet(self) -> None:
        for stretch in Sources([s for s in self._sources.sources if not s.rereads]).epoch():
            self._router.prepare(stretch)
        self._is_vetted = True

    def epoch(self, progress: Progress | None) -> list[float]:
        tally = _Tally(self._members, progress)
        for stretch in self._sources.epoch():
            self._router.prepare(stretch, is_new_data=self._sources.rereads or not self._is_vetted)
            if not self._is_separate:
                optimizers.separate_state(self._engine.members)
                self._is_separate = True
            for work in stretch:
                fast, slow = self._router.divide(work)
                self._native.train(fast, tally.watch)
                loop.train(slow, self._engine.threads.limit, tally.watch)
        return tally.losses()


def _report_divergence(members: Sequence[Member], losses: Sequence[float], when: str) -> None:
    diverged = []
    for member, loss in zip(members, losses, strict=True):
        if not math.isfinite(loss) and not member.divergence_reported:
            diverged.append(member)
        member.divergence_reported = not math.isfinite(loss)
    if diverged:
        warn(f"{name_members(diverged)} diverged: the loss is NaN or infinite{when}")


def _end_epoch(members: Sequence[Member], watched: Sequence[float]) -> None:
    with Interrupts():
        for member, loss in zip(members, watched, strict=True):
            member.epochs += 1
            if member.schedule == "epoch" and member.scheduler is not None:
                metric = [loss] if isinstance(member.scheduler, ReduceLROnPlateau) else []
                optimizers.step_scheduler(member.optimizer, member.scheduler, *metric)


def _config(member: Member) -> dict[str, Any]:
    assert member.optimizer is not None
    options = member.optimizer.param_groups[0]
    return {
        name: value.item() if isinstance(value, Tensor) else value
        for name, value in options.items()
        if name in member.optimizer.defaults
    }


@contextlib.contextmanager
def _with_gradients() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def fit(
    engine: Engine,
    members: Sequence[Member],
    sources: Sources,
    epochs: int,
    validation: Inference | None,
    metrics: Metrics,
    show_progress: bool | None,
) -> History:
    losses, scores = [], []
    steps = sources.steps()
    # The user's code may anneal something between epochs, and then the traces are stale.
    runs_user_code = (
        sources.rereads
        or (validation is not None and (validation.sources.rereads or bool(metrics)))
        or any(member.scheduler is not None for member in members)
    )
    with _with_gradients():
        training = _Training(engine, members, sources)
        configs = [_config(member) for member in members]
        training.vet()
        if validation is not None:
            validation.vet()
        with Progress.open(show_progress, epochs, steps) as progress:
            for epoch in range(epochs):
                if epoch > 0 and runs_user_code:
                    training.route_anew()
                if progress is not None:
                    progress.begin_epoch(epoch)
                losses.append(training.epoch(progress))
                _report_divergence(members, losses[-1], f" in epoch {epoch + 1}")
                if validation is not None:
                    if runs_user_code:
                        validation.forget_routes()
                    scores.append(evaluate(validation, metrics))
                _end_epoch(members, scores[-1]["loss"].tolist() if scores else losses[-1])
    names = scores[0] if scores else ()
    return History(
        torch.tensor(losses).reshape(epochs, len(members)),
        {name: torch.stack([score[name] for score in scores]) for name in names},
        configs,
    )


def step(engine: Engine, members: Sequence[Member], sources: Sources) -> Tensor:
    with _with_gradients():
        losses = _Training(engine, members, sources).epoch(None)
    _report_divergence(members, losses, "")
    return torch.tensor(losses)
