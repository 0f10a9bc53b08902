"""A callback for Lightning's Trainer."""

import copy
import importlib
import importlib.util
import os
from collections.abc import Callable, Sized
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from covey._base import extras
from covey._base.torch_internals import nested_schedulers, tree_leaves
from covey._search.states import Parts, State
from covey._trainers.fit import BEFORE_EPOCH, Fit, numbered
from covey._trainers.folders import is_of_another_job, own_folder
from covey._trainers.patching import replaced
from covey._trainers.reporter import Reporter, reporter
from covey._trainers.settings import Settings, names_in_training

__all__ = ["Callback"]

# Lightning comes under two names, and each has classes of its own.
with extras.importing("lightning", "lightning", "lightning"):
    _PACKAGES = [
        importlib.import_module(name)
        for name in ("lightning.pytorch", "pytorch_lightning")
        if importlib.util.find_spec(name.partition(".")[0])
    ] or [importlib.import_module("lightning")]  # which fails, and so names the extra


def _classes(module: str, *names: str) -> tuple[Any, ...]:
    return tuple(getattr(getattr(each, module), name) for each in _PACKAGES for name in names)


def _check_strategy(trainer: Any) -> None:
    strategy = trainer.strategy
    is_lone_ddp = type(strategy) in _classes("strategies", "DDPStrategy") and (
        trainer.world_size == 1 and not strategy.launcher.is_interactive_compatible
    )
    if not (is_lone_ddp or isinstance(strategy, _classes("strategies", "SingleDeviceStrategy"))):
        raise ValueError(
            "covey's callback needs a Trainer of one process, and this one has "
            f"{type(strategy).__name__} on {trainer.world_size} devices; give it devices=1 and "
            "no strategy"
        )


def _separate_logs(reporter: Reporter, trainer: Any) -> None:
    """Jobs that start together all take the same version for the next one."""
    for logger in trainer.loggers:
        if isinstance(logger, _classes("loggers", "CSVLogger", "TensorBoardLogger")):
            folder = own_folder(reporter.job, logger.log_dir)
            if folder != logger.log_dir:
                if hasattr(logger.experiment, "close"):
                    logger.experiment.close()
                logger._version, logger._experiment = os.path.relpath(folder, logger.root_dir), None


