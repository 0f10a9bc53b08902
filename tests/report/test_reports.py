"""Reports of what Python made: a fleet's history, and a run of functions."""

import csv
import html
import json
import math
import pickle
import re
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import covey
from helpers import command

X = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
DATA = X, X.argmax(1)


def fleet_of(*rates):
    torch.manual_seed(0)
    models = [nn.Linear(4, 4) for _ in rates]
    optimizers = [torch.optim.SGD(m.parameters(), lr) for m, lr in zip(models, rates, strict=True)]
    return covey.Fleet(models, optimizers, nn.CrossEntropyLoss(), seed=0)


def exported(history, **options):
    history.report(json="a.json", **options)
    return json.loads(Path("a.json").read_text())


def test_a_history_gives_its_own_numbers_in_every_form():
    history = fleet_of(0.001, 1.0, 0.1).fit(DATA, epochs=3, validation=DATA)
    names = [{"name": name, "same": 1} for name in "abc"]
    text = history.report("a.html", csv=Path("a.csv"), tensorboard="tb", configs=names)
    heading, _, columns, first, *_ = text.splitlines()
    assert heading == "3 members: 3 done. Ranked by the last validation.accuracy, highest first."
    assert (columns.split()[-2:], first.split()[-2:]) == (["lr", "name"], ["1", "b"])
    members = exported(history)["members"]
    assert [member["member"] for member in members] == [1, 2, 0]
    curve = [[epoch, loss] for epoch, loss in enumerate(history.loss[:, 1].tolist(), 1)]
    assert members[0]["curves"]["train.loss"] == curve
    row = next(csv.DictReader(Path("a.csv").read_text().splitlines()))
    assert float(row["metrics.validation.loss"]) == history.validation["loss"][-1, 1].item()
    events = EventAccumulator("tb/member-1").Reload().Scalars("train.loss")
    assert [[event.step, event.value] for event in events] == curve
    assert exported(history, metric="loss", mode="max")["members"][0]["member"] == 0
    assert pickle.loads(pickle.dumps(history)).report(configs=names) == text


def test_a_later_fit_goes_on_counting_epochs():
    fleet = fleet_of(0.1)
    for _ in range(2):
        fleet.fit(DATA, epochs=2).report(tensorboard="tb")
    events = EventAccumulator("tb/member-0").Reload().Scalars("train.loss")
    assert [event.step for event in events] == [1, 2, 3, 4]


def test_a_stopped_member_keeps_its_score_and_one_that_diverged_has_none():
    fleet, policy = fleet_of(1e-3, 1.0), covey.ASHA(metric="loss", mode="min", grace=3, reduction=2)
    fleet.fit(DATA, epochs=2, policy=policy)
    history = fleet.fit(DATA, epochs=3, policy=policy)
    _, stopped = exported(history)["members"]
    assert (stopped["state"], stopped["rank"], stopped["epoch"]) == ("stopped", 2, 3)
    assert stopped["curves"] == {"train.loss": [[3, history.loss[0, 0].item()]]}
    history.loss[-1, 1] = math.nan
    assert [(m["member"], m["rank"]) for m in exported(history)["members"]] == [(0, 1), (1, None)]


def test_pbts_lineage_and_final_values_are_in_it():
    policy = covey.PBT({"lr": covey.loguniform(1e-3, 1)}, metric="accuracy", mode="max")
    history = fleet_of(1e-3, 0.01, 0.1, 1).fit(DATA, epochs=3, validation=DATA, policy=policy)
    made = exported(history, configs=[{"lr": -1}] * 4)
    assert len(history.lineage) == 2
    assert [(c["member"], c["donor"], c["step"], c["values"]) for c in made["lineage"]] == [
        (c.member, c.donor, c.step, f"lr={c.config['lr']:.6g}") for c in history.lineage
    ]
    assert all(m["config"]["lr"] == history.configs[m["member"]]["lr"] for m in made["members"])


