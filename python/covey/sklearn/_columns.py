"""Turns an array, a sparse matrix or a DataFrame into one table, which all folds share."""

import math
import numbers
import os
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import check_array
from sklearn.utils.sparsefuncs import min_max_axis

# A column stays in float64 if float32 would blur more than this share of its spread.
_MOST_BLUR = 1e-4


def _frame(X: Any) -> Any:
    """None unless it is a DataFrame, of pandas, Polars or another library."""
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def _values(column: Any) -> list[Any]:
    """Of a frame's or an array's column, with None for each kind of missing value."""
    if isinstance(column, np.ndarray):
        return [None if value != value else value for value in column.tolist()]
    pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
    return [None if is_missing else value for value, is_missing in pairs]


def _numbers(column: Any) -> NDArray[np.float64]:
    if isinstance(column, np.ndarray):
        return column.astype(np.float64)
    if column.dtype.is_numeric() or column.dtype == nw.Boolean:
        return np.asarray(column.cast(nw.Float64).to_numpy(), np.float64)
    values = _values(column)
    if (stray := next((v for v in values if not _is_number(v)), None)) is not None:
        advice = (
            "if it names categories, give it the dtype 'category', and otherwise "
            if isinstance(stray, str)
            else ""
        )
        raise ValueError(
            f"column {column.name!r} holds {stray!r}, which is not a number; {advice}convert "
            "the column or drop it"
        )
    return np.array(values, np.float64)


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, numbers.Number | np.bool_) and not isinstance(value, complex)
    return value is None or is_real


def _require_alike(levels: list[Any], new: set[Any]) -> None:
    """Codes that were text in `fit` and are numbers now would all pass for new categories."""
    examples = {isinstance(level, str): level for level in levels if level is not None}
    for value in new - {None} if examples else ():
        if isinstance(value, str) not in examples:
            raise ValueError(
                f"a column holds {value!r}, but in fit its categories were such as "
                f"{examples.popitem()[1]!r}; give it the same type as then"
            )


def _extremes(values: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Of each column, without its missing values."""
    if sparse.issparse(values):
        low, high = min_max_axis(values, 0, ignore_nan=True)
    else:
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    return low.astype(float), high.astype(float)


def _require_room(rows: int, columns: int, dtype: Any) -> None:
    """The system would grant the memory, and kill the process once it was filled."""
    size = rows * columns * np.dtype(dtype).itemsize
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise MemoryError(
            f"a module takes dense rows, and {rows:,} rows of {columns:,} columns need "
            f"{size / 2**30:,.0f} GiB, more than this machine has; make fewer columns, as with "
            "TruncatedSVD, or an encoder's max_categories or max_features"
        )


def _needs_float64(values: Any) -> bool:
    """As a column of Unix times does."""
    low, high = _extremes(values)
    size, spread, limits = np.maximum(-low, high), high - low, np.finfo(np.float32)
    is_blurred = (size * limits.eps > spread * _MOST_BLUR) | (spread < math.sqrt(limits.tiny))
    return bool(((is_blurred & (spread > 0)) | (size > math.sqrt(limits.max))).any())


class Columns:
    """The numbers in their order, a flag for each that has missing values, then the categories.

    It keeps no statistics. Those belong to each fold.
    """

    def __init__(self, X: Any) -> None:
        frame = _frame(X)
        self._levels = {
            position: sorted(set(_values(column)), key=repr)
            for position, column in enumerate(() if frame is None else frame.iter_columns())
            if column.dtype in (nw.Categorical, nw.Enum)
        }
        values = self._split(X)[0]
        self._flagged = np.flatnonzero(np.asarray((values != values).sum(0)))
        self._dtype = np.float64 if _needs_float64(values) else np.float32

    def _split(self, X: Any) -> tuple[Any, list[Any]]:
        """The columns of numbers as one array or sparse matrix, and those of categories."""
        frame, categories = _frame(X), []
        if frame is not None or self._levels:
            X = X.toarray() if sparse.issparse(X) else X
            columns = list(np.asarray(X, object).T if frame is None else frame.iter_columns())
            categories = [columns[position] for position in self._levels]
            own = [_numbers(column) for n, column in enumerate(columns) if n not in self._levels]
            X = np.column_stack(own) if own else np.empty((len(X), 0))
        values = check_array(
            X,
            accept_sparse="csr",
            dtype=[np.float64, np.float32],
            ensure_all_finite="allow-nan",
            ensure_min_features=0 if categories else 1,
            input_name="X",
        )
        return values, categories

    def table(self, X: Any) -> NDArray[Any]:
        """A category that is new has no column, so its row has zeros in all the others."""
        values, categories = self._split(X)
        rows, count = values.shape
        start = count + len(self._flagged)
        width = start + sum(map(len, self._levels.values()))
        _require_room(rows, width, self._dtype)
        table = np.zeros((rows, width), self._dtype)
        if sparse.issparse(values):
            entries = values.tocoo()  # several at one place stand for their sum
            np.add.at(table, (entries.row, entries.col), entries.data)
        else:
            table[:, :count] = values
        table[:, count:start] = np.isnan(table[:, self._flagged])
        for levels, column in zip(self._levels.values(), categories, strict=True):
            positions = {level: start + number for number, level in enumerate(levels)}
            own = _values(column)
            found = np.array([positions.get(value, -1) for value in own])
            _require_alike(levels, {own[row] for row in np.flatnonzero(found < 0)})
            table[found >= 0, found[found >= 0]] = 1
            start += len(levels)
        return table
