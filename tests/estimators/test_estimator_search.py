"""What the estimators train, on which rows, and what they report."""

import pickle
import random

import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator, clone
from sklearn.datasets import load_diabetes, load_wine
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.metrics import log_loss, r2_score
from sklearn.model_selection import GridSearchCV, KFold, TimeSeriesSplit, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from torch import nn

import covey
from covey.sklearn import FleetClassifier, FleetRegressor
from parity import flat
from tabular_cases import QUICK, blobs, perceptron


def rows_of(each):
    return [set(subset.indices.tolist()) for subset in each.values]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "load", "least"),
    [(FleetClassifier, load_wine, 0.95), (FleetRegressor, load_diabetes, 0.33)],
)
def test_the_defaults_learn_real_tables(kind, load, least):
    x, x_test, y, y_test = train_test_split(*load(return_X_y=True, as_frame=True), random_state=0)
    search = kind(perceptron, random_state=0).fit(x, y)
    assert search.score(x_test, y_test) > least
    assert search.feature_names_in_.tolist() == list(x)
    assert (search.best_params_, len(search.models_)) == ({}, 5)


def test_unequal_folds_are_one_native_fleet_on_one_table(fleets):
    x, y = blobs(101)
    grid = {"lr": [0.01, 0.1], "batch_size": [8, 32]}
    search = FleetClassifier(perceptron, grid, cv=3, max_epochs=2, dropout=0.1).fit(x, y)
    ((fleet, data, _),) = fleets
    assert search.engines_.tolist() == [["native"] * 3] * 4
    assert "in PyTorch" not in fleet.explain()
    assert "loop" not in fleet.explain()
    assert len({len(subset) for subset in data.values}) == 2
    assert len({subset.dataset.tensors[0].data_ptr() for subset in data.values}) == 1


def test_each_model_takes_the_steps_of_plain_pytorch():
    x, y = blobs()
    options = {"optimizer": torch.optim.SGD, "momentum": 0.9, "label_smoothing": 0.1}
    start = perceptron(4, 3)
    search = FleetClassifier(
        start, cv=KFold(2), lr=0.1, batch_size=-1, max_epochs=5, patience=None, **options
    ).fit(x, y)
    probabilities = []
    for fold, (train, test) in enumerate(KFold(2).split(x)):
        model = pickle.loads(pickle.dumps(start))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scaled = torch.tensor((x - x[train].mean(0)) / x[train].std(0)).float()
        for _ in range(5):
            optimizer.zero_grad()
            nn.CrossEntropyLoss(label_smoothing=0.1)(
                model(scaled[train]), torch.tensor(y[train])
            ).backward()
            optimizer.step()
        probabilities.append(model(scaled).softmax(1).detach().numpy())
        accuracy = np.mean(probabilities[-1].argmax(1)[test] == y[test])
        assert search.cv_results_[f"split{fold}_test_score"] == [accuracy]
    np.testing.assert_allclose(search.predict_proba(x), np.mean(probabilities, 0), atol=1e-5)


def test_a_folds_test_rows_have_no_effect_on_its_model():
    x, y = blobs()
    x[::7, 1], cv = np.nan, [(np.arange(48), np.arange(48, 72))]
    other_x, other_y = x.copy(), y.astype(float)
    other_x[48:], other_y[48:] = 5 - 30 * x[48:], 1000 + y[48:]
    search = FleetRegressor(perceptron, cv=cv, lr=0.1, patience=2, random_state=0)
    first, second = clone(search).fit(x, y), search.fit(other_x, other_y)
    assert first.n_epochs_ < 200
    assert np.array_equal(first.predict(x), second.predict(x))
    assert second.best_score_ < 0 < first.best_score_


