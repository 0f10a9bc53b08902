"""DataFrames: categories, missing values, text, and numbers that float32 cannot hold."""

import decimal
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from torch import nn

from covey.sklearn import FleetClassifier, FleetRegressor
from covey.sklearn._columns import Columns
from tabular_cases import QUICK, blobs

NAN = np.nan
LONGER = QUICK | {"lr": 0.1, "max_epochs": 30}


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(
            {
                "city": pd.Categorical(["b", None, "a"], ["unused", "b", "a"]),
                "age": pd.array([3, None, 5], "Int64"),
                "is_new": pd.array([True, False, None], "boolean"),
                "price": [decimal.Decimal(1), 2.5, 3],
            }
        ),
        pl.DataFrame(
            {
                "city": pl.Series(["b", None, "a"], dtype=pl.Categorical),
                "age": [3, None, 5],
                "is_new": [True, False, None],
                "price": [1.0, 2.5, 3.0],
            }
        ),
    ],
    ids=["pandas", "polars"],
)
def test_the_table_has_numbers_then_flags_then_categories(frame):
    columns = Columns(frame)
    expected = [[3, 1, 1, 0, 0, 0, 1, 0], [NAN, 0, 2.5, 1, 0, 0, 0, 1], [5, NAN, 3, 0, 1, 1, 0, 0]]
    np.testing.assert_array_equal(columns.table(frame), np.float32(expected), strict=True)
    later = pd.DataFrame({"city": ["a", "new"], "age": 1, "is_new": False, "price": [None, 2]})
    expected = [[1, 0, NAN, 0, 0, 1, 0, 0], [1, 0, 2, 0, 0, 0, 0, 0]]
    np.testing.assert_array_equal(columns.table(later), expected)
    np.testing.assert_array_equal(columns.table(later.to_numpy()), expected)


def test_categories_and_gaps_are_learned_from():
    rng = np.random.default_rng(0)
    code, is_missing = rng.integers(3, size=90), rng.random(90) < 0.4
    frame = pd.DataFrame(
        {
            "code": pd.Categorical(np.array([10, 30, 20])[code]),
            "gap": np.where(is_missing, NAN, rng.normal(size=90)),
            "empty": NAN,
        },
        index=rng.permutation(90),
    )
    y = pd.Series(np.array([0, 5, -5])[code] + 4.0 * is_missing, frame.index)
    search = FleetRegressor(nn.Linear, **LONGER).fit(frame, y)
    assert search.best_score_ > 0.99
    assert (search.n_features_in_, set(search.engines_.flat)) == (3, {"native"})
    recoded = frame.assign(code=frame["code"].cat.reorder_categories([30, 20, 10]), empty=1e6)
    assert np.array_equal(search.predict(recoded), search.predict(frame))
    with pytest.raises(ValueError, match=r"holds '.0', but in fit its categories were such as 30"):
        search.predict(frame.astype({"code": str}))
    with pytest.raises(ValueError, match="must be in the same order"):
        search.predict(frame[["gap", "code", "empty"]])


@pytest.mark.parametrize("column", [1.7e9 + np.arange(72.0), 1e60 * np.arange(72.0)])
def test_numbers_that_float32_would_lose(column):
    x = np.random.default_rng(0).permutation(column)[:, None]
    y = x[:, 0] - column[0]
    search = FleetRegressor(nn.Linear, **LONGER).fit(x, y)
    assert search.best_score_ > 0.99
    assert set(search.engines_.flat) == {"native"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["Oslo", "Rome"], "column 'x' holds 'Oslo'.* the dtype 'category'"),
        (pd.read_csv(io.StringIO("x\n1.5\n?"))["x"], "column 'x' holds '1.5'"),
        (pd.to_datetime(["2020-01-01", "2020-01-02"]), "column 'x' holds Timestamp.*; convert"),
        ([1j, 2j], "column 'x' holds 1j"),
        ([1, np.inf], "infinity"),
    ],
)
def test_what_is_no_number_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        FleetClassifier(nn.Linear).fit(pd.DataFrame({"x": values}), [0, 1])


def test_a_scorer_gets_the_users_own_rows_and_a_working_estimator():
    def scorer(estimator, rows, labels):
        assert np.array_equal(estimator.predict(rows), estimator.predict(rows.clone()))
        return rows["a"].sum()

    x, y = blobs()
    frame = pl.DataFrame(x, schema=list("abcd"), orient="row")
    search = FleetClassifier(nn.Linear, scoring=scorer, **QUICK).fit(frame, pl.Series(y))
    assert search.best_score_ == pytest.approx(x[:, 0].sum() / 2)


def test_without_standardize_a_module_gets_the_numbers_themselves():
    def build(n_inputs, n_outputs):
        return nn.Sequential(nn.Identity(), nn.Linear(n_inputs, n_outputs))

    (x, y), seen = blobs(), []
    search = FleetClassifier(build, standardize=False, **QUICK).fit(x, y)
    search.models_[0].module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    search.predict(x)
    np.testing.assert_array_equal(seen[0][:72], np.float32(x))
