"""A multirun as one run, to which each of the sweeper's batches adds jobs."""

import contextlib
import dataclasses
import functools
import logging
import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from covey._hydra.batch import Batch, Program
from covey._hydra.callbacks import Callbacks
from covey._hydra.hint import how_to_resume
from covey._hydra.task import Task
from covey._jobs.process.server import current_server
from covey._jobs.run.run import Run, pack_options
from covey._jobs.run.supervisor import RunRequest

logger = logging.getLogger("covey")

# Hidden, since users' scripts take each other folder in a sweep's for a job's.
_RUN_FOLDER = ".covey"


class Sweep:
    def __init__(
        self,
        context: HydraContext,
        function: TaskFunction,
        config: DictConfig,
        options: dict[str, Any],
    ) -> None:
        self._context, self._function, self._config = context, function, config
        self._options = options
        # Now, so that the jobs' configs get the same time from `${now:...}`.
        self._folder = str(config.hydra.sweep.dir)

    @functools.cached_property
    def _program(self) -> Program:
        setup_globals()
        callbacks = Callbacks(self._context.callbacks)
        # The caller composes the configs, so that a later edit reaches no queued job.
        parts: Any = {"config_loader": None, "callbacks": callbacks.in_jobs}
        context = dataclasses.replace(self._context, **parts)
        has_seed = self._options.get("seed") is not None
        return Program(Task(self._function, context, has_seed), callbacks)

    def launch(self, job_overrides: Sequence[Sequence[str]]) -> list[JobReturn]:
        if not job_overrides:
            return []
        current_server()  # to import PyTorch while the configs are composed
        program, composed = self._program, list(map(self._compose, job_overrides))
        folder = os.path.join(self._folder, _RUN_FOLDER)
        hint = how_to_resume(self._config, self._folder, composed)
        if not program.launched:
            logger.info("To follow the jobs: covey ps %s", shlex.quote(folder))
            logger.info(hint)
        logger.info("Launching %d jobs with covey", len(composed))
        try:
            batch = Batch(program, composed, os.path.abspath(folder))
            request = RunRequest(pack_options(**self._options), batch.folder)
            with contextlib.closing(Run(request)) as run:
                batch.submit(run)
                batch.follow(run, has_bar=False)
        except (TypeError, ValueError) as refusal:
            reason = re.sub(r'changed="(\w+)"', r"hydra.launcher.changed=\1", str(refusal))
            raise CompactHydraException(f"covey: {reason}") from refusal
        except KeyboardInterrupt:
            logger.info(hint)
            raise
        if batch.failed:
            logger.info(hint)
        program.launched += len(composed)
        return batch.returns

    def _compose(self, overrides: Sequence[str]) -> DictConfig:
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        job, name = config.hydra.job, "CUDA_VISIBLE_DEVICES"
        if name in job.env_set.keys() - set(job.env_copy) and self._options.get("gpus") != 0:
            raise CompactHydraException(
                f"covey chooses each job's GPUs, so hydra.job.env_set must not have {name}; set it "
                "for the whole program, or choose the GPUs yourself with hydra.launcher.gpus=0"
            )
        return config
