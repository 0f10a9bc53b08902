"""Makes a member's loss of the user's criterion, and of the weights of classes or of rows."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from covey.sklearn._folds import Fold, Weights
from covey.sklearn._network import Targets
from covey.sklearn._settings import Recipe, is_class

DEFAULT_CRITERIA = {
    Targets.NUMBERS: nn.MSELoss,
    Targets.CLASSES: nn.CrossEntropyLoss,
    Targets.LABELS: nn.BCEWithLogitsLoss,
}
_BINARY = (nn.BCELoss, nn.BCEWithLogitsLoss)
_Criterion = Callable[[Tensor, Tensor], Tensor]


class Objective(NamedTuple):
    """What a fold's members learn. The targets and the rows' weights are those of all rows."""

    kind: Targets
    targets: Tensor
    class_weight: Tensor | None = None
    row_weight: Tensor | None = None

    @classmethod
    def of(cls, kind: Targets, targets: Tensor, weights: Weights, fold: Fold) -> "Objective":
        """The training rows' weights get a mean of 1, so that their unit changes no step."""
        if weights is None:
            return cls(kind, targets)
        scaled = torch.from_numpy(weights / weights[fold.train].mean())
        return cls(kind, targets, None, scaled.float())

    def columns(self) -> tuple[Tensor, ...]:
        return (self.targets,) if self.row_weight is None else (self.targets, self.row_weight)


def with_weights(network: nn.Module, batch: Any) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    rows, targets, weights = batch
    return network(rows), (targets, weights)


class _OnLogits(nn.Module):
    """Gives a classifier's criterion the form of output that it expects."""

    def __init__(self, criterion: _Criterion) -> None:
        super().__init__()
        self.criterion = criterion

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        if not isinstance(self.criterion, _BINARY):
            # Log-probabilities are logits too, so they suit NLL and cross-entropy alike.
            return self.criterion(logits.log_softmax(1), labels)
        if labels.dim() == 1:
            if logits.shape[1] > 2:
                raise ValueError(f"the criterion is for two classes, and y has {logits.shape[1]}")
            logits = logits[:, 1] - logits[:, 0]
        is_on_logits = isinstance(self.criterion, nn.BCEWithLogitsLoss)
        loss: Tensor = self.criterion(logits if is_on_logits else logits.sigmoid(), labels.float())
        return loss


class _Weighted(nn.Module):
    """It does not divide by a batch's own weight, which would favour the rows of light batches."""

    def __init__(self, each_loss: _Criterion, is_summed: bool) -> None:
        super().__init__()
        self.each_loss, self.is_summed = each_loss, is_summed

    def forward(self, output: Tensor, target: tuple[Tensor, Tensor]) -> Tensor:
        targets, weights = target
        losses = self.each_loss(output, targets)
        if losses.shape[:1] != weights.shape:
            raise ValueError(
                "sample_weight needs a loss for each row, but the criterion gives the shape "
                f"{list(losses.shape)}; let it take reduction='none', as PyTorch's losses do"
            )
        weighted = losses.reshape(len(weights), -1) * weights[:, None]
        return weighted.sum() if self.is_summed else weighted.mean()


def _reduction_of(criterion: Any, settings: dict[str, Any]) -> Any:
    """None if it has no such option."""
    if isinstance(criterion, nn.Module):
        return getattr(criterion, "reduction", None)
    parameter = inspect.signature(criterion).parameters.get("reduction")
    return parameter and settings.get("reduction", parameter.default)


def _made(criterion: Any, settings: dict[str, Any]) -> Any:
    if is_class(criterion):
        return criterion(**copy.deepcopy(settings))
    if not isinstance(criterion, nn.Module):
        return functools.partial(criterion, **settings) if settings else criterion
    criterion = copy.deepcopy(criterion)
    vars(criterion).update(settings)
    return criterion


def loss_for(recipe: Recipe, objective: Objective) -> Any:
    given, settings = recipe.criterion, recipe.criterion_settings
    if objective.class_weight is not None:
        if not is_class(given) or "weight" in settings:
            raise ValueError("class_weight needs a criterion that is a class, and sets its weight")
        settings = settings | {"weight": objective.class_weight}
    reduction = None if objective.row_weight is None else _reduction_of(given, settings)
    criterion = _made(given, settings | ({"reduction": "none"} if reduction else {}))
    if objective.class_weight is not None and isinstance(criterion, _BINARY):
        raise ValueError("a binary criterion has no weights for classes; use the default one")
    if objective.kind is Targets.CLASSES:
        takes_logits = type(criterion) is nn.CrossEntropyLoss
    else:
        takes_logits = objective.kind is Targets.NUMBERS or not isinstance(criterion, nn.BCELoss)
    criterion = criterion if takes_logits else _OnLogits(criterion)
    return criterion if objective.row_weight is None else _Weighted(criterion, reduction == "sum")
