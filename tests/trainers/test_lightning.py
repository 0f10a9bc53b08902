"""covey.lightning.Callback, with the real Trainers."""

import csv
import random
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

import covey
from helpers import run, script
from trainer_jobs import die_once_at, run_cases, server_that_runs, unpack, weights_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::.*lightning")]
_server = server_that_runs("import covey.lightning")

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Noisy(Dataset):
    """It augments with PyTorch's global generator, and with one of its own."""

    def __init__(self, size=24):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.random = random.Random(0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.01 * (torch.randn(4) + self.random.random())


class Stream(IterableDataset):
    def __iter__(self):
        rows = Noisy()
        return (rows[i] for i in torch.randperm(len(rows)))


class Counting:
    """A loader whose own state says which epoch is next."""

    passes = 0

    def __len__(self):
        return 6

    def __iter__(self):
        self.passes += 1
        return iter(Noisy().x.view(6, 4, 4) * self.passes)

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Steps:
    def __init__(self, lr=0.05, drop=0.2, pull=0.0, deaths=(), schedule="step"):
        super().__init__()
        self.save_hyperparameters("lr", "drop", "pull")
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(drop))
        self.head = nn.Linear(8, 1)
        self.deaths, self.schedule, self.seen, self.used = deaths, schedule, 0, []

    def loss(self, x):
        x = torch.cat(x) if isinstance(x, list) else x
        loss = (self.head(self.body(x)).float() - x.sum(1, keepdim=True)).square().mean()
        return loss + self.hparams.pull * self.head.weight.square().sum()

    def training_step(self, batch):
        self.seen += 1
        die_once_at(self.seen, self.deaths)
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.used.append({**self.hparams, "rate": rate, "p": self.body[2].p})
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(
            [each for each in self.parameters() if each.requires_grad], self.hparams.lr
        )
        schedules = {
            "step": {"scheduler": lambda: lr_scheduler.LambdaLR(optimizer, decay)},
            "epoch": {"scheduler": lambda: lr_scheduler.StepLR(optimizer, 1, 0.9)},
            "plateau": {
                "scheduler": lambda: lr_scheduler.ReduceLROnPlateau(
                    optimizer, patience=0, threshold=0.9
                ),
                "monitor": "val_loss",
            },
        }
        chosen = schedules[self.schedule]
        interval = "step" if self.schedule == "step" else "epoch"
        return [optimizer], [chosen | {"scheduler": chosen["scheduler"](), "interval": interval}]


def decay(step):
    return 0.98**step


class Net(Steps, pl.LightningModule):
    pass


class OldNet(Steps, pytorch_lightning.LightningModule):
    pass


class TwoOptimizers(Net):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.Adam(self.body.parameters(), self.hparams.lr)
        second = torch.optim.SGD(self.head.parameters(), 0.01, momentum=0.9)
        return [first, second], [lr_scheduler.LambdaLR(first, decay)]


class Reloading(Net):
    def train_dataloader(self):
        return DataLoader(Noisy(12 + 4 * (self.current_epoch % 3)), 4, shuffle=True)


class Unfreezing(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body[0], optimizer)


def shuffled(size=24, **options):
    return DataLoader(Noisy(size), 4, shuffle=True, **options)


def half_precision():
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
    return {"plugins": pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)}


# An epoch has 6 batches. `last` counts those that the last attempt has to train on.
CASES = {
    "by epochs": {"schedule": "plateau", "deaths": [3, 15], "last": 12, "steps": [6, 12, 18, 24]},
    "the old package": {"deaths": [15], "last": 12, "model": OldNet, "package": pytorch_lightning},
    "no validation": {"deaths": [15], "last": 12, "validates": False, "steps": [6, 12, 18, 24]},
    "every other epoch": {
        "deaths": [20],
        "last": 12,
        "steps": [12, 24],
        "trainer": lambda: {"check_val_every_n_epoch": 2},
    },
    "within an accumulation": {
        "deaths": [10, 17],
        "last": 9,
        "steps": [1, 3, 4, 6, 7, 9, 10, 12],
        "trainer": lambda: {"val_check_interval": 3, "accumulate_grad_batches": 2},
    },
    "by steps, across epochs": {
        "deaths": [17],
        "last": 7,
        "steps": [5, 10, 15, 20],
        "trainer": lambda: {
            "val_check_interval": 5,
            "check_val_every_n_epoch": None,
            "max_steps": 22,
        },
    },
    "a stream": {
        "deaths": [12],
        "last": 14,
        "data": lambda: DataLoader(Stream(), 4),
        "trainer": lambda: {"val_check_interval": 2},
    },
    "workers": {
        "deaths": [4],
        "last": 21,
        "data": lambda: shuffled(num_workers=1),
        "trainer": lambda: {"val_check_interval": 0.5},
    },
    "a loader that cycles": {
        "deaths": [12],
        "last": 13,
        "data": lambda: [shuffled(), shuffled(12)],
        "trainer": lambda: {"val_check_interval": 5},
    },
    "a loader with state": {"deaths": [15], "last": 12, "data": Counting},
    "reloading": {
        "deaths": [9],
        "last": 8,
        "model": Reloading,
        "data": lambda: None,
        "trainer": lambda: {"reload_dataloaders_every_n_epochs": 1},
    },
    "two optimizers": {"deaths": [15], "last": 12, "model": TwoOptimizers},
    "a scaler": {"deaths": [15], "last": 12, "trainer": half_precision},
    "Lightning's early stopping": {
        "deaths": [15, "the end"],
        "last": 0,
        "steps": [6, 12, 18],
        "callbacks": lambda: [pl.callbacks.EarlyStopping("val_loss", min_delta=99, patience=2)],
    },
    "averaged weights": {
        "deaths": [15, "the end"],
        "last": 0,
        "callbacks": lambda: [pl.callbacks.EMAWeightAveraging(decay=0.9)],
    },
    "unfreezing": {
        "deaths": [15],
        "last": 12,
        "schedule": "epoch",
        "callbacks": lambda: [Unfreezing()],
    },
    "two fits": {"deaths": [15, 39], "last": 36, "fits": 2, "steps": [*range(6, 49, 6)]},
}


