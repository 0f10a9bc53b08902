"""One epoch of training, and `step`."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey import _optimizers as optimizers
from covey._data import Block
from covey._each import Each
from covey._engine import Engine, Routing
from covey._interrupt import Interrupts
from covey._member import Member, Purpose, name_members
from covey._messages import warn
from covey._native import Native
from covey._progress import Progress
from covey._repeat import Repeat
from covey._rounds import Round, Watcher, in_scheduled_parts
from covey._router import Router
from covey._sources import Sources
from covey._vmap.engine import Share


class Tally:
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


def training_routing(engine: Engine, members: Sequence[Member]) -> Routing:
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


def train_epoch(routing: Routing, sources: Sources, tally: Tally) -> list[float]:
    for router, work in routing.rounds(sources):
        shares, engine = router.divide(work), router.engine
        if shares["loop"] or shares["vmap"]:
            with engine.limiting_pytorch():
                # The loop first, since its members are likeliest to fail for a reason of their own.
                router.loop(shares["loop"]).train(tally.watch)
                for part in in_scheduled_parts(shares["vmap"]):
                    _train_stacked(router, part, tally.watch)
        Native(router, routing.read_ahead).train(shares["native"], tally.watch)
    routing.engine.traffic.drain()
    return tally.losses()


def report_divergence(
    members: Sequence[Member], losses: Sequence[float], what: str, when: str = ""
) -> None:
    diverged = []
    for member, loss in zip(members, losses, strict=True):
        if not math.isfinite(loss) and not member.divergence_reported:
            diverged.append(member)
        member.divergence_reported = not math.isfinite(loss)
    if diverged:
        warn(f"{name_members(diverged)} diverged: {what} is NaN or infinite{when}")


@contextlib.contextmanager
def with_gradients() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def step(engine: Engine, members: Sequence[Member], batch: tuple[Any, ...]) -> Tensor:
    routing, losses = training_routing(engine, members), None
    is_shared = not any(isinstance(part, Each) for part in batch)
    with with_gradients(), contextlib.closing(routing):
        router = routing.router()
        if is_shared and router.repeat is not None:
            losses = router.repeat.run(Sources.of_one_batch(members[:1], batch).only_block())
        if losses is None:
            sources = Sources.of_one_batch(members, batch)
            losses = train_epoch(routing, sources, Tally(members, None))
            if is_shared and router.survey.holds():  # or the next step has another router
                router.repeat = Repeat.of(router, members, sources.only_block())
    report_divergence(members, losses, "the loss")
    return torch.from_numpy(np.array(losses)).to(torch.get_default_dtype())
