"""covey.lightning.Callback, with the real Trainers."""

import csv
import functools
from pathlib import Path

import pytest
import torch

import covey
from helpers import run, script
from trainer_jobs import run_case, run_jobs, server_that_imports, weights_of

pytestmark = pytest.mark.slow
_server = server_that_imports("covey.lightning, omegaconf")
jobs = functools.partial(run_jobs, "lightning_jobs")

# An epoch has 6 batches. `last` counts those that the last attempt has to train on.
CASES = {
    "by epochs": {"schedule": "plateau", "deaths": [3, 15], "last": 12, "steps": [6, 12, 18, 24]},
    "the old package": {"deaths": [15], "last": 12, "model": "OldNet"},
    "no validation": {"deaths": [15], "last": 12, "validates": False, "steps": [6, 12, 18, 24]},
    "every other epoch": {
        "deaths": [20],
        "last": 12,
        "steps": [12, 24],
        "trainer": {"check_val_every_n_epoch": 2},
    },
    "within an accumulation": {
        "deaths": [10, 17],
        "last": 9,
        "steps": [1, 3, 4, 6, 7, 9, 10, 12],
        "trainer": {"val_check_interval": 3, "accumulate_grad_batches": 2},
    },
    "by steps, across epochs": {
        "deaths": [17],
        "last": 7,
        "steps": [5, 10, 15, 20],
        "trainer": {
            "val_check_interval": 5,
            "check_val_every_n_epoch": None,
            "max_steps": 22,
        },
    },
    "a stream": {
        "deaths": [12],
        "last": 14,
        "data": "a stream",
        "trainer": {"val_check_interval": 2},
    },
    "workers": {
        "deaths": [4],
        "last": 21,
        "data": "workers",
        "trainer": {"val_check_interval": 0.5},
    },
    "a loader that cycles": {
        "deaths": [12],
        "last": 13,
        "data": "two lengths",
        "trainer": {"val_check_interval": 5},
    },
    "a loader with state": {"deaths": [15], "last": 12, "data": "counting"},
    "reloading": {
        "deaths": [9],
        "last": 8,
        "model": "Reloading",
        "data": "the model's",
        "trainer": {"reload_dataloaders_every_n_epochs": 1},
    },
    "two optimizers": {"deaths": [15], "last": 12, "model": "TwoOptimizers"},
    "a scaler": {"deaths": [15], "last": 12, "has_scaler": True},
    "Lightning's early stopping": {
        "deaths": [15, "the end"],
        "last": 0,
        "steps": [6, 12, 18],
        "callbacks": ["early stopping"],
    },
    "averaged weights": {
        "deaths": [15, "the end"],
        "last": 0,
        "callbacks": ["EMA"],
    },
    "unfreezing": {
        "deaths": [15],
        "last": 12,
        "schedule": "epoch",
        "callbacks": ["unfreezing"],
    },
    "two fits": {"deaths": [15, 39], "last": 36, "fits": 2, "steps": [*range(6, 49, 6)]},
    "reports of its own": {"deaths": [39], "last": 36, "fits": 2, "model": "Reporting"},
    "the tuner": {"deaths": [17], "last": 14, "tunes": True},
    "SWA": {"deaths": [15], "last": 18, "schedule": "epoch", "callbacks": ["SWA"]},
    "what Lightning does not know": {"deaths": [15], "last": 12, "model": "OwnScheduler"},
    "torchmetrics": {
        "deaths": [23],
        "last": 3,
        "model": "WithMetrics",
        "trainer": {"val_check_interval": 3},
    },
    "reloading now and then": {
        "deaths": [15],
        "last": 5,
        "model": "Reloading",
        "data": "the model's",
        "trainer": {"reload_dataloaders_every_n_epochs": 2},
    },
}


