"""Starts jobs that have Trainers, kills them, and compares them with fits that ran through."""

import os
import signal

import pytest
import torch

import covey
from covey._jobs.process import server


def server_that_runs(imports):
    """A fixture. Without it, the first job of each test would spend seconds on these imports."""

    @pytest.fixture(autouse=True, scope="module")
    def fixture():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(server, "_BOOT", server._BOOT.replace("from ", f"{imports}; from ", 1))
            patch.setattr(server, "_current", None)
            yield

    return fixture


def die_once_at(moment, moments):
    mark = covey.job().dir / f"died at {moment}"
    if moment in moments and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def weights_of(model):
    return torch.cat([each.flatten().double() for each in model.state_dict().values()])


def run_cases(train, cases):
    """For each case: the result without the callback, that of the killed job, and its reports."""

    def compare(name):
        killed = train(cases[name], covey.job().dir / "killed", cases[name]["deaths"])
        return train(cases[name], covey.job().dir / "plain", deaths=[]), killed

    results = covey.map(compare, cases, retries=3, errors="return")
    return dict(zip(cases, zip(results, results.reports, strict=True), strict=True))


def unpack(outcome):
    result, reports = outcome
    assert not isinstance(result, covey.Failure), result.traceback or result.log
    return *result, reports
