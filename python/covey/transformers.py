"""A callback for the Trainer of Hugging Face's transformers."""

import contextlib
import copy
import math
import os
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from covey._base import extras
from covey._search.states import Parts, State
from covey._trainers.fit import BEFORE_EPOCH, Fit, numbered
from covey._trainers.folders import is_of_another_job, own_folder
from covey._trainers.patching import replaced
from covey._trainers.reporter import Reporter, reporter
from covey._trainers.settings import Settings, names_in_training

with extras.importing("transformers", "transformers", "transformers"):
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_callback import ExportableState
    from transformers.trainer_utils import has_length

__all__ = ["Callback"]

_END = sys.maxsize, BEFORE_EPOCH
_TIMINGS = re.compile(r"\w+_(runtime|per_second|model_preparation_time)|total_flos")
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")
_PROGRESS = ("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history", *_BEST)
# The Trainer's sums for its next log of the loss.
_TALLIES = ("_total_loss_scalar", "_globalstep_last_logged", "current_flos")
# The settings that the Trainer reads anew at each step. The last is its label smoother's.
_READ_EACH_STEP = ("max_grad_norm", "neftune_noise_alpha", "epsilon")


def _scores(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in logs.items() if not _TIMINGS.fullmatch(name)}


class _Fit(Fit):
    """A callback cannot tell the Trainer where to begin. So a resumed Trainer takes dry steps,
    without model or callbacks: one for each epoch that is done, then those of the saved epoch."""

    def __init__(self, reporter: Reporter, trainer: Any) -> None:
        super().__init__(reporter, trainer.model)
        self._trainer, self._handler = trainer, trainer.callback_handler
        self._metrics: dict[str, Any] = {}
        self._dry = self.undo.enter_context(contextlib.ExitStack())
        self._has_ended = False
        args, state, loader = trainer.args, trainer.state, self._handler.train_dataloader
        self._first_step = state.global_step
        steps = state.max_steps
        if has_length(loader):
            steps = max(math.ceil(len(loader) / args.gradient_accumulation_steps), 1)
        # Both are zero unless the Trainer has resumed from a checkpoint of its own.
        self._epoch, self._steps_done = divmod(state.global_step, steps)
        self._steps_done *= not args.ignore_data_skip
        holders = self._model, self._handler.callbacks, loader, trainer.data_collator
        self.begin((self._epoch, self._steps_done or BEFORE_EPOCH), holders)
        self.intercept(self._handler, "on_epoch_begin", self._before_epoch)
        self.intercept(self._handler, "on_epoch_end", self._after_epoch)
        self.intercept(trainer, "get_batch_samples", self._before_step)

    def _set_dry(self, is_dry: bool) -> None:
        self._dry.close()
        if is_dry:
            self._dry.enter_context(replaced(self._handler, "callbacks", []))
            self._dry.enter_context(replaced(self._trainer, "training_step", self._dry_step))

    def _dry_step(self, *_: Any, **__: Any) -> Tensor:
        """A gradient scaler refuses to step without a gradient."""
        optimizer = self._trainer.optimizer
        if callable(getattr(optimizer, "train", None)):
            optimizer.train()
        weights = (each for group in optimizer.param_groups for each in group["params"])
        loss: Tensor = next(each for each in weights if each.requires_grad).sum() * 0
        self._trainer.accelerator.backward(loss)
        return loss.detach().to(self._trainer.args.device)

    def _before_epoch(self, tell_callbacks: Callable[..., Any], *arguments: Any) -> Any:
        self._set_dry(False)
        self.reach((self._epoch, BEFORE_EPOCH))
        is_done = bool(self.saved) and self._epoch < self.saved["position"][0]
        self._set_dry(is_done)
        if self.saved and not is_done:
            self._load_progress(self.saved)
        control = tell_callbacks(*arguments)
        if is_done:
            control.should_epoch_stop = True
            control.should_training_stop = self.saved["position"] == _END
        return control

    def _before_step(self, read_batches: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._set_dry(False)
        self._set_dry(self.reach((self._epoch, self._steps_done)))
        self._steps_done += 1
        return read_batches(*arguments, **named)

    def _after_epoch(self, tell_callbacks: Callable[..., Any], *arguments: Any) -> Any:
        control = tell_callbacks(*arguments)
        self._epoch, self._steps_done = self._epoch + 1, 0
        if self.saved and self.saved["position"] == _END:
            self._set_dry(False)
            self.reach(_END)
            self._has_ended = True
        return control

    def note_logs(self, logs: Mapping[str, Any]) -> None:
        # The summary comes before the best model is loaded. Other logs too may have a runtime,
        # and a callback that prints takes `total_flos` out of `logs`.
        last = self._trainer.state.log_history[-1:]
        if last and "train_runtime" in logs and "total_flos" in last[0]:
            self._end(logs)
        elif not self.saved and self._step() > self._first_step:
            self._metrics |= _scores(logs)
            self.is_due |= self._trainer.args.eval_strategy == "no"

    def note_evaluation(self) -> None:
        self.is_due |= bool(self._metrics)

    def _end(self, summary: Mapping[str, Any]) -> None:
        if not self._has_ended:
            self._metrics |= _scores(summary)
            self.is_due = self._has_ended = True
            self.reach(_END)

    def _step(self) -> int:
        return int(self._trainer.state.global_step)

    def _take_metrics(self) -> dict[str, Any]:
        metrics, self._metrics = self._metrics, {}
        return metrics

    def _optimization(self) -> dict[str, Any]:
        trainer = self._trainer
        # Accelerate wraps both, and PBT needs the optimizer that the scheduler knows.
        scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
        scaler = trainer.accelerator.scaler
        return {
            "optimizer": getattr(scheduler, "optimizer", trainer.optimizer),
            "scheduler": scheduler,
            **numbered("scaler", [scaler] if scaler else []),
        }

    def _find_settings(self, parts: Parts) -> Settings:
        trainer = self._trainer
        others = [*self._model.modules(), *self._handler.callbacks, trainer, trainer.data_collator]
        others += [self._model.config] if hasattr(self._model, "config") else []
        others = [each for each in others if hasattr(each, "__dict__")]
        in_use = names_in_training(others, _READ_EACH_STEP)
        return Settings(self._reporter.job, parts, [trainer.args], others, in_use)

    def _stateful_callbacks(self) -> list[Any]:
        return [each for each in self._handler.callbacks if isinstance(each, ExportableState)]

    def _trainers_state(self) -> State:
        trainer = self._trainer
        progress = {name: getattr(trainer.state, name) for name in _PROGRESS}
        unlogged = trainer._tr_loss.item()
        if self._position == _END:  # a resumed Trainer makes its summary again
            progress["log_history"], unlogged = progress["log_history"][:-1], 0.0
        return {
            "progress": progress,
            "tallies": {name: getattr(trainer, name) for name in _TALLIES},
            "unlogged": unlogged,
            "callbacks": [callback.state() for callback in self._stateful_callbacks()],
        }

    def _load_progress(self, state: State) -> None:
        vars(self._trainer.state).update(copy.deepcopy(state["progress"]))

    def _load_own(self, state: State) -> None:
        self._load_progress(state)
        best = self._trainer.state.best_model_checkpoint
        if best and not os.path.isdir(best) and self._position != _END:
            # The last attempt went on to replace it, and this one may not score as well.
            vars(self._trainer.state).update(dict.fromkeys(_BEST))
        vars(self._trainer).update(state["tallies"])
        self._trainer._tr_loss.fill_(state["unlogged"])
        for callback, saved in zip(self._stateful_callbacks(), state["callbacks"], strict=False):
            for name, value in saved.get("attributes", {}).items():
                setattr(callback, name, value)

    def _load_other(self, state: State) -> None:
        """The Trainer's state is about the job's own checkpoints, so it stays."""


def _training_loop() -> Mapping[str, Any]:
    """The variables of the Trainer's loop. A callback is told neither of the Trainer nor of the
    checkpoint that it has loaded."""
    frames = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(each for each in frames if isinstance(each.get("self"), Trainer))


class Callback(TrainerCallback):  # type: ignore[misc]
    """Lets a Trainer in a covey job report its metrics, resume, and follow the run's policy.

    Add it to the Trainer's `callbacks`. Outside a job it does nothing.
    """

    _fit: _Fit | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_train_end(args, state, control)  # no hook tells of a fit that has failed
        if own := reporter():
            loop = _training_loop()
            trainer, checkpoint = loop["self"], loop.get("resume_from_checkpoint")
            if args.world_size > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
                raise ValueError(
                    "covey's callback needs a Trainer of one process, without DeepSpeed or FSDP"
                )
            args.output_dir = own_folder(own.job, args.output_dir)
            if checkpoint and is_of_another_job(own.job, checkpoint, args.output_dir):
                raise ValueError(
                    f"{checkpoint} is another job's checkpoint; leave out resume_from_checkpoint, "
                    "since covey resumes the job, or give each job its own output_dir"
                )
            self._fit = _Fit(own, trainer)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if self._fit:
            self._fit.note_logs(logs)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        if self._fit:
            self._fit.note_evaluation()
        else:
            self.on_predict(args, state, control, metrics)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        if not self._fit and (own := reporter()):
            own.report_evaluation(_scores(metrics))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit:
            self._fit.undo.close()
            self._fit = None
