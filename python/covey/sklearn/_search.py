"""What the classifier and the regressor have in common: the search, and its fitted attributes."""

import copy
import functools
import inspect
import numbers
import operator
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import joblib
import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import FitFailedWarning
from sklearn.utils import _safe_indexing, check_consistent_length, check_random_state, indexable
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from covey._fleet.grad_mode import GradMode
from covey.sklearn._columns import Columns
from covey.sklearn._folds import Fold, Moments, Rows, Weights, make_folds, read_weights, weights_of
from covey.sklearn._losses import DEFAULT_CRITERIA, Objective
from covey.sklearn._network import Network, Targets, scaling_of
from covey.sklearn._results import Scores, scorers_for
from covey.sklearn._settings import VARIED, Recipe, RecipeMaker, Settings
from covey.sklearn._training import Task, Trained, networks_for, seeded, train

_Search = TypeVar("_Search", bound="Search")

_DEFAULT_OPTIMIZER = functools.partial(torch.optim.AdamW, lr=3e-3)


class Search(BaseEstimator):  # type: ignore[misc]
    _settings: Settings  # the keywords that are not parameters of the estimator itself
    _kind: Targets
    _outputs: int
    _unscalings: list[Any]  # for each of the bag's models

    param_grid: Any
    cv: Any
    scoring: Any
    refit: Any
    validation_fraction: float
    standardize: bool
    return_train_score: bool
    devices: Any
    n_jobs: int | None
    random_state: Any
    verbose: int

    # While a fold is scored: its rows as the user gave them, and as a table.
    _scored: tuple[Any, NDArray[Any]] | None = None

    def _keep(self, arguments: dict[str, Any]) -> None:
        """Takes the `locals()` of a constructor."""
        own = {name: value for name, value in arguments.items() if name != "self"}
        self._settings = own.pop("settings")
        self.__dict__.update(own)

    def _takes_settings(self) -> bool:
        """A subclass may not."""
        return inspect.getfullargspec(type(self).__init__).varkw is not None

    def get_params(self, deep: bool = True) -> Settings:
        return {**super().get_params(deep), **(self._settings if self._takes_settings() else {})}

    def set_params(self: _Search, **params: Any) -> _Search:
        """Any name is taken, since only `fit` can tell whether something takes it."""
        own = self._get_param_names() if self._takes_settings() else params
        super().set_params(**{name: value for name, value in params.items() if name in own})
        self._settings = self._settings | {k: v for k, v in params.items() if k not in own}
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "models_")

    def _read_targets(self, y: Any) -> tuple[NDArray[Any], Rows | None]:
        """Checks them, and sets `_kind` and `_outputs`. Gives them, and any class numbers."""
        raise NotImplementedError

    def _objective(
        self, y: NDArray[Any], labels: Any, weights: Weights, fold: Fold
    ) -> tuple[Objective, Any]:
        """What a fold's members learn, and what turns their outputs back."""
        raise NotImplementedError

    def _scales_targets(self) -> bool:
        return False

    def _default_score(self, X: Any, y: Any, **options: Any) -> float:
        raise NotImplementedError

    def fit(
        self: _Search, X: Any, y: Any, *, sample_weight: Any = None, groups: Any = None
    ) -> _Search:
        """Trains every configuration on every fold, and keeps the models of the best one.

        Args:
            X: an array, a sparse matrix or a DataFrame, with a row for each sample.
            y: the labels or targets.
            sample_weight: how much each row counts in the loss, in early stopping, in the scaling
                and in the scores.
            groups: each row's group. No group is split between training, early stopping and
                scoring, unless `cv` is a splitter that ignores groups.
        """
        self.__dict__.pop("models_", None)
        seed = int(check_random_state(self.random_state).randint(2**31))
        with seeded(seed), GradMode(True):
            self._search(X, y, sample_weight, groups)
        return self

    def _search(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        X = _with_rows(X)
        self._columns = Columns(X)
        validate_data(self, X, y, skip_check_array=True)
        table, (y, labels) = self._columns.table(X), self._read_targets(y)
        check_consistent_length(table, y, groups)
        weights = read_weights(sample_weight, len(y))
        defaults = {"optimizer": _DEFAULT_OPTIMIZER, "criterion": DEFAULT_CRITERIA[self._kind]}
        settings = {name: getattr(self, name) for name in VARIED} | self._settings
        maker = RecipeMaker(settings, self._get_param_names(), defaults)
        configurations = maker.configurations(self.param_grid)
        recipes = [maker.recipe(own) for own in configurations]
        scorers = self._scorers()
        metric = self._metric(list(scorers))
        groups = None if groups is None else np.asarray(groups)
        folds = make_folds(self.cv, X, y, groups, labels, weights, self._stopping_fraction(recipes))

        start, tasks, unscalings = time.perf_counter(), [], []
        for fold, seed in zip(folds, np.random.randint(2**31, size=len(folds)), strict=True):
            moments = Moments.of(table, fold.train, weights)
            scaling = scaling_of(moments, self.standardize, table.dtype)
            objective, unscaling = self._objective(y, labels, weights, fold)
            tasks.append(Task(fold, scaling, objective, int(seed)))
            unscalings.append(unscaling)
        trained = self._train(configurations, recipes, tasks, table)
        seconds = time.perf_counter() - start

        scores = Scores(configurations, len(folds), scorers)
        for number, fold in enumerate(folds):
            parts = {"test": fold.test} | ({"train": fold.train} if self.return_train_score else {})
            for part, rows in parts.items():
                single, own_x, own_y = copy.copy(self), _safe_indexing(X, rows), y[rows]
                single._scored, single._unscalings = (own_x, table[rows]), [unscalings[number]]
                for index, members in enumerate(trained):
                    single.models_ = [members[number].network]
                    scores.add(
                        part, (index, number), single, own_x, own_y, weights_of(rows, weights)
                    )
        self._choose(scores, seconds, metric)
        self.n_splits_, self._unscalings = len(folds), unscalings
        self.n_epochs_ = np.array([[own.epochs for own in members] for members in trained])
        self.engines_ = np.array([[own.engine for own in members] for members in trained])
        self.models_: list[Network] = [own.network.cpu() for own in trained[self.best_index_]]

    def _stopping_fraction(self, recipes: Sequence[Recipe]) -> float | None:
        if all(recipe.patience is None for recipe in recipes):
            return None
        fraction: Any = self.validation_fraction
        if not (isinstance(fraction, numbers.Real) and 0 < float(fraction) < 1):
            raise ValueError(
                f"validation_fraction must lie between 0 and 1, not {fraction!r}; to train "
                "without early stopping, pass patience=None"
            )
        return float(fraction)

    def _train(
        self,
        configurations: Sequence[Settings],
        recipes: Sequence[Recipe],
        tasks: Sequence[Task],
        table: NDArray[Any],
    ) -> list[list[Trained]]:
        networks = []
        for configuration, recipe in zip(configurations, recipes, strict=True):
            try:
                own = networks_for(recipe, tasks, table, self._outputs, self._scales_targets())
            except Exception as error:
                raise ValueError(
                    f"the module for {configuration or 'this estimator'}, with {table.shape[1]} "
                    f"inputs and {self._outputs} outputs: {type(error).__name__}: {error}"
                ) from error
            networks.append(own)
        cpus = self.n_jobs
        if cpus is not None and cpus < 0:
            cpus = max(1, joblib.cpu_count() + 1 + cpus)
        progress = bool(self.verbose)
        return train(recipes, networks, tasks, table, progress, devices=self.devices, cpus=cpus)

    def _scorers(self) -> dict[str, Any]:
        scoring = type(self)._default_score if self.scoring is None else self.scoring
        return scorers_for(self, scoring, getattr(self, "classes_", None))

    def _metric(self, names: Sequence[str]) -> str:
        """The one that chooses the best configuration."""
        if not isinstance(self.refit, str) or list(names) == ["score"]:
            return names[0]
        if self.refit not in names:
            raise ValueError(f"refit is {self.refit!r}, but scoring has only {', '.join(names)}")
        return self.refit

    def _choose(self, scores: Scores, seconds: float, metric: str) -> None:
        results = scores.results(seconds)
        means = results[f"mean_test_{metric}"]
        if np.isnan(means).all():
            cause = next(iter(scores.failures.values()), None)
            reason = scores.describe_failures() if cause else "scoring gives NaN"
            raise ValueError(f"no configuration has a score in every fold; {reason}") from cause
        if scores.failures:
            warnings.warn(scores.describe_failures(), FitFailedWarning, stacklevel=4)
        if scores.unweighted:
            keys = ", ".join(f"mean_test_{name}" for name in sorted(scores.unweighted))
            warnings.warn(
                f"a scorer takes no sample_weight, so all rows count alike in {keys}", stacklevel=4
            )
        best = self.refit(results) if callable(self.refit) else np.nanargmax(means)
        self.cv_results_, self.best_index_ = results, operator.index(best)
        self.best_params_, self.best_score_ = results["params"][best], means[best]

    def _outputs_of_models(self, X: Any) -> Iterator[Tensor]:
        check_is_fitted(self)
        if self._scored is not None and X is self._scored[0]:
            table = self._scored[1]
        else:
            X = _with_rows(X)
            if len(X.shape) == 2:  # any other shape gets scikit-learn's own error below
                validate_data(self, X, reset=False, skip_check_array=True)
            table = self._columns.table(X)
        return (model.outputs_for(table) for model in self.models_)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The bag's score by `scoring`, as in `GridSearchCV`. By default, accuracy or R²."""
        check_is_fitted(self)
        scorers = self._scorers()
        options = {} if sample_weight is None else {"sample_weight": sample_weight}
        return float(scorers[self._metric(list(scorers))](self, X, y, **options))


def _with_rows(X: Any) -> Any:
    """In a form that has a shape, and whose rows can be taken."""
    (X,) = indexable(X)
    return np.asarray(X) if isinstance(X, Tensor) or not hasattr(X, "shape") else X
