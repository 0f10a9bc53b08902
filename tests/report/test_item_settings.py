"""A report tells apart the items of `map`, of whatever kind and size."""

import argparse
import collections
import dataclasses
import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import covey
from covey._base import labels
from covey._jobs.results import Results


@dataclasses.dataclass
class Model:
    hidden: tuple


@dataclasses.dataclass
class Config:
    model: Model
    seed: int
    out: Path


MANY = {f"option{number}": 0 for number in range(150)}
KINDS = {
    "model.hidden": lambda x, seed: Config(Model((x, x)), seed, Path(f"runs/{seed}")),
    "net.hidden": lambda x, seed: {"net": {"hidden": [x, x]}, "seed": seed},
    "width": lambda x, seed: argparse.Namespace(width=x, seed=seed, **MANY),
    "a.b.c.d": lambda x, seed: OmegaConf.create({"a": {"b": {"c": {"d": x}}}, "seed": seed}),
}


def items(name):
    """No seed comes twice, so only the settings can part the groups."""
    return [KINDS[name](x, x + seed) for x in (32, 64) for seed in (1, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_items_are_grouped_by_all_their_settings(name):
    covey.map(lambda _: covey.job().index, items(name)).report(json="r.json")
    groups = sorted(json.loads(Path("r.json").read_text())["groups"], key=lambda g: g["members"])
    assert [group["members"] for group in groups] == [[0, 1], [2, 3]]
    assert ["32" in str(group["config"][name]) for group in groups] == [True, False]
    assert groups[0]["config"].get("out", "runs/{seed}") == "runs/{seed}"


@pytest.mark.slow
def test_a_run_resumes_whatever_its_items_labels_were(monkeypatch):
    def work(_):
        with open("ran", "a") as file:
            file.write("x")

    with monkeypatch.context() as patch:
        patch.setattr(labels, "settings", labels.plain)  # as version 3 of the folder has them
        covey.map(work, items("model.hidden"), dir="d")
    covey.map(work, items("model.hidden"), dir="d")
    assert Path("ran").read_text() == "xxxx"


Pair = collections.namedtuple("Pair", "v seed")
VALUES = {
    "long list": lambda x: [0] * 40 + [x],
    "deep list": lambda x: [{"sizes": [[1, x]]}],
    "array": lambda x: np.array([0, x]),
    "tensor": torch.tensor,
    "partial": lambda x: functools.partial(torch.optim.SGD, momentum=x / 10),
    "layer": lambda x: torch.nn.LeakyReLU(x / 10),
    "prompt": lambda x: f"{'word ' * 99}{'ab'[x - 1]}",
}


@pytest.mark.parametrize("kind", VALUES)
def test_values_that_differ_only_deep_inside_are_not_averaged(kind):
    results = Results(range(4))
    results.configs = [Pair(VALUES[kind](x), 10 * x + seed) for x in (1, 2) for seed in (1, 2)]
    results.reports = [[]] * 4
    results.report(json="r.json")
    groups = json.loads(Path("r.json").read_text())["groups"]
    assert [group["members"] for group in groups] == [[2, 3], [0, 1]]
