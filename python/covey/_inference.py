"""Inference in eval mode, and `evaluate`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey._data import Block
from covey._engine import Engine, Routing
from covey._interrupt import Interrupts
from covey._joining import whole_of, with_rows_first
from covey._member import Member, Purpose
from covey._native import Native
from covey._rounds import Round, Taker, in_parts
from covey._route import Route
from covey._router import Router
from covey._sources import Sources
from covey._vmap.engine import Share

Metrics = Mapping[str, Callable[[Any, Any], Any]]

_RESULT_BYTES = 32 << 20  # in flight, over all members


class Inference:
    """Runs members in eval mode over some data, any number of times."""

    def __init__(
        self, engine: Engine, members: Sequence[Member], sources: Sources, purpose: Purpose
    ) -> None:
        self.members, self.sources = members, sources
        self.routing = Routing(engine, members, purpose)
        self._modules = [module for member in members for module in member.model.modules()]
        self._has_own_modes = any(
            (kind.train, kind.eval) != (nn.Module.train, nn.Module.eval)
            for kind in {type(module) for module in self._modules}
        ) or any(
            vars(m).keys() & {"train", "eval", "training"} != {"training"} for m in self._modules
        )
        self.runs_user_code = sources.rereads or self._has_own_modes

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [module.training for module in self._modules]
        try:
            if self._has_own_modes:
                for member in self.members:
                    member.model.eval()
            else:
                for module in self._modules:
                    vars(module)["training"] = False
            with torch.inference_mode(False), torch.no_grad():
                try:
                    yield
                finally:
                    self.routing.release()
        finally:
            with Interrupts():
                # Through `train` if that may do more than set a flag. Parents come first.
                for module, training in zip(self._modules, modes, strict=True):
                    if not self._has_own_modes:
                        vars(module)["training"] = training
                    elif module.training != training:
                        module.train(training)

    def vet(self) -> None:
        with self.evaluating():
            self.routing.vet(self.sources)

    def run(self, take: Callable[[Route, Member, Block, Any], None]) -> None:
        """Passes on each member's results in order, with a leading axis of steps."""

        def deliver(routes: dict[Member, Route], member: Member, block: Block, result: Any) -> None:
            take(routes[member], member, block, result)

        with self.evaluating():
            for router, work in self.routing.rounds(self.sources):
                routes = {member: router.route(member, block) for member, block in work}
                size = sum(route.trace.result_bytes for route in routes.values())
                for part in in_parts(work, max(1, _RESULT_BYTES // max(1, size))):
                    self._run(router, router.divide(part), functools.partial(deliver, routes))
            self.routing.engine.traffic.drain()

    def _run(self, router: Router, shares: dict[str, Round], take: Taker) -> None:
        engine = router.engine
        with engine.limiting_pytorch():
            stacked = [Share(router.subject(*pair)) for pair in shares["vmap"]]
            router.vmap.infer(stacked, engine.traffic, take)
            router.loop(shares["loop"]).infer(router.purpose, take)
        Native(router).infer(shares["native"], take)


class _Score:
    """One member's loss and accuracy, which need no outputs kept."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._loss = self._weight = 0.0
        self._correct = self._labelled = 0
        self._has_labels = False
        self.kept: list[Any] = []

    def add(self, rows: int, route: Route, losses: Tensor | None, output: Any, target: Any) -> None:
        if losses is not None:
            self._add_losses(rows, route, losses.flatten().double(), target)
        if isinstance(output, Tensor) and isinstance(target, Tensor):
            self._add_guesses(output, target, route.trace.averaging.ignored)

    def _add_losses(self, rows: int, route: Route, losses: Tensor, target: Any) -> None:
        averaging = route.trace.averaging
        if averaging.summed:
            self._loss, self._weight = self._loss + float(losses.sum()), 1
            return
        weights = torch.full_like(losses, rows)
        if averaging.by_label:
            labels = target.long().reshape(len(losses), -1)
            counted = labels != averaging.ignored
            if averaging.class_weights is not None:
                counted = route.tensors[averaging.class_weights].cpu()[labels * counted] * counted
            weights = counted.sum(1).double()
        self._loss += float((losses * weights)[weights != 0].sum())
        self._weight += float(weights.sum())

    def _add_guesses(self, output: Tensor, target: Tensor, ignored: int | None) -> None:
        is_labels = not target.is_floating_point() and target.dtype != torch.bool
        if not is_labels or output.dim() < 3 or output.shape[2] < 2:
            return
        shape = output.shape[:2] + output.shape[3:]
        if target.shape not in (shape, (*shape[:2], 1, *shape[2:])):
            return
        self._has_labels = True
        best, chosen = output.max(2)
        labels = target.long().reshape(shape)
        labelled = (labels >= 0) & (labels != (-1 if ignored is None else ignored))
        self._correct += int(((chosen == labels) & labelled & ~best.isnan()).sum())
        self._labelled += int(labelled.sum())

    def results(self, metrics: Metrics) -> dict[str, float]:
        results = {}
        if self._member.loss is not None:
            results["loss"] = self._loss / self._weight if self._weight else math.nan
        if self._has_labels:
            results["accuracy"] = self._correct / self._labelled if self._labelled else math.nan
        whole = whole_of(self._member, with_rows_first(self.kept)) if metrics else ()
        self.kept = []
        for name, metric in metrics.items():
            try:
                results[name] = float(metric(*whole))
            except Exception as error:
                raise ValueError(
                    f"member {self._member.index}: the metric {name!r} failed with "
                    f"{type(error).__name__}: {error}"
                ) from error
        return results


def evaluate(inference: Inference, metrics: Metrics) -> dict[str, Tensor]:
    scores = {member: _Score(member) for member in inference.members}

    def take(route: Route, member: Member, block: Block, result: Any) -> None:
        scores[member].add(block.batch_size, route, *result)
        if metrics:
            scores[member].kept.append((block.batch_size, result[1:]))

    inference.run(take)
    results = [score.results(metrics) for score in scores.values()]
    names = dict.fromkeys(name for result in results for name in result)
    return {
        name: torch.tensor([r.get(name, math.nan) for r in results], device="cpu") for name in names
    }