def train_case(case, folder, deaths):
    package, scores = case.get("package", pl), []

    def note_score(trainer, _):
        if not trainer.sanity_checking:
            scores.append(trainer.callback_metrics["val_loss"].item())

    torch.manual_seed(0)
    model = case.get("model", Net)(deaths=deaths, schedule=case.get("schedule", "step"))
    for _ in range(case.get("fits", 1)):
        validates = case.get("validates", True)
        best = package.callbacks.ModelCheckpoint(monitor="val_loss" if validates else None)
        scoring = package.callbacks.LambdaCallback(on_validation_end=note_score)
        own = covey.lightning.Callback() if deaths else scoring
        trainer = package.Trainer(
            max_epochs=4,
            logger=package.loggers.CSVLogger(folder),
            callbacks=[own, best, *case.get("callbacks", list)()],
            **QUIET | case.get("trainer", dict)(),
        )
        trainer.fit(model, case.get("data", shuffled)(), shuffled(8) if validates else None)
    die_once_at("the end", deaths)
    return {
        "weights": weights_of(model),
        "trained": len(model.used),
        "scores": scores,
        "ending": (trainer.global_step, trainer.current_epoch, dict(trainer.callback_metrics)),
        "best": (Path(best.best_model_path).name, Path(best.best_model_path).exists()),
        "scale": trainer.scaler and trainer.scaler.state_dict(),
    }


@pytest.fixture
def cases(cache={}):  # noqa: B006
    """One run serves all the cases."""
    return cache or cache.update(run_cases(train_case, CASES)) or cache


@pytest.mark.parametrize("name", CASES)
def test_a_killed_job_ends_as_if_it_had_run_through_without_the_callback(cases, name):
    plain, killed, reports = unpack(cases[name])
    assert torch.equal(killed["weights"], plain["weights"])
    assert killed["trained"] == CASES[name]["last"]
    for key in ("ending", "best", "scale"):
        assert killed[key] == plain[key]
    assert [each["val_loss"] for each in reports if "val_loss" in each] == plain["scores"]
    if "steps" in CASES[name]:
        assert [report["step"] for report in reports] == CASES[name]["steps"]


def test_a_report_has_the_logged_metrics_and_the_epoch(cases):
    plain, _, reports = unpack(cases["by epochs"])
    assert [report["epoch"] for report in reports] == [0, 1, 2, 3]
    assert reports[-1] == {"step": 24, "epoch": 3, **plain["ending"][2]}
    assert reports[-1].keys() == {"step", "epoch", "loss", "val_loss"}


def fit(config, model=None, **options):
    settings = {"lr": config.get("lr", config.get("rate")), "deaths": config.get("deaths", ())}
    model = model or Net(**settings, **{k: config[k] for k in ("drop", "pull") if k in config})
    callbacks = [covey.lightning.Callback(), *options.pop("callbacks", ())]
    defaults = {"max_epochs": 4, "logger": False, "enable_checkpointing": False}
    trainer = pl.Trainer(callbacks=callbacks, **QUIET | defaults | options)
    trainer.fit(model, shuffled(), DataLoader(Noisy(8).x, 8))
    return trainer, model