@pytest.mark.parametrize("name", CASES)
def test_a_killed_job_ends_as_if_it_had_run_through_without_the_callback(name):
    killed, plain, reports = run_case("lightning_jobs", CASES[name])
    assert torch.equal(killed["weights"], plain["weights"])
    assert killed["trained"] == CASES[name]["last"]
    for key in ("ending", "best", "scale"):
        assert killed[key] == plain[key]
    assert [each["val_loss"] for each in reports if "val_loss" in each] == plain["scores"]
    if "steps" in CASES[name]:
        assert [report["step"] for report in reports] == CASES[name]["steps"]
    if name == "by epochs":
        assert [report["epoch"] for report in reports] == [0, 1, 2, 3]
        assert reports[-1] == {"step": 24, "epoch": 3, **plain["ending"][2]}
        assert reports[-1].keys() == {"step", "epoch", "loss", "val_loss"}
    if name == "reports of its own":  # of which the sanity check makes one
        assert [each["seen"] for each in reports if "seen" in each] == [
            *range(0, 25, 6),
            *range(24, 49, 6),
        ]


@pytest.mark.parametrize(("deaths", "within"), [(["fold 1"], []), ([], [9])])
def test_a_job_that_skips_finished_fits_gives_no_fit_the_state_of_another(deaths, within):
    folds = [(0.1, []), (0.01, within), (0.001, [])]
    whole = {"folds": [(lr, []) for lr, _ in folds], "deaths": []}
    results = jobs("fit_folds", [{"folds": folds, "deaths": deaths}, whole], retries=1)
    assert torch.equal(*results)
    assert results.reports[0] == results.reports[1]


def test_a_job_is_told_that_a_report_before_its_fit_keeps_it_from_resuming(caplog):
    jobs("fit_after_a_report", [{"lr": 0.1}])
    assert "cannot resume" in caplog.text


@pytest.mark.parametrize(("every", "last"), [(6, 6), (10, 12)])
def test_the_later_of_the_state_and_a_given_checkpoint_is_loaded(every, last):
    results = jobs("fit_from_last", [{"lr": 0.1, "every": every, "deaths": [20]}], retries=1)
    assert results == [last]
    assert [report["step"] for report in results.reports[0]] == [12, 24]


def test_a_best_checkpoint_that_a_killed_attempt_removed_is_forgotten():
    assert jobs("fit_and_load_best", [{}], retries=1) == [1]


def test_asha_stops_poor_jobs_and_ranks_no_other_evaluation():
    policy = covey.ASHA(metric="val_loss", mode="min", grace=2, reduction=2)
    items = covey.grid(lr=[0.1, 1e-6, None])
    results = jobs("fit_between_evaluations", items[:2], policy=policy)
    assert results[0] == 24
    assert [set(report) - {"step"} for report in results.reports[0][3:]] == [
        {"epoch", "loss", "val_loss"},
        {"final_val_loss"},
        {"test_loss"},
    ]
    assert results[1].step == 12
    assert "head.weight" in results[1].state["model"]
    assert list(jobs("fit_between_evaluations", items[2:]).reports[0][0]) == ["val_loss"]


def test_early_stopping_gives_back_the_best_weights():
    policy = covey.EarlyStopping(metric="epoch", mode="min", patience=2)
    stopped, short = jobs("fit_epochs", covey.grid(lr=[0.1], epochs=[9, 1]), policy=policy)
    assert stopped.step == 18
    assert list(stopped.state["model"]) == list(short)
    assert torch.equal(weights_of(stopped.state["model"]), weights_of(short))


