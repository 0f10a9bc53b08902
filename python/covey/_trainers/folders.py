"""Keeps the jobs of a run from writing over each other's checkpoints and logs."""

import hashlib
import os
from pathlib import Path

from covey._jobs.job import Job


def _claim_in(folder: str | Path, job: Job) -> Path:
    run = hashlib.sha256(os.fsencode(job.dir.resolve().parent)).hexdigest()[:12]
    return Path(folder, f".covey-{run}")


def own_folder(job: Job, folder: str | os.PathLike[str]) -> str:
    """The folder itself for the first job that asks, and a folder within it for every other."""
    given = os.fspath(folder)
    if "://" in given or Path(given).resolve().is_relative_to(job.dir.resolve()):
        return given
    claim = _claim_in(given, job)
    claim.parent.mkdir(parents=True, exist_ok=True)
    try:
        with claim.open("x") as file:
            file.write(job.dir.name)
    except FileExistsError:
        if claim.read_text() != job.dir.name:
            job._ask("notice", f"jobs share {given}, so all but the first write to job-N within it")
            return own_folder(job, os.path.join(given, f"job-{job.dir.name}"))
    return given


def is_of_another_job(job: Job, checkpoint: str | os.PathLike[str], own: str) -> bool:
    """Whether a job whose folder is `own` has found this in the folder that it asked for."""
    shared = Path(os.path.abspath(checkpoint)).parent.resolve()
    claim = _claim_in(shared, job)
    if Path(own).resolve() != shared / f"job-{job.dir.name}" or not claim.exists():
        return False
    try:  # what was there before the run is for all its jobs
        return os.stat(checkpoint).st_mtime_ns >= claim.stat().st_mtime_ns
    except FileNotFoundError:  # the other job has replaced it
        return True
