"""What a fleet keeps from call to call saves work, and never goes stale."""

import copy
import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import covey
from covey._engines.native.binding import Binding
from covey._engines.native.fast_step import NativeStep
from covey._routing.choice import Choice
from covey._routing.member_guards import MemberGuards
from covey._trace import plan
from parity import labelled, perceptron, sgd

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def adam(model):
    return torch.optim.Adam(model.parameters())


def fleet_of(count, optimizer=adam, build=perceptron, **options):
    models = [build() for _ in range(count)]
    options = {"engine": "native", "seed": 0} | options
    return covey.Fleet(models, map(optimizer, models), nn.CrossEntropyLoss(), **options)


CALLS = {
    "step": lambda fleet, x, y: fleet.step(x, y),
    "fit": lambda fleet, x, y: fleet.fit((x, y), epochs=2, batch_size=24, validation=(x, y)),
    "evaluate": lambda fleet, x, y: fleet.evaluate((x, y), batch_size=24),
    "predict": lambda fleet, x, y: fleet.predict(x, batch_size=24),
    "predict a row": lambda fleet, x, y: fleet.predict(x[:1]),
    "apply": lambda fleet, x, y: fleet.apply(lambda model, rows: model(rows), x),
}


def python_calls(action):
    calls = []
    gc.disable()  # or it might run the finalizers of an earlier test's objects
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        action()
    finally:
        sys.setprofile(None)
        gc.enable()
    return [name for name in calls if not name.startswith("<")]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_on_unchanged_members_runs_no_python_for_each(name, monkeypatch):
    monkeypatch.setattr(plan, "_POLL_SECONDS", 600)  # since each poll runs a little Python

    def count(members):
        fleet = fleet_of(members)
        for _ in range(3):
            CALLS[name](fleet, *data)
        return len(python_calls(lambda: CALLS[name](fleet, *data)))

    data = labelled()
    for_history = 2 if name == "fit" else 0  # which lists each one's options
    assert count(12) - count(2) <= 10 * for_history


@pytest.mark.parametrize("name", CALLS)
def test_a_change_to_one_member_is_seen_and_costs_only_that_member(name, count_calls):
    fleet, data = fleet_of(4), labelled()
    for _ in range(3):
        CALLS[name](fleet, *data)
    layer = fleet.models[2][0]
    layer.weight.data = 2 * layer.weight.data
    fresh = copy.deepcopy(fleet)
    CALLS[name](fresh, *data)
    counts = count_calls(
        guards=(MemberGuards, "__init__"), routes=(Choice, "native"), bound=(Binding, "__init__")
    )
    CALLS[name](fleet, *data)
    kinds = {"fit": 4, "evaluate": 2, "predict": 2}.get(name, 1)  # of batch, for each purpose
    assert (counts["guards"], counts["routes"]) == (0, kinds)
    assert 1 <= counts["bound"] <= kinds
    assert torch.equal(fleet.predict(data[0]), fresh.predict(data[0]))
    expected = torch.stack([model(data[0]) for model in fleet.models])
    torch.testing.assert_close(fleet.predict(data[0]), expected, **CLOSE)


def test_labels_are_checked_in_every_call_before_any_step():
    fleet, (x, y) = fleet_of(2), labelled()
    for _ in range(3):
        fleet.fit((x, y), batch_size=8, shuffle=False)
    before = fleet.predict(x)
    y.numpy()[-1] = 3
    with pytest.raises(ValueError, match="member 0: label 3 in row 63 is out of range"):
        fleet.fit((x, y), batch_size=8, shuffle=False)
    assert torch.equal(fleet.predict(x), before)


def test_a_later_loader_that_reads_gradients_gets_them():
    fleet, batch, seen = fleet_of(2, sgd, engine="auto"), labelled(8), []

    def batches():
        for _ in range(2):
            yield batch
            seen.append(fleet_models[0][0].weight.grad.abs().sum().item())

    fleet_models = fleet.models
    for _ in range(3):
        fleet.fit([batch])
    assert fleet.engines == ["native"] * 2
    with pytest.warns(UserWarning, match="may read gradients"):
        fleet.fit(batches())
    assert len(seen) == 2
    assert all(seen)
    fleet.fit([batch])
    assert fleet.engines == ["native"] * 2


