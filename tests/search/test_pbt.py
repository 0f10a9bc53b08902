"""PBT on a fleet, judged by what PyTorch does with the recorded lineage."""

import copy
import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import covey
from parity import flat, labelled, make_fleet, perceptron, step_alone

RATES = {"lr": covey.loguniform(1e-3, 1)}


def by_rank(space=RATES, **options):
    return covey.PBT(space, metric="rank", mode="max", **options)


def fit_ranked(fleet, data, ranks, epochs, policy, **options):
    """With scores that the test decides, the same in every epoch."""
    scores = iter(list(ranks) * epochs)
    metrics = {"rank": lambda output, target: next(scores)}
    return fleet.fit(
        data, epochs=epochs, validation=data, metrics=metrics, policy=policy, **options
    )


def normalised():
    return perceptron(6, 3, nn.BatchNorm1d(10))


def test_a_fleet_does_what_its_lineage_says(engine):
    def adam(model):
        return torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.01)

    fleet, models, optimizers = make_fleet(normalised, 8, adam, engine=engine)
    twins = copy.deepcopy(list(zip(models, optimizers, strict=True)))
    x, y = labelled(48)
    space = {
        "lr": covey.loguniform(1e-3, 0.03),
        "betas.0": covey.uniform(0.5, 0.95),
        "model.2.momentum": covey.uniform(0, 1),
    }
    policy = covey.PBT(space, metric="loss", mode="min", every=2)
    states = [optimizer.state for optimizer in optimizers]
    history = fleet.fit((x, y), epochs=6, batch_size=16, shuffle=False, policy=policy)
    assert all(o.state is state for o, state in zip(optimizers, states, strict=True))  # in place
    assert fleet.engines == [engine] * 8
    assert [each.step for each in history.lineage] == [2, 2, 4, 4]
    for epoch in range(6):
        for each in (each for each in history.lineage if each.step == epoch):
            order = history.loss[epoch - 1].argsort().tolist()
            assert each.donor in order[:2]
            assert each.member in order[-2:]
            model, optimizer = twins[each.member] = copy.deepcopy(twins[each.donor])
            optimizer.param_groups[0].update(
                lr=each.config["lr"], betas=(each.config["betas.0"], 0.999)
            )
            model[2].momentum = each.config["model.2.momentum"]
        for model, optimizer in twins:
            for batch in zip(x.split(16), y.split(16), strict=True):
                step_alone(model, optimizer, batch)
    for model, (twin, optimizer), config in zip(models, twins, history.configs, strict=True):
        found, expected = (flat(m.state_dict().values()) for m in (model, twin))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        assert config["lr"] == optimizer.param_groups[0]["lr"]
        assert config["model.2.momentum"] == twin[2].momentum
    moments = [t for o in optimizers for state in o.state.values() for t in state.values()]
    assert len({tensor.data_ptr() for tensor in moments}) == len(moments)


class Halving(schedulers.LRScheduler):
    def get_lr(self):
        return [rate * 0.5**self.last_epoch for rate in self.base_lrs]


SCHEDULERS = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 0.9**step),
    "step": lambda o: schedulers.StepLR(o, 1, 0.8),
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 8, eta_min=1e-3),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3, eta_min=1e-3),
    "one cycle": lambda o: schedulers.OneCycleLR(
        o, [0.1, 0.05], total_steps=8, cycle_momentum=False
    ),
    "cyclic": lambda o: schedulers.CyclicLR(o, [0.02, 0.01], [0.1, 0.05], 2, cycle_momentum=False),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, total_iters=3), schedulers.ExponentialLR(o, 0.9)], [3]
    ),
    "own": Halving,
}


def slope(output, target):
    return output.mean()


def two_groups(model):
    return torch.optim.SGD([{"params": [model.bias]}, {"params": [model.weight], "lr": 0.05}], 0.1)


@pytest.mark.parametrize("schedule", ["step", "epoch"])
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.filterwarnings("ignore:The epoch parameter")  # older SequentialLR's own doing
def test_the_new_rate_is_that_of_the_very_next_update(name, schedule, engine):
    """Every gradient is 1, so a weight moves by its rate."""
    models = [nn.Linear(1, 1) for _ in range(2)]
    optimizers = [two_groups(model) for model in models]
    fleet = covey.Fleet(
        models,
        optimizers,
        slope,
        schedulers=map(SCHEDULERS[name], optimizers),
        schedule=schedule,
        engine=engine,
        seed=3,
    )
    data, policy = (torch.ones(1, 1), torch.ones(1)), by_rank(every=2)

    def moves(epochs, policy, start=None):
        before = torch.stack([flat(m.parameters()) for m in (models[0], start or models[1])])
        history = fit_ranked(fleet, data, [1, 0], epochs, policy)
        return before - torch.stack([flat(m.parameters()) for m in models]), history

    moves(2, policy)
    (donors, own), history = moves(1, policy, start=models[0])
    rate = history.lineage[0].config["lr"]
    assert own[1] == pytest.approx(rate, rel=1e-4)
    factor = rate / donors[1]
    assert abs(factor - 1) > 0.05
    for _ in range(4):  # and the schedule goes on in proportion, in both groups
        torch.testing.assert_close(own, donors * factor, rtol=2e-3, atol=0)
        (donors, own), _ = moves(1, None)
    assert fleet.engines == [engine] * 2


