"""Decides which of Hydra's callbacks run in the jobs, and calls the others in the program."""

import copy
import logging
import os
from typing import Any

from hydra.core.utils import JobReturn
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from covey._hydra.configs import as_current

logger = logging.getLogger("covey")


def _has(callback: Any, *hooks: str) -> bool:
    inherited = (None, *vars(Callback).values())
    return all(getattr(type(callback), hook, None) not in inherited for hook in hooks)


class Callbacks:
    """One that gathers the jobs' results for `on_multirun_end` must be a single object."""

    def __init__(self, callbacks: Any) -> None:
        self.in_jobs, self._gatherers = copy.copy(callbacks), copy.copy(callbacks)
        self.in_jobs.callbacks, self._gatherers.callbacks = [], []
        for each in callbacks.callbacks:
            gathers = _has(each, "on_job_end", "on_multirun_end")
            if gathers and _has(each, "on_job_start"):
                gathers = False
                logger.warning(
                    "covey: each job runs a copy of %s, since it has on_job_start; so its "
                    "on_multirun_end sees nothing that on_job_end keeps in it",
                    type(each).__name__,
                )
            (self._gatherers if gathers else self.in_jobs).callbacks.append(each)

    def gather(self, config: DictConfig, record: JobReturn) -> None:
        if not (self._gatherers.callbacks and os.path.isdir(folder := record.working_dir or "")):
            return
        before = os.getcwd()
        os.chdir(folder)
        try:
            with as_current(config):
                self._gatherers.on_job_end(config=config, job_return=record)
        finally:
            os.chdir(before)