def test_each_model_stops_by_itself_and_goes_back_to_its_best_epoch():
    x, y = blobs()
    y[::5] = 0
    search = FleetClassifier(perceptron, cv=3, lr=0.02, patience=4, random_state=0).fit(x, y)
    epochs = search.n_epochs_[0]
    assert len(set(epochs)) > 1
    fold = epochs.argmax()
    shorter = clone(search).set_params(max_epochs=epochs[fold] - 4, patience=1000).fit(x, y)
    assert torch.equal(*(flat(own.models_[fold].parameters()) for own in (search, shorter)))


def test_no_group_is_on_two_sides(fleets):
    (x, y), groups = blobs(), np.array(list("abcdefghijkl")).repeat(6)
    FleetClassifier(perceptron, **QUICK).fit(x, y, groups=groups)
    ((_, data, options),) = fleets
    for train, stop in zip(rows_of(data), rows_of(options["validation"]), strict=True):
        parts = train, stop, set(range(72)) - train - stop
        assert [len(set(groups[list(rows)])) for rows in parts] == [5, 1, 6]


def test_rows_for_early_stopping_come_from_the_splitters_training_rows(fleets):
    x, y = blobs()
    splits = [*TimeSeriesSplit(2).split(x), (np.arange(30).repeat(2), np.arange(72) >= 30)]
    FleetClassifier(perceptron, **QUICK | {"cv": splits}, validation_fraction=0.25).fit(x, y)
    ((_, data, options),) = fleets
    for (given, _), train, stop in zip(
        splits, rows_of(data), rows_of(options["validation"]), strict=True
    ):
        assert (train | stop, train & stop) == (set(given), set())
        assert np.ptp(np.bincount(y[list(stop)])) <= 1


class Recorded(BaseEstimator):
    def __init__(self, lr=None, width=None, optimizer=None):
        self.lr, self.width, self.optimizer = lr, width, optimizer

    def fit(self, x, y):
        return self


@pytest.mark.parametrize("several", [False, True])
def test_the_results_have_the_form_of_a_grid_search(several):
    def by_rows(estimator, x, y):
        return x.sum()

    grid = [{"lr": [0.01, 0.1]}, {"width": [4], "optimizer": [torch.optim.SGD]}]
    scoring = {"a": by_rows, "b": by_rows} if several else by_rows
    options = {"cv": KFold(2), "scoring": scoring, "refit": "b", "return_train_score": True}
    own = FleetClassifier(perceptron, grid, patience=None, max_epochs=1, **options).fit(*blobs())
    theirs = GridSearchCV(Recorded(), grid, **options).fit(*blobs())
    assert list(own.cv_results_) == list(theirs.cv_results_)
    assert own.cv_results_.pop("params") == theirs.cv_results_["params"]
    for key, found in own.cv_results_.items():
        expected = theirs.cv_results_[key]
        assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, (3,))
        assert key.endswith("time") or found.tolist() == expected.tolist()


def test_the_best_configuration_predicts():
    x, y = blobs()
    scoring = ["accuracy", "neg_log_loss"]
    search = FleetClassifier(
        perceptron, {"lr": [1e-6, 0.05, 1e-3]}, scoring=scoring, refit="neg_log_loss", **QUICK
    ).fit(x, y)
    assert search.cv_results_["rank_test_neg_log_loss"].tolist() == [3, 1, 2]
    assert (search.best_index_, search.best_params_) == (1, {"lr": 0.05})
    assert search.best_score_ == search.cv_results_["mean_test_neg_log_loss"][1]
    assert search.score(x, y) == -log_loss(y, search.predict_proba(x)) > -0.3
    assert search.set_params(refit=lambda results: 0).fit(x, y).score(x, y) < 0.7


def test_text_labels_and_a_class_that_a_fold_lacks():
    x, y = blobs()
    order = np.argsort(y == 2, kind="stable")
    x, y = x[order], np.array(["dog", "cat", "eel"])[y[order]]
    options = QUICK | {"cv": KFold(3), "max_epochs": 10, "class_weight": "balanced"}
    search = FleetClassifier(perceptron, lr=0.05, scoring="neg_log_loss", **options).fit(x, y)
    assert search.classes_.tolist() == ["cat", "dog", "eel"]
    assert search.cv_results_["split2_test_score"] < -2 < search.cv_results_["split0_test_score"]
    assert np.mean(search.predict(x) == y) > 0.9


