"""What `build` and `param_grid` may be, and where each setting goes."""

import functools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid, ParameterSampler
from torch import nn

import covey
from covey.sklearn import FleetClassifier, FleetRegressor
from tabular_cases import QUICK, blobs, perceptron


class BuiltError(Exception):
    pass


@pytest.fixture
def members(monkeypatch):
    """Gives the modules and optimizers of a search's first fold, without training them."""

    def stop(fleet, *data, **options):
        raise BuiltError(fleet)

    def members_of(build, grid=None, **settings):
        with pytest.raises(BuiltError) as caught:
            FleetClassifier(build, grid, **QUICK | settings).fit(*blobs())
        fleet = caught.value.args[0]
        pairs = zip(fleet.models, fleet.optimizers, strict=True)
        return [(model.module, optimizer) for model, optimizer in pairs][: len(fleet) // 2]

    monkeypatch.setattr(covey.Fleet, "fit", stop)
    return members_of


class Net(nn.Sequential):
    def __init__(self, hidden=(8,), num_classes=10, input_dim=784):
        sizes = [input_dim, *hidden, num_classes]
        super().__init__(*map(nn.Linear, sizes, sizes[1:]))


@pytest.mark.parametrize(
    "build",
    [
        Net,
        functools.partial(perceptron, width=8),
        lambda a, b: perceptron(a, b, 8),
        lambda d_out, p: perceptron(p, d_out, 8),
        lambda *, n_features: perceptron(n_features, 3, 8),
        lambda: perceptron(4, 3, 8),
        lambda n_classes: nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(n_classes)),
        perceptron(4, 3, 8),
    ],
)
def test_the_forms_of_build(build, members):
    ((module, _),) = members(build)
    assert [list(weight.shape) for weight in module.parameters()] == [[8, 4], [8], [3, 8], [3]]
    assert module is not build


@pytest.mark.parametrize(
    "grid",
    [
        {"lr": [0.1], "width": np.array([4, 8]), "weight_decay": [0.5]},
        {"optimizer__lr": [0.1], "module__width": (4, 8), "optimizer__weight_decay": [0.5]},
        [{"lr": [0.1], "width": [width], "weight_decay": [0.5]} for width in (4, 8)],
        covey.grid(lr=[0.1], width=[4, 8], weight_decay=[0.5]),
        covey.grid(model={"width": [4, 8]}, optimizer={"lr": [0.1], "weight_decay": [0.5]}),
        ParameterSampler({"lr": [0.1], "width": [4, 8], "weight_decay": [0.5]}, 2, random_state=1),
    ],
)
def test_the_forms_of_a_grid_override_the_estimators_settings(grid, members):
    found = members(perceptron, grid, lr=0.7, width=99, dropout=0.25, optimizer__eps=0.125)
    assert sorted(module[0].out_features for module, _ in found) == [4, 8]
    for module, optimizer in found:
        options = [optimizer.defaults[name] for name in ("lr", "weight_decay", "eps")]
        assert [module[2].p, *options] == [0.25, 0.1, 0.5, 0.125]


def test_a_setting_may_be_a_list(members):
    hidden = [[5, 6], [7]]
    for grid in ({"hidden": hidden}, covey.grid(hidden=hidden, lr=[0.1])):
        assert [len(module) for module, _ in members(Net, grid)] == [3, 2]
    with pytest.raises(ValueError, match=r"ambiguous: \[5, 6\] may be one value of 'hidden'"):
        members(Net, covey.grid(hidden=hidden))
    grids = ParameterGrid([{"width": [5, 6]}, {"width": [7]}])
    assert len(members(lambda n_in, n_out, width: perceptron(n_in, n_out, width), grids)) == 3


