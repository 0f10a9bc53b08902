"""What covey needs to know of a job's overrides and of its composed config."""

import copy
import os
import re
from collections.abc import Sequence
from typing import Any

from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from covey._hydra.task import set_number
from covey._jobs.identity import main_globals


def overrides_of(config: DictConfig) -> list[str]:
    """As they were written, with their interpolations."""
    written: Any = OmegaConf.to_container(config.hydra.overrides.task, resolve=False)
    return list(written)


def settings_of(overrides: Sequence[str]) -> dict[str, Any]:
    """The overrides' values by their keys, for `covey ps` and reports."""
    return {
        each.get_key_element().lstrip("+~"): None if each.is_delete() else each.value()
        for each in OverridesParser.create().parse_overrides(list(overrides))
    }


def contents_of(config: DictConfig) -> tuple[Any, dict[str, Any]]:
    """The parts of the config that decide a result, and the script's definitions that it names.

    Interpolations stay as they are written, since they may hold the time or the sweep's folder.
    """
    whole: Any = OmegaConf.to_container(config, resolve=False)
    names = sorted(set(re.findall(r"\b__main__\.(\w+)", repr(whole))) & main_globals().keys())
    own = whole.pop("hydra")
    job, choices = own["job"], own["runtime"]["choices"]
    whole["hydra"] = {
        "job": [job["name"], job["chdir"], own["sweep"]["subdir"]],
        "variables": {k: v for k, v in job["env_set"].items() if k not in job["env_copy"]},
        "callbacks": own["callbacks"],
        "choices": {k: v for k, v in choices.items() if not k.startswith("hydra/")},
    }
    return whole, {name: main_globals()[name] for name in names}


def describe_job(config: DictConfig, number: int) -> JobReturn:
    """Hydra's record of a job, but for its outcome. It is made here so that a job that was killed
    has one too, and so that a stored result does not depend on Hydra's version."""
    set_number(config, number)
    before = HydraConfig.instance().cfg
    try:
        HydraConfig.instance().set_config(config)
        folder = os.path.join(str(config.hydra.sweep.dir), str(config.hydra.sweep.subdir))
        with read_write(config.hydra.runtime), open_dict(config.hydra.runtime):
            config.hydra.runtime.output_dir = os.path.abspath(folder)
        HydraConfig.instance().set_config(config)
        own: Any = HydraConfig.instance().cfg
    finally:
        HydraConfig.instance().cfg = before
    task = copy.deepcopy(config)
    with read_write(task), open_dict(task):
        del task["hydra"]
    chdir = config.hydra.job.chdir
    changes_folder = not version.base_at_least("1.2") if chdir is None else chdir
    return JobReturn(
        overrides=overrides_of(config),
        cfg=task,
        hydra_cfg=own,
        working_dir=folder if changes_folder else os.getcwd(),
        task_name=config.hydra.job.name,
    )
