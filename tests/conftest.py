import collections
import gc
import math
import random
import signal
import sys

import numpy as np
import pytest
import torch
import torch._dynamo  # which optimizers import; pytest's own process then makes its bytecode once

from covey._data import sources
from covey._jobs.process import server
from helpers import SECONDS_OF_A_HANG

pytest_plugins = ["job_fixtures"]
# `make test-offline` names these, and installs what they need.
collect_ignore = ["backends/test_ray.py", "backends/test_slurm.py", "report/test_page.py"]
WITH_JOBS = {"backends", "cli", "hydra_launcher", "jobs", "project", "report", "trainers"}

# The models are small, and OpenMP crawls if anything else wants a core.
torch.set_num_threads(1)
# At its default, the collector takes a tenth of the tests' time.
gc.set_threshold(20_000)
# A job that uses a global of its test's module imports that module, and with it pytest.
server._BOOT = f"import pytest; {server._BOOT}"


def pytest_collection_modifyitems(items):
    """The simulated GPUs need a new fork server, so their tests run together and share it."""
    items.sort(key=lambda item: "gpus" in item.fixturenames)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Short, since a DataLoader hangs if its socket in there has a path of 108 bytes."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture(autouse=True)
def _jobs_are_isolated(request, monkeypatch):
    if request.path.parent.name in WITH_JOBS:
        request.getfixturevalue("isolated")
        # To covey these are all the user's modules, which it reads and compares at each call.
        for name in list(sys.modules):
            if name.startswith("test_") and name != request.module.__name__:
                monkeypatch.delitem(sys.modules, name)


@pytest.fixture(autouse=True)
def _seeded():
    # To seed GPUs that have not started, PyTorch would format the whole stack.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)
    # Not 0, since a test may look for the change that seeding with that makes.
    random.seed(8128)
    np.random.seed(8128)


@pytest.fixture(autouse=True)
def _reads_ahead_by_size(monkeypatch):
    """Otherwise a busy machine would decide which batches are read before the first step."""
    monkeypatch.setattr(sources, "_AHEAD_SECONDS", math.inf)


@pytest.fixture(autouse=True)
def _interruptible():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _cannot_hang():
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hangs"))
    signal.setitimer(signal.ITIMER_REAL, SECONDS_OF_A_HANG, 30)  # clean-up may hang too
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.fixture(params=["native", "vmap", "loop"])
def engine(request):
    return request.param


@pytest.fixture
def count_calls(monkeypatch):
    """Takes a class and a method under each name, and gives a counter of the calls from then on."""
    counted = collections.Counter()

    def count(name, kind, method):
        real = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *given: counted.update([name]) or real(*given))

    def watch(**methods):
        for name, own in methods.items():
            count(name, *own)
        return counted

    return watch
