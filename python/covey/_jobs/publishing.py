"""The files in which a job publishes its state. src/jobs/supervisor/states.c looks after them."""

import os
import time
import zipfile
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


def file_name(name: int) -> str:
    return f"{name:016x}.state"


def publish(contents: dict[str, Any], job_folder: Path) -> int:
    """Gives the state's name."""
    folder = job_folder.parents[1] / "states" / job_folder.name
    name = int.from_bytes(os.urandom(8), "little") >> 1 | 1
    path = folder / file_name(name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise returning.CannotSave(f"cannot make the folder {folder}: {error.strerror}") from error
    returning.save_state(contents, str(path))
    return name


def may_be_damaged(path: bytes) -> bool:
    """By a power cut, which a file of this machine's present boot has not seen."""
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    is_from_elsewhere = b"/lent/" in path  # a cluster's head has sent it
    return is_from_elsewhere or not os.path.exists(path) or os.path.getmtime(path) < booted


def verify(path: bytes) -> None:
    with zipfile.ZipFile(os.fsdecode(path)) as archive:
        # PyTorch can be told to write no checksums.
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
            raise ValueError("its checksum is wrong")


def read(path: bytes) -> dict[str, Any]:
    contents: dict[str, Any] = returning.load(os.fsdecode(path))
    return contents
