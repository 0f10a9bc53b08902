"""PBT on items that are more than flat dicts. The second job copies the first."""

import argparse
import copy
import dataclasses
import json
from typing import NamedTuple

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import covey
from helpers import command

RANGE = covey.uniform(0.01, 0.9)


def vary(train, items, space, **options):
    policy = covey.PBT(space, metric="loss", mode="min", synchronous=options.pop("turns", False))
    return covey.map(train, items, policy=policy, max_jobs=1, errors="return", seed=0, **options)


@dataclasses.dataclass(frozen=True)
class Agent:
    gamma: float
    rate: float
    momentum: float


@dataclasses.dataclass(frozen=True, slots=True)
class SlimAgent:
    gamma: float
    rate: float
    momentum: float


class AgentTuple(NamedTuple):
    gamma: float
    rate: float
    momentum: float


@dataclasses.dataclass(frozen=True)
class Config:
    agent: Agent
    critic: Agent
    password: str = dataclasses.field(default="secret", repr=False)


def both(kind, holder=Config):
    """The two parts are one object."""
    return lambda values: holder(agent=(shared := kind(**values)), critic=shared)


def locked(values):
    config = OmegaConf.create({"agent": values, "critic": values, "open": "???", "bad": "${no}"})
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config, True)
    return config


KINDS = {
    "dict": both(dict, dict),
    "dataclass": both(Agent),
    "slots": both(SlimAgent),
    "tuple": both(AgentTuple),
    "namespace": both(argparse.Namespace, argparse.Namespace),
    "omegaconf": locked,
    "structured": lambda values: OmegaConf.structured(both(Agent)(values)),
}


def value(config, key):
    for name in key.split("."):
        config = config[name] if isinstance(config, dict) else getattr(config, name)
    return config


def items_of(kind):
    return [KINDS[kind]({"gamma": x, "rate": x / 2, "momentum": x / 4}) for x in (0.5, 0.25)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_trains_with_the_new_values_and_resumes_with_them(kind):
    def train(config):
        job, rate = covey.job(), value(config, "agent.rate")
        optimizer = torch.optim.SGD(
            nn.Linear(1, 1).parameters(), rate, value(config, "agent.momentum")
        )
        state = {"optimizer": optimizer}
        for epoch in range(job.resume(state), 3):
            group = optimizer.param_groups[0]
            used = [value(config, "agent.gamma"), group["lr"], value(config, "critic.gamma")]
            assert kind == "tuple" or group["momentum"] == value(config, "agent.momentum")
            job.report({"loss": job.index, "used": used}, state=state)
            assert epoch != 1, "to resume from here"
        return value(config, "agent.gamma")

    items, space = items_of(kind), {"agent": {"gamma": RANGE}, "agent.rate": RANGE}
    before = copy.deepcopy(items)
    for _ in range(2):
        results = vary(train, items, space, retries=1, dir="d")
        claimed = [[c.config["agent.gamma"], c.config["agent.rate"]] for c in results.lineage]
        used = [report["used"] for report in results.reports[1]]
        assert used == [[*values, 0.25] for values in [[0.25, 0.125], *claimed[:2]]]
        assert results == [0.5, claimed[2][0]]
        assert items == before
        assert type(results.configs[1]) is type(items[1])
        assert value(results.configs[1], "agent.gamma") == claimed[2][0]
        assert value(results.configs[1], "critic.gamma") == 0.25
        assert results.schedule(0) == [(0, {"agent.gamma": 0.5, "agent.rate": 0.25})]
    command("report", "d", "--json=report.json")
    with open("report.json") as file:
        shown = json.load(file)["members"][1]["config"]
    assert kind == "tuple" or shown["agent.gamma"] == pytest.approx(claimed[2][0], rel=1e-3)
    assert kind == "structured" or "password" not in shown


@pytest.mark.parametrize("kind", KINDS)
def test_a_value_that_is_read_only_once_fails_the_job(kind):
    def train(config):
        gamma = value(config, "agent.gamma")
        for _ in range(2):
            loss = covey.job().index + 0 * gamma * value(config, "critic.gamma")
            covey.job().report({"loss": loss}, state={"model": nn.ReLU()})

    results = vary(train, items_of(kind), {"agent.gamma": RANGE})
    assert "PBT changed 'agent.gamma', but the job trained on" in results[1].message


def test_interpolations_follow_and_the_config_stays_locked():
    def train(config):
        used = []
        for _ in range(3):
            used.append([config.loss.weight, config.sizes[1]])
            covey.job().report({"loss": covey.job().index}, state={"model": nn.ReLU()})
            assert "python" not in OmegaConf.to_yaml(config)
        return used, OmegaConf.is_struct(config)

    items = [
        OmegaConf.create({"w": w, "loss": {"weight": "${w}"}, "sizes": [1, w]}) for w in (0.5, 0.25)
    ]
    for item in items:
        OmegaConf.set_struct(item, True)
    results = vary(train, items, {"w": RANGE, "sizes": [1, RANGE]})
    claimed = [[copy.config["w"], copy.config["sizes.1"]] for copy in results.lineage]
    assert results[1] == ([[0.25, 0.25], *claimed[:2]], True)
    assert results.configs[1].loss.weight == claimed[2][0]


class Net(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.dropout = rate, nn.Dropout(rate)


@pytest.mark.parametrize("name", ["rate", "dropout"])
def test_an_items_key_that_looks_like_an_attribute_reaches_the_layer_that_was_given_it(name):
    def train(config):
        job, model = covey.job(), Net(config["model"][name])
        for _ in range(job.resume({"model": model}), 3):
            job.report({"loss": -job.index, "p": model.dropout.p}, state={"model": model})

    items = [{"model": {name: rate}} for rate in (0.5, 0.25)]
    results = vary(train, items, {"model": {name: RANGE}}, turns=True)
    claimed = [copy.config[f"model.{name}"] for copy in results.lineage[:2]]
    assert [report["p"] for report in results.reports[0]] == [0.5, *claimed]


def test_a_key_that_matches_nothing_is_refused_with_those_that_there_are():
    def train(_):
        covey.job().report({"loss": 0}, state={"model": nn.ReLU()})

    results = vary(train, items_of("dataclass"), {"agent": {"gama": RANGE}})
    assert "cannot vary 'agent.gama'" in results[0].message
    assert "the job's item (agent.gamma, agent.rate, " in results[0].message
    with pytest.raises(ValueError, match=r"has 'a\.b' twice"):
        vary(train, [], {"a": {"b": RANGE}, "a.b": RANGE})
