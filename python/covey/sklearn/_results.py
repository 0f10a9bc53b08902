"""Scores the members, and lays the scores out as `GridSearchCV` does."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import check_scoring, log_loss, make_scorer

from covey.sklearn._settings import Settings

_Table = NDArray[np.float64]  # [configurations, folds]


def scorers_for(estimator: Any, scoring: Any, classes: Any) -> dict[str, Any]:
    """By their names in `cv_results_`. A single one is named "score"."""
    if isinstance(scoring, list | tuple | set | Mapping):
        check_scoring(estimator, scoring)
        names = sorted(scoring) if isinstance(scoring, set) else scoring
        named = scoring if isinstance(scoring, Mapping) else {name: name for name in names}
        return {key: scorers_for(estimator, own, classes)["score"] for key, own in named.items()}
    if scoring == "neg_log_loss" and np.ndim(classes) == 1:  # a fold's test rows may lack a class
        options = {"greater_is_better": False, "response_method": "predict_proba"}
        return {"score": make_scorer(log_loss, labels=classes, **options)}
    return {"score": check_scoring(estimator, scoring)}


def _column(values: Mapping[int, Any], length: int) -> Any:
    """One setting of all configurations, masked where one lacks it."""
    is_numeric = all(isinstance(value, int | float | np.number) for value in values.values())
    dtype = np.array(list(values.values())).dtype if is_numeric else object
    column = np.zeros(length, dtype)
    for index, value in values.items():
        column[index] = value
    return np.ma.MaskedArray(column, [index not in values for index in range(length)])


class Scores:
    def __init__(
        self, configurations: Sequence[Settings], folds: int, scorers: Mapping[str, Any]
    ) -> None:
        self._configurations, self._scorers = configurations, scorers
        self._seconds = np.zeros((len(configurations), folds))
        self._tables: dict[tuple[str, str], _Table] = {}
        self.unweighted: set[str] = set()  # the scorers that have refused weights
        self.failures: dict[tuple[int, int], Exception] = {}  # by configuration and fold

    def _score(self, name: str, weights: Any, *arguments: Any) -> float:
        if weights is not None and name not in self.unweighted:
            try:
                return float(self._scorers[name](*arguments, sample_weight=weights))
            except TypeError as error:  # a scorer's signature does not show its metric's
                if "unexpected keyword argument 'sample_weight'" not in str(error):
                    raise
                self.unweighted.add(name)
        return float(self._scorers[name](*arguments))

    def add(
        self, part: str, member: tuple[int, int], estimator: Any, X: Any, y: Any, weights: Any
    ) -> None:
        """`part` is "test" or "train". A failure gives NaN, so that the others' work is kept."""
        start = time.perf_counter()
        for name in self._scorers:
            if (part, name) not in self._tables:
                self._tables[part, name] = np.full_like(self._seconds, math.nan)
            try:
                self._tables[part, name][member] = self._score(name, weights, estimator, X, y)
            except Exception as error:
                self.failures.setdefault(member, error)
        if part == "test":
            self._seconds[member] = time.perf_counter() - start

    def describe_failures(self) -> str:
        (number, fold), error = next(iter(self.failures.items()))
        return (
            f"{len(self.failures)} of {self._seconds.size} models have no score, such as that of "
            f"{self._configurations[number]} in fold {fold}: {type(error).__name__}: {error}"
        )

    @np.errstate(invalid="ignore")
    def results(self, fit_seconds: float) -> dict[str, Any]:
        """The members train together, so each is given an equal share of the time."""
        results: dict[str, Any] = {}
        shares = np.full_like(self._seconds, fit_seconds / self._seconds.size)
        for name, table in (("fit_time", shares), ("score_time", self._seconds)):
            results |= {f"mean_{name}": table.mean(1), f"std_{name}": table.std(1)}
        configurations = self._configurations
        for name in dict.fromkeys(name for own in configurations for name in own):
            values = {index: own[name] for index, own in enumerate(configurations) if name in own}
            results[f"param_{name}"] = _column(values, len(configurations))
        results["params"] = list(configurations)
        for name in self._scorers:
            for part in ("test", "train"):
                if (scores := self._tables.get((part, name))) is None:
                    continue
                key, means = f"{part}_{name}", scores.mean(1)
                results |= {f"split{fold}_{key}": own for fold, own in enumerate(scores.T)}
                results |= {f"mean_{key}": means, f"std_{key}": scores.std(1)}
                if part == "test":  # NumPy sorts NaN last
                    ranks = np.searchsorted(np.sort(-means), -means) + 1
                    results[f"rank_{key}"] = ranks.astype(np.int32)
        return results