def test_a_notebook_gets_the_same_page_in_a_frame():
    history = fleet_of(0.1, 0.2).fit(DATA, epochs=2)
    history.report("a.html")
    frame = re.fullmatch(
        '<iframe sandbox="allow-scripts" .*? srcdoc="([^"<]*)"></iframe>', history._repr_html_()
    )
    assert html.unescape(frame[1]) == Path("a.html").read_text()
    assert "No member has given a number" in fleet_of(0.1).fit(DATA, epochs=0).report("a.html")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"metric": "loss"}, ValueError, "metric and mode go together"),
        ({"metric": "f1", "mode": "max"}, ValueError, 'named "f1"; there is only: train.loss'),
        ({"configs": [{}]}, ValueError, "a dict for each of the 2 members"),
        ({"over": "seed"}, ValueError, 'setting named "seed", which configs= can add; .*: lr'),
        ({"over": False}, TypeError, "over must be a setting's name"),
        ({"html": "absent/a.html"}, OSError, "cannot write .*absent/a.html"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        fleet_of(0.1, 0.2).fit(DATA).report(**options)


def test_results_steps_and_nested_settings_of_functions():
    def train(config):
        covey.job().report({"note": "fine", "classes": [1, math.nan], "t": 0.5}, step=100)
        covey.job().report({"epoch": 2}, step=100)
        return {"rmse": torch.tensor(config["net"]["width"] / 2), "weights": torch.ones(3)}

    items = [{"net": {"width": width, "act": nn.ReLU}, "net.width": "x"} for width in (3, 1)]
    covey.map(train, items, dir="d")
    made = json.loads(command("report", "--json", "d").stdout)
    assert made["ranking"] == {"metric": "result.rmse", "mode": "min", "at": "last"}
    best = made["members"][0]
    assert best["metrics"].pop("epoch") == 2
    assert best["metrics"] == {"note": "fine", "classes": [1, None], "t": 0.5, "result.rmse": 0.5}
    assert best["config"] == {"net.width": 1, "net.act": "ReLU", "net.width'": "x"}
    assert best["curves"] == {"t": [[100, 0.5]], "epoch": [[100, 2]]}


def test_names_past_the_limit_are_left_out_with_a_notice():
    covey.map(lambda _: covey.job().report({f"m{i}": i for i in range(1001)}), [0], dir="d")
    assert "only the first 1000 names" in command("report", "d").stderr


def test_the_best_step_of_a_tensor_brings_what_was_reported_apart_for_that_step():
    def train(offset):
        for step, loss in enumerate([3.0, 1.0, 2.0]):
            covey.job().report({"val_loss": torch.tensor([loss + offset])}, step=step)
            covey.job().report({"val_acc": step / 10}, step=step)

    policy = covey.EarlyStopping(patience=5, metric="val_loss")
    covey.map(train, [5, 0], dir="d", policy=policy)
    best = json.loads(command("report", "--json", "d").stdout)["members"][0]
    assert (best["job"], best["step"], best["metrics"]) == (1, 1, {"val_loss": 1, "val_acc": 0.1})


def test_nested_results_are_columns_and_an_odd_one_still_arrives():
    class Odd(tuple):
        _fields = ("one",)

    results = covey.map(lambda i: Odd((1, 2)) if i else {"val": {"acc": 0.5}}, [0, 1], dir="d")
    assert results[1] == (1, 2)
    members = json.loads(command("report", "--json", "d").stdout)["members"]
    assert [member["metrics"] for member in members] == [{"result.val.acc": 0.5}, {}]


def test_a_history_is_grouped_over_a_seed_in_its_configs_or_the_members_own():
    torch.manual_seed(0)
    models = [nn.Linear(4, 4) for _ in range(6)]
    optimizers = [torch.optim.SGD(m.parameters(), (0.01, 1)[i // 3]) for i, m in enumerate(models)]
    fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss(), seed=covey.each([0, 1, 2] * 2))
    history = fleet.fit(DATA, epochs=2)
    configs = [{"trainer": {"seed": i % 3}} for i in range(6)]
    assert (
        exported(history)["groups"] == exported(history, configs=configs, over=[])["groups"] == []
    )
    best, _ = exported(history, configs=configs, tensorboard="tb")["groups"]
    assert exported(history, over="seed")["groups"][0] == best
    assert exported(history, configs=configs, over=["seed"])["over"] == ["trainer.seed"]
    std, mean = torch.std_mean(history.loss[:, 3:].double(), 1)
    expected = torch.stack([torch.tensor([1, 2]), mean, std, torch.tensor([3, 3])], 1)
    curve = torch.tensor(best["curves"]["train.loss"], dtype=torch.float64)
    torch.testing.assert_close(curve, expected, rtol=1e-12, atol=0)
    events = EventAccumulator("tb/group-1_lr=1").Reload()
    for tag, values in zip(("", "/std", "/count"), expected.T[1:].float(), strict=True):
        assert [event.value for event in events.Scalars(f"train.loss{tag}")] == values.tolist()


def test_the_members_own_seeds_never_give_a_mean_over_different_models():
    models = [nn.Sequential(nn.Linear(4, 4), nn.Dropout(p)) for p in (0, 0, 0.5, 0.5)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    seeds = covey.each(range(4))
    fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss(), seed=seeds, engine="loop")
    history = fleet.fit(DATA)
    for name, configs in {"model_kind": None, "p": covey.grid(p=[0, 0, 1, 1])}.items():
        groups = exported(history, over="seed", configs=configs)["groups"]
        assert sorted((g["members"], g["config"][name]) for g in groups) == [
            ([0, 1], 0),
            ([2, 3], 1),
        ]
    assert "model_kind" not in groups[0]["config"]


def test_pbts_members_are_no_repeats():
    policy = covey.PBT({"lr": covey.choice([0.1, 1])}, metric="loss", mode="min")
    history = fleet_of(0.1, 0.1, 1, 1).fit(DATA, epochs=3, policy=policy)
    configs = [{"seed": i % 2} for i in range(4)]
    assert exported(history, configs=configs)["groups"] == []
    with pytest.raises(ValueError, match="under PBT, members copy each other's weights"):
        history.report(configs=configs, over="seed")


@pytest.mark.slow
def test_the_results_of_map_report_what_their_folder_does():
    def train(config):
        seed, config["out"] = config.pop("seed"), str(covey.job().dir)
        for epoch in (2, 4):
            covey.job().report({"epoch": epoch, "val_loss": f"{config['lr'] * epoch + seed:e}"})
        assert (config["lr"], seed) != (1, 1), "it broke"
        return {"size": seed}

    policy = covey.EarlyStopping(patience=5, metric="epoch")
    results = covey.map(
        train, covey.grid(lr=[1, 2], seed=[0, 1]), dir="d", errors="return", policy=policy
    )
    made = exported(pickle.loads(pickle.dumps(results)), metric="val_loss", mode="min")
    stored = json.loads(command("report", "--json", "d", "--minimize=val_loss").stdout)
    assert made["groups"] == stored["groups"]
    best = made["groups"][0]
    assert (best["members"], best["config"]) == ([2, 3], {"lr": 2})
    assert best["curves"]["val_loss"] == [[2, 4.5, 0.5**0.5, 2], [4, 8.5, 0.5**0.5, 2]]
    assert best["metrics"]["result.size"]["mean"] == 0.5
    assert made["members"][0]["metrics"]["val_loss"] == "4.000000e+00"
    assert exported(results)["ranking"] == {"metric": "epoch", "mode": "min", "at": "best"}
    assert "job 1 failed: AssertionError: it broke" in results.report(over=[])
    assert covey.map(train, []).report().startswith("0 jobs")
