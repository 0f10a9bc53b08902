"""A value that PBT gives a job takes effect, or the job fails. The second job copies the first."""

import argparse
import collections
import io
import json
import logging
import math

import pytest
import torch
import yaml
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

import covey


def vary(train, *keys, kind=dict, **options):
    policy = covey.PBT({k: covey.uniform(0.01, 0.9) for k in keys}, metric="loss", mode="min")
    items = [kind(dict.fromkeys(keys, value), name="net") for value in (0.5, 0.25)]
    return covey.map(train, items, policy=policy, max_jobs=1, errors="return", seed=0, **options)


def score(state=None):
    return covey.job().report({"loss": covey.job().index}, state=state or {"model": nn.ReLU()})


class Tempered(nn.Linear):
    def forward(self, x):
        return super().forward(x) / self.temperature


@pytest.mark.parametrize("decay", [1, 0.5])
def test_a_value_follows_into_the_optimizer_and_layers_that_were_given_it(decay):
    keys = ["learning_rate", "beta", "wd", "dropout", "heat"]

    def train(config):
        model = nn.Sequential(Tempered(1, 1), nn.Dropout(config["dropout"]), nn.Dropout(0.25))
        model[0].temperature = config["heat"]
        groups = [{"params": [model[0].weight]}, {"params": [model[0].bias], "weight_decay": 0}]
        optimizer = torch.optim.AdamW(
            groups, config["learning_rate"], (config["beta"], 0.25), weight_decay=config["wd"]
        )
        scheduler = ExponentialLR(optimizer, decay)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        for epoch in range(covey.job().resume(state), 3):
            first, second = optimizer.param_groups
            assert (first["betas"][1], model[2].p, second["weight_decay"]) == (0.25, 0.25, 0)
            used = [second["lr"] / decay**epoch, first["betas"][0], first["weight_decay"]]
            used += [model[1].p, model[0].temperature]
            optimizer.step()
            scheduler.step()
            covey.job().report({"loss": covey.job().index, "used": used}, state=state)
            assert epoch != 1, "to resume from here"

    results = vary(train, *keys, retries=1)
    assert results == [None, None]
    claimed = [[0.25] * 5] + [[copy.config[k] for k in keys] for copy in results.lineage[:2]]
    assert [report["used"] for report in results.reports[1]] == list(map(pytest.approx, claimed))


def test_a_job_that_reads_a_value_only_once_fails_and_the_lineage_claims_nothing():
    def train(config):
        noise = config["noise"]
        for _ in range(3):
            logging.warning("%s %s %s", noise, config["mix"], json.dumps(config))
            try:
                score()
            except ValueError:
                continue

    results = vary(train, "noise", "mix")
    assert "PBT changed 'noise', but the job trained on without reading it" in results[1].message
    assert (results.lineage, results.configs[1]["noise"]) == ([], 0.25)
    assert len(results.reports[1]) == 1


def test_a_value_that_was_read_before_resume_fails_the_job():
    def train(config):
        noise, state = config["noise"], {"model": nn.ReLU()}
        for epoch in range(covey.job().resume(state), 3):
            noise = config["noise"] if score(state) else noise
            assert epoch, "to resume from here"

    assert "PBT changed 'noise'" in vary(train, "noise", retries=1)[1].message


def test_a_value_that_came_with_the_last_report_and_was_never_read_is_not_claimed():
    results = vary(lambda _: score(), "noise")
    assert results == [False, True]
    assert results.lineage[0].config == {"noise": 0.5}
    assert results.configs[1]["noise"] == 0.5


def in_a_worker(config):
    return next(iter(DataLoader([0], collate_fn=lambda _: config["noise"], num_workers=1)))


def through_a_file(config):
    torch.save(config, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["noise"]


@pytest.mark.parametrize(
    ("read", "kind"),
    [
        (lambda config: config.get("noise"), collections.OrderedDict),
        (lambda config: (lambda noise, name: noise)(**config), dict),
        (lambda config: argparse.Namespace(**config).noise, dict),
        (lambda config: dict(config)["noise"], dict),
        (lambda config: "{noise}".format(**config), dict),
        (lambda config: yaml.safe_dump(config) and config["noise"], dict),
        (in_a_worker, dict),
        (through_a_file, dict),
    ],
)
def test_every_way_to_read_a_value_counts(read, kind):
    def train(config):
        used = []
        for _ in range(3):
            covey.job().report({"loss": covey.job().index, "used": used}, state={"m": nn.ReLU()})
            used = float(read(config))
            covey.job().report({"batch": 0})
            assert (type(config), list(map(str, config))) == (kind, ["noise", "name"])

    results = vary(train, "noise", kind=kind)
    assert results == [None, None]
    used = [report["used"] for report in results.reports[1][2::2]]
    assert used == [copy.config["noise"] for copy in results.lineage[:2]]


@pytest.mark.parametrize("key", ["lr", "rate"])
@pytest.mark.parametrize("follows", [True, False])
def test_a_schedule_by_hand_must_follow_the_config(key, follows):
    def train(config):
        rate = config[key]
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), rate)
        for epoch in range(3):
            optimizer.param_groups[0]["lr"] = (config[key] if follows else rate) * 0.9**epoch
            optimizer.step()
            score({"optimizer": optimizer})

    results = vary(train, key)
    if follows:
        assert (results, len(results.lineage)) == ([None, None], 3)
    else:
        assert repr(key) in results[1].message
        assert results.lineage == []


