"""Splits the rows, and measures what a fold's scaling needs on its training rows alone."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import GroupKFold, GroupShuffleSplit, StratifiedGroupKFold, check_cv
from sklearn.preprocessing import StandardScaler

from covey._base.checks import whole_number

Rows = NDArray[np.int64]


class Fold(NamedTuple):
    train: Rows
    stop: Rows  # of the splitter's training rows, those that are set aside for early stopping
    test: Rows


class Moments(NamedTuple):
    """Of each column, without its missing values."""

    mean: NDArray[np.float64]
    deviation: NDArray[np.float64]  # zero for one that does not vary

    @classmethod
    def of(cls, rows: NDArray[Any]) -> "Moments":
        with np.errstate(invalid="ignore"):  # a column may have no value in these rows
            scaler = StandardScaler().fit(rows)
        varies = np.fmax.reduce(rows) > np.fmin.reduce(rows)
        return cls(np.nan_to_num(scaler.mean_), np.where(varies, scaler.scale_, 0))


def _splitter(cv: Any, y: NDArray[Any], groups: Any, stratifies: bool) -> Any:
    if groups is not None and (cv is None or isinstance(cv, int | np.integer)):
        count = 5 if cv is None else whole_number(cv, "cv", 2)
        return (StratifiedGroupKFold if stratifies else GroupKFold)(count)
    return check_cv(cv, y, classifier=stratifies)


def _stopping_rows(train: Rows, strata: Rows, groups: Any, fraction: float) -> Rows:
    """Whole groups, or else a like share of each stratum, which always keeps one row to train."""
    rows = np.unique(train)  # a bootstrap repeats rows, and no row may be on both sides
    if groups is not None and (count := len(set(groups[rows]))) > 1:
        splitter = GroupShuffleSplit(1, test_size=min(max(1, round(fraction * count)), count - 1))
        chosen: Rows = rows[next(splitter.split(rows, groups=groups[rows]))[1]]
        return chosen
    rows = np.random.permutation(rows)
    rows = rows[np.argsort(strata[rows], kind="stable")]
    spare = rows[1:][strata[rows[1:]] == strata[rows[:-1]]]
    if not len(spare):
        raise ValueError(
            f"a fold has {len(rows)} training rows, and none to spare for early stopping; "
            "pass patience=None"
        )
    count = min(max(1, round(fraction * len(rows))), len(spare))
    return np.sort(spare[(2 * np.arange(count) + 1) * len(spare) // (2 * count)])


def make_folds(
    cv: Any, X: Any, y: NDArray[Any], groups: Any, labels: Rows | None, fraction: float | None
) -> list[Fold]:
    """Draws from NumPy's global generator, as a splitter without a `random_state` does too."""
    folds, everything = list[Fold](), np.arange(len(y))
    strata = np.zeros_like(everything) if labels is None else labels
    for pair in _splitter(cv, y, groups, labels is not None).split(X, y, groups):
        train, test = (
            everything[np.asarray(rows)] if len(rows) else everything[:0] for rows in pair
        )
        if not (len(train) and len(test)):
            raise ValueError(f"fold {len(folds)} of cv has no training rows or no test rows")
        stop = train[:0] if fraction is None else _stopping_rows(train, strata, groups, fraction)
        folds.append(Fold(train[~np.isin(train, stop)], stop, test))
    if not folds:
        raise ValueError("cv gives no folds; a generator gives them only once, so pass a list")
    return folds
