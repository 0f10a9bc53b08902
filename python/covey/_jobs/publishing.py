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


def is_from_an_earlier_boot(path: bytes) -> bool:
    """Only such a file can have been damaged by a power cut."""
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return not os.path.exists(path) or os.path.getmtime(path) < booted


def verify(path: bytes) -> None:
    with zipfile.ZipFile(os.fsdecode(path)) as archive:
        # PyTorch can be told to write no checksums.
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
            raise ValueError("its checksum is wrong")


def read(path: bytes) -> dict[str, Any]:
    contents: dict[str, Any] = returning.load(os.fsdecode(path))
    return contents