def test_the_optimizer_and_the_module_may_vary(members):
    grid = [
        {"module": Net, "optimizer": torch.optim.SGD, "momentum": 0.5},
        {"optimizer": lambda weights: torch.optim.Adam(weights, 0.25)},
        *covey.sample(1, {"lr": covey.uniform(1, 2)}),
    ]
    (net, sgd), (_, adam), (_, default) = members(perceptron, grid)
    assert (type(net), sgd.defaults["momentum"], adam.defaults["lr"]) == (Net, 0.5, 0.25)
    assert 1 <= default.defaults["lr"] <= 2


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (perceptron, {"widht": 3}, "nothing takes the setting 'widht'"),
        (perceptron, {"param_grid": {"droput": [0.1]}}, "did you mean 'dropout'?"),
        (perceptron, {"device": "cpu"}, "did you mean 'devices'?"),
        (perceptron, {"momentum": 0.9}, "optimizer (AdamW)"),
        (perceptron, {"optimizer__width": 3}, "nothing takes"),
        (perceptron(4, 3), {"width": 3}, "build (an instance of Sequential)"),
        (perceptron, {"lr": 1, "optimizer": lambda p: torch.optim.SGD(p)}, "nothing takes"),
        (lambda a, b, eps: None, {"eps": 1}, "write module__eps or optimizer__eps"),
        (perceptron, {"width": 3, "module__width": 4}, "are one setting"),
        (perceptron, {"param_grid": {"standardize": [True]}}, "cannot vary 'standardize'"),
        (perceptron, {"param_grid": {"lr": 0.1}}, "needs to be a list"),
        (perceptron, {"param_grid": {"lr": covey.uniform(0, 1)}}, "pass covey.sample"),
        (perceptron, {"param_grid": []}, "must be a dict or a list of dicts"),
        (lambda a, b, depth: None, {}, "build needs 'depth'"),
        (lambda width: None, {}, "build needs 'width'"),
        (lambda: None, {}, "must return an nn.Module, not NoneType"),
        (lambda: nn.Linear(4, 5), {}, "the module gives [3, 5], not [3, 3]"),
        (lambda: nn.Linear(9, 3), {}, "with 4 inputs and 3 outputs"),
        (perceptron, {"optimizer": "adam"}, "optimizer must be a class or a function"),
        (perceptron, {"batch_size": 0}, "batch_size must be at least 1"),
        (perceptron, {"validation_fraction": 0}, "pass patience=None"),
        (perceptron, {"scoring": "acuracy"}, "acuracy"),
        (perceptron, {"scoring": ["f1_macro"], "refit": "f1"}, "scoring has only f1_macro"),
        (perceptron, {"class_weight": {"0": 2}}, "map some of [0, 1, 2]"),
        (perceptron, {"cv": []}, "cv gives no folds"),
    ],
)
def test_a_mistake_is_named_before_anything_trains(build, settings, message, fleets):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        FleetClassifier(build, **QUICK | settings).fit(*blobs())
    assert not fleets


class Ended(nn.Linear):
    def __init__(self, end, outputs):
        super().__init__(4, outputs)
        self.end = end

    def forward(self, x):
        return self.end(super().forward(x))


@pytest.mark.parametrize(
    ("outputs", "end", "criterion"),
    [
        (2, lambda z: z.softmax(-1), nn.NLLLoss),
        (2, lambda z: (z.log_softmax(1), z), F.nll_loss),
        (1, lambda z: z.sigmoid().squeeze(1), nn.BCELoss()),
        (1, lambda z: z[:, 0], nn.BCEWithLogitsLoss),
    ],
)
def test_a_module_may_give_probabilities_in_place_of_logits(outputs, end, criterion):
    x, y = blobs(classes=2)
    options = QUICK | {"lr": 0.05, "outputs": outputs}
    plain = FleetClassifier(Ended, end=lambda z: z, **options).fit(x, y)
    ended = FleetClassifier(Ended, end=end, criterion=criterion, **options).fit(x, y)
    np.testing.assert_allclose(ended.predict_proba(x), plain.predict_proba(x), atol=1e-4)
    assert ended.score(x, y) > 0.9
    assert set(ended.engines_.flat) == {"native"}


def test_a_module_may_give_probabilities_only_in_eval_mode():
    class Switching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if self.training else super().forward(x).softmax(1)

    x, y = blobs()
    plain, own = (FleetClassifier(kind, **QUICK).fit(x, y) for kind in (nn.Linear, Switching))
    np.testing.assert_allclose(own.predict_proba(x), plain.predict_proba(x), atol=1e-5)


def test_a_subclass_may_have_parameters_of_its_own():
    class Wide(FleetClassifier):
        def __init__(self, size=5):
            super().__init__(perceptron, width=size, **QUICK)
            self.size = size

    assert clone(Wide(7)).fit(*blobs()).models_[0].module[0].out_features == 7


def test_a_bounded_module_needs_targets_as_they_are():
    x, y = blobs()
    search = FleetRegressor(Ended, end=F.softplus, lr=0.3, **QUICK | {"max_epochs": 10})
    with pytest.raises(ValueError, match=r"ends in Softplus.*standardize_y=False"):
        search.fit(x, y)
    assert search.set_params(standardize_y=False).fit(x, y).score(x, y) > 0.7


def test_class_weights_move_the_probabilities():
    x, y = np.zeros((80, 1)), np.arange(80) % 4 == 0
    options = QUICK | {"lr": 0.1, "max_epochs": 100, "batch_size": -1, "patience": None}
    for weights, share in [("balanced", 0.5), ({True: 9}, 0.75)]:
        search = FleetClassifier(nn.Linear, class_weight=weights, **options).fit(x, y)
        assert search.predict_proba(x)[0, 1] == pytest.approx(share, abs=0.02)