def test_autograd_notices_each_row_that_follows_a_callback():
    fleet, (x, y), graphs = fleet_of(2), labelled(8), []

    def callback(history):
        for loss in graphs:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        graphs[:] = [fleet.models[0](x).sum()]

    assert len(fleet.fit((x, y), steps=30, every=10, callback=callback).loss) == 3


def test_members_part_when_a_callback_loads_only_some(tmp_path):
    data, path = labelled(), tmp_path / "one"
    together = fleet_of(3)
    apart = copy.deepcopy(together)
    together[1].save(path)

    def run(view, loaded):
        rows = []
        view.fit(
            data,
            steps=9,
            every=3,
            batch_size=16,
            callback=lambda _: rows.append(1) or (len(rows) == 1 and loaded and loaded.load(path)),
        )

    run(together, together[1])
    for member in range(3):
        run(apart[member], apart[member] if member == 1 else None)
    assert torch.equal(together.predict(data[0]), apart.predict(data[0]))
    assert [member.epochs for member in together._members] == [2, 1, 2]


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = perceptron(6, 3, nn.Dropout(0.5))

    def forward(self, x, mask=None):
        scores = self.body(x if mask is None else x * mask)
        return {"scores": scores, "class": scores.argmax(1), "total": scores.sum(), "given": x}


@pytest.mark.parametrize(
    "inputs",
    [
        lambda x: ((x,), {}),
        lambda x: ((x.double().numpy(),), {}),
        lambda x: ((), {"mask": x > 0, "x": x}),
        lambda x: ((covey.each([x, -x, 2 * x]),), {"mask": None}),
        lambda x: ((covey.each(torch.stack([x, -x, 2 * x])),), {}),
    ],
)
def test_a_repeated_prediction_is_what_a_first_one_is(inputs, count_calls):
    fleet, counts = fleet_of(3, build=Scores), count_calls(fast=(NativeStep, "run"))
    for _ in range(3):
        positional, named = inputs(torch.randn(2, 6))
        found = fleet.predict(*positional, **named)
        expected = copy.deepcopy(fleet).predict(*positional, **named)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert counts["fast"] == 2
    assert all(module.training for model in fleet.models for module in model.modules())


def test_rows_beyond_a_batch_are_cut_also_after_a_larger_batch():
    fleet, x = fleet_of(2, build=Scores), torch.randn(8, 6)
    for _ in range(2):
        assert fleet.predict(x)["total"].shape == (2, 1)
    assert fleet.predict(x, batch_size=2)["total"].shape == (2, 4)


@pytest.mark.parametrize("change", ["add", "replace", "own train", "class"])
def test_modules_that_come_later_are_put_in_eval_mode(change):
    class Scaled(nn.Identity):
        scale = 1

        def train(self, mode=True):
            self.scale = 1 if mode else 3
            return super().train(mode)

        def forward(self, x):
            return x * self.scale

    fleet = fleet_of(2, build=lambda: perceptron(6, 3, nn.Identity()))
    (x, y), model = labelled(8), fleet.models[1]
    for _ in range(2):
        fleet.predict(x), fleet.evaluate((x, y))
    inner = next(module for module in model if type(module) is nn.Identity)
    if change == "add":
        model.append(nn.Dropout(0.9))
    elif change == "replace":
        model[1] = nn.Dropout(0.9)
    elif change == "class":
        inner.__class__ = Scaled
    else:
        inner.train = lambda mode=True: model[0].bias.data.fill_(float(mode))
    found, loss = fleet.predict(x)[1], fleet.evaluate((x, y))["loss"][1]
    assert model.training
    expected = model.eval()(x)
    torch.testing.assert_close(found, expected, **CLOSE)
    torch.testing.assert_close(loss, F.cross_entropy(expected, y), **CLOSE)
