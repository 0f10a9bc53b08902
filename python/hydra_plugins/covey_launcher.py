"""`hydra/launcher=covey`.

Hydra runs this file at the start of every program, so it imports covey, and with that PyTorch, only
for a multirun that uses it. It is in a namespace package, which has no `__init__.py`.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.config_store import ConfigStore
from hydra.plugins.launcher import Launcher

if TYPE_CHECKING:
    from hydra.core.utils import JobReturn
    from hydra.types import HydraContext, TaskFunction
    from omegaconf import DictConfig

# The options of covey.map.
_OPTIONS = {
    **dict.fromkeys(("gpus", "gpu_memory", "jobs_per_gpu", "cpus", "max_jobs", "timeout", "seed")),
    "retries": 0,
    "changed": "rerun",  # since under any other launcher, an edited program runs again
}


class CoveyLauncher(Launcher):
    def __init__(self, **options: Any) -> None:
        if unknown := sorted(options.keys() - _OPTIONS.keys()):
            raise TypeError(f"it has no option {unknown[0]}, but only {', '.join(_OPTIONS)}")
        self._options = options

    def setup(
        self, *, hydra_context: "HydraContext", task_function: "TaskFunction", config: "DictConfig"
    ) -> None:
        from covey._hydra.sweep import Sweep

        self._sweep = Sweep(hydra_context, task_function, config, self._options)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence["JobReturn"]:
        # The run numbers the jobs, since it knows those of earlier calls too.
        return self._sweep.launch(job_overrides)


ConfigStore.instance().store(
    group="hydra/launcher",
    name="covey",
    node={"_target_": f"{__name__}.CoveyLauncher", **_OPTIONS},
    provider="covey",
)