def test_a_warm_up_cannot_lift_the_peak_out_of_its_range():
    models = [nn.Linear(1, 1) for _ in range(40)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in models]
    warming = [schedulers.LambdaLR(o, lambda step: min(1, (step + 1) / 100)) for o in optimizers]
    fleet = covey.Fleet(models, optimizers, slope, schedulers=warming, schedule="epoch")
    history = fit_ranked(
        fleet, (torch.ones(1, 1), torch.ones(1)), range(40), 3, by_rank(fraction=0.5)
    )
    assert all(1e-3 <= each.config["lr"] <= 0.03 for each in history.lineage)
    assert 0.5 < max(scheduler.base_lrs[0] for scheduler in warming) <= 1


@pytest.mark.slow
def test_a_group_without_decay_stays_so_and_types_hold():
    class Scaled(nn.Linear):
        repeats, squash = 2, staticmethod(torch.tanh)

        def forward(self, x):
            return self.squash(super().forward(x)) * self.repeats

    def grouped(model):
        groups = [{"params": [model.bias]}, {"params": [model.weight], "weight_decay": 0.01}]
        return torch.optim.SGD(groups, 0.1)

    fleet, models, optimizers = make_fleet(lambda: Scaled(6, 3), 4, grouped)
    functions = [torch.tanh, torch.sigmoid, torch.relu]
    space = {
        "weight_decay": covey.uniform(0, 0.1),
        "momentum": covey.uniform(0, 0.9),
        "model.repeats": covey.integer(1, 3),
        "model.squash": covey.choice(functions),
    }
    history = fit_ranked(fleet, labelled(), range(4), 20, by_rank(space, fraction=0.5))
    assert {each.config["model.repeats"] for each in history.lineage} == {1, 2, 3}
    assert {each.config["model.squash"] for each in history.lineage} == set(functions)
    for model, optimizer in zip(models[:2], optimizers[:2], strict=True):
        assert type(model.repeats) is int
        bias, weight = optimizer.param_groups
        assert bias["weight_decay"] == 0 != weight["weight_decay"] != 0.01
        assert 0 < bias["momentum"] == weight["momentum"] <= 0.9


def test_a_member_that_diverged_is_replaced_whole(engine):
    fleet, models, optimizers = make_fleet(members=4, engine=engine)
    optimizers[1].param_groups[0]["lr"] = math.inf
    policy = covey.PBT({"lr": covey.loguniform(1e-3, 0.1)}, metric="loss", mode="min")
    with pytest.warns(UserWarning, match="member 1 diverged"):
        history = fleet.fit(labelled(), epochs=2, policy=policy)
    assert [each.member for each in history.lineage] == [1]
    assert flat(models[1].parameters()).isfinite().all()


def test_the_schedule_follows_the_weights_through_their_ancestors():
    fleet, _, _ = make_fleet(members=3)
    data, policy = labelled(), by_rank()
    for ranks in ([2, 0, 1], [1, 2, 0], [1, 0, 2], [0, 1, 2]):
        history = fit_ranked(fleet, data, ranks, 1, policy)
    first, second, third = history.lineage
    assert [(each.member, each.donor) for each in history.lineage] == [(1, 0), (2, 1), (1, 2)]
    origin = (0, {"lr": 0.05})
    assert history.schedule(0) == [origin]
    assert history.schedule(2) == [origin, (1, first.config), (2, second.config)]
    assert history.schedule(1) == [*history.schedule(2), (3, third.config)]


class Squash(nn.Module):
    function = staticmethod(torch.tanh)

    def forward(self, x):
        return self.function(x)


def with_dropout():
    return perceptron(6, 3, nn.Dropout(0.2), Squash())