@pytest.mark.parametrize("has_policy", [True, False])
@pytest.mark.parametrize("last", [math.nan, 1])
def test_a_run_says_so_if_all_its_scores_are_nan(has_policy, last, caplog):
    def train(loss):
        covey.job().report({"loss": torch.tensor([loss]), "epoch": 1})

    policy = covey.ASHA(metric="loss", mode="min") if has_policy else None
    covey.map(train, [math.nan, last], policy=policy)
    assert caplog.text.count("every job's last loss is NaN") == math.isnan(last)
    assert "epoch" not in caplog.text


@pytest.mark.parametrize(
    ("optimizers", "keys"),
    [
        (2, ["lr", "other"]),
        (2, ["second.lr", "lr"]),
        (2, ["lr"]),
        (1, ["lr", "other"]),
        (1, ["other"]),
    ],
)
def test_each_of_two_rates_is_what_the_config_says(optimizers, keys):
    def train(config):
        groups = [{"params": [torch.zeros(1)], "lr": config[key]} for key in ("lr", "other")]
        made = [
            torch.optim.SGD(own) for own in ([groups], [groups[:1], groups[1:]])[optimizers - 1]
        ]
        state = dict(zip(("first", "second"), made, strict=False))
        state |= {f"scheduler.{i}": ExponentialLR(each, 0.5) for i, each in enumerate(made)}
        for epoch in range(covey.job().resume(state), 3):
            used = [group["lr"] * 2**epoch for each in made for group in each.param_groups]
            assert "second.lr" in keys or used[1] == pytest.approx(config["other"])
            for part in state.values():
                part.step()
            used = [group["lr"] for each in made for group in each.param_groups]
            covey.job().report({"loss": covey.job().index}, state=state)
            assert epoch != 1, "to resume from here"
        return used

    policy = covey.PBT({key: covey.uniform(0.01, 9) for key in keys}, metric="loss", mode="min")
    items = [{"lr": 0.5, "other": 0.1}, {"lr": 0.25, "other": 0.2}]
    results = covey.map(train, items, policy=policy, max_jobs=1, retries=1, seed=0)
    # An option's own key is its present value, which has been halved twice. Others are unscheduled.
    claimed = results.lineage[0].config | results.lineage[1].config
    first = claimed["lr"] / (2 if "lr" in keys else 8)
    second = claimed["second.lr"] / 2 if "second.lr" in keys else claimed["other"] / 8
    assert results[1] == pytest.approx([first, second])


def test_two_keys_for_one_option_are_refused():
    def train(config):
        score({"optimizer": torch.optim.SGD([torch.zeros(1)], config["rate"])})

    assert "cannot vary 'lr': 'rate' names the same" in vary(train, "lr", "rate")[0].message


def test_a_value_follows_into_a_loss_that_is_not_in_the_state():
    def train(config):
        loss = nn.CrossEntropyLoss(label_smoothing=config["smoothing"])
        score()
        return loss.label_smoothing

    results = vary(train, "smoothing")
    assert results == [0.5, results.lineage[0].config["smoothing"]]
    assert results[1] not in (0.25, 0.5)


def test_a_loss_of_the_jobs_own_may_have_computed_more_from_a_value():
    class SmoothLoss(nn.Module):
        def __init__(self, smoothing):
            super().__init__()
            self.smoothing, self.confidence = smoothing, 1 - smoothing

        def forward(self, right, others):
            return self.confidence * right + self.smoothing * others

    def train(config):
        loss = SmoothLoss(config["smoothing"])
        score()
        score()
        return loss(1, 1)

    assert "trained on without reading it" in vary(train, "smoothing")[1].message


class Smoothing(nn.Module):
    def __init__(self, amount):
        super().__init__()
        self.smoothing = amount
        self.scale = 8**-0.5

    def forward(self):
        return self.smoothing


class FromTheArgument(Smoothing):
    def __init__(self, amount):
        super().__init__(amount)
        self.smoothing = amount
        self.share = amount / 9


class FromTheAttribute(Smoothing):
    def __init__(self, amount):
        super().__init__(amount)
        self.confidence = 1 - self.smoothing


@pytest.mark.parametrize("kind", [Smoothing, FromTheArgument, FromTheAttribute])
def test_a_module_in_the_state_gets_a_value_unless_it_computed_more_from_it(kind):
    def train(config):
        model = kind(config["smoothing"])
        for _ in range(2):
            score({"model": model})
        return model()

    results = vary(train, "smoothing")
    if kind is Smoothing:
        assert results[1] == results.lineage[-1].config["smoothing"] != 0.25
    else:
        assert "trained on without reading it" in results[1].message
