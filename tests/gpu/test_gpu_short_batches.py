"""An epoch's short last batch runs the kernels of its full ones."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import covey
from covey._base.libcovey import lib
from covey._data.blocks import Streak, size_to_pad_to
from marks import slow
from own_steps import plain_step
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


def fit_on(source):
    return lambda fleet, data: fleet.fit(source(data))


def batches_of(data):
    return list(zip(*(column.split(8) for column in data), strict=True))


def fit_in_two_calls(fleet, data):
    fleet.fit(batches_of(data), steps=2)
    fleet.fit(batches_of(data), steps=1)  # another list, which is read up to there again


FEEDS = {
    "dataset": lambda fleet, data: fleet.fit(Rows(*data), batch_size=8, shuffle=False),
    "loader": fit_on(lambda data: DataLoader(TensorDataset(*data), 8)),
    "list": fit_on(batches_of),
    "iterator": fit_on(lambda data: iter(batches_of(data))),
    "two calls": fit_in_two_calls,
    "step": lambda fleet, data: [fleet.step(*batch) for batch in batches_of(data)],
}


def assert_loads_nothing(double, train, loss=None, **options):
    """Over two epochs, since `step` takes another way once it knows a kind of batch."""
    if "step" in options:
        model = perceptron()
        fleet = covey.Fleet([model], [sgd(model)], engine="native", devices="cuda:0", **options)
    else:
        fleet, (model,), _ = make_fleet(perceptron, 1, loss=loss, devices="cuda:0")
    twin, data = copy.deepcopy(model), labelled(21)
    optimizer, batches = sgd(twin), batches_of(data)
    fleet.step(*batches[0])
    loaded = double.controls.modules_loaded
    train(fleet, data)
    train(fleet, data)
    assert double.controls.modules_loaded == loaded > 0
    for batch in (batches[0], *batches, *batches):
        step_alone(twin, optimizer, batch, loss)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("feed", FEEDS)
def test_however_it_is_fed_it_loads_nothing(feed, double):
    assert_loads_nothing(double, FEEDS[feed])


@pytest.mark.slow
def test_a_step_of_ones_own_is_padded(double):
    assert_loads_nothing(double, FEEDS["loader"], step=plain_step)


@pytest.mark.slow
def test_a_pick_from_each_row_is_padded(double):
    def loss(output, y):
        return -output.log_softmax(1)[torch.arange(len(y)), y].mean()

    assert_loads_nothing(double, FEEDS["list"], loss)


@pytest.mark.slow
def test_steps_that_stay_short_get_kernels_of_their_own(double):
    fleet, _, _ = make_fleet(perceptron, 1, devices="cuda:0")
    loaded = []
    for rows in (8, 8, 5, 5):
        fleet.step(*labelled(rows))
        loaded.append(double.controls.modules_loaded)
    assert loaded[0] == loaded[2] < loaded[3]


@pytest.mark.slow
def test_scores_and_predictions_are_of_the_real_rows(double):
    fleet, (model,), _ = make_fleet(perceptron, 1, devices="cuda:0")
    x, y = labelled(21)
    scores, expected = fleet.evaluate((x, y), batch_size=8), model(x).detach()
    assert scores["loss"][0] == pytest.approx(nn.functional.cross_entropy(expected, y).item())
    assert scores["accuracy"][0] == pytest.approx((expected.argmax(1) == y).sum().item() / 21)
    torch.testing.assert_close(fleet.predict(x, batch_size=8)[0], expected)


def test_a_short_batch_is_one_that_follows_some_full_ones():
    def padded(*sizes):
        return list(map(Streak().add, sizes))

    assert padded(8, 8, 5, 8, 8, 5, 5) == [0, 0, 8, 0, 0, 8, 0]
    assert not any(padded(9, 8, 7, 6) + padded(64, 64, 2) + padded(8, 8, 0) + padded(8, 8, 9))


def test_only_a_last_batch_is_padded_and_only_for_little_work():
    assert size_to_pad_to(32, 64, 60_000) == 64
    assert size_to_pad_to(64, 64, 60_000) == size_to_pad_to(20, 64, 60_000) == 0
    assert size_to_pad_to(6, 1024, 1030) == size_to_pad_to(1000, 1024, 1000) == 0


def clipping_values(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch[0]).exp().mean().backward()
    nn.utils.clip_grad_value_(model.parameters(), 1)
    optimizer.step()


@pytest.mark.slow
def test_an_infinite_gradient_in_the_last_row_can_be_clipped(double, monkeypatch):
    monkeypatch.setenv("FAKE_SM", "86")  # since three terms on tensor cores would give NaN
    model, x = nn.Linear(2, 1), torch.rand(21, 2)
    nn.init.ones_(model.weight)
    twin = copy.deepcopy(model)
    fleet = covey.Fleet(
        [model], [sgd(model)], step=clipping_values, engine="native", devices="cuda:0"
    )
    optimizer = sgd(twin)
    for last in (1, 1000):  # the self-check sees only the first
        x[-1] = last
        fleet.fit((x,), batch_size=8, shuffle=False)
        for part in x.split(8):
            clipping_values(twin, optimizer, (part,))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
