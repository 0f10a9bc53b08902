"""The classifier and the regressor: their parameters, their targets and their predictions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, is_multilabel

from covey.sklearn._folds import Fold, Moments, Rows, Weights, weights_of
from covey.sklearn._losses import Objective
from covey.sklearn._network import Targets
from covey.sklearn._search import Search


class FleetClassifier(ClassifierMixin, Search):  # type: ignore[misc]
    """Cross-validates a PyTorch module over a grid, with all folds and configurations in one fleet.

    It predicts with the best configuration's *bag*: the mean of that configuration's fold models.

    Args:
        build: a Module class, or a function that returns a module. It is given the numbers of
            inputs and outputs, and the settings that it names. A module is copied.
        param_grid: as for `GridSearchCV`, or a list from `covey.grid` or `covey.sample`.
        cv, scoring, return_train_score: as for `GridSearchCV`.
        refit: which of several metrics chooses the best configuration, or a function of
            `cv_results_` that does. Nothing is trained again.
        optimizer, lr: a class or a function of the parameters, and its learning rate. By
            default, AdamW at 0.003.
        criterion: the loss, as a class, an instance or a function. By default, cross-entropy,
            which is binary if `y` has a 0-or-1 column for each of several labels.
        batch_size: by default from 16 to 256, by the number of rows. -1 is all rows.
        max_epochs: the most epochs that a model trains for.
        patience: after so many epochs without a lower loss on `validation_fraction` of its
            training rows, a model goes back to its best weights. None turns that off.
        standardize: whether to give each column mean 0 and variance 1 in a fold's training rows.
            One of zeros and ones stays as it is.
        class_weight: "balanced", or a weight for each label, for the criterion.
        devices: as for `covey.Fleet`.
        n_jobs: the most threads to train on. By default, all cores.
        random_state: decides the weights, batches, dropout and splits.
        verbose: whether to show a progress bar.
        **settings: for `build`, the optimizer or the criterion, whichever names them. A prefix
            says which, as in `module__width`, `optimizer__eps` or `criterion__weight`.

    Attributes:
        cv_results_, best_params_, best_score_, best_index_, n_splits_: as in `GridSearchCV`.
        models_: the bag. Each has your module as its `module`.
        n_epochs_, engines_: `[configurations, folds]`: how long each model trained, and on what.

    Example:
        >>> search = FleetClassifier(MLP, {"lr": [0.001, 0.01], "width": [32, 64]}, cv=8)
        >>> search.fit(X, y).predict(X_new)
    """

    class_weight: Any
    score = Search.score
    _default_score = ClassifierMixin.score

    def __init__(
        self,
        build: Callable[..., Any],
        param_grid: Any = None,
        *,
        cv: Any = 5,
        scoring: Any = None,
        refit: bool | str | Callable[[dict[str, Any]], int] = True,
        optimizer: Callable[..., Any] | None = None,
        lr: float | None = None,
        criterion: Callable[..., Any] | None = None,
        batch_size: int | None = None,
        max_epochs: int = 200,
        patience: int | None = 16,
        validation_fraction: float = 0.1,
        standardize: bool = True,
        class_weight: str | Mapping[Any, float] | None = None,
        return_train_score: bool = False,
        devices: Any = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        **settings: Any,
    ) -> None:
        self._keep(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _read_targets(self, y: Any) -> tuple[NDArray[Any], Rows | None]:
        # Without an array, pandas' nullable integers would become floats.
        y = y.toarray() if sparse.issparse(y) else np.asarray(y)
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
        if is_multilabel(y):
            return self._read_labels(y), None
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        self._kind, self._outputs = Targets.CLASSES, len(self.classes_)
        if self._outputs < 2:
            raise ValueError(f"y has only one class, {self.classes_.tolist()[0]!r}")
        return y, labels

    def _read_labels(self, y: NDArray[Any]) -> NDArray[Any]:
        if not np.isin(y, (0, 1)).all():
            raise ValueError(f"y has several columns, so it must hold 0 or 1, not {np.unique(y)}")
        if self.class_weight is not None:
            raise ValueError("class_weight needs one class for each row; pass pos_weight instead")
        # With one array of two, scikit-learn's scorers would take two labels for two classes.
        self.classes_ = np.tile(np.array([0, 1], y.dtype), (y.shape[1], 1))
        self._kind, self._outputs = Targets.LABELS, y.shape[1]
        return y

    def _class_weight(self, labels: Rows, weights: Weights) -> NDArray[Any]:
        """A class that these rows lack weighs as one with a single row would."""
        given, classes = self.class_weight, self.classes_.tolist()
        if given == "balanced":
            totals = np.bincount(labels, weights, minlength=len(classes))
            filled = np.where(totals, totals, totals.sum() / len(labels))
            return np.asarray(totals.sum() / np.count_nonzero(totals) / filled)
        if not (isinstance(given, Mapping) and given.keys() <= set(classes)):
            raise ValueError(
                f"class_weight must be 'balanced', or map some of {classes} to weights, "
                f"not {given!r}"
            )
        return np.array([given.get(label, 1) for label in classes], np.float64)

    def _objective(
        self, y: NDArray[Any], labels: Any, weights: Weights, fold: Fold
    ) -> tuple[Objective, None]:
        targets = torch.from_numpy(y.astype(np.float32) if labels is None else labels)
        if self.class_weight is None:
            return Objective.of(self._kind, targets, weights, fold), None
        by_class = self._class_weight(labels[fold.train], weights_of(fold.train, weights))
        if weights is not None:
            return Objective.of(self._kind, targets, weights * by_class[labels], fold), None
        return Objective(self._kind, targets, torch.from_numpy(by_class).float()), None

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """The mean of the bag's probabilities, with a column for each class, or for each label."""
        total = sum(
            (logits.sigmoid() if self._kind is Targets.LABELS else logits.softmax(1)).numpy()
            for logits in self._outputs_of_models(X)
        )
        return np.asarray(total / len(self.models_))

    def predict(self, X: Any) -> NDArray[Any]:
        """The class that the bag finds most likely, or 1 for each label that it finds likely."""
        chances = self.predict_proba(X)
        if self._kind is Targets.LABELS:
            return (chances > 0.5).astype(self.classes_.dtype)
        return np.asarray(self.classes_[chances.argmax(1)])


