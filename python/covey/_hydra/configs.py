"""What covey needs to know of a job's overrides and of its composed config."""

import contextlib
import copy
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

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


def set_number(config: DictConfig, number: int) -> None:
    with read_write(config.hydra.job), open_dict(config.hydra.job):
        config.hydra.job.id, config.hydra.job.num = str(number), number


def _nodes(node: Any) -> Iterator[DictConfig | ListConfig]:
    yield node
    keys: Any = node.keys() if isinstance(node, DictConfig) else range(len(node))
    for key in keys:
        is_given = not (OmegaConf.is_interpolation(node, key) or OmegaConf.is_missing(node, key))
        if is_given and key != "hydra" and OmegaConf.is_config(node[key]):
            yield from _nodes(node[key])


class Contents(NamedTuple):
    """Interpolations stay as written, since they may hold the time or the sweep's folder."""

    compared: Any  # the parts of the config that decide a result, and its schemas
    definitions: dict[str, Any]  # of the script, that it names
    dotted_names: set[str]  # any of which may start with a module's name


def contents_of(config: DictConfig) -> Contents:
    whole: Any = OmegaConf.to_container(config, resolve=False)
    nodes = [node for node in _nodes(config) if isinstance(node, DictConfig)]
    targets = [OmegaConf.select(n, "_target_", throw_on_resolution_failure=False) for n in nodes]
    dotted = set(re.findall(r"\b\w+(?:\.\w+)+", repr((whole, targets))))
    names = {name.split(".")[1] for name in dotted if name.startswith("__main__.")}
    own = whole.pop("hydra")
    job, choices = own["job"], own["runtime"]["choices"]
    whole["hydra"] = {
        "job": [job["name"], job["chdir"], own["sweep"]["subdir"]],
        "variables": {k: v for k, v in job["env_set"].items() if k not in job["env_copy"]},
        "callbacks": own["callbacks"],
        "choices": {k: v for k, v in choices.items() if not k.startswith("hydra/")},
        "schemas": list(map(OmegaConf.get_type, nodes)),
    }
    definitions = {name: main_globals()[name] for name in sorted(names & main_globals().keys())}
    return Contents(whole, definitions, dotted)


@contextlib.contextmanager
def as_current(config: DictConfig) -> Iterator[Any]:
    """Makes it the config that `HydraConfig` and `${hydra:...}` read, and gives that part of it."""
    before = HydraConfig.instance().cfg
    try:
        HydraConfig.instance().set_config(config)
        yield HydraConfig.instance().cfg
    finally:
        HydraConfig.instance().cfg = before


def describe_job(config: DictConfig, number: int) -> JobReturn:
    """Hydra's record of a job, but for its outcome. It is made here so that a job that was killed
    has one too, and so that a stored result does not depend on Hydra's version."""
    set_number(config, number)
    folder = None
    # Then the job has failed with the same error, and the others must go on.
    with as_current(config), contextlib.suppress(OmegaConfBaseException):
        folder = os.path.join(str(config.hydra.sweep.dir), str(config.hydra.sweep.subdir))
        with read_write(config.hydra.runtime), open_dict(config.hydra.runtime):
            config.hydra.runtime.output_dir = os.path.abspath(folder)
    task = copy.deepcopy(config)
    with read_write(task), open_dict(task):
        del task["hydra"]
    chdir = config.hydra.job.chdir
    changes_folder = not version.base_at_least("1.2") if chdir is None else chdir
    with as_current(config) as own:
        return JobReturn(
            overrides=overrides_of(config),
            cfg=task,
            hydra_cfg=own,
            working_dir=folder if changes_folder else os.getcwd(),
            task_name=config.hydra.job.name,
        )
