"""`evaluate` and `predict`."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from covey import _loop as loop
from covey._data import Block
from covey._interrupt import Interrupts
from covey._member import Member, Purpose
from covey._native import Native, in_parts
from covey._router import Engine, Route, Routing
from covey._sources import Sources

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
        self.runs_user_code = sources.rereads or any(
            (type(module).train, type(module).eval) != (nn.Module.train, nn.Module.eval)
            for module in self._modules
        )

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [module.training for module in self._modules]
        try:
            for member in self.members:
                member.model.eval()
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            with Interrupts():
                # Through `train`, which may do more than set a flag. Parents come first.
                for module, training in zip(self._modules, modes, strict=True):
                    if module.training != training:
                        module.train(training)

    def vet(self) -> None:
        with self._evaluating():
            self.routing.vet(self.sources)

    def run(self, take: Callable[[Member, Block, Route, Any], None]) -> None:
        """Passes on each member's results in order, with a leading axis of steps."""
        with self._evaluating():
            for router, work in self.routing.rounds(self.sources):
                size = sum(router.route(*pair).trace.result_bytes for pair in work)
                for part in in_parts(work, max(1, _RESULT_BYTES // max(1, size))):
                    fast, slow = router.divide(part)
                    results = zip(fast, Native(router).infer(fast), strict=True)
                    for pair, result in itertools.chain(results, loop.infer(slow, router)):
                        take(*pair, router.route(*pair), result)


def _whole(member: Member, parts: Sequence[Any]) -> Any:
    """Joins batches along their rows."""

    def join(*leaves: Any) -> Any:
        if leaves[0] is None:
            return None
        if not isinstance(leaves[0], Tensor):
            raise ValueError(f"it returns a {type(leaves[0]).__name__}, not a tensor")
        return torch.cat([leaf.flatten(0, 1) if leaf.dim() > 1 else leaf for leaf in leaves])

    try:
        return pytree.tree_map(join, *parts)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"member {member.index}: its batches cannot be joined: {error}") from error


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
        whole = _whole(self._member, self.kept) if metrics else ()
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

    def take(member: Member, block: Block, route: Route, result: Any) -> None:
        scores[member].add(block.batch_size, route, *result)
        if metrics:
            scores[member].kept.append(result[1:])

    inference.run(take)
    results = [score.results(metrics) for score in scores.values()]
    names = dict.fromkeys(name for result in results for name in result)
    return {name: torch.tensor([r.get(name, math.nan) for r in results]) for name in names}


def predict(inference: Inference) -> Any:
    parts: dict[Member, list[Any]] = {member: [] for member in inference.members}
    inference.run(lambda member, _block, _route, result: parts[member].append(result))
    outputs = [_whole(member, parts.pop(member)) for member in inference.members]

    def describe(output: Any) -> Any:
        return pytree.tree_map_only(Tensor, lambda t: str(list(t.shape)), output)

    for member, output in zip(inference.members, outputs, strict=True):
        if describe(output) != describe(outputs[0]):
            raise ValueError(
                f"member {member.index}: its output {describe(output)} does not stack with member "
                f"{inference.members[0].index}'s {describe(outputs[0])}; predict them apart, "
                "through fleet[indices]"
            )
    return pytree.tree_map(lambda *t: None if t[0] is None else torch.stack(t), *outputs)
