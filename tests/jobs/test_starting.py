"""What can be a Python job, and what it finds when it starts."""

import dataclasses
import functools
import gzip
import importlib.util
import logging
import os
import random
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
import torch

import covey
from covey._jobs.process import server
from fake_gpus import Card
from helpers import output_of, script, wait_until

CORES = len(os.sched_getaffinity(0))


def test_results_come_in_order_with_their_configs_and_reports():
    def train(config):
        job = covey.job()
        time.sleep(config["pause"])
        job.report({"loss": torch.tensor(0.5), "name": "a"})
        job.report({"loss": float("inf"), "all": np.arange(2)}, step=np.int64(7))
        return job.index, job.config is config, job.device

    configs = covey.grid(pause=[0.3, 0, 0.1])
    results = covey.map(train, iter(configs), max_jobs=3)
    assert results == [(i, True, torch.device("cpu")) for i in range(3)]
    assert isinstance(results, list)
    assert results.configs == configs
    reports = [{"loss": 0.5, "name": "a"}, {"step": 7, "loss": float("inf"), "all": [0, 1]}]
    assert results.reports == [reports] * 3
    assert covey.map(train, []) == []
    assert not list(Path("tmp").glob("covey*"))


def test_closures_and_local_classes():
    @dataclasses.dataclass
    class Point:
        x: int

    offset = 10
    assert covey.map(lambda p: Point(p.x + offset), [Point(1), Point(2)]) == [Point(11), Point(12)]


UNGUARDED = """
import collections, multiprocessing, os, sys, torch, covey
import torch.distributed as dist

print("started")
torch.set_num_threads(2)
(torch.ones(1000, 1000) @ torch.ones(1000, 1000)).sum()  # starts OpenMP's threads
torch.set_default_dtype(torch.float64)
Row = collections.namedtuple("Row", "x")
CALLS = []

class Rows(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, i): return Row(i)
    def note(self): CALLS.append(1)

def load(item):
    rows, start = item
    rows.note()
    loader = torch.utils.data.DataLoader(rows, 4, num_workers=1, multiprocessing_context=start)
    big = (torch.ones(500, 500) @ torch.ones(500, 500)).dtype
    return Row((next(iter(loader)).x.tolist(), len(CALLS), big))

def rank_main(rank, value, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", rank=rank, world_size=2)
    total = torch.tensor([value + rank])
    dist.all_reduce(total)
    (folder / str(rank)).write_text(str(total.item()))
    covey.job().report({"rank": rank, "config": covey.job().config + 0})
    dist.destroy_process_group()

def distributed(value):
    torch.multiprocessing.spawn(rank_main, (value, covey.job().dir), nprocs=2)
    return (covey.job().dir / "1").read_text()

if len(sys.argv) > 1:
    sums = covey.map(distributed, [10, 20], max_jobs=2)
    print(sums, [len(reports) for reports in sums.reports])
else:
    for result in covey.map(load, [(Rows(), "fork"), (Rows(), "spawn")], max_jobs=1):
        print(type(result) is Row, *result.x)
"""


@pytest.mark.slow
def test_a_program_on_stdin_that_used_openmp_can_start_loader_workers():
    expected = "started\n" + "True [0, 1, 2, 3] 1 torch.float64\n" * 2
    assert output_of([sys.executable, "-"], input=UNGUARDED) == expected


@pytest.mark.slow
def test_two_distributed_trainings_side_by_side_from_a_script_with_no_guard():
    assert output_of([*script(UNGUARDED), "spawn"]) == "started\n['21', '41'] [2, 2]\n"


def test_callers_on_threads_that_end():
    def call(n):
        return covey.map(lambda x: (x, threading.current_thread() is threading.main_thread()), [n])

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(call, range(3))) == [[(n, True)] for n in range(3)]
    assert call(9) == [(9, True)]


