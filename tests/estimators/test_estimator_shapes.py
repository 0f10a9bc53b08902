"""Sparse matrices, and several labels for a row."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

from covey.sklearn import FleetClassifier, FleetRegressor, _folds
from tabular_cases import QUICK, blobs, perceptron


def test_a_sparse_pipeline_gives_what_a_dense_one_does(monkeypatch):
    x, y = blobs()
    x[:, 0], x[::7, 1], x[:, 2] = np.arange(72) % 9, np.nan, x[:, 2] + 1.7e9

    def predicted(threshold):
        encoder = make_column_transformer(
            (OneHotEncoder(), [0]), remainder="passthrough", sparse_threshold=threshold
        )
        pipeline = make_pipeline(encoder, FleetClassifier(perceptron, **QUICK)).fit(x, y)
        assert sparse.issparse(encoder.transform(x)) == bool(threshold)
        assert set(pipeline[-1].engines_.flat) == {"native"}
        assert pipeline[-1].models_[0].factor[:9].tolist() == [1] * 9  # flags are not scaled
        return pipeline.predict_proba(x)

    dense = predicted(0)
    assert np.array_equal(predicted(1), dense)
    monkeypatch.setattr(_folds, "_BLOCK_VALUES", 100)
    np.testing.assert_allclose(predicted(1), dense, atol=1e-6)


def test_a_matrix_that_is_too_large_when_dense():
    x = sparse.eye_array(2_000_000, 4_000_000, format="csr")
    with pytest.raises(MemoryError, match="2,000,000 rows of 4,000,000 columns need 29,802 GiB"):
        FleetRegressor(nn.Linear).fit(x, np.zeros(2_000_000))


def with_sigmoid(n_inputs, n_outputs):
    return nn.Sequential(nn.Linear(n_inputs, n_outputs), nn.Sigmoid())


@pytest.mark.parametrize(("build", "criterion"), [(nn.Linear, None), (with_sigmoid, nn.BCELoss)])
def test_several_labels_for_a_row(build, criterion):
    x, classes = blobs()
    y = np.column_stack([classes < 2, classes > 0])
    options = QUICK | {"max_epochs": 20, "scoring": ["f1_macro", "roc_auc"]}
    search = FleetClassifier(build, criterion=criterion, lr=0.1, **options)
    search.fit(x, sparse.csr_array(y), sample_weight=None if criterion else 1 + classes)
    assert min(search.best_score_, *search.cv_results_["mean_test_roc_auc"]) > 0.95
    assert (search.predict(x).dtype, search.predict_proba(x).shape) == (bool, (72, 2))
    assert np.mean(search.predict(x) == y) > 0.95
    assert set(search.engines_.flat) == {"native"}


def test_what_several_labels_cannot_have():
    x, classes = blobs()
    y = np.column_stack([classes < 2, classes > 0])
    with pytest.raises(ValueError, match="must hold 0 or 1"):
        FleetClassifier(nn.Linear).fit(x, 2 * y - 1)
    with pytest.raises(ValueError, match="class_weight needs one class for each row"):
        FleetClassifier(nn.Linear, class_weight="balanced").fit(x, y)
    with pytest.raises(ValueError, match="ends in Softmax"):
        FleetClassifier(nn.Sequential(nn.Linear(4, 2), nn.Softmax(1))).fit(x, y)
