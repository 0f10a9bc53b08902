"""Splits the rows, and measures what a fold's scaling needs on its training rows alone."""

import numbers
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import GroupKFold, GroupShuffleSplit, StratifiedGroupKFold, check_cv
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array

from covey._base.checks import whole_number

Rows = NDArray[np.int64]
Weights = NDArray[np.float64] | None  # of all rows

_BLOCK_VALUES = 1 << 24


class Fold(NamedTuple):
    train: Rows
    stop: Rows  # of the splitter's training rows, those that are set aside for early stopping
    test: Rows


class Moments(NamedTuple):
    """Of each column, without its missing values."""

    mean: NDArray[np.float64]
    deviation: NDArray[np.float64]  # zero for one that does not vary
    is_flag: NDArray[np.bool_]  # whether it holds only 0 and 1

    @classmethod
    def of(cls, table: NDArray[Any], rows: Rows, weights: Weights) -> "Moments":
        """Takes a few columns at a time, since the scaler makes several copies of them."""
        mean, deviation = np.zeros((2, table.shape[1]))
        is_flag = np.zeros(len(mean), np.bool_)
        width, weights = max(1, _BLOCK_VALUES // len(rows)), weights_of(rows, weights)
        for columns in (slice(first, first + width) for first in range(0, len(mean), width)):
            block = table[rows, columns]
            with np.errstate(invalid="ignore"):  # a column may have no value in these rows
                scaler = StandardScaler().fit(block, sample_weight=weights)
            varies = np.fmax.reduce(block) > np.fmin.reduce(block)
            mean[columns] = np.nan_to_num(scaler.mean_)
            deviation[columns] = np.where(varies, scaler.scale_, 0)
            is_flag[columns] = ((block == 0) | (block == 1) | np.isnan(block)).all(0)
        return cls(mean, deviation, is_flag)


def read_weights(sample_weight: Any, rows: int) -> Weights:
    """None if all rows weigh the same."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, numbers.Real):
        sample_weight = [sample_weight] * rows
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has the shape {weights.shape}, and X has {rows} rows")
    if weights.min() < 0:
        raise ValueError(f"sample_weight must not be negative, and has {weights.min()}")
    if not weights.any():
        raise ValueError("sample_weight is zero for all rows")
    return None if weights.min() == weights.max() else weights


def weights_of(rows: Rows, weights: Weights) -> Weights:
    return None if weights is None else weights[rows]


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
    cv: Any,
    X: Any,
    y: NDArray[Any],
    groups: Any,
    labels: Rows | None,
    weights: Weights,
    fraction: float | None,
) -> list[Fold]:
    """Draws from NumPy's global generator, as a splitter without a `random_state` does too.

    A row without weight is in no fold, or batch norm would still learn from it.
    """
    folds, everything = list[Fold](), np.arange(len(y))
    strata = np.zeros_like(everything) if labels is None else labels
    for pair in _splitter(cv, y, groups, labels is not None).split(X, y, groups):
        train, test = (
            everything[np.asarray(rows)] if len(rows) else everything[:0] for rows in pair
        )
        if weights is not None:
            train, test = train[weights[train] > 0], test[weights[test] > 0]
        if not (len(train) and len(test)):
            which = "" if weights is None else " whose sample_weight is above zero"
            raise ValueError(f"fold {len(folds)} of cv has no training rows or no test rows{which}")
        stop = train[:0] if fraction is None else _stopping_rows(train, strata, groups, fraction)
        folds.append(Fold(train[~np.isin(train, stop)], stop, test))
    if not folds:
        raise ValueError("cv gives no folds; a generator gives them only once, so pass a list")
    return folds
