"""`evaluate` and `predict`."""

import contextlib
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
from covey._router import Engine, Router
from covey._sources import Sources

Metrics = Mapping[str, Callable[[Any, Any], Any]]

_RESULT_BYTES = 32 << 20  # in flight, over all members


class Inference:
    """Runs members in eval mode over some data, any number of times."""

    def __init__(
        self, engine: Engine, members: Sequence[Member], sources: Sources, purpose: Purpose
    ) -> None:
        self.members, self.sources = members, sources
        self._modules = [module for member in members for module in member.model.modules()]
        self._engine, self._purpose = engine, purpose
        self._router: Router | None = None

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[Router]:
        modes = [module.training for module in self._modules]
        try:
            for member in self.members:
                member.model.eval()
            with torch.inference_mode(False), torch.no_grad():
                self._router = self._router or Router(self._engine, self.members, self._purpose)
                yield self._router
        finally:
            with Interrupts():
                for module, training in zip(self._modules, modes, strict=True):
                    vars(module)["training"] = training

    def forget_routes(self) -> None:
        self._router = None

    def vet(self) -> None:
        """Finds bad input now, where that takes no reading of the user's Dataset or iterable."""
        with self._evaluating() as router:
            for stretch in Sources([s for s in self.sources.sources if not s.rereads]).epoch():
                router.prepare(stretch)

    def run(self, take: Callable[[Member, Block, Any], None]) -> None:
        """Passes on each member's results in order, with a leading axis of steps."""
        with self._evaluating() as router:
            native = Native(router)
            for stretch in self.sources.epoch():
                router.prepare(stretch)
                for work in stretch:
                    size = sum(router.route(*pair).trace.result_bytes for pair in work)
                    for part in in_parts(work, max(1, _RESULT_BYTES // max(1, size))):
                        fast, slow = router.divide(part)
                        for pair, result in zip(fast, native.infer(fast), strict=True):
                            take(*pair, result)
                        for entry in loop.infer(slow, self._engine.threads.limit, self._purpose):
                            take(*entry)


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

    def _weights(self, rows: int, losses: Tensor, target: Any) -> Tensor:
        """How much each batch counts, so that a mean is that of the whole set."""
        loss = self._member.loss
        by_class = type(loss) in (nn.CrossEntropyLoss, nn.NLLLoss)
        if not by_class or not isinstance(target, Tensor) or target.is_floating_point():
            return torch.full_like(losses, rows)
        assert isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
        counted = (target != loss.ignore_index).reshape(len(losses), -1)
        if loss.weight is not None:
            counted = loss.weight.cpu()[target.reshape(counted.shape).long() * counted] * counted
        return counted.sum(1).double()

    def add(self, rows: int, losses: Tensor | None, output: Any, target: Any) -> None:
        if losses is not None:
            losses = losses.flatten().double()
            if getattr(self._member.loss, "reduction", None) == "sum":
                self._loss, self._weight = self._loss + float(losses.sum()), 1
            else:
                weights = self._weights(rows, losses, target)
                self._loss += float((losses * weights)[weights != 0].sum())
                self._weight += float(weights.sum())
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            return
        is_labels = not target.is_floating_point() and target.dtype != torch.bool
        has_classes = output.dim() > 2 and output.shape[2] > 1
        if is_labels and has_classes and target.shape == output.shape[:2] + output.shape[3:]:
            self._has_labels = True
            best, chosen = output.max(2)
            target = target.long()
            labelled = (target >= 0) & (target != getattr(self._member.loss, "ignore_index", -1))
            self._correct += int(((chosen == target) & labelled & ~best.isnan()).sum())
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

    def take(member: Member, block: Block, result: Any) -> None:
        scores[member].add(block.batch_size, *result)
        if metrics:
            scores[member].kept.append(result[1:])

    inference.run(take)
    results = [score.results(metrics) for score in scores.values()]
    names = dict.fromkeys(name for result in results for name in result)
    return {name: torch.tensor([r.get(name, math.nan) for r in results]) for name in names}


def predict(inference: Inference) -> Any:
    parts: dict[Member, list[Any]] = {member: [] for member in inference.members}
    inference.run(lambda member, _, result: parts[member].append(result))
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