def test_several_targets_of_any_scale():
    x, _ = blobs()
    y = np.column_stack([1e12 + 1e3 * x[:, 0], 1e-9 * x[:, 1], np.full(72, 7.0)])
    search = FleetRegressor(nn.Linear, lr=0.1, **QUICK | {"max_epochs": 30}).fit(x, y)
    assert r2_score(y, search.predict(x), multioutput="raw_values").min() > 0.98
    assert search.fit(x, y[:, :1]).predict(x).shape == (72, 1)


def test_a_configuration_that_diverges_ranks_last():
    x, y = blobs()
    options = QUICK | {"optimizer": torch.optim.SGD}
    search = FleetRegressor(perceptron, {"lr": [1e30, 0.01]}, **options)
    with pytest.warns(FitFailedWarning, match=r"2 of 4 models.*1e\+30.*NaN or infinite") as caught:
        search.fit(x, y)
    assert [own.filename for own in caught] == [__file__]
    assert np.isnan(search.cv_results_["mean_test_score"]).tolist() == [True, False]
    assert (search.cv_results_["rank_test_score"].tolist(), search.best_index_) == ([2, 1], 1)
    with pytest.raises(ValueError, match="no configuration has a score in every fold"):
        search.set_params(param_grid={"lr": [1e30]}).fit(x, y)
    with pytest.raises(NotFittedError):
        search.predict(x)


def test_random_state_decides_all_and_leaves_the_global_generators_alone():
    def build(n_inputs, n_outputs):
        return perceptron(n_inputs, n_outputs, dropout=(random.random() + np.random.rand()) / 4)

    def states():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
        )

    def predicted(seed):
        options = QUICK | {"cv": KFold(2, shuffle=True), "random_state": seed}
        return FleetClassifier(build, **options).fit(x, y).predict_proba(x)

    (x, y), before = blobs(), states()
    first = predicted(1)
    assert states() == before
    random.random(), np.random.rand(), torch.rand(1)
    with torch.inference_mode():
        assert np.array_equal(first, predicted(1))
    assert not np.array_equal(first, predicted(2))


def test_in_a_pipeline_in_a_search_and_in_a_pickle():
    x, y = blobs()
    pipeline = make_pipeline(PolynomialFeatures(), FleetClassifier(perceptron, lr=0.05, **QUICK))
    split = [(np.arange(48), np.arange(48, 72))]
    search = GridSearchCV(pipeline, {"fleetclassifier__module__width": [7]}, cv=split).fit(x, y)
    assert search.best_score_ > 0.8
    assert search.best_estimator_[-1].models_[0].module[0].weight.shape == (7, 15)
    assert np.array_equal(
        pickle.loads(pickle.dumps(search)).predict_proba(x), search.predict_proba(x)
    )
    assert "module__width=7" in repr(search.best_estimator_)


def test_devices_and_threads_go_to_the_fleet(fleets):
    search = FleetClassifier(perceptron, devices=["cpu"], n_jobs=1, **QUICK).fit(*blobs())
    assert "up to 1 threads" in fleets[0][0].explain()
    with pytest.raises(ValueError, match="devices names cuda:99"):
        search.set_params(devices="cuda:99").fit(*blobs())


def test_lengths_may_vary_and_batch_norm_never_gets_one_row():
    def build(inputs, outputs):
        return nn.Sequential(nn.BatchNorm1d(inputs), nn.Linear(inputs, outputs))

    search = FleetClassifier(build, covey.grid(max_epochs=[1, 3]), **QUICK, patience=None)
    search.fit(*blobs(66))
    assert search.n_epochs_.tolist() == [[1, 1], [3, 3]]
    assert set(search.engines_.flat) == {"native"}
