"""A fleet's PBT on batch sizes, and on the configs that its models hold."""

import copy
import dataclasses

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import covey
from covey._engines.vmap.engine import Vmap
from parity import flat, labelled, make_fleet, step_alone

SIZES = covey.choice([6, 12, 20])


def pbt(sizes=SIZES, **space):
    return covey.PBT({"batch_size": sizes, **space}, metric="loss", mode="min", fraction=0.5)


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def assert_same(models, twins):
    for model, twin in zip(models, twins, strict=True):
        found, expected = flat(model.parameters()), flat(twin.parameters())
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("sizes", "kind"), [(SIZES, tuple), (covey.integer(5, 30), Rows)])
def test_each_member_takes_the_steps_of_its_schedule(sizes, kind, engine):
    fleet, models, optimizers = make_fleet(members=4, engine=engine)
    twins = copy.deepcopy(list(zip(models, optimizers, strict=True)))
    x, y = labelled(48)
    data, own = Rows(x, y) if kind is Rows else (x, y), [12, 6, 12, 20]
    options = {"batch_size": covey.each(own), "shuffle": False, "validation": (x, y)}
    history = fleet.fit(data, epochs=4, policy=pbt(sizes), **options)
    assert fleet.engines == [engine] * 4
    assert history.schedule(history.lineage[0].donor)[0][1]["batch_size"] in own
    own = own.copy()
    for epoch in range(4):
        for each in (each for each in history.lineage if each.step == epoch):
            twins[each.member] = copy.deepcopy(twins[each.donor])
            assert each.config["batch_size"] != own[each.donor]
            own[each.member] = each.config["batch_size"]
        for (model, optimizer), size in zip(twins, own, strict=True):
            for batch in zip(x.split(size), y.split(size), strict=True):
                step_alone(model, optimizer, batch)
    assert len(history.lineage) == 6
    assert [config["batch_size"] for config in history.configs] == own
    assert_same(models, [twin for twin, _ in twins])


def test_by_steps_a_member_trains_as_a_fleet_of_one_with_its_sizes():
    fleet, models, _ = make_fleet(members=4)
    alone = [make_fleet(members=4)[0][index] for index in range(4)]
    data, own = labelled(48), [12] * 4
    history = fleet.fit(data, steps=15, every=3, batch_size=12, policy=pbt())
    for row in range(5):
        for each in (each for each in history.lineage if each.step == row):
            for parts in ("models", "optimizers"):
                state = getattr(alone[each.donor], parts)[0].state_dict()
                getattr(alone[each.member], parts)[0].load_state_dict(copy.deepcopy(state))
            own[each.member] = each.config["batch_size"]
        for one, size in zip(alone, own, strict=True):
            one.fit(data, steps=3, batch_size=size)
    assert len(history.lineage) == 8
    assert_same(models, [one.models[0] for one in alone])


def test_members_of_equal_size_are_one_stack_wherever_they_stand(monkeypatch):
    fleet, *_ = make_fleet(members=8, engine="vmap")
    data, stacks, steps = labelled(60), [], Vmap._steps
    fleet.fit(data, epochs=2, batch_size=12, policy=pbt())

    def noting(self, tasks, *rest):
        stacks.append(sorted(task.member.index for task in tasks))
        return steps(self, tasks, *rest)

    monkeypatch.setattr(Vmap, "_steps", noting)
    sizes = [config["batch_size"] for config in fleet.fit(data, policy=pbt()).configs]
    expected = [[i for i in range(8) if sizes[i] == size] for size in set(sizes)]
    assert sorted(stacks) == sorted(expected)
    assert any(own[-1] - own[0] >= len(own) for own in expected)


def test_sizes_that_keep_changing_stay_native():
    fleet, *_ = make_fleet(members=6, engine="auto")
    fleet.fit(labelled(60), epochs=40, batch_size=12, policy=pbt(covey.choice([8, 16, 25, 32])))
    assert fleet.engines == ["native"] * 6
    assert "in PyTorch" not in fleet.explain()


@pytest.mark.parametrize("row", [{"epochs": 1}, {"steps": 3, "every": 3}])
def test_a_fleet_that_is_saved_after_each_row_goes_on_with_its_sizes(row, tmp_path):
    data, policy = labelled(48), pbt(lr=covey.loguniform(0.01, 0.2))
    whole, expected, _ = make_fleet(members=4)
    length = row | ({"steps": 12} if "steps" in row else {"epochs": 4})
    history = whole.fit(data, batch_size=12, policy=policy, **length)
    for size in (12, 12, None, 12):
        fleet, models, _ = make_fleet(members=4)
        if (tmp_path / "fleet").exists():
            fleet.load(tmp_path / "fleet")
        last = fleet.fit(data, batch_size=size, policy=policy, **row)
        fleet.save(tmp_path / "fleet")
    assert (last.lineage, last.configs) == (history.lineage, history.configs)
    assert_same(models, expected)
    with pytest.raises(ValueError, match="goes on with the batch sizes that it has chosen"):
        fleet.fit(data, batch_size=7, policy=policy, **row)


@pytest.mark.parametrize(
    ("wrap", "policy", "options", "message"),
    [
        (lambda d: DataLoader(TensorDataset(*d), 8), pbt(), {}, "a DataLoader makes its own"),
        (lambda d: [d], pbt(), {}, "a list makes its own"),
        (tuple, pbt(covey.uniform(8, 16)), {}, "needs whole numbers from 1"),
        (tuple, pbt(covey.integer(0, 16)), {}, "needs whole numbers from 1"),
        (tuple, pbt(covey.integer(8, 99)), {"drop_last": True}, "up to 99, since drop_last"),
        (tuple, pbt(), {"steps": 9}, "needs both steps and every, or neither"),
        (tuple, pbt(batchsize=SIZES), {}, r"cannot vary 'batchsize'.*, nor batch_size"),
    ],
)
def test_what_cannot_be_rebatched_is_refused_before_any_step(wrap, policy, options, message):
    fleet, _, optimizers = make_fleet()
    with pytest.raises(ValueError, match=message):
        fleet.fit(wrap(labelled()), policy=policy, **options)
    assert not optimizers[0].state


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float = 1.0


class Scaled(nn.Linear):
    def __init__(self, settings):
        super().__init__(6, 3)
        self.settings = settings

    def forward(self, x):
        return super().forward(x) * self.settings.scale


@pytest.mark.parametrize("make", [Settings, lambda: OmegaConf.structured(Settings)])
def test_a_nested_key_reaches_a_frozen_config_in_the_model(make):
    fleet, models, optimizers = make_fleet(lambda: Scaled(make()), 2, engine="auto")
    space, data = {"model": {"settings": {"scale": covey.uniform(2, 3)}}}, labelled(32)
    policy = covey.PBT(space, metric="loss", mode="min")
    donor = int(fleet.fit(data, policy=policy).loss[0].argmin())
    twin, optimizer = copy.deepcopy((models[donor], optimizers[donor]))
    (copied,) = fleet.fit(data, policy=policy).lineage
    twin.settings = Settings(copied.config["model.settings.scale"])
    step_alone(twin, optimizer, data)
    assert_same([models[copied.member]], [twin])
