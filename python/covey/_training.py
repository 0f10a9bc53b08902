"""`fit` and `step`."""

import contextlib
import math
import operator
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from covey import _optimizers as optimizers
from covey._data import Block
from covey._each import Each
from covey._engine import Engine, Routing
from covey._inference import Inference, Metrics, evaluate
from covey._interrupt import Interrupts
from covey._member import Member, Purpose, name_members
from covey._messages import blaming, warn
from covey._native import Native
from covey._progress import Progress
from covey._repeat import Repeat
from covey._rounds import Round, Watcher, in_scheduled_parts
from covey._router import Router
from covey._sources import Sources
from covey._vmap.engine import Share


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


def _routing(engine: Engine, members: Sequence[Member]) -> Routing:
    for member in members:
        if member.optimizer is None or member.loss is None:
            missing = "optimizers" if member.optimizer is None else "a loss"
            raise ValueError(f"member {member.index}: without {missing} a fleet only infers")
    return Routing(engine, members, Purpose.TRAIN)


def _train_stacked(router: Router, work: Round, watch: Watcher) -> None:
    shares = [Share(router.subject(*pair)) for pair in work]
    current = router.survey.settings()
    with (
        Interrupts() as interrupts,
        optimizers.settings_ahead(work, current, lambda i: shares[i].done) as settings,
    ):
        for share, own in zip(shares, settings, strict=True):
            share.settings = own
        router.vmap.train(shares, router.engine.traffic, watch, interrupts)


def _epoch(routing: Routing, sources: Sources, tally: _Tally) -> list[float]:
    for router, work in routing.rounds(sources):
        shares, engine = router.divide(work), router.engine
        if shares["loop"] or shares["vmap"]:
            with engine.limiting_pytorch():
                # The loop first, since its members are likeliest to fail for a reason of their own.
                router.loop(shares["loop"]).train(tally.watch)
                for part in in_scheduled_parts(shares["vmap"]):
                    _train_stacked(router, part, tally.watch)
        Native(router).train(shares["native"], tally.watch)
    routing.engine.traffic.drain()
    return tally.losses()


def _report_divergence(
    members: Sequence[Member], losses: Sequence[float], what: str, when: str = ""
) -> None:
    diverged = []
    for member, loss in zip(members, losses, strict=True):
        if not math.isfinite(loss) and not member.divergence_reported:
            diverged.append(member)
        member.divergence_reported = not math.isfinite(loss)
    if diverged:
        warn(f"{name_members(diverged)} diverged: {what} is NaN or infinite{when}")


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


def _end_epoch(members: Sequence[Member], scores: dict[str, Tensor]) -> None:
    _require_metrics(members, scores)
    with Interrupts():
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
        or (validation is not None and (validation.runs_user_code or bool(metrics)))
        or any(member.scheduler is not None for member in members)
    )
    routing = _routing(engine, members)
    with _with_gradients(), contextlib.closing(routing):
        configs = [_config(member) for member in members]
        routing.vet(sources)
        if validation is None:
            _require_metrics(members, ["loss"])
        else:
            validation.vet()
        with Progress.open(show_progress, epochs, steps) as progress:
            for epoch in range(epochs):
                if progress is not None:
                    progress.begin_epoch(epoch)
                if runs_user_code and (epoch > 0 or validation is not None):
                    routing.close()
                losses.append(_epoch(routing, sources, _Tally(members, progress)))
                if runs_user_code or validation is not None:
                    routing.release()
                _report_divergence(members, losses[-1], "the loss", f" in epoch {epoch + 1}")
                if validation is not None:
                    if runs_user_code:
                        validation.routing.close()
                    scores.append(evaluate(validation, metrics))
                _end_epoch(members, scores[-1] if scores else {"loss": torch.tensor(losses[-1])})
    if epochs:  # the last update may be the one that overflowed
        sums = [
            float(sum(p.detach().sum().cpu() for p in member.optimized())) for member in members
        ]
        _report_divergence(members, list(map(operator.add, sums, losses[-1])), "a weight")
    names = scores[0] if scores else ()
    return History(
        torch.tensor(losses).reshape(epochs, len(members)),
        {name: torch.stack([score[name] for score in scores]) for name in names},
        configs,
    )


def step(engine: Engine, members: Sequence[Member], batch: tuple[Any, ...]) -> Tensor:
    routing, losses = _routing(engine, members), None
    is_shared = not any(isinstance(part, Each) for part in batch)
    with _with_gradients(), contextlib.closing(routing):
        router = routing.router()
        if is_shared and router.repeat is not None:
            losses = router.repeat.run(Sources.of_one_batch(members[:1], batch).only_block())
        if losses is None:
            sources = Sources.of_one_batch(members, batch)
            losses = _epoch(routing, sources, _Tally(members, None))
            if is_shared and router.survey.holds():  # or the next step has another router
                router.repeat = Repeat.of(router, members, sources.only_block())
    _report_divergence(members, losses, "the loss")
    return torch.from_numpy(np.array(losses)).to(torch.get_default_dtype())