@pytest.mark.parametrize(("key", "synchronous"), [("lr", False), ("rate", True)])
def test_pbt_copies_the_state_and_puts_new_values_in_force(key, synchronous):
    space = {
        key: covey.loguniform(1e-6, 1),
        "drop": covey.uniform(0.01, 0.5),
        "pull": covey.loguniform(1e-4, 1e-2),
    }
    items = [{key: lr, "drop": 0.1, "pull": 1e-3, "deaths": [15]} for lr in (0.1, 1e-5)]
    options = {"metric": "val_loss", "mode": "min", "fraction": 0.5, "synchronous": synchronous}
    policy = covey.PBT(space, **options)
    results = jobs("evolve", items, policy=policy, retries=1)
    copies = [copy for copy in results.lineage if copy.step < 4]
    assert copies
    for copy in copies:
        begun = torch.load(f"{copy.member} begins {copy.step}")
        donors = torch.load(f"{copy.donor} ends {copy.donor_step - 1}")
        assert torch.equal(begun["weights"], donors["weights"])
        assert begun["moments"] == donors["moments"]
        for step, used in enumerate(torch.load(f"{copy.member} ends {copy.step}")["used"]):
            assert used["drop"] == used["p"] == copy.config["drop"]
            assert used["pull"] == copy.config["pull"]
            assert used["rate"] == pytest.approx(used["lr"] * 0.98 ** (6 * copy.donor_step + step))
            if step == 0:
                assert used["rate" if key == "lr" else "lr"] == pytest.approx(copy.config[key])
    for reports in results.reports:
        assert [report["step"] for report in reports] == [6, 12, 18, 24]


def test_pbt_refuses_a_setting_that_was_only_used_to_build_the_model():
    space = {"gain": covey.uniform(0.01, 1)}
    policy = covey.PBT(space, metric="val_loss", mode="min", fraction=0.5)
    items = covey.grid(lr=[0.1, 1e-5], gain=[0.3])
    results = jobs("fit_with_gain", items, policy=policy, errors="return")
    assert "PBT changed 'gain'" in results[1].message


def test_jobs_that_share_folders_keep_their_own_logs_and_checkpoints():
    items = covey.grid(lr=[0.1, 0.01])
    results = jobs("fit_in_shared_folders", items)
    assert len({folder for _, folder, _ in results}) == 2
    for item, (path, _, _) in zip(items, results, strict=True):
        assert torch.load(path)["hyper_parameters"]["lr"] == item["lr"]
    _, folder, loss = results[1]
    with open(f"{folder}/metrics.csv") as file:
        assert [float(row["val_loss"]) for row in csv.DictReader(file)] == [loss]


def test_a_command_resumes_and_is_stopped():
    line = script("""
        import os, sys, torch, covey
        from lightning.pytorch import LightningModule, Trainer

        class Falling(LightningModule):
            def training_step(self, batch):
                if self.global_step == 1 and not os.path.exists("died"):
                    open("died", "w").close()
                    os._exit(1)
                self.log("loss", float(sys.argv[1]))
                return self.weight.sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        model = Falling()
        model.weight = torch.nn.Parameter(torch.ones(1))
        Trainer(max_epochs=3, callbacks=[covey.lightning.Callback()]).fit(model, [torch.ones(1)])
    """)
    options = "--dir=run", "--policy=early-stopping", "--patience=1", "--minimize=loss"
    run(*options, "--", *line, "5", status=1)
    (job,) = run(*options, "--", *line, "5")
    assert (job["state"], job["metrics"]["loss"], job["metrics"]["epoch"]) == ("stopped", 5, 1)
    assert len(list(Path().glob("lightning_logs/version_0/checkpoints/epoch=1*"))) == 1


def test_several_processes_work_or_are_refused():
    ways = ["default", "fabric", "fork", "spawn"]
    default, fabric, with_callback, spawned = jobs("fit_distributed", ways, errors="return")
    assert 'strategy="ddp_spawn"' in default.message
    assert fabric.message == default.message
    assert "needs a Trainer of one process" in with_callback.traceback
    assert Path(spawned).name == "epoch=0-step=6.ckpt"


def test_outside_a_job_it_does_nothing():
    assert jobs("fit_outside_a_job", [{"lr": 0.1}]).reports == [[]]
    assert [path.name for path in Path("checkpoints").iterdir()] == ["epoch=0-step=6.ckpt"]
