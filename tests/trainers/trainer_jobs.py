"""Starts jobs that have Trainers, kills them, and compares them with fits that ran through.

Only the jobs import the Trainers, which would cost each of pytest's workers seconds.
"""

import contextlib
import functools
import importlib
import os
import signal

import pytest
import torch

import covey
from covey._jobs.job import Job
from covey._jobs.process import server
from covey._trainers import reporter

# Otherwise a machine that stalls would decide which states are saved.
_SAVE_ALL = "import covey._trainers.reporter as r; r._SECONDS_FOR_STATES = 1e9"


def server_that_imports(modules):
    """A fixture. Without it, the first job of each test would spend seconds on these imports, and
    so would a warm server."""

    @pytest.fixture(autouse=True, scope="module")
    def fixture():
        with pytest.MonkeyPatch.context() as patch:
            boot = server._BOOT.replace("from ", f"import {modules}; {_SAVE_ALL}; from ", 1)
            patch.setattr(server, "_BOOT", boot)
            patch.setattr(server, "_current", None)
            patch.setenv("HF_HUB_OFFLINE", "1")
            patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
            yield

    return fixture


def _call(module, name, item):
    return getattr(importlib.import_module(module), name)(item)


def run_jobs(module, name, items, **options):
    """Maps a function of that module, with one seed and in one order."""
    function = functools.partial(_call, module, name)
    return covey.map(function, items, seed=0, max_jobs=1, **options)


@contextlib.contextmanager
def outside_a_job():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("COVEY_JOB")
        patch.setattr(reporter, "job", functools.cache(Job))
        yield


def has_died():
    return any(covey.job().dir.glob("died at *"))


def die_once_at(moment, moments):
    mark = covey.job().dir / f"died at {moment}"
    if moment in moments and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def weights_of(state):
    return torch.cat([each.flatten().double() for each in state.values()])


def killed_and_plain(train, case):
    """The results of a job that is killed, and of the same training without the callback."""
    killed = train(case, covey.job().dir / "killed", case["deaths"])
    return killed, train(case, covey.job().dir / "plain", deaths=[])


def run_case(module, case):
    results = run_jobs(module, "compare", [case], retries=len(case["deaths"]), errors="return")
    assert not isinstance(results[0], covey.Failure), results[0].traceback or results[0].log
    return *results[0], results.reports[0]