class _Fit(Fit):
    """No public hook comes just before an epoch's loader is made or a batch is read, and none sets
    the loops' progress, so this class uses Lightning's loops and its checkpoint connector."""

    def __init__(self, reporter: Reporter, trainer: Any) -> None:
        super().__init__(reporter, trainer.lightning_module)
        self._trainer, self._connector = trainer, trainer._checkpoint_connector
        self._loop = trainer.fit_loop
        self._loader_states: list[Any] = []  # as this epoch began
        self._lengths: list[int] = []
        self._has_scores = bool(self.saved)
        self._scored_epoch = 0
        self._reload: tuple[int, bytes] | None = None  # the last one's epoch, and the generators
        self.intercept(self._connector, "_restore_modules_and_callbacks", self._load_early)

    def _separate_checkpoints(self, path: Any) -> Any:
        """Gives the job's own file for a `ckpt_path` that Lightning found in a shared folder."""
        job, earlier = self._reporter.job, self.saved.get("checkpoint", {}).get("callbacks", {})
        for callback in self._trainer.checkpoint_callbacks:
            if not getattr(callback, "dirpath", None):
                continue
            folder = own_folder(job, callback.dirpath)
            if path and is_of_another_job(job, path, folder):
                path = os.path.join(folder, os.path.basename(path))
                path = path if os.path.exists(path) else None
            # Each attempt gets a new version, where the best checkpoints so far would be forgotten.
            callback.dirpath = earlier.get(callback.state_key, {}).get("dirpath") or folder
        return path

    def _load_early(self, load_file: Callable[..., None], path: Any = None, *more: Any) -> None:
        """Loads the later of the saved state and `ckpt_path`. Hooks may build the model and its
        optimizers from it. Under PBT, the file may be from before a copy."""
        path = self._separate_checkpoints(path)
        load_file(None if self.saved and self._is_pbt else path, *more)
        if not self.saved:
            return
        checkpoint = self.saved["checkpoint"]
        if self._connector._loaded_checkpoint.get("global_step", 0) > checkpoint["global_step"]:
            self._resume_reports_only()
        else:
            with self.base.left_out():
                self._load_checkpoint(checkpoint)

    def _load_checkpoint(self, checkpoint: State) -> None:
        self._connector._loaded_checkpoint = checkpoint
        self._connector.restore_model()
        self._connector.restore_datamodule()
        self._connector.restore_callbacks()
        self._connector._loaded_checkpoint = {}

    def _load_progress(self, state: State) -> None:
        self._loop.load_state_dict(state["checkpoint"]["loops"]["fit_loop"])
        # Lightning's own way to restart would go back to the data's first batch.
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop.on_iteration_done()
        self._trainer.should_stop = state["should_stop"]

    def _loaders(self) -> list[Any]:
        return list(tree_leaves(self._trainer.train_dataloader))

    def _stateful_loaders(self) -> list[Any]:
        return [each for each in self._loaders() if hasattr(each, "load_state_dict")]

    def start(self) -> None:
        trainer = self._trainer
        holders = self._model, trainer.datamodule, trainer.callbacks, self._loaders()
        self.begin((0, BEFORE_EPOCH), holders)
        if self.saved:
            self._load_progress(self.saved)
            self._loop.epoch_progress.reset_on_restart()
            self._repeat_reload()
        self.intercept(self._loop, "on_advance_start", self._before_epoch)
        self.intercept(self._loop.epoch_loop, "advance", self._before_batch)

    def _repeat_reload(self) -> None:
        """Makes the loaders of the earlier epoch that the saved one still trains on."""
        self._reload = self.saved["reload"]
        if self._reload:
            epoch, generators = self._reload
            age = self._trainer.current_epoch - epoch
            if 0 < age < self._trainer.reload_dataloaders_every_n_epochs:
                self._generators.restore(generators, 0)
                with replaced(self._loop.epoch_progress.current, "completed", epoch):
                    self._loop.setup_data()

    def _before_epoch(self, begin_epoch: Callable[[], None]) -> None:
        epoch, loaders = self._trainer.current_epoch, self._stateful_loaders()
        if self.saved:
            self._loader_states = self.saved["loaders"]
            for loader, state in zip(loaders, self._loader_states, strict=False):
                loader.load_state_dict(copy.deepcopy(state))
        elif epoch:
            self._loader_states = copy.deepcopy([loader.state_dict() for loader in loaders])
        self.reach((epoch, BEFORE_EPOCH))
        if self._loop._should_reload_train_dl:
            self._reload = epoch, self._generators.save()
        begin_epoch()
        self._lengths = [n for each in self._loaders() if (n := _length(each))]

    def _before_batch(self, train_batch: Callable[[Any], None], batches: Any) -> None:
        done = self._loop.epoch_loop.batch_progress.current.ready
        while self.reach((self._trainer.current_epoch, done), self._lengths):
            next(getattr(batches, "iterator_wrapper", batches))
            done += 1
        train_batch(batches)

    def note_scores(self) -> None:
        self.is_due = self._has_scores = True
        self._scored_epoch = self._trainer.current_epoch

    def end_epoch(self) -> None:
        if not self._trainer.enable_validation:
            self.note_scores()
        elif not self._has_scores:
            self._scored_epoch = self._trainer.current_epoch

    def end(self) -> None:
        self.is_due |= not self._has_scores
        self.reach((self._trainer.current_epoch, BEFORE_EPOCH))

    def _step(self) -> int:
        return int(self._trainer.global_step)

    def _take_metrics(self) -> dict[str, Any]:
        return {"epoch": self._scored_epoch, **self._trainer.callback_metrics}

    def _schedulers(self) -> list[Any]:
        """Also those that the module keeps and steps itself."""
        known = [each.scheduler for each in self._trainer.lr_scheduler_configs]
        held = [each for each in vars(self._model).values() if isinstance(each, LRScheduler)]
        inner = [each for outer in known + held for each in nested_schedulers(outer)[1:]]
        return known + [each for each in held if each not in known + inner]

    def _accumulators(self) -> dict[str, Any]:
        """Those of torchmetrics, whose sums and records are in no `state_dict`."""
        modules = self._model.named_modules()
        return {name: each for name, each in modules if hasattr(type(each), "metric_state")}

    def _optimization(self) -> dict[str, Any]:
        trainer = self._trainer
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        return {
            **numbered("optimizer", [each for each in trainer.optimizers if each.param_groups]),
            **numbered("scheduler", self._schedulers()),
            **numbered("scaler", [scaler] if scaler else []),
        }

    def _find_settings(self, parts: Parts) -> Settings:
        trainer = self._trainer
        records = [each for each in (self._model, trainer.datamodule) if each is not None]
        others = [*self._model.modules(), *trainer.callbacks, trainer]
        is_reloaded = trainer.reload_dataloaders_every_n_epochs == 1 and (
            trainer.val_check_batch == trainer.num_training_batches
        )
        more = ["gradient_clip_val", *["train_dataloader"] * is_reloaded]
        in_use = names_in_training([*records, *others], more)
        return Settings(self._reporter.job, parts, records, others, in_use)

    def _trainers_state(self) -> State:
        trainer = self._trainer
        # Validation may come in the middle of an accumulation.
        may_accumulate = self._position[1] != BEFORE_EPOCH or not self._model.automatic_optimization
        parameters = self._model.named_parameters() if may_accumulate else ()
        return {
            "checkpoint": self._connector.dump_checkpoint(weights_only=False),
            "gradients": {name: each.grad for name, each in parameters if each.grad is not None},
            "loaders": self._loader_states,
            "reload": self._reload,
            "accumulators": {
                name: each.metric_state | {"_update_count": each.update_count}
                for name, each in self._accumulators().items()
            },
            "metrics": (dict(trainer.callback_metrics), dict(trainer.logged_metrics)),
            "should_stop": trainer.should_stop,
        }

    def _load_gradients(self, state: State) -> None:
        for name, parameter in self._model.named_parameters():
            gradient = state["gradients"].get(name)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)

    def _load_own(self, state: State) -> None:
        self._load_checkpoint(state["checkpoint"])
        self._load_progress(state)
        self._load_gradients(state)
        self._trainer.callback_metrics.update(state["metrics"][0])
        self._trainer.logged_metrics.update(state["metrics"][1])
        for name, each in self._accumulators().items():
            vars(each).update(state["accumulators"].get(name, {}), _computed=None)
            each.to(each.device)
        for callback in self._trainer.checkpoint_callbacks:
            # The last attempt may have gone on to replace some, and this one may not score as well.
            for path in list(getattr(callback, "best_k_models", ())):
                if not callback.file_exists(path, self._trainer):
                    del callback.best_k_models[path]

    def _load_other(self, state: State) -> None:
        """Callbacks may hold averaged weights. The job keeps its own files, clock and data."""
        trainer, checkpoint = self._trainer, state["checkpoint"]
        for callback in trainer.callbacks:
            if isinstance(callback, _classes("callbacks", "Checkpoint", "Timer")):
                checkpoint["callbacks"].pop(callback.state_key, None)
        checkpoint.pop(type(trainer.datamodule).__qualname__, None)
        self._load_checkpoint(checkpoint)
        self._load_gradients(state)


def _length(loader: Any) -> int:
    try:
        return len(loader) if isinstance(loader, Sized) else 0
    except (TypeError, NotImplementedError):  # a DataLoader of a stream
        return 0


class Callback(*_classes("callbacks", "Callback")):  # type: ignore[misc]
    """Lets a Trainer in a covey job report its metrics, resume, and follow the run's policy.

    Add it to the Trainer's `callbacks`. Outside a job it does nothing.
    """

    _fit: _Fit | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if own := reporter():
            _check_strategy(trainer)
            _separate_logs(own, trainer)
            if stage == "fit":
                self._fit = _Fit(own, trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.start()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not self._fit:
            self.on_test_end(trainer, pl_module)
        elif not trainer.sanity_checking:
            self._fit.note_scores()

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        if own := reporter():
            own.report_evaluation(trainer.callback_metrics)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.end_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.end()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit:
            self._fit.undo.close()
            self._fit = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