ATTRIBUTES = {
    "model.2.p": covey.uniform(0, 0.5),
    "model.3.function": covey.choice([torch.tanh, torch.sigmoid]),
}
POLICIES = {
    "PBT": lambda: covey.PBT(RATES | ATTRIBUTES, metric="loss", mode="min"),
    "ASHA": lambda: covey.ASHA(metric="accuracy", mode="max", reduction=2),
    "early": lambda: covey.EarlyStopping(patience=1, restore_best=False),
}


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.filterwarnings("ignore:the policy has stopped every member")
@pytest.mark.slow
def test_a_fleet_that_is_saved_after_each_epoch_goes_on_as_if_never_stopped(name, tmp_path):
    data, held_out = labelled(), labelled()
    whole, expected, _ = make_fleet(with_dropout, 6)
    history = whole.fit(data, epochs=5, validation=held_out, policy=POLICIES[name]())
    assert history.lineage or history.stopped
    for epoch in range(5):
        fleet, models, _ = make_fleet(with_dropout, 6, seed=epoch)
        if epoch:
            fleet.load(tmp_path / "fleet")
        last = fleet.fit(data, validation=held_out, policy=POLICIES[name]())
        fleet.save(tmp_path / "fleet")
    assert (last.lineage, last.stopped) == (history.lineage, history.stopped)
    for model, twin in zip(models, expected, strict=True):
        assert torch.equal(flat(model.parameters()), flat(twin.parameters()))


def test_format_version_2_opens_whole_and_goes_on_as_it_did():
    """The fixture is of four such members, after three epochs."""
    fleet, models, _ = make_fleet(with_dropout, 4, seed=9)
    fleet.load(Path(__file__).parents[1] / "fixtures/fleet-v2.safetensors")
    assert [model[2].p for model in models] == pytest.approx([0.2, 0.2, 0.2, 0.24])
    data = torch.linspace(-2, 2, 420).view(70, 6).sin(), torch.arange(70) % 3
    history = fleet.fit(data, policy=POLICIES["PBT"]())
    assert [(c.step, c.member, c.donor) for c in history.lineage] == [
        (1, 3, 0),
        (2, 3, 0),
        (3, 2, 1),
    ]
    assert [model[3].function.__name__ for model in models] == ["tanh", "tanh", "sigmoid", "tanh"]
    assert history.loss[0].tolist() == pytest.approx(
        [1.106053, 1.0955, 1.117899, 1.108162], rel=1e-4
    )


def test_a_choice_that_a_file_cannot_hold_is_never_left_wrong(tmp_path):
    fleet, models, _ = make_fleet(with_dropout, 2)
    data, policy = labelled(), by_rank(ATTRIBUTES)
    models[0][3].function = torch.sigmoid
    fit_ranked(fleet, data, [1, 0], 1, policy)
    fleet.save(tmp_path / "fleet")
    loaded, _, _ = make_fleet(with_dropout, 2)
    loaded.load(tmp_path / "fleet")
    for call, given in (
        (loaded.fit, [data]),
        (loaded.step, data),
        (loaded.evaluate, [data]),
        (loaded.predict, data[:1]),
    ):
        with pytest.raises(ValueError, match=r"member 0: .*sigmoid as its model\.3\.function"):
            call(*given)
    fit_ranked(loaded, data, [1, 0], 0, policy)
    assert torch.equal(loaded.predict(data[0]), fleet.predict(data[0]))


@pytest.mark.parametrize(
    "space",
    [
        {"lr": covey.loguniform(1e-3, 0.05)},  # at whose upper end all begin
        {"lr": covey.choice([0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.07, 0.08, 0.09])},
    ],
)
def test_no_copy_is_the_twin_of_its_donor_or_of_another_copy(space):
    fleet, models, _ = make_fleet(members=16)
    data, policy = labelled(), covey.PBT(space, metric="loss", mode="min", fraction=0.5)
    for _ in range(5):
        fleet.fit(data, policy=policy)
        assert len({flat(model.parameters()).numpy().tobytes() for model in models}) == 16


def test_a_copy_never_overwrites_a_base_that_others_use():
    bases = [nn.Linear(6, 6).requires_grad_(False) for _ in range(2)] * 2
    fleet, _, optimizers = make_fleet(lambda: nn.Sequential(bases.pop(), perceptron()), 4)
    policy = covey.PBT(RATES, metric="loss", mode="min")
    with pytest.raises(ValueError, match=r"cannot copy 0\.weight, which some members share"):
        fleet.fit(labelled(), epochs=2, policy=policy)
    assert not optimizers[0].state
    assert len(fleet[0, 2].fit(labelled(), epochs=2, policy=policy).lineage) == 1


def test_the_winners_own_file_holds_its_attributes(tmp_path):
    fleet, models, _ = make_fleet(with_dropout, 2)
    fit_ranked(fleet, labelled(), [1, 0], 2, by_rank(ATTRIBUTES))
    fleet.fit(labelled())
    fleet[1].save(tmp_path / "winner")
    loaded = with_dropout()
    covey.Fleet([loaded]).load(tmp_path / "winner")
    assert loaded[2].p == models[1][2].p != 0.2