class FleetRegressor(RegressorMixin, Search):  # type: ignore[misc]
    """As `FleetClassifier`, for one target or several. The default criterion is squared error.

    Args:
        standardize_y: whether a module learns targets that have mean 0 and variance 1 in its
            fold's training rows. Predictions and scores are always in the targets' own units.
    """

    _kind = Targets.NUMBERS
    standardize_y: bool
    score = Search.score
    _default_score = RegressorMixin.score

    def __init__(
        self,
        build: Callable[..., Any],
        param_grid: Any = None,
        *,
        cv: Any = 5,
        scoring: Any = None,
        refit: bool | str | Callable[[dict[str, Any]], int] = True,
        optimizer: Callable[..., Any] | None = None,
        lr: float | None = None,
        criterion: Callable[..., Any] | None = None,
        batch_size: int | None = None,
        max_epochs: int = 200,
        patience: int | None = 16,
        validation_fraction: float = 0.1,
        standardize: bool = True,
        standardize_y: bool = True,
        return_train_score: bool = False,
        devices: Any = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        **settings: Any,
    ) -> None:
        self._keep(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _scales_targets(self) -> bool:
        return self.standardize_y

    def _read_targets(self, y: Any) -> tuple[NDArray[Any], None]:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        self._outputs, self._target_shape = y[0].size, y.shape[1:]
        return y, None

    def _objective(
        self, y: NDArray[Any], labels: Any, weights: Weights, fold: Fold
    ) -> tuple[Objective, tuple[Any, Any]]:
        y = y.reshape(len(y), -1)
        mean, deviation = Moments.of(y, fold.train, weights)[:2] if self.standardize_y else (0, 1)
        scaled = torch.from_numpy((y - mean) / np.where(deviation, deviation, 1)).float()
        return Objective.of(self._kind, scaled, weights, fold), (mean, deviation)

    def predict(self, X: Any) -> NDArray[np.float64]:
        """The mean of the bag's predictions, in the shape that `y` had."""
        pairs = zip(self._outputs_of_models(X), self._unscalings, strict=True)
        total = sum(outputs.numpy() * deviation + mean for outputs, (mean, deviation) in pairs)
        return np.reshape(total / len(self.models_), (-1, *self._target_shape))
