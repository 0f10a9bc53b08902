"""covey.Ray, on a real cluster with two nodes for jobs."""

import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import covey
import local_ray
import manual
from helpers import command, is_alive, ps, wait_until

# Ray leaves files for the collector to close, and announces its future.
pytestmark = [
    pytest.mark.usefixtures("loopback_only"),
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::FutureWarning"),
    pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for it"),
]


@pytest.fixture(scope="module")
def cluster(loopback_only):
    with pytest.MonkeyPatch.context() as environment, local_ray.running(environment) as running:
        running.workers = {node.node_id: node for node in (running.add(), running.add())}
        yield running


@pytest.fixture
def backend(cluster):
    return covey.Ray(cluster.address)


@pytest.fixture
def meet():
    """Holds a job until this many have begun, which takes both nodes."""

    def wait_for(count):
        Path(f"began-{covey.job().index}").touch()
        while len(list(Path().glob("began-*"))) < count:
            time.sleep(0.02)

    return wait_for


def test_results_reports_logs_and_files_come_home_and_each_node_has_one_copy(backend, meet):
    data = covey.share(torch.arange(6_000_000))

    def work(i):
        meet(4)
        job = covey.job()
        job.report({"i": i})
        (job.dir / "note").write_text(f"from {i}")
        (job.dir / "link").symlink_to(job.dir / "note")
        print("this is", i)
        if i == 5:
            os.abort()
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, _, _, _, inode, *_ = line.split()
            low, high = (int(end, 16) for end in span.split("-"))
            if low <= data.data_ptr() < high:
                return data[-i - 1].clone(), int(inode), job.dir
        raise LookupError("the data is not mapped")

    results = covey.map(work, range(8), backend=backend, dir="run", errors="return")
    assert results.reports == [[{"i": i}] for i in range(8)]
    assert "SIGABRT" in results[5].message
    assert results[5].log.startswith("this is 5")
    copies = {}
    for i, job in enumerate(ps("run")):
        assert Path(job["dir"], "link").read_text() == f"from {i}"
        assert Path(job["log"]).read_text().startswith(f"this is {i}")
        if i != 5:
            value, inode, folder = results[i]
            assert value == 5_999_999 - i
            assert not folder.is_relative_to(Path.cwd()), "the nodes must not need this folder"
            assert not folder.exists()
            copies.setdefault(job["node"], set()).add(inode)
    assert [len(inodes) for inodes in copies.values()] == [1, 1]
    assert len(set.union(*copies.values()) - {0}) == 2


def test_pbt_copies_weights_between_nodes(backend, meet):
    def work(config):
        job, model = covey.job(), torch.nn.Linear(1, 1, bias=False)
        model.weight.data.fill_(job.index)
        meet(4)
        for step in range(1, 4):
            # The best goes first, so that there is always someone to copy.
            while any(row.step < step for row in job.board[job.index + 1 :]):
                time.sleep(0.02)
            job.report({"score": model.weight.item(), "lr": config["lr"]}, state={"model": model})
        return model.weight.item(), config["lr"]

    policy = covey.PBT({"lr": covey.uniform(0.1, 10)}, metric="score", mode="max", fraction=0.5)
    items = [{"lr": 1.0} for _ in range(4)]
    results = covey.map(work, items, backend=backend, policy=policy, dir="run")
    nodes = [job["node"] for job in ps("run")]
    assert any(nodes[copy.member] != nodes[copy.donor] for copy in results.lineage)
    assert min(weight for weight, _ in results) >= 2
    assert [rate for _, rate in results] == [config["lr"] for config in results.configs]
    assert results[0][1] != 1


def test_synchronous_members_that_take_turns_on_nodes_end_as_they_do_at_home(backend):
    def work(config):
        job, model = covey.job(), torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        for _ in range(job.resume({"model": model}), 3):
            model.weight.data += config["x"]
            job.report({"score": model.weight.item()}, state={"model": model})
        return model.weight.item()

    policy = covey.PBT({"x": covey.uniform(0, 9)}, metric="score", mode="max", synchronous=True)
    items = covey.grid(x=[1.0, 6.0, 3.0, 2.0, 5.0, 4.0])
    away = covey.map(work, items, policy=policy, seed=0, backend=backend)  # which has 4 slots
    home = covey.map(work, items, policy=policy, seed=0, max_jobs=6)
    assert {1, 2} <= {copy.step for copy in away.lineage}
    assert (away, away.reports, away.configs) == (home, home.reports, home.configs)