def test_ratios_come_from_the_donor_and_outlast_a_zero():
    decays = iter([0.01, 0])

    def grouped(model):
        groups = [
            {"params": [model.bias]},
            {"params": [model.weight], "weight_decay": next(decays)},
        ]
        return torch.optim.SGD(groups, 0.1)

    fleet, _, optimizers = make_fleet(lambda: nn.Linear(6, 3), 2, grouped)
    policy, seen = by_rank({"weight_decay": covey.choice([0, 0.01])}), []
    for call in range(8):
        fit_ranked(fleet, labelled(), [1, 0] if call % 2 == 0 else [0, 1], 1, policy)
        seen.append(tuple(group["weight_decay"] for group in optimizers[call % 2].param_groups))
    assert set(seen[2:]) == {(0, 0), (0, 0.01)}


def test_a_call_ends_with_the_weights_that_it_last_scored():
    fleet, _, _ = make_fleet(members=4)
    data = labelled()
    history = fleet.fit(
        data, epochs=3, validation=data, policy=covey.PBT(RATES, metric="loss", mode="min")
    )
    assert torch.equal(fleet.evaluate(data)["loss"], history.validation["loss"][-1])


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.width = 10
        self.layers = perceptron(6, 3, nn.Dropout(0.1))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize(
    ("key", "bounds", "message"),
    [
        ("learning_rate", RATES["lr"], r"not an optimizer's option \(lr, momentum"),
        ("rows", covey.integer(8, 64), "not an optimizer's option"),
        ("model.layers.2.q", covey.uniform(0, 1), "no such attribute"),
        ("model.layers.0.out_features", covey.integer(4, 16), "would change a shape"),
        ("model.width", covey.choice([10, 20]), "would change a shape"),
        ("model.layers.0.weight", covey.uniform(0, 1), r"tensor of shape \[10, 6\]"),
        ("model.layers.1", covey.choice([nn.ReLU()]), "it is a module"),
        ("loss.label_smoothing", covey.uniform(0, 0.2), "shares with member 0"),
        ("nesterov", covey.uniform(0, 1), "False, not a number"),
    ],
)
def test_a_key_that_cannot_be_varied_is_refused_before_any_step(key, bounds, message):
    fleet, _, optimizers = make_fleet(Wide)
    with pytest.raises(ValueError, match=f"cannot vary '{key}'.*{message}"):
        fleet.fit(labelled(), policy=covey.PBT({key: bounds}, metric="loss", mode="min"))
    assert not optimizers[0].state


def test_members_of_other_shapes_and_schedulers_that_ignore_the_rate_are_refused():
    class Fixed(schedulers.LRScheduler):
        def get_lr(self):
            return [0.01]

    policy = covey.PBT(RATES, metric="loss", mode="min")
    builds = iter([perceptron(), perceptron(6, 4)])
    fleet, models, optimizers = make_fleet(lambda: next(builds), 2)
    with pytest.raises(
        ValueError, match=r"member 1: .*model.2.weight is \[4, 10\], and not \[3, 10"
    ):
        fleet.fit(labelled(), policy=policy)
    with pytest.raises(ValueError, match="at least two members"):
        fleet[0].fit(labelled(), policy=policy)
    _, models, optimizers = make_fleet()
    fleet = covey.Fleet(
        models, optimizers, slope, schedulers=map(Fixed, optimizers), schedule="epoch"
    )
    with pytest.raises(ValueError, match="Fixed makes its rates from neither"):
        fleet.fit(labelled(), policy=policy)
    assert optimizers[0].param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: by_rank({"lr": [0.1, 0.2]}), "use covey.choice"),
        (lambda: by_rank({"lr": 0.1}), "needs one range"),
        (lambda: by_rank(["lr"]), "must map names to ranges"),
        (lambda: by_rank(fraction=0.6), "at most 0.5"),
        (lambda: by_rank(fraction=math.nan), "at most 0.5"),
        (lambda: by_rank(every=0), "every must be at least 1"),
        (lambda: by_rank(every=2**70), "every must be a whole number from 1 to"),
        (lambda: covey.ASHA(metric="loss", mode="lowest"), 'must be "min" or "max"'),
        (lambda: covey.ASHA(metric="loss", mode="min", reduction=1), "at least 2"),
        (lambda: covey.ASHA(metric=len, mode="min"), "metric must be a name"),
        (lambda: covey.EarlyStopping(patience=1.5), "must be an integer"),
    ],
)
def test_a_bad_policy_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
