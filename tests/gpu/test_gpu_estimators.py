"""A scikit-learn search on a GPU."""

import functools

import numpy as np
import pytest

import covey
from covey.sklearn import FleetClassifier, _training
from tabular_cases import QUICK, blobs, perceptron


@pytest.mark.slow
def test_a_search_finds_what_it_does_on_the_cpu(gpu, monkeypatch):
    # So that no timing decides the engine.
    monkeypatch.setattr(_training, "Fleet", functools.partial(covey.Fleet, engine="native"))
    x, y = blobs(55)
    x[::5, 0] = np.nan
    options = QUICK | {"max_epochs": 4, "patience": 1, "scoring": "neg_log_loss"}
    here, there = (
        FleetClassifier(perceptron, {"lr": [0, 0.02]}, devices=devices, **options).fit(x, y)
        for devices in (None, gpu)
    )
    assert set(there.engines_.flat) == {"native"}
    assert there.n_epochs_.tolist() == here.n_epochs_.tolist() == [[2, 2], [4, 4]]
    np.testing.assert_allclose(there.predict_proba(x), here.predict_proba(x), atol=1e-3)