def test_retries_asha_a_limit_and_a_cancellation_reach_the_nodes(backend):
    def work(score):
        job = covey.job()
        Path(f"at-work-{score}").touch()
        if score == 9 and not (job.dir / "tried").exists():
            (job.dir / "tried").touch()
            raise KeyError
        time.sleep(600 * (score == 0))
        for _ in range(3):
            job.report({"score": score})
        shutil.rmtree(job.dir)
        return sorted(row.status for row in job.board).count("running")

    policy = covey.ASHA(metric="score", mode="max", grace=2, reduction=2)
    options = {"retries": 1, "max_jobs": 1, "policy": policy, "errors": "return", "dir": "run"}
    with ThreadPoolExecutor() as threads:
        call = threads.submit(covey.map, work, [9, 1, 0], backend=backend, **options)
        wait_until(lambda: Path("at-work-0").exists() or call.done())
        command("cancel", "run", 2)
    running, stopped, cancelled = call.result()
    assert (running, stopped.step, cancelled.message) == (1, 2, "cancelled")
    assert not Path("run/jobs/0/tried").exists()


def test_a_fleet_in_each_job_keeps_to_its_cores(backend):
    def work(seed):
        models = [torch.nn.Linear(4, 2) for _ in range(8)]
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in models]
        fleet = covey.Fleet(models, optimizers, torch.nn.CrossEntropyLoss(), engine="native")
        x = torch.randn(256, 4)
        fleet.fit((x, x[:, :2].argmax(1)), epochs=5)
        return fleet.evaluate((x, x[:, :2].argmax(1)))["accuracy"], fleet._session.thread_count

    scores, threads = zip(*covey.map(work, range(4), backend=backend, cpus=1), strict=True)
    assert torch.cat(scores).min() > 0.9
    assert threads == (1,) * 4


def test_the_manuals_code(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    (results,) = manual.run_on_cluster("covey.Ray")
    assert [len(reports) for reports in results.reports] == [6] * 8
    assert all(job["node"] for job in ps("runs/0ray"))


def test_an_actor_without_gpus_shows_none_and_keeps_below_rays_threshold(backend):
    def size(name):
        return int(Path("/proc/meminfo").read_text().split(name)[1].split()[0]) * 1024

    def work(_):
        total = size("MemTotal:")
        while True:  # until other tests leave the memory alone for a moment
            before = size("MemAvailable:")
            offered = covey._base.libcovey.lib.covey_available_memory()
            if abs(size("MemAvailable:") - before) < total / 1000:
                return os.environ.get("CUDA_VISIBLE_DEVICES"), (before - offered) / total

    ((visible, share),) = covey.map(work, [0], backend=backend)
    assert visible == ""
    assert share > 0.045


def test_what_no_node_can_run_is_refused(backend):
    with pytest.raises(ValueError, match="no node of the Ray cluster has a GPU"):
        covey.map(abs, [0], backend=backend, gpus=1)
    with pytest.raises(ValueError, match=r"cannot use Ray's node .*64"):
        covey.map(abs, [0], backend=backend, cpus=64)


def test_the_jobs_of_a_killed_node_resume_on_the_other(cluster, backend, meet, caplog):
    def work(_):
        job, counter = covey.job(), torch.nn.Linear(1, 1, bias=False)
        counter.weight.data.zero_()
        start = job.resume({"counter": counter})
        for step in range(start, 4):
            counter.weight.data += 1
            job.report({"step": step}, state={"counter": counter})
            if step == 1:
                Path(f"pid-{job.index}").write_text(str(os.getpid()))
                meet(4)
                while not Path("go").exists():
                    time.sleep(0.02)
        return start, counter.weight.item()

    with ThreadPoolExecutor() as threads:
        call = threads.submit(covey.map, work, range(4), backend=backend, dir="run")
        wait_until(lambda: len(list(Path().glob("began-*"))) == 4 or call.done())
        doomed = next(key for key in cluster.workers if key != cluster.callers_node)
        lost = [job["index"] for job in ps("run") if job["node"].endswith(doomed[:6])]
        cluster.kill(cluster.workers[doomed])
        wait_until(lambda: not any(is_alive(Path(f"pid-{i}").read_text()) for i in lost))
        Path("go").touch()
    assert len(lost) == 2
    assert call.result() == [(2 if i in lost else 0, 4.0) for i in range(4)]
    assert call.result().reports == [[{"step": step} for step in range(4)]] * 4
    assert len({job["node"] for job in ps("run")}) == 1
    assert f"job {lost[0]} will run again: lost its place on" in caplog.text