def test_a_job_has_the_callers_present_surroundings(monkeypatch, tmp_path):
    covey.map(abs, [0])
    Path("code").mkdir()
    Path("code/late_module.py").write_text("VALUE = 1")
    Path("by_path.py").write_text("def two(): return 2")
    monkeypatch.syspath_prepend(tmp_path / "code")
    spec = importlib.util.spec_from_file_location("no_package.by_path", tmp_path / "by_path.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "no_package", type(module)("no_package"))
    spec.loader.exec_module(module)
    monkeypatch.chdir("code")
    monkeypatch.setenv("LATE", "yes")

    def look(two):
        import late_module

        return os.getcwd(), os.environ["LATE"], late_module.VALUE, two(), sys.stdin.read()

    assert covey.map(look, [module.two]) == [(os.getcwd(), "yes", 1, 2, "")]


def test_nothing_leaks_to_the_next_job():
    seen = []

    def litter(_):
        found = seen[:], "LITTER" in os.environ, hasattr(torch, "litter"), torch.is_grad_enabled()
        seen.append(1)
        os.environ["LITTER"] = torch.litter = "1"
        torch.set_grad_enabled(False)
        return os.getpid(), found

    pids, found = zip(*covey.map(litter, range(4), max_jobs=1), strict=True)
    assert len(set(pids)) == 4
    assert found == (([], False, False, True),) * 4


def test_seeds():
    def draw(_):
        return covey.job().seed, random.random(), np.random.rand(), torch.rand(()).item()

    first = covey.map(draw, range(4), seed=3, max_jobs=1)
    assert first == covey.map(draw, range(4), seed=3, max_jobs=4)
    assert len({*first, *covey.map(draw, range(4))}) == 8
    for seed, *draws in first:
        torch.manual_seed(seed)
        alone = random.Random(seed).random(), np.random.RandomState(seed).rand(), torch.rand(())
        assert tuple(draws) == alone


def test_the_share_of_the_cores():
    def threads(_):
        pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        return {torch.get_num_threads(), *pools}

    assert covey.map(threads, range(CORES)) == [{1}] * CORES
    assert covey.map(threads, [0, 1], cpus=min(CORES, 2)) == [{min(CORES, 2)}] * 2


def test_each_job_has_a_folder_a_free_port_and_a_live_log():
    def work(_):
        job = covey.job()
        print("so far")
        log = job.dir.parents[1] / f"logs/{job.index}.log"
        wait_until(lambda: log.exists() and log.read_text() == "so far\n")
        with socket.create_server(("127.0.0.1", job.port)):
            (job.dir / "saved").write_text(os.environ["MASTER_PORT"])
        return job.dir, job.port

    results = covey.map(work, range(3))
    assert len({port for _, port in results}) == 3
    assert all((folder / "saved").read_text() == str(port) for folder, port in results)


def test_a_job_ends_as_a_program_would():
    def work(_):
        import atexit

        torch.unclosed = gzip.open("unclosed", "wt")  # noqa: SIM115
        torch.unclosed.write("flushed")
        atexit.register(Path("at_exit").touch)
        threading.Timer(0.2, Path("by_thread").touch).start()

    covey.map(work, [0])
    assert gzip.decompress(Path("unclosed").read_bytes()) == b"flushed"
    assert Path("at_exit").exists()
    assert Path("by_thread").exists()


@pytest.mark.parametrize("mode", ["r", "rb", "rw", "rwb"])
def test_a_daemon_thread_that_is_reading_does_not_keep_a_job_from_ending(mode):
    def work(_):
        torch.ends = ours, theirs = socket.socketpair()
        threading.Thread(target=ours.makefile(mode).read, daemon=True).start()
        theirs.sendall(bytes(1 << 22))  # more than a socket holds, so the thread is now in `read`
        return 7

    assert covey.map(work, [0], timeout=120) == [7]


@pytest.mark.slow
def test_a_job_can_run_jobs_and_a_fleet():
    def outer(n):
        fleet = covey.Fleet([torch.nn.Linear(2, n)], engine="native")
        return covey.map(lambda x: x * n, [1, 2]), fleet.predict(torch.ones(1, 2)).shape[-1]

    assert covey.map(outer, [3]) == [([3, 6], 3)]


def test_what_cannot_be_pickled_fails_at_once_by_name():
    holder = torch.nn.Module()
    holder.guard = threading.Lock()

    def train(_):
        return holder

    with pytest.raises(
        TypeError, match=r"cannot send train to a job: train's holder.guard, a lock,"
    ):
        covey.map(train, [0])
    with pytest.raises(TypeError, match=r"items\[1\]\['rows'\], a generator, cannot be pickled"):
        covey.map(lambda _: Path("ran").touch(), [{}, {"rows": (x for x in ())}])
    assert not Path("ran").exists()
    assert not list(Path("tmp").glob("covey*"))
    with pytest.raises(covey.JobsFailed, match=r"the result\[0\], a lock"):
        covey.map(lambda _: [threading.Lock()], [0])


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"gpus": 1}, ValueError, "but 0 GPUs are visible"),
        ({"gpus": [0, 1]}, TypeError, "CUDA_VISIBLE_DEVICES chooses"),
        ({"gpus": 0.5}, ValueError, "to share a GPU"),
        ({"gpu_memory": 3}, ValueError, "gpu_memory must be at least 1MB"),
        ({"max_jobs": -1}, ValueError, "max_jobs must be a whole number from 1"),
        ({"timeout": 0}, ValueError, "timeout must be a time above zero"),
        ({"errors": "ignore"}, ValueError, 'must be "raise" or "return"'),
        ({"dir": ""}, ValueError, "dir must name a folder"),
        ({"backend": "ray"}, TypeError, r"covey.Slurm\(...\) or covey.Ray"),
    ],
)
def test_bad_options(options, kind, message):
    with pytest.raises(kind, match=message):
        covey.map(abs, [0], **options)
    assert not list(Path("tmp").glob("covey*"))


