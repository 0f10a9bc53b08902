"""The line that tells how to resume a multirun."""

import functools
import re
import shlex
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf


def _with_fixed_time(text: str, config: DictConfig, written: Any) -> str:
    """Fills in `${now:...}`, also where the text refers to it through other keys."""

    def fixed(found: re.Match[str]) -> str:
        if found[1].startswith("now:"):
            alone = OmegaConf.create({"time": found[0]})
            OmegaConf.copy_cache(config, alone)
            return str(alone.time)
        value = functools.reduce(
            lambda node, key: node.get(key) if isinstance(node, dict) else None,
            found[1].split("."),
            written,
        )
        inner = _with_fixed_time(value, config, written) if isinstance(value, str) else value
        return found[0] if inner == value else str(inner)

    return re.sub(r"\$\{([^${}]+)\}", fixed, text)


def how_to_resume(config: DictConfig, folder: str, jobs: Sequence[DictConfig]) -> str:
    select = functools.partial(OmegaConf.select, throw_on_resolution_failure=False)
    if any(str(select(job, "hydra.sweep.dir")) != folder for job in jobs):
        # With one folder for all, such jobs would write over each other's outputs.
        written: Any = OmegaConf.to_container(config, resolve=False)
        folder = _with_fixed_time(written["hydra"]["sweep"]["dir"], config, written)
    value = folder if re.fullmatch(r"[\w./-]+", folder, re.ASCII) else f'"{folder}"'
    # Whoever resumes would rather hear of an edit than have finished outputs written over.
    overrides = f"hydra.sweep.dir={value}", "hydra.launcher.changed=error"
    is_random = select(config, "hydra.sweeper.sampler.seed", default=0) is None
    if is_random and not select(config, "hydra.sweeper.storage"):
        return "This search cannot resume, since it has no hydra.sweeper.sampler.seed or storage"
    return f"To resume, repeat the command with {shlex.join(overrides)}"
