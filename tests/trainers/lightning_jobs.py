"""The jobs of test_lightning.py."""

import os
import random
from pathlib import Path

import lightning.pytorch as pl
import pytorch_lightning
import torch
import torchmetrics
from lightning.fabric import Fabric
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

import covey
from trainer_jobs import die_once_at, has_died, killed_and_plain, outside_a_job, weights_of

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


class OwnScheduler(Net):
    """Lightning knows neither its scheduler nor its `shift`."""

    def loss(self, x):
        return super().loss(x) + (self.shift - 1).square()

    def on_train_batch_end(self, *_):
        self.scheduler.step()

    def configure_optimizers(self):
        self.shift = torch.zeros((), requires_grad=True)
        optimizer = torch.optim.Adam([*self.parameters(), self.shift], self.hparams.lr)
        self.scheduler = lr_scheduler.LambdaLR(optimizer, decay)
        return optimizer


class WithMetrics(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.worst, self.mean = torchmetrics.MaxMetric(), torchmetrics.MeanMetric()

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.mean(loss.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def on_validation_epoch_end(self):
        self.worst(self.trainer.callback_metrics["val_loss"])
        self.log("worst", self.worst.compute())


class Reporting(Net):
    def on_validation_epoch_end(self):
        if self.deaths:
            covey.job().report({"seen": self.seen})


class Reloading(Net):
    def train_dataloader(self):
        rows = Noisy(12 + 4 * (self.current_epoch % 3)).x
        return DataLoader(rows + torch.rand(()), 4, shuffle=True)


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
    return pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)


# What the cases name.
MODELS = {
    kind.__name__: kind
    for kind in (Net, OldNet, TwoOptimizers, OwnScheduler, WithMetrics, Reporting, Reloading)
}
DATA = {
    "shuffled": shuffled,
    "a stream": lambda: DataLoader(Stream(), 4),
    "workers": lambda: shuffled(num_workers=1),
    "two lengths": lambda: [shuffled(), shuffled(12)],
    "counting": Counting,
    "the model's": lambda: None,
}
CALLBACKS = {
    "early stopping": lambda: pl.callbacks.EarlyStopping("val_loss", min_delta=99, patience=2),
    "EMA": lambda: pl.callbacks.EMAWeightAveraging(decay=0.9),
    "SWA": lambda: pl.callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=2),
    "unfreezing": Unfreezing,
}


def train_case(case, folder, deaths):
    package, scores = pytorch_lightning if case.get("model") == "OldNet" else pl, []

    def note_score(trainer, _):
        if not trainer.sanity_checking:
            scores.append(trainer.callback_metrics["val_loss"].item())

    torch.manual_seed(0)
    model = MODELS[case.get("model", "Net")](deaths=deaths, schedule=case.get("schedule", "step"))
    for _ in range(case.get("fits", 1)):
        validates = case.get("validates", True)
        best = package.callbacks.ModelCheckpoint(monitor="val_loss" if validates else None)
        scoring = package.callbacks.LambdaCallback(on_validation_end=note_score)
        own = covey.lightning.Callback() if deaths else scoring
        trainer = package.Trainer(
            max_epochs=4,
            logger=package.loggers.CSVLogger(folder),
            callbacks=[own, best, *(CALLBACKS[name]() for name in case.get("callbacks", ()))],
            plugins=half_precision() if case.get("has_scaler") else None,
            **QUIET | case.get("trainer", {}),
        )
        data = DATA[case.get("data", "shuffled")](), shuffled(8) if validates else None
        if case.get("tunes"):
            Tuner(trainer).lr_find(model, *data, num_training=2)
        trainer.fit(model, *data)
    die_once_at("the end", deaths)
    return {
        "weights": weights_of(model.state_dict()),
        "trained": len(model.used),
        "scores": scores,
        "ending": (trainer.global_step, trainer.current_epoch, dict(trainer.callback_metrics)),
        "best": (Path(best.best_model_path).name, Path(best.best_model_path).exists()),
        "scale": trainer.scaler and trainer.scaler.state_dict(),
    }


def compare(case):
    return killed_and_plain(train_case, case)


def fit(config, model=None, path=None, **options):
    settings = {"lr": config.get("lr", config.get("rate")), "deaths": config.get("deaths", ())}
    model = model or Net(**settings, **{k: config[k] for k in ("drop", "pull") if k in config})
    callbacks = [covey.lightning.Callback(), *options.pop("callbacks", ())]
    defaults = {"max_epochs": 4, "logger": False, "enable_checkpointing": False}
    trainer = pl.Trainer(callbacks=callbacks, **QUIET | defaults | options)
    trainer.fit(model, shuffled(), DataLoader(Noisy(8).x, 8), ckpt_path=path)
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


