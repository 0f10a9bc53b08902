"""A Hydra program's task, with what a job needs to call it as the program itself would."""

import ast
import dataclasses
import importlib
import os
import sys
from dataclasses import dataclass
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import run_job
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict, read_write

from covey._base import labels
from covey._jobs.identity import main_globals
from covey._jobs.job import job
from covey._jobs.modules.installed import is_users_file
from covey._jobs.modules.user_modules import imported, tree_of


@dataclass
class Trial:
    """One job's part. `definitions` are those of the script that the config names."""

    config: DictConfig
    settings: dict[str, Any]
    definitions: dict[str, Any]


def set_number(config: DictConfig, number: int) -> None:
    with read_write(config.hydra.job), open_dict(config.hydra.job):
        config.hydra.job.id, config.hydra.job.num = str(number), number


def _scripts_imports() -> list[str]:
    """A config can name what a module registers on import, though no code names that module."""
    path, package = main_globals().get("__file__"), main_globals().get("__package__") or ""
    names = []
    for node in ast.walk(tree_of(path)) if path and is_users_file(path) else ():
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            wanted = [alias.name for alias in node.names]
            names += imported(package, node.level, node.module or "", wanted)
    return [name for name in dict.fromkeys(names) if getattr(sys.modules.get(name), "__spec__", 0)]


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


class Task:
    def __init__(self, function: TaskFunction, context: HydraContext) -> None:
        self.__name__ = labels.name_of(function)
        self._outer, self._depth = _under_decorators(function)
        self._imports = _scripts_imports()
        self._state = Singleton.get_state()
        # The caller composes the configs, so that a later edit reaches no queued job.
        self._context = dataclasses.replace(context, config_loader=None)  # type: ignore[arg-type]

    def code(self) -> tuple[Any, ...]:
        """What decides a result, beside the config. Hydra's other state holds the time."""
        resolvers = sorted(self._state["omegaconf_resolvers"].items())
        return self._function(), resolvers, self._imports

    def _function(self) -> Any:
        function = self._outer
        for _ in range(self._depth):
            function = function.__wrapped__
        return function

    def __call__(self, trial: Trial) -> Any:
        # First, since OmegaConf refuses a module that registers a resolver which is there already.
        for name in self._imports:
            importlib.import_module(name)
        Singleton.set_state(self._state)
        main_globals().update(trial.definitions)
        job().config, config = trial.settings, trial.config
        set_number(config, int(job().dir.name))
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
