"""An epoch's short last batch runs the kernels of its full ones."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from covey._base.libcovey import lib
from covey._data.blocks import size_to_pad_to
from marks import slow
from parity import labelled, make_fleet, perceptron, sgd, step_alone
from plans import plan_of
from workloads import WORKLOADS


class Rows(Dataset):
    def __init__(self, *columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, row):
        return tuple(column[row] for column in self.columns)


def kernels(model, data, rows, full_size):
    plan = plan_of(model, tuple(column[:rows] for column in data), rows=full_size)
    return set(re.findall(rb"KERNEL\((kernel_\w+)", lib.covey_plan_describe(plan.handle).source))


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workloads_short_batch_has_no_kernel_of_its_own(name):
    workload = WORKLOADS[name]
    model, data, size = workload.build(), workload.data(), workload.batch
    full = kernels(model, data, size, size)
    assert full
    assert all(kernels(model, data, rows, size) == full for rows in (size // 2, size - 1))


def normalised_images():
    """Large enough for the statistics to be taken in the convolution."""
    layers = nn.Conv2d(2, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.Tanh()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def normalised_features():
    return perceptron(6, 3, nn.BatchNorm1d(10))


@pytest.mark.parametrize("build", [perceptron, *slow(normalised_features, normalised_images)])
def test_it_loads_nothing_and_takes_pytorchs_step(build, double):
    shape = (2, 16, 16) if build is normalised_images else (6,)
    fleet, (model,), _ = make_fleet(build, 1, devices="cuda:0")
    twin, data = copy.deepcopy(model), labelled(21, shape)
    optimizer = sgd(twin)
    fleet.fit(data, batch_size=8, shuffle=False, drop_last=True)
    loaded = double.controls.modules_loaded
    fleet.fit(data, batch_size=8, shuffle=False)
    assert double.controls.modules_loaded == loaded > 0
    for first in (0, 8, 0, 8, 16):
        step_alone(twin, optimizer, tuple(column[first : first + 8] for column in data))
    for name, expected in twin.state_dict().items():
        torch.testing.assert_close(model.state_dict()[name], expected, rtol=1e-4, atol=1e-5)
    assert ("a CUDA graph" if build is normalised_images else "one CUDA kernel") in fleet.explain()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dataset", "loader"])
def test_a_dataset_and_a_loader_are_padded_too(kind, double):
    fleet, _, _ = make_fleet(perceptron, 1, devices="cuda:0")
    data = labelled(21)
    fleet.step(*(column[:8] for column in data))
    loaded = double.controls.modules_loaded
    if kind == "dataset":
        fleet.fit(Rows(*data), batch_size=8)
    else:
        fleet.fit(DataLoader(TensorDataset(*data), 8))
    assert double.controls.modules_loaded == loaded > 0


@pytest.mark.slow
def test_scores_and_predictions_are_of_the_real_rows(double):
    fleet, (model,), _ = make_fleet(perceptron, 1, devices="cuda:0")
    x, y = labelled(21)
    scores, expected = fleet.evaluate((x, y), batch_size=8), model(x).detach()
    assert scores["loss"][0] == pytest.approx(nn.functional.cross_entropy(expected, y).item())
    assert scores["accuracy"][0] == pytest.approx((expected.argmax(1) == y).sum().item() / 21)
    torch.testing.assert_close(fleet.predict(x, batch_size=8)[0], expected)


def test_a_loader_may_lack_what_pytorchs_has():
    class Own(DataLoader):
        def __init__(self):
            pass

        def __len__(self):
            return 2

        def __iter__(self):
            return iter([labelled(8), labelled(5)])

    fleet, (model,), _ = make_fleet(perceptron, 1, devices="cpu")
    before = copy.deepcopy(model)
    fleet.fit(Own())
    assert not torch.equal(next(model.parameters()), next(before.parameters()))


def test_only_a_last_batch_is_padded_and_only_for_little_work():
    assert size_to_pad_to(32, 64, 60_000) == 64
    assert size_to_pad_to(64, 64, 60_000) == size_to_pad_to(20, 64, 60_000) == 0
    assert size_to_pad_to(6, 1024, 1030) == size_to_pad_to(1000, 1024, 1000) == 0