def test_too_many_items():
    with pytest.raises(ValueError, match="limit of 1,000,000 jobs"):
        covey.map(abs, iter(int, 1))


def test_job_works_outside_a_job():
    job = covey.job()
    assert job.report({"loss": 1}, step=0, state={"model": torch.nn.Linear(1, 1)}) is False
    assert (job.index, job.config, job.dir.is_dir()) == (0, {}, True)
    assert job.port > 0
    assert torch.ones(1, device=job.device).sum() == 1
    for bad in ({}, 0.5, {1: 2}, {"a": object()}):
        with pytest.raises(TypeError):
            job.report(bad)
    assert covey.map(lambda _: job.index, "ab") == [0, 1]


def test_a_server_that_cannot_start_says_why(monkeypatch, tmp_path):
    monkeypatch.setattr(server, "_current", None)  # so that later tests get the good one back
    slow_end = "os.closerange(3, 1000); time.sleep(0.3); os.write(2, b'bad site'); os._exit(1)"
    Path("sitecustomize.py").write_text(f"import os, time; {slow_end}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="bad site"):
        covey.map(abs, [0])


def test_a_bar_on_request(capsys):
    covey.map(abs, range(3), progress=True)
    assert "3/3" in capsys.readouterr().err


def test_generators_imported_by_name_get_the_jobs_seed():
    draws = [random.random, random.randint, np.random.rand]
    found = covey.map(lambda _: (draws[0](), draws[1](0, 2**60), draws[2]()), range(3))
    assert len({value for values in found for value in values}) == 9


def test_an_item_and_the_function_share_what_they_shared():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(loss):
        for _ in range(100):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        return loss().item()

    assert covey.map(train, [lambda: (model(torch.ones(2)) - 5).square().sum()])[0] < 1e-6


def test_a_returned_instance_leaves_the_callers_class_alone():
    scale = [1]

    class Local:
        def scale(self):
            return scale[0]

    def make(_):
        Local.mark = 1
        return Local()

    for folder in (None, "d"):
        (result,) = covey.map(make, [0], dir=folder)
        scale[0] += 1
        assert (type(result), result.scale(), hasattr(Local, "mark")) == (Local, scale[0], False)


def test_an_edit_during_the_run_reaches_no_job(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("early", "late"):
        Path(f"edited_{name}.py").write_text("def version(): return 'old'")
    early = importlib.import_module("edited_early")
    monkeypatch.setitem(sys.modules, "edited_early", sys.modules.pop("edited_early"))

    def work(_):
        import edited_late

        for path in Path().glob("edited_*.py"):
            path.write_text("def version(): return 'newer'")
        return early.version(), edited_late.version()

    assert covey.map(work, range(2), max_jobs=1) == [("old", "old")] * 2


def test_a_module_that_starts_jobs_as_it_is_imported_is_refused(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("eager.py").write_text("import covey\ndef f(x): pass\ncovey.map(f, [0])")
    with pytest.raises(RuntimeError, match="eager starts jobs while it is being imported"):
        importlib.import_module("eager")


def test_a_compiled_local_function_is_refused_with_the_way_out():
    compiled = torch.compile(lambda x: x, backend="eager")
    with pytest.raises(TypeError, match=r"compiled is compiled; call torch\.compile in the job"):
        covey.map(lambda x: compiled(x), [0])


def test_the_callers_settings_reach_the_job(monkeypatch, caplog, request):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    matmul = torch.backends.cuda.matmul
    is_new = hasattr(torch.backends, "fp32_precision")
    switch, on = ("fp32_precision", "tf32") if is_new else ("allow_tf32", True)
    request.addfinalizer(functools.partial(setattr, matmul, switch, getattr(matmul, switch)))
    setattr(matmul, switch, on)
    caplog.set_level("INFO")

    def look(_):
        logging.getLogger("mine").info("heard")
        return torch.backends.cudnn.benchmark, getattr(torch.backends.cuda.matmul, switch)

    assert covey.map(look, [0], dir="d") == [(True, on)]
    assert Path("d/logs/0.log").read_text() == "heard\n"


def test_a_generator_may_reuse_its_dict():
    def configs(config):
        for config["i"] in range(3):
            yield config

    assert covey.map(lambda config: config["i"], configs({})) == [0, 1, 2]


@pytest.mark.slow
def test_importing_covey_touches_no_gpu_and_no_extra(gpus):
    gpus.install(Card())
    line = script("""
        import ctypes, sys, covey

        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.byref(ctypes.c_int())
        print(driver.cuDeviceGetCount(count), "libnvidia-ml" in open("/proc/self/maps").read())
        print({"joblib", "optuna", "ray", "submitit"} & set(sys.modules))
        print(driver.cuInit(0), driver.cuDeviceGetCount(count))
    """)
    not_initialized = 3
    assert output_of(line) == f"{not_initialized} False\nset()\n0 0\n"
