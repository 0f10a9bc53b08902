"""A multirun as one run, to which each of the sweeper's batches adds jobs."""

import contextlib
import functools
import logging
import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from covey._base.text import escape_directions
from covey._hydra import configs
from covey._hydra.task import Task, Trial
from covey._jobs.executor import echo_log, exception_of
from covey._jobs.inputs import work
from covey._jobs.inputs.fingerprint import Fingerprints
from covey._jobs.map import MapCall
from covey._jobs.pickling.pickler import Pickled
from covey._jobs.process.server import current_server
from covey._jobs.run.run import Outcome, Run, pack_options
from covey._jobs.run.supervisor import RunRequest

logger = logging.getLogger("covey")

# Hidden, since users' scripts take each other folder in a sweep's for a job's.
_RUN_FOLDER = ".covey"


class _Batch(MapCall):
    """A job is known by its overrides, and its composed config is one of its inputs."""

    def __init__(
        self, task: Task, composed: list[DictConfig], folder: str, first_index: int
    ) -> None:
        self._composed = composed
        self._overrides = [configs.overrides_of(config) for config in composed]
        super().__init__(task, list(map(configs.settings_of, self._overrides)), folder, None, None)
        self._compared, self._first_index = task.code(), first_index
        self._outcomes: dict[int, Outcome] = {}
        self.returns: dict[int, JobReturn] = {}

    def _job_message(
        self, run: Run, index: int, context: Pickled, fingerprints: Fingerprints
    ) -> bytes:
        config, settings = self._composed[index], self.results.configs[index]
        contents, definitions = configs.contents_of(config)
        trial = Trial(config, settings, definitions)
        sent = self._dump(trial, "the config", after=self._function)
        overrides = sorted(self._overrides[index])
        return run.job_message(
            fingerprints.of_item(overrides),
            settings,
            self._name,
            self._kind,
            (context.data, self._function.data, sent.data),
            work.pack_mapped(self._function, sent),
            (
                shlex.join(overrides) or "the job",
                work.key_of((contents, definitions), sent, fingerprints),
            ),
        )

    def _finish(self, index: int, outcome: Outcome) -> None:
        super()._finish(index, outcome)
        self._outcomes[index] = outcome

    def _take(self, run: Run, verb: str, index: int, fields: list[bytes]) -> None:
        super()._take(run, verb, index, fields)
        if verb not in ("started", "skipped", "ended"):
            return
        number = int(fields[0])
        name = escape_directions(f"#{number} : {' '.join(self._overrides[index])}")
        if verb == "started":
            logger.info("\t%s", name)
            return
        outcome, logs = self._outcomes.pop(index), os.path.join(run.folder, "logs")
        if verb == "ended":
            echo_log(os.path.join(logs, f"{number}.log"))
        record = self.returns[index] = configs.describe_job(self._composed[index], number)
        if outcome.failed:
            logger.error("\t%s failed: %s", name, outcome.value)
            record.status = JobStatus.FAILED
            record.return_value = exception_of(outcome, f"job {name}", logs)
        else:
            logger.info("\t%s %s", name, "is done" if verb == "ended" else "was done before")
            record.status, record.return_value = JobStatus.COMPLETED, outcome.value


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
        self._launched = 0

    @functools.cached_property
    def _task(self) -> Task:
        setup_globals()
        return Task(self._function, self._context)

    def launch(self, job_overrides: Sequence[Sequence[str]]) -> list[JobReturn]:
        if not job_overrides:
            return []
        current_server()  # to import PyTorch while the configs are composed
        task, composed = self._task, [self._compose(overrides) for overrides in job_overrides]
        sweep_folder = str(self._config.hydra.sweep.dir)
        folder = os.path.join(sweep_folder, _RUN_FOLDER)
        if not self._launched:
            logger.info("To follow the jobs: covey ps %s", shlex.quote(folder))
            logger.info(_how_to_resume(sweep_folder))
        logger.info("Launching %d jobs with covey", len(composed))
        try:
            batch = _Batch(task, composed, os.path.abspath(folder), self._launched)
            request = RunRequest(pack_options(**self._options), batch.folder)
            with contextlib.closing(Run(request)) as run:
                batch.submit(run)
                batch.follow(run, has_bar=False)
        except (TypeError, ValueError) as refusal:
            reason = re.sub(r'changed="(\w+)"', r"hydra.launcher.changed=\1", str(refusal))
            raise CompactHydraException(f"covey: {reason}") from refusal
        except KeyboardInterrupt:
            logger.info(_how_to_resume(sweep_folder))
            raise
        if batch.failed:
            logger.info(_how_to_resume(sweep_folder))
        self._launched += len(composed)
        return [batch.returns[index] for index in range(len(composed))]

    def _compose(self, overrides: Sequence[str]) -> DictConfig:
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        job, name = config.hydra.job, "CUDA_VISIBLE_DEVICES"
        if name in job.env_set.keys() - set(job.env_copy) and self._options.get("gpus") != 0:
            raise CompactHydraException(
                f"covey chooses each job's GPUs, so hydra.job.env_set must not have {name}; set it "
                "for the whole program, or choose the GPUs yourself with hydra.launcher.gpus=0"
            )
        return config


def _how_to_resume(sweep_folder: str) -> str:
    value = (
        sweep_folder if re.fullmatch(r"[\w./-]+", sweep_folder, re.ASCII) else f'"{sweep_folder}"'
    )
    # Whoever resumes would rather hear of an edit than have finished outputs written over.
    overrides = f"hydra.sweep.dir={value}", "hydra.launcher.changed=error"
    return f"To resume, repeat the command with {shlex.join(overrides)}"
