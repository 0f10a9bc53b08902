"""The files in which a job publishes its state. src/jobs/supervisor/states.c looks after them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covey._jobs import returning
from covey._population.states import State


@dataclass(frozen=True)
class Standing:
    """A job on the board. `status` is as in `covey ps`, and the rest is of its last report."""

    index: int
    status: str
    step: int
    metrics: dict[str, Any]
    config: dict[str, Any]


@dataclass(frozen=True)
class Published:
    """A job as it was at one report. `state` has a `state_dict` for each name, on the CPU."""

    step: int
    metrics: dict[str, Any]
    config: dict[str, Any]
    state: State = field(repr=False)


def publish(contents: dict[str, Any], job_folder: Path) -> int:
    """Gives the state's name."""
    folder = job_folder.parents[1] / "states" / job_folder.name
    name = int.from_bytes(os.urandom(8), "little") >> 1 | 1
    path = folder / f"{name:016x}.state"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise returning.CannotSave(f"cannot make the folder {folder}: {error.strerror}") from error
    returning.save_state(contents, str(path))
    return name


def read(path: bytes) -> dict[str, Any]:
    contents: dict[str, Any] = returning.load(os.fsdecode(path))
    return contents
