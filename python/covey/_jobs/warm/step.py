"""One import that was made ahead of the jobs: what it met, and what it did."""

import contextlib
import contextvars
import functools
import importlib.machinery
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from covey._base import libwatch
from covey._jobs.warm.changes import Change
from covey._jobs.warm.contents import ABSENT
from covey._jobs.warm.files import Files, Stamp, stamp_of
from covey._jobs.warm.guards import AnyGuard
from covey._jobs.warm.loggers import Loggers

THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_OF_ONE_JOB = {*THREAD_COUNTS, "NUMEXPR_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "MASTER_PORT"}
_COUNT_OF_POOL = {"openblas": "OPENBLAS_NUM_THREADS", "mkl": "MKL_NUM_THREADS"}


def is_of_one_job(variable: str) -> bool:
    return variable in _OF_ONE_JOB or variable.startswith("COVEY_JOB")


def variables_like(affixes: tuple[str, ...]) -> dict[str, str]:
    names = (n for n in os.environ if n.upper().startswith(affixes) or n.upper().endswith(affixes))
    return {name: os.environ[name] for name in names} if affixes else {}


def tensor_defaults() -> tuple[torch.dtype, torch.device]:
    """They decide what a tensor is that an import makes."""
    return torch.get_default_dtype(), torch.get_default_device()


class Mismatch(NamedTuple):
    """Why a job's own import could give other modules than a step did."""

    step: "Step"
    reason: str
    is_of_files: bool = False


@dataclass(eq=False)
class Step:
    root: str  # the module that was asked for
    origin: str | None
    defaults: tuple[torch.dtype, torch.device]
    modules: dict[str, Any] = field(default_factory=dict)
    # The earlier steps that it imported from, each with the module that it asked for.
    needs: dict["Step", str] = field(default_factory=dict)
    # The earlier steps of its package that the job had made. It may have used any of them.
    follows: list["Step"] = field(default_factory=list)

    # What it met.
    variables: dict[str, str | None] = field(default_factory=dict)
    affixes: tuple[str, ...] = ()  # by which it may have picked from a list of all variables
    files: Files = field(default_factory=Files)  # opened, tested or listed, found or not
    search_path: dict[str, Stamp] = field(default_factory=dict)
    sought: set[str] = field(default_factory=set)  # top-level modules, found or not
    missed: set[str] = field(default_factory=set)
    guards: list[AnyGuard] = field(default_factory=list)
    folder: str | None = None  # the working directory, if that mattered
    counts_gpus: bool = False

    # What it did.
    changes: list[Change] = field(default_factory=list)
    loggers: Loggers = field(default_factory=Loggers)
    context: dict[contextvars.ContextVar[Any], Any] = field(default_factory=dict)
    assigned: dict[str, str | None] = field(default_factory=dict)
    output: bytes = b""
    actions: list[Callable[[], Any]] = field(default_factory=list)  # each job calls these
    pools: list[Any] = field(default_factory=list)  # threadpoolctl's, for the libraries it loaded
    input_files: list[str] = field(default_factory=list)
    input_variables: set[str] = field(default_factory=set)
    # Extension modules and PyTorch's operators can be set up only once in a process.
    can_run_twice: bool = True

    @property
    def only_adds_names(self) -> bool:
        others = self.assigned, self.output, self.actions, self.context, self.loggers.changes_any
        return not any(others) and all(c.is_attribute and not c.replaces for c in self.changes)

    def reads(self) -> set[str]:
        """The variables and globals that it depends on, as a mismatch names them."""
        return {*self.variables, *(name for guard in self.guards for name in guard.names())}

    def mismatch(self, gpus: str | None) -> Mismatch | None:
        """`gpus` is CUDA_VISIBLE_DEVICES as covey set it."""
        if reason := self._other_setting(gpus) or self._other_value():
            return Mismatch(self, reason)
        if reason := self._other_file():
            return Mismatch(self, reason, is_of_files=True)
        return None

    def _other_setting(self, gpus: str | None) -> str | None:
        variables = self.variables | ({"CUDA_VISIBLE_DEVICES": gpus} if self.counts_gpus else {})
        for name, value in variables.items():
            if os.environ.get(name) != value:
                return f"the variable {name} was set"
        for name in variables_like(self.affixes).keys() - {*self.variables, *self.assigned}:
            return f"the variable {name} was set"
        if self.folder is not None and self.folder != os.getcwd():
            return "the working directory was changed"
        return "the default dtype or device was set" if self.defaults != tensor_defaults() else None

    def _other_value(self) -> str | None:
        for name in sys.modules.keys() & (self.modules.keys() | self.missed):
            return f"another {name} was imported"
        for guard in self.guards:
            if changed := guard.changed():
                return f"{changed} was changed"
        if changed := self.loggers.changed():
            return f"{changed} was changed"
        for change in self.changes:
            if not change.fits():
                return f"{change.key} in {change.home} was changed"
        return None

    def _other_file(self) -> str | None:
        if changed := self.files.changed():
            return f"{changed} was changed"
        for folder, stamp in search_path().items():
            if self.search_path.get(folder, ABSENT) != stamp:
                for name in self.sought & _names_in(folder, stamp):
                    spec = importlib.machinery.PathFinder.find_spec(name)
                    if spec and spec.origin and spec.origin not in self.files:
                        return f"{spec.origin} was added"
                    if spec and name in self.missed:  # a folder, which counts as a package
                        return f"{folder}/{name} was added"
        return None

    def redo_settings(self) -> None:
        self.loggers.redo()
        for variable, setting in self.context.items():
            variable.set(setting)
        for name, value in self.assigned.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    def repeat_in_job(self) -> None:
        """Does what only a job's own import could do for it."""
        vars(warnings)["_filters_mutated"]()
        if self.output:
            with contextlib.suppress(OSError):
                os.write(2, self.output)
        for action in self.actions:
            action()
        for pool in self.pools:
            pool.set_num_threads(_threads_for(pool.internal_api))
        for path in self.input_files:  # for the watch to see
            with contextlib.suppress(OSError):
                os.close(os.open(path, os.O_RDONLY))
        for name in self.input_variables:
            libwatch.note(libwatch.Saw.VARIABLE, os.fsencode(name))


def search_path() -> dict[str, Stamp]:
    folders = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    return {folder: stamp_of(folder) for folder in folders}


def distributions() -> list[list[str]]:
    """What is installed. An import may ask for versions or plug-ins, and open no file of theirs."""
    return [_distributions_in(*each) for each in search_path().items()]


@functools.lru_cache
def _distributions_in(folder: str, _: Stamp) -> list[str]:
    with contextlib.suppress(OSError), libwatch.searching():
        return sorted(n for n in os.listdir(folder) if n.endswith((".dist-info", ".egg-info")))
    return []


@functools.cache
def _names_in(folder: str, _: Stamp) -> set[str]:
    with contextlib.suppress(OSError), libwatch.searching():
        return {name.partition(".")[0] for name in os.listdir(folder)}
    return set()


def _threads_for(library: str) -> int:
    """As many as the library would take if it were loaded now."""
    for name in (_COUNT_OF_POOL.get(library, ""), "OMP_NUM_THREADS"):
        count = os.environ.get(name, "").partition(",")[0]
        if count.isdecimal() and int(count):
            return int(count)
    return len(os.sched_getaffinity(0))
