"""ASHA and early stopping on a fleet."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import covey
from covey._guards.snapshot import Snapshot
from parity import flat, labelled, make_fleet, perceptron


def test_asha_stops_members_for_good_and_the_rest_train_as_they_would_have(engine):
    data = labelled(), labelled()
    fleet, models, optimizers = make_fleet(members=8, engine=engine, optimizer=adam)
    policy = covey.ASHA(metric="loss", mode="min", reduction=2)
    history = fleet.fit(data[0], epochs=6, validation=data[1], policy=policy)
    assert fleet.engines == [engine] * 8
    assert history.loss.isfinite().sum(1).tolist() == [8, 4, 2, 2, 1, 1]
    assert torch.equal(history.loss.isnan(), history.validation["accuracy"].isnan())
    worst = history.validation["loss"][0].argsort()[4:].tolist()
    assert {m for m, epoch in history.stopped.items() if epoch == 1} == set(worst)
    free, twins, _ = make_fleet(members=8, engine=engine, optimizer=adam)
    for member in range(8):
        epochs = history.stopped.get(member, 6)
        assert optimizers[member].state[models[member][0].bias]["step"] == 2 * epochs
        free[member].fit(data[0], epochs=epochs)
        found, expected = flat(models[member].parameters()), flat(twins[member].parameters())
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.05)


def test_a_stopped_member_runs_no_more_and_its_own_data_is_not_read():
    class Rows(torch.utils.data.Dataset):
        reads = 0

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.reads += 1
            return torch.full([6], index / 8), index % 3

    fleet, _, _ = make_fleet(members=4)
    own = [Rows() for _ in range(4)]
    history = fleet.fit(
        covey.each(own), epochs=3, policy=covey.ASHA(metric="loss", mode="min"), progress=True
    )
    assert [rows.reads for rows in own] == [8 * history.stopped.get(m, 3) for m in range(4)]
    assert len(history.stopped) == 3


def overfitting(engine="native", **options):
    fleet, models, optimizers = make_fleet(members=4, optimizer=adam, engine=engine)
    with torch.random.fork_rng():
        torch.manual_seed(2)
        x = torch.randn(96, 6)
        y = (x[:, :3] + torch.randn(96, 3)).argmax(1)
    held_out = x[32:], y[32:]

    def fit(epochs):
        policy = covey.EarlyStopping(patience=3, **options)
        return fleet.fit((x[:32], y[:32]), epochs=epochs, validation=held_out, policy=policy)

    return fleet, fit, held_out, models, optimizers


@pytest.mark.parametrize("epochs", [10, 40])
def test_early_stopping_ends_each_member_at_its_best(engine, epochs):
    fleet, fit, held_out, models, optimizers = overfitting(engine)
    history = fit(epochs)
    assert fleet.engines == [engine] * 4
    assert history.loss.shape == (epochs, 4)
    best, best_epochs = history.validation["loss"].nan_to_num(9).min(0)
    assert (best_epochs < epochs - 1).any()
    torch.testing.assert_close(fleet.evaluate(held_out)["loss"], best)
    due = {m: epoch + 4 for m, epoch in enumerate(best_epochs.tolist()) if epoch + 4 <= epochs}
    assert history.stopped == due
    assert (len(due) == 4) == (epochs == 40)
    steps = [o.state[m[0].bias]["step"] for m, o in zip(models, optimizers, strict=True)]
    assert steps == (best_epochs + 1).tolist()


def test_without_restore_best_a_member_keeps_its_last_weights():
    fleet, fit, held_out, _, _ = overfitting(restore_best=False)
    history = fit(40)
    last = [
        history.validation["loss"][epoch - 1, m] for m, epoch in sorted(history.stopped.items())
    ]
    assert torch.equal(fleet.evaluate(held_out)["loss"], torch.stack(last))


def test_members_stay_stopped_until_the_policy_changes():
    fleet, fit, held_out, _, _ = overfitting()
    stopped = fit(40).stopped
    with pytest.warns(UserWarning, match="stopped every member"):
        history = fit(2)
    assert history.stopped == stopped
    assert history.validation["loss"].isnan().all()
    assert fleet.fit(held_out).loss.isfinite().all()
    assert fit(1).loss.isfinite().all()


def test_early_stopping_starts_afresh_on_other_data():
    fleet, fit, _, _, _ = overfitting()
    fit(40)
    other = labelled()
    history = fleet.fit(other, epochs=5, validation=other, policy=covey.EarlyStopping(patience=3))
    assert not history.stopped
    assert torch.equal(fleet.evaluate(other)["loss"], history.validation["loss"][-1])


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


FORMS = {
    "tensors": lambda x, y: (x, y),
    "Dataset": Rows,
    "shuffling loader": lambda x, y: DataLoader(TensorDataset(x, y), 50, shuffle=True),
    "list": lambda x, y: list(zip(x.split(50), y.split(50), strict=True)),
    "iterator": lambda x, y: zip(x.split(50), y.split(50), strict=True),
}


def drifting(form, validates):
    """Member 0 gets worse in every epoch, and member 1 better. Row 1 has the given target."""
    signs = iter([True, False])
    fleet, models, _ = make_fleet(
        lambda: torch.nn.Linear(6, 1),
        2,
        lambda model: torch.optim.SGD(model.parameters(), 0.002, maximize=next(signs)),
        torch.nn.MSELoss(),
    )
    x = torch.linspace(-2, 2, 1200).view(200, 6).sin()

    def fit(target):
        y = torch.full([200, 1], 3.0).index_fill(0, torch.tensor(1), target)
        held_out = FORMS[form](x, y) if validates else None
        policy = covey.EarlyStopping(patience=2)
        return fleet.fit(FORMS[form](x, y), validation=held_out, policy=policy)

    return fleet, models, fit


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("calls", [2, 4])  # before and after a member has stopped
@pytest.mark.parametrize("form", FORMS)
def test_early_stopping_goes_on_with_the_same_rows_and_no_others(form, calls, validates, tmp_path):
    fleet, _, fit = drifting(form, validates)
    for _ in range(calls):
        history = fit(3)
    assert history.stopped == ({0: 3} if calls == 4 else {})
    fleet.save(tmp_path / "fleet")
    fleet, models, fit = drifting(form, validates)
    fleet.load(tmp_path / "fleet")
    before = [flat(model.parameters()) for model in models]
    history = fit(90)
    assert history.loss.isfinite().all()
    for model, start in zip(models, before, strict=True):
        assert not torch.equal(flat(model.parameters()), start)
    assert [fit(90).stopped for _ in range(3)] == [{}, {0: 3}, {0: 3}]


@pytest.mark.parametrize("form", [float, np.float32, lambda x: torch.tensor([x]).to_sparse()])
def test_early_stopping_also_tells_apart_what_is_not_in_rows(form):
    def forward(model, batch):
        shift = batch.shift.to_dense() if torch.is_tensor(batch.shift) else float(batch.shift)
        return (model(batch.x) - shift).square().mean()

    model, x = perceptron(), torch.randn(8, 6)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, maximize=True)
    fleet = covey.Fleet([model], [optimizer], forward=forward, engine="loop")
    policy = covey.EarlyStopping(patience=1)
    calls = [[SimpleNamespace(x=x, shift=form(shift))] for shift in (1.0, 2.0, 2.0)]
    assert [fleet.fit(data, policy=policy).stopped for data in calls] == [{}, {}, {0: 2}]


def test_early_stopping_goes_on_from_a_file_that_has_only_an_outline_of_the_data():
    """The fixture is of three such members, after three epochs."""
    fleet, _, _ = make_fleet(optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.3))
    fleet.load(Path(__file__).parents[1] / "fixtures/fleet-v2-stopping.safetensors")
    x, y = (torch.arange(420.0).view(70, 6) % 17 - 8) / 8, torch.arange(70) % 3
    policy = covey.EarlyStopping(patience=2)
    history = fleet.fit((x, y), epochs=4, validation=(x, (y + 1) % 3), policy=policy)
    assert history.stopped == {0: 3, 1: 3, 2: 5}
    assert history.validation["loss"][:2, 2].tolist() == pytest.approx(
        [1.132725, 1.148265], rel=1e-4
    )


def test_a_misspelt_metric_lists_those_there_are_and_changes_nothing():
    fleet, _, optimizers = make_fleet()
    data, policy = labelled(), covey.ASHA(metric="acuracy", mode="max")
    with pytest.raises(ValueError, match='"acuracy", but there is only: loss, accuracy, f1'):
        fleet.fit(data, validation=data, metrics={"f1": lambda *_: 0}, policy=policy)
    with pytest.raises(ValueError, match="only: loss; the others need validation="):
        fleet.fit(data, policy=covey.ASHA(metric="accuracy", mode="max"))
    assert not optimizers[0].state
    fleet, _, _ = make_fleet(lambda: perceptron(6, 6), loss=torch.nn.MSELoss())
    data = data[0], data[0]
    with pytest.raises(ValueError, match=r'"accuracy", but there is only: loss$'):
        fleet.fit(data, validation=data, policy=covey.ASHA(metric="accuracy", mode="max"))


def test_a_policy_says_so_if_every_score_is_nan():
    models = [torch.nn.Linear(1, 1) for _ in range(2)]
    fleet = covey.Fleet(
        models, [torch.optim.SGD(m.parameters(), 0.1) for m in models], torch.nn.MSELoss()
    )
    rows, policy = torch.ones(2, 1), covey.EarlyStopping(patience=9)
    with pytest.warns(UserWarning, match="every member's loss is NaN") as said:
        fleet.fit([(rows, rows)], epochs=3, validation=[(rows, rows * torch.nan)], policy=policy)
    assert len(said) == 1


def test_a_stop_does_not_make_covey_look_at_the_other_members_again(count_calls):
    _, fit, _, _, optimizers = overfitting()
    optimizers[0].param_groups[0]["lr"] = 0
    counted = count_calls(snapshots=(Snapshot, "_finish"))
    assert len(set(fit(40).stopped.values())) > 1
    with_stops, _ = counted.pop("snapshots"), overfitting()[1](1)
    assert with_stops == counted["snapshots"] > 0


def test_the_others_see_what_restoring_a_stopped_member_changes():
    def losses(engine):
        def forward(model, batch):
            return model(batch[0]) * settings.gain, batch[1]

        torch.manual_seed(0)
        settings, models = SimpleNamespace(gain=1.0), [perceptron() for _ in range(2)]
        models[0].register_load_state_dict_post_hook(lambda *_: setattr(settings, "gain", 3.0))
        optimizers = [
            torch.optim.SGD(m.parameters(), lr) for m, lr in zip(models, [0, 0.1], strict=True)
        ]
        fleet = covey.Fleet(
            models, optimizers, torch.nn.CrossEntropyLoss(), forward=forward, engine=engine
        )
        data, policy = labelled(), covey.EarlyStopping(patience=1)
        history = fleet.fit(data, epochs=3, validation=data, policy=policy)
        assert (history.stopped[0], fleet.engines) == (2, [engine] * 2)
        return history.loss[:, 1], history.validation["loss"][:, 1]

    torch.testing.assert_close(losses("native"), losses("loop"))