def fit_epochs(config):
    torch.manual_seed(0)
    return fit(config, max_epochs=config["epochs"])[1].state_dict()


class Witness(pl.Callback):
    """Notes what each epoch begins and ends with, in a file, since a paused job ends."""

    def note(self, trainer, model, when):
        moments = [each["exp_avg"].sum() for each in trainer.optimizers[0].state.values()]
        contents = {
            "weights": weights_of(model.state_dict()),
            "moments": moments,
            "used": model.used[-6:],
        }
        torch.save(contents, f"{covey.job().index} {when} {trainer.current_epoch}")

    def on_train_epoch_start(self, trainer, model):
        self.note(trainer, model, "begins")

    def on_train_epoch_end(self, trainer, model):
        self.note(trainer, model, "ends")


def evolve(config):
    fit(config, callbacks=[Witness()])


def fit_with_gain(config):
    model = Net(config["lr"])
    model.hparams.gain = config["gain"]
    nn.init.normal_(model.head.weight, std=config["gain"])
    fit(config, model)


def fit_folds(config):
    """It skips the folds whose results it has kept."""
    for fold, (lr, deaths) in enumerate(config["folds"]):
        kept = covey.job().dir / f"fold {fold}"
        if not kept.exists():
            die_once_at(f"fold {fold}", config["deaths"])
            torch.manual_seed(fold)
            _, model = fit({"lr": lr, "deaths": deaths}, max_epochs=2)
            torch.save(weights_of(model.state_dict()), kept)
    return torch.stack([torch.load(path) for path in sorted(covey.job().dir.glob("fold *"))])


def fit_after_a_report(config):
    covey.job().report({"parameters": 65})
    fit(config, max_epochs=1)


def fit_in_shared_folders(config):
    best = pl.callbacks.ModelCheckpoint("checkpoints", "best", monitor="val_loss", save_last=True)
    logger = pl.loggers.CSVLogger(".", version=0)
    options = {"logger": logger, "callbacks": [best], "enable_checkpointing": True}
    trainer, model = fit(config, path="last", max_epochs=1, **options)
    assert len(model.used) == 6
    return best.last_model_path, trainer.log_dir, trainer.callback_metrics["val_loss"].item()


def fit_from_last(config):
    often = pl.callbacks.ModelCheckpoint(
        covey.job().dir, every_n_train_steps=config["every"], save_last=True
    )
    options = {"callbacks": [often], "enable_checkpointing": True, "check_val_every_n_epoch": 2}
    return len(fit(config, path="last", **options)[1].used)


class Unrepeatable(Net):
    """As on a GPU, it scores otherwise when it trains again."""

    def validation_step(self, batch):
        self.log("val_loss", 9.0 if has_died() else 1 / (1 + self.current_epoch))


class DyingCheckpoint(pl.callbacks.ModelCheckpoint):
    def on_train_epoch_end(self, trainer, model):
        super().on_train_epoch_end(trainer, model)
        die_once_at(trainer.current_epoch, [1])


def fit_and_load_best(config):
    best = DyingCheckpoint(covey.job().dir, monitor="val_loss")
    fit(config, Unrepeatable(), callbacks=[best], enable_checkpointing=True, max_epochs=2)
    return torch.load(best.best_model_path)["epoch"]


class OverFiles(pl.strategies.DDPStrategy):
    """Lightning's own store would listen on every interface."""

    def setup_distributed(self):
        self.set_world_ranks()
        ranks = {"rank": self.global_rank, "world_size": self.world_size}
        torch.distributed.init_process_group("gloo", f"file://{covey.job().dir}/store", **ranks)
        super().setup_distributed()


def fit_distributed(way):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if way == "fabric":
        Fabric(accelerator="cpu", devices=2).launch()
    trainer = pl.Trainer(
        devices=1 if way == "spawn" else 2,  # since each spawned rank imports Lightning anew
        strategy=OverFiles(start_method=way) if way in ("spawn", "fork") else "auto",
        callbacks=[covey.lightning.Callback()] if way == "fork" else [],
        max_epochs=1,
        logger=False,
        **QUIET,
    )
    trainer.fit(Net(), shuffled())
    return trainer.checkpoint_callback.best_model_path


def fit_outside_a_job(config):
    with outside_a_job():
        trainer, model = fit(config, max_epochs=1, enable_checkpointing=True)
        trainer.validate(model, shuffled(8), verbose=False)