def fit_between_evaluations(config):
    model, rows = Net(config["lr"]), DataLoader(Noisy(8).x, 8)
    before = pl.Trainer(callbacks=covey.lightning.Callback(), logger=False, **QUIET)
    before.validate(model, rows, verbose=False)
    if config["lr"] is not None:
        trainer, _ = fit(config, model)
        trainer.validate(model, rows, verbose=False)
        trainer.test(model, rows, verbose=False)
    return len(model.used)


def test_asha_stops_poor_jobs_and_ranks_no_other_evaluation():
    policy = covey.ASHA(metric="val_loss", mode="min", grace=2, reduction=2)
    items = covey.grid(lr=[0.1, 1e-6, None])
    results = covey.map(fit_between_evaluations, items[:2], policy=policy, max_jobs=1)
    assert results[0] == 24
    assert [set(report) - {"step"} for report in results.reports[0][3:]] == [
        {"epoch", "loss", "val_loss"},
        {"final_val_loss"},
        {"test_loss"},
    ]
    assert results[1].step == 12
    Net().load_state_dict(results[1].state["model"])
    assert list(covey.map(fit_between_evaluations, items[2:]).reports[0][0]) == ["val_loss"]


def test_early_stopping_gives_back_the_best_weights():
    def train(config):
        torch.manual_seed(0)
        return weights_of(fit(config, max_epochs=config["epochs"])[1])

    policy = covey.EarlyStopping(metric="epoch", mode="min", patience=2)
    stopped, short = covey.map(train, covey.grid(lr=[0.1], epochs=[9, 1]), policy=policy)
    best = Net()
    best.load_state_dict(stopped.state["model"])
    assert stopped.step == 18
    assert torch.equal(weights_of(best), short)


class Witness(pl.Callback):
    """Notes what each epoch begins and ends with, in a file, since a paused job ends."""

    def note(self, trainer, model, when):
        moments = [each["exp_avg"].sum() for each in trainer.optimizers[0].state.values()]
        contents = {"weights": weights_of(model), "moments": moments, "used": model.used[-6:]}
        torch.save(contents, f"{covey.job().index} {when} {trainer.current_epoch}")

    def on_train_epoch_start(self, trainer, model):
        self.note(trainer, model, "begins")

    def on_train_epoch_end(self, trainer, model):
        self.note(trainer, model, "ends")


def evolve(config):
    fit(config, callbacks=[Witness()])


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
    results = covey.map(evolve, items, policy=policy, max_jobs=1, retries=1, seed=0)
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
            assert used["rate"] == pytest.approx(used["lr"] * decay(6 * copy.donor_step + step))
            if step == 0:
                assert used["rate" if key == "lr" else "lr"] == pytest.approx(copy.config[key])
    for reports in results.reports:
        assert [report["step"] for report in reports] == [6, 12, 18, 24]


def test_pbt_refuses_a_setting_that_was_only_used_to_build_the_model():
    class Built(Net):
        def __init__(self, lr, gain):
            super().__init__(lr)
            self.hparams.gain = gain
            nn.init.normal_(self.head.weight, std=gain)

    def train(config):
        fit(config, Built(config["lr"], config["gain"]))

    policy = covey.PBT(
        {"gain": covey.uniform(0.01, 1)}, metric="val_loss", mode="min", fraction=0.5
    )
    items = covey.grid(lr=[0.1, 1e-5], gain=[0.3])
    results = covey.map(train, items, policy=policy, max_jobs=1, errors="return")
    assert "PBT changed 'gain'" in results[1].message


def test_jobs_that_share_folders_keep_their_own_logs_and_checkpoints():
    def train(config):
        best = pl.callbacks.ModelCheckpoint(
            "checkpoints", "best", monitor="val_loss", save_last=True
        )
        logger = pl.loggers.CSVLogger(".", version=0)
        options = {"logger": logger, "callbacks": [best], "enable_checkpointing": True}
        trainer, _ = fit(config, max_epochs=1, **options)
        return best.last_model_path, trainer.log_dir, trainer.callback_metrics["val_loss"].item()

    items = covey.grid(lr=[0.1, 0.01])
    results = covey.map(train, items)
    assert len({folder for _, folder, _ in results}) == 2
    for item, (path, _, _) in zip(items, results, strict=True):
        assert torch.load(path)["hyper_parameters"]["lr"] == item["lr"]
    _, folder, loss = max(results, key=lambda result: len(result[1]))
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


def test_several_processes_are_refused():
    def train(config):
        fit(config, devices=2)

    (failure,) = covey.map(train, [{"lr": 0.1}], errors="return")
    assert "needs a Trainer of one process" in failure.message


def test_outside_a_job_it_does_nothing():
    trainer, model = fit({"lr": 0.1}, max_epochs=1, enable_checkpointing=True)
    trainer.validate(model, shuffled(8), verbose=False)
    assert [path.name for path in Path("checkpoints").iterdir()] == ["epoch=0-step=6.ckpt"]
