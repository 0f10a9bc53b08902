"""Train many PyTorch models at once."""

from covey import _joblib
from covey._clusters.ray import Ray
from covey._clusters.slurm import Slurm
from covey._each import each
from covey._fleet import Fleet
from covey._jobs.executor import Executor
from covey._jobs.job import job
from covey._jobs.map import map
from covey._jobs.results import Failure, JobsFailed, Stopped
from covey._jobs.share import share
from covey._population.policies import ASHA, PBT, EarlyStopping
from covey._space import choice, grid, integer, loguniform, sample, uniform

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

_joblib.register()
