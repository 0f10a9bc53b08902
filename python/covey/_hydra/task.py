"""A Hydra program's task, with what a job needs to call it as the program itself would."""

import os
import sys
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from hydra.core.singleton import Singleton
from hydra.core.utils import run_job
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, read_write

from covey._base import labels
from covey._hydra import ranks
from covey._hydra.configs import set_number
from covey._hydra.script import Script
from covey._jobs.identity import main_globals
from covey._jobs.inputs import inputs
from covey._jobs.job import job
from covey._jobs.pickling.errors import explain, failure
from covey._jobs.process.generators import seed_cpu_generators


@dataclass
class Trial:
    """One job's part. `definitions` are those of the script that the config names.

    It is unpickled last, also in a process that the job spawns, and then sets Hydra up. Any
    earlier, OmegaConf would refuse a module that registers a resolver which is there already.
    """

    config: DictConfig
    definitions: dict[str, Any]
    singletons: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Singleton.set_state(self.singletons)
        main_globals().update(self.definitions)


def _under_decorators(function: TaskFunction) -> tuple[Any, int]:
    """What the function's module holds under its name, and how many decorators lie between.

    Pickle would copy the bare function, and the copy would not share its module's globals.
    """
    home = getattr(function, "__module__", "__main__")
    outer = None if home == "__main__" else sys.modules.get(home)
    inner = outer = getattr(outer, labels.name_of(function), None)
    depth = 0
    while inner is not function and hasattr(inner, "__wrapped__"):
        inner, depth = getattr(inner, "__wrapped__", None), depth + 1
    return (outer, depth) if inner is function else (function, 0)


def _discard_pickle(value: Any) -> None:
    with open(os.devnull, "wb") as nowhere:
        cloudpickle.dump(value, nowhere)


def _returnable(value: Any) -> Any:
    """Hydra's own sweeper never looks at the value, so a job's work must not fail for it."""
    if not failure(_discard_pickle, value):
        return value
    cause = explain(value, "the return value", _discard_pickle)
    job()._ask("notice", f"{cause}, so the sweeper gets None")
    return None


class Task:
    def __init__(self, function: TaskFunction, context: HydraContext, has_seed: bool) -> None:
        self._script = Script()  # first, so that a job imports modules in the script's order
        self._seed = None if has_seed else self._script.seed
        self.__name__ = labels.name_of(function)
        self._outer, self._depth = _under_decorators(function)
        self._singletons = Singleton.get_state()
        self._context = context

    def code(self) -> tuple[Any, ...]:
        """What decides a result, beside the config. Hydra's other state holds the time."""
        resolvers, script = sorted(self._singletons["omegaconf_resolvers"].items()), self._script
        return self._function(), resolvers, list(script.imports), script.globals, self._seed

    def trial(self, config: DictConfig, definitions: dict[str, Any]) -> Trial:
        return Trial(config, self._script.globals | definitions, self._singletons)

    def _function(self) -> Any:
        function = self._outer
        for _ in range(self._depth):
            function = function.__wrapped__
        return function

    def __call__(self, _settings: dict[str, Any], *, trial: Trial) -> Any:
        with ranks.offering_call():
            value = self.run(trial.config)
        inputs.note_product(trial.config.hydra.runtime.output_dir, job().dir.parents[1])
        return _returnable(value)

    def run(self, config: DictConfig) -> Any:
        set_number(config, number := int(job().dir.name))
        # Under Hydra's own launcher, a script's seed gives each job draws of its own that repeat.
        if self._seed is not None:
            job().seed = (self._seed + number) % 2**32
            seed_cpu_generators(job().seed)
            torch.manual_seed(job().seed)
        # The job has the caller's variables already, except those that place it.
        with read_write(config.hydra.job.env_set):
            config.hydra.job.env_set.update({k: os.environ[k] for k in config.hydra.job.env_copy})
        return run_job(
            task_function=self._function(),
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
            hydra_context=self._context,
        ).return_value
