"""Keeps the jobs of a run from writing over each other's checkpoints and logs."""

import hashlib
import os
from pathlib import Path

from covey._jobs.job import Job


def own_folder(job: Job, folder: str | os.PathLike[str]) -> str:
    """The folder itself for the first job that asks, and a folder within it for every other."""
    given = os.fspath(folder)
    if "://" in given or Path(given).resolve().is_relative_to(job.dir.resolve()):
        return given
    run = hashlib.sha256(os.fsencode(job.dir.resolve().parent)).hexdigest()[:12]
    claim = Path(given, f".covey-{run}")
    claim.parent.mkdir(parents=True, exist_ok=True)
    try:
        with claim.open("x") as file:
            file.write(job.dir.name)
    except FileExistsError:
        if claim.read_text() != job.dir.name:
            job._ask("notice", f"jobs share {given}, so all but the first write to job-N within it")
            return own_folder(job, os.path.join(given, f"job-{job.dir.name}"))
    return given
