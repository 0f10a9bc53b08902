"""Which packages a job gets warm, and which it must import for itself."""

import gc
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
import torch

import covey
from fake_gpus import Card
from warm_packages import in_turn, take


def test_later_jobs_and_calls_start_with_what_the_first_imported(install):
    lazy = "import importlib\ndef __getattr__(n): return importlib.import_module('lazy.' + n)"
    below = "class Paths: here = os.getcwd\nVALUE = [] if Paths().here() else None"
    install(lazy____init__=lazy, lazy__part="import below", below=below, inner="")
    Path("site/mine.py").write_text("import inner, os\nPID = os.getpid()")

    def work(index):
        was_hidden = not {"lazy", "below", "inner"} & sys.modules.keys()
        import lazy

        was_hidden &= "part" not in vars(lazy)
        lazy.part.below.VALUE.append(index)
        return was_hidden, take("lazy.part")[0], take("below"), take("mine")[0], take("inner")[0]

    expected = [(True, bool(i), (bool(i), [i]), False, bool(i)) for i in range(3)]
    assert in_turn(work) == expected
    assert covey.map(work, [1, 2]) == expected[1:]
    with covey.Executor() as executor:
        assert executor.submit(work, 1).result() == expected[1]


def test_once_a_job_has_built_an_optimizer_any_job_has_what_that_imports():
    covey.map(lambda _: bool(torch.optim.SGD([torch.ones(1)])), [0])
    assert covey.map(lambda _: "torch._dynamo" in sys.modules, [0]) == [True]


def test_an_executors_jobs_of_two_kinds_each_start_warm(install):
    install(one="", other="")
    with covey.Executor(max_jobs=1) as executor:
        kinds = (lambda: take("one")[0]), (lambda: bool(take("other")[0]))
        assert [executor.submit(f).result() for f in kinds * 2] == [False, False, True, True]


MISBEHAVING = {
    "thread": "import _thread, time; _thread.start_new_thread(time.sleep, (600,))",
    "file": "FILE = open(__file__)",
    "socket": "import socket; KEPT = socket.socket()",
    "fork": "os.wait() if os.fork() else os._exit(0)",
    "program": "import subprocess; subprocess.run(['sh', '-c', 'echo >> imports'])",
    "append": "with open('imports', 'a') as f: f.write('\\n')",
    "folder": "import tempfile; VALUE = tempfile.mkdtemp()",
    "lock": "import mmap; SHARED = mmap.mmap(-1, 1)",
    "signal": "import signal; signal.signal(signal.SIGUSR1, print)",
    "seeds": "import torch; torch.manual_seed(0)",
    "draws": "import numpy; VALUE = numpy.random.rand()",
    "generator": "import numpy; KEPT = numpy.random.default_rng()",
    "own_random": "import random; VALUE = random.Random().random()",
    "clock_seed": "import random, time; KEPT = random.Random(time.time())",
    "gpus": "VALUE = os.environ.get('CUDA_VISIBLE_DEVICES')",
    "gpus_in_c": "import ctypes; ctypes.CDLL(None).getenv(b'CUDA_VISIBLE_DEVICES')",
    "threads": "VALUE = dict(os.environ).get('OMP_NUM_THREADS')",
    "copy": "KEPT = dict(os.environ)",
    "job": "import covey; VALUE = covey.job().index",
    "dtype": "import torch; torch.set_default_dtype(torch.float64)",
    "attention": "import torch; torch.backends.cuda.enable_flash_sdp(False)",
    "new_path": "sys.path = [*sys.path, 'vendored']",
    "directory": "os.chdir('/')",
    "logging": "import logging; logging.disable()",
    "users": "import mine",
    "crash": "import ctypes; hasattr(sys, 'in_job') or ctypes.string_at(0)",
    "exit": "hasattr(sys, 'in_job') or sys.exit(1)",
}


@pytest.mark.slow
@pytest.mark.parametrize("deed", [*MISBEHAVING, "hang"])
def test_a_package_that_misbehaves_is_left_to_each_job(install, deed):
    hang = "import signal; hasattr(sys, 'in_job') or (signal.alarm(1), signal.pause())"
    install(bad="import good\n" + MISBEHAVING.get(deed, hang), good="", fine="")
    Path("site/mine.py").touch()

    def work(_):
        sys.in_job = True
        return take("fine")[0], take("bad")[0], take("good")[0]

    assert in_turn(work) == [(False, False, False), (True, False, False), (True, False, True)]
    assert deed not in ("program", "append") or Path("imports").read_text() == "\n" * 3


@pytest.mark.slow
def test_a_package_may_count_the_gpus_but_not_start_cuda(gpus, install):
    gpus.install(Card(), Card())
    start = "import ctypes; VALUE = ctypes.CDLL('libcuda.so.1').cuInit(0)"
    install(counts="import torch; VALUE = torch.cuda.device_count()", starts=start)

    def work(_):
        return take("counts"), torch.cuda.device_count(), take("starts")

    for count in (1, 2):
        found = in_turn(work, range(2), gpus=count)
        assert found == [((is_warm, count), count, (False, 0)) for is_warm in (False, True)]


@pytest.mark.slow
def test_scikit_learn_starts_warm_with_the_same_draws_and_threads():
    def work(_):
        from sklearn.linear_model import LogisticRegression

        draws = random.random(), np.random.rand(), torch.rand(()).item()
        fitted = LogisticRegression().fit(np.random.rand(20, 2), [0, 1] * 10)
        pools = sorted((p["filepath"], p["num_threads"]) for p in threadpoolctl.threadpool_info())
        # A warm server's objects are frozen, and so not listed.
        is_warm = not any(each is LogisticRegression for each in gc.get_objects())
        return is_warm, (draws, fitted.coef_.tolist(), pools)

    (cold,), (warm,) = (covey.map(work, [0], seed=1) for _ in range(2))
    assert (cold[0], warm[0]) == (False, True)
    assert cold[1] == warm[1]
