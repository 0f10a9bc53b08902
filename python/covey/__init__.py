"""Train many PyTorch models at once."""

import importlib as _importlib
import types as _types

from covey._backends import joblib as _joblib
from covey._backends.ray import Ray
from covey._backends.slurm import Slurm
from covey._base import stored_names as _stored_names
from covey._base.each import each
from covey._fleet.fleet import Fleet
from covey._jobs.executor import Executor
from covey._jobs.job import job
from covey._jobs.map import map
from covey._jobs.modules import baseline as _baseline
from covey._jobs.results import Failure, JobsFailed, Stopped
from covey._jobs.share import share
from covey._search.policies import ASHA, PBT, EarlyStopping
from covey._search.space import choice, grid, integer, loguniform, sample, uniform

__all__ = [
    "ASHA",
    "PBT",
    "EarlyStopping",
    "Executor",
    "Failure",
    "Fleet",
    "JobsFailed",
    "Ray",
    "Slurm",
    "Stopped",
    "choice",
    "each",
    "grid",
    "integer",
    "job",
    "loguniform",
    "map",
    "sample",
    "share",
    "uniform",
]

# Each needs an optional package that is slow to import, so it is imported at its first use.
_INTEGRATIONS = ("lightning", "sklearn", "transformers")


def __getattr__(name: str) -> _types.ModuleType:
    if name in _INTEGRATIONS:
        return _importlib.import_module(f"covey.{name}")
    raise AttributeError(f"module 'covey' has no attribute {name!r}")


_stored_names.let_pickles_find_them()
_joblib.register()
_baseline.start()
