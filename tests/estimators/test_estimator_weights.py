"""`fit(sample_weight=)`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.base import clone
from sklearn.metrics import make_scorer, recall_score
from sklearn.utils.class_weight import compute_sample_weight
from torch import nn

from covey.sklearn import FleetClassifier, FleetRegressor
from tabular_cases import QUICK, blobs, perceptron

WEIGHTS = np.random.default_rng(1).integers(0, 4, 72)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (FleetClassifier, {"class_weight": "balanced", "scoring": "neg_log_loss"}),
        (FleetClassifier, {"criterion": nn.BCELoss()}),
        (FleetRegressor, {"criterion": F.huber_loss}),
    ],
)
def test_with_full_batches_a_weight_is_so_many_copies_of_its_row(kind, options):
    x, y = blobs(classes=2)
    x[::7, 1], y[::5], copies = np.nan, 0, np.arange(72).repeat(WEIGHTS)
    same = {"optimizer": torch.optim.SGD, "lr": 0.1, "batch_size": -1, "patience": None}
    search = kind(perceptron, **QUICK | same | options)
    weighted = clone(search).set_params(cv=[(np.arange(72) < 48, np.arange(72) >= 48)])
    weighted.fit(x, y, sample_weight=WEIGHTS * 1e6)
    search.set_params(cv=[(copies < 48, copies >= 48)]).fit(x[copies], y[copies])
    predicted = [getattr(own, "predict_proba", own.predict)(x) for own in (weighted, search)]
    np.testing.assert_allclose(*predicted, atol=1e-6)
    assert weighted.best_score_ == pytest.approx(search.best_score_, abs=1e-6)
    assert weighted.engines_.tolist() == [["native"]]


def test_early_stopping_goes_by_the_weighted_loss(fleets):
    x, y = blobs()
    options = QUICK | {"validation_fraction": 0.7}
    search = FleetRegressor(perceptron, **options).fit(x, y, sample_weight=WEIGHTS)
    ((fleet, _, call),) = fleets
    found = fleet.evaluate(call["validation"], batch_size=8)["loss"]
    for model, subset, loss in zip(search.models_, call["validation"].values, found, strict=True):
        rows, targets, weights = subset.dataset[subset.indices]
        assert np.ptp(weights.numpy() / WEIGHTS[subset.indices]) < 1e-6
        errors = (model(rows) - targets)[:, 0] ** 2
        assert loss.item() == pytest.approx((errors * weights).mean().item(), rel=1e-5)


def test_weights_bring_out_a_rare_class():
    random = np.random.default_rng(0)
    y = np.arange(600) % 20 == 0
    x = random.normal(size=(600, 2)) + y[:, None]
    search = FleetClassifier(nn.Linear, lr=0.03, **QUICK | {"max_epochs": 20})
    assert recall_score(y, search.fit(x, y).predict(x)) < 0.2
    search.fit(x, y, sample_weight=compute_sample_weight("balanced", y))
    assert recall_score(y, search.predict(x)) > 0.6
    assert search.best_score_ < 0.85  # as the balanced accuracy is, where the plain one is 0.95


def test_a_scorer_or_a_criterion_that_cannot_weigh_rows():
    x, y = blobs()
    scoring = {"a": "r2", "b": make_scorer(lambda y, predicted: 1.0)}
    search = FleetRegressor(nn.Linear, scoring=scoring, **QUICK)
    with pytest.warns(UserWarning, match="all rows count alike in mean_test_b$"):
        search.fit(x, y, sample_weight=WEIGHTS)
    assert search.cv_results_["mean_test_b"] == [1]
    search.set_params(criterion=lambda output, target: (output - target).abs().mean())
    with pytest.raises(ValueError, match="sample_weight needs a loss for each row"):
        search.fit(x, y, sample_weight=WEIGHTS)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (WEIGHTS - 1, "must not be negative"),
        (WEIGHTS[1:], r"has the shape \(71,\), and X has 72 rows"),
        (WEIGHTS * np.nan, "sample_weight contains NaN"),
        (np.arange(72) < 30, "fold 0 of cv has no .* whose sample_weight is above zero"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        FleetRegressor(nn.Linear, **QUICK).fit(*blobs(), sample_weight=weights)
