"""covey.Slurm, on a real Slurm."""

import os
import shlex
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import covey
import local_slurm
import manual
from fake_gpus import Card
from helpers import most_at_once, ps, script, wait_until
from local_slurm import queue, slurm


@pytest.fixture(scope="module", autouse=True)
def _cluster(loopback_only):
    if os.environ["COVEY_TEST_OFFLINE"] != "0":
        pytest.skip("slurmd needs root")
    with pytest.MonkeyPatch.context() as environment, local_slurm.running(environment):
        yield


@pytest.fixture(autouse=True)
def _leaves_no_allocation():
    yield
    try:
        wait_until(lambda: not queue())
    finally:
        slurm("scancel", "--user=0")


def test_fifty_jobs_in_two_submissions():
    data = covey.share(torch.arange(1_000_000))

    def work(i):
        began, job = time.time(), covey.job()
        job.report({"i": i})
        print("this is", i)
        if i == 7:
            raise KeyError("seven")
        Path(f"seen-{os.environ['SLURM_JOB_ID']}").touch()
        while len(list(Path().glob("seen-*"))) < 2:
            time.sleep(0.05)
        variables = os.environ["SLURM_JOB_ID"], os.environ["PREPARED"]
        return int(data[i]), job.index, job.seed, variables, (began, time.time())

    backend = covey.Slurm(2, cpus_per_task=2, time="10", setup="export PREPARED=yes")
    options = {"backend": backend, "dir": "run", "errors": "return", "seed": 1}
    results = covey.map(work, range(50), **options)
    assert results.reports == [[{"i": i}] for i in range(50)]
    failure = results.pop(7)
    assert (failure.message, failure.log[:9]) == ("KeyError: 'seven'", "this is 7")
    values, indices, seeds, variables, spans = zip(*results, strict=True)
    assert list(values) == list(indices) == [i for i in range(50) if i != 7]
    assert [prepared for _, prepared in set(variables)] == ["yes"] * 2
    assert 2 <= most_at_once(spans) <= 4
    assert {job["node"] for job in ps("run")} == {f"localhost/{id}" for id, _ in variables}
    assert list(seeds[:2]) == covey.map(lambda _: covey.job().seed, range(2), seed=1)

    # What is done needs no allocation, which this partition would never give.
    options["backend"] = covey.Slurm(partition="closed")
    assert covey.map(work, range(7), **options) == results[:7]


def counting(_):
    """Saves at each step, and waits at the third, unless it has resumed."""
    job, counter = covey.job(), torch.nn.Linear(1, 1, bias=False)
    counter.weight.data.zero_()
    start = job.resume({"counter": counter})
    for step in range(start, 6):
        counter.weight.data += 1
        job.report({"step": step}, state={"counter": counter})
        if step == 2:
            if job.index:  # as many scripts do
                signal.signal(signal.SIGTERM, signal.default_int_handler)
            try:
                Path(f"waiting-{job.index}").touch()
                time.sleep(600)
            except KeyboardInterrupt:
                break
    return start, counter.weight.item()


def test_synchronous_members_take_turns_in_one_allocation(caplog):
    def train(config):
        job, model = covey.job(), torch.nn.Linear(1, 1, bias=False)
        model.weight.data.zero_()
        for _ in range(job.resume({"model": model}), 3):
            model.weight.data += config["x"]
            job.report({"score": model.weight.item()}, state={"model": model})

    policy = covey.PBT({"x": covey.uniform(0, 9)}, metric="score", mode="max", synchronous=True)
    items, options = covey.grid(x=[1.0, 2.0, 3.0, 4.0]), {"policy": policy, "seed": 0}
    results = covey.map(train, items, backend=covey.Slurm(1, cpus_per_task=2), dir="d", **options)
    local = covey.map(train, items, max_jobs=4, **options)
    assert (results.reports, results.lineage[:2]) == (local.reports, local.lineage[:2])
    assert [copy.step for copy in results.lineage[:2]] == [1, 2]
    assert [job["attempts"] for job in ps("d")] == [1] * 4
    assert len({job["node"] for job in ps("d")}) == 1
    assert "run again" not in caplog.text


def pre_empt(_):
    cores = f"--cpus-per-task={local_slurm.CORES}"
    assert slurm("sbatch", "--partition=urgent", cores, "--wrap=true")


def run_out_of_time(allocation):
    slurm("scontrol", "update", f"JobId={allocation}", "EndTime=now+1")


@pytest.mark.parametrize(
    ("mishap", "state"), [(pre_empt, "PREEMPTED"), (run_out_of_time, "TIMEOUT")]
)
def test_jobs_resume_in_a_new_allocation(mishap, state, caplog):
    backend = covey.Slurm(1, cpus_per_task=2, time="10")
    with ThreadPoolExecutor() as threads:
        call = threads.submit(covey.map, counting, range(2), backend=backend)
        wait_until(lambda: len(list(Path().glob("waiting-*"))) == 2 or call.done())
        (allocation,) = queue()
        mishap(allocation)
        while not call.done():
            assert len(queue("--partition=usual")) <= 1
            time.sleep(0.2)
    assert call.result() == [(3, 6.0)] * 2
    assert call.result().reports == [[{"step": step} for step in range(6)]] * 2
    assert f"JobState={state}" in slurm("scontrol", "show", "job", allocation)
    assert f"job 0 will run again: lost its place on localhost/{allocation}" in caplog.text


def test_jobs_keep_to_the_allocations_gpus_whatever_the_callers_variables(gpus, monkeypatch):
    for name, value in {"SBATCH_JOB_NAME": "mine", "SBATCH_PARTITION": "closed"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    gpus.install(Card(), Card(), Card())

    def work(i):
        began = time.time()
        Path(f"began-{i}").touch()
        while len(list(Path().glob("began-*"))) < 2:
            time.sleep(0.05)
        time.sleep(0.5)
        return os.environ["CUDA_VISIBLE_DEVICES"], (began, time.time())

    backend = covey.Slurm(exclusive=True, partition="usual", setup="export CUDA_VISIBLE_DEVICES=2")
    results = covey.map(work, range(4), backend=backend, jobs_per_gpu=2, cpus=1)
    cards, spans = zip(*results, strict=True)
    assert set(cards) <= {"2", gpus.uuid(2)}
    assert most_at_once(spans) == 2


def visible_devices(_):
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def test_an_allocation_without_gpus_shows_none_though_the_caller_has_one(gpus, monkeypatch):
    gpus.install(Card(), Card())
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"):
        monkeypatch.setenv(name, "1")
    assert covey.map(visible_devices, [0], backend=covey.Slurm()) == [""]


def test_a_caller_inside_an_array_job():
    source = """
        import covey, os
        find = lambda _: os.environ.get("SLURM_ARRAY_JOB_ID")
        print(covey.map(find, [0], backend=covey.Slurm()), find(0) is not None)
    """
    line = shlex.join(script(source))
    assert slurm("sbatch", "--wait", "--array=3", "--time=10", "--output=said", f"--wrap={line}")
    assert Path("said").read_text().splitlines()[-1] == "[None] True"


# This Slurm has no database of clusters. So these note where each command would go, answer in the
# words that name a cluster, and pass it on.
REDIRECTED = """#!/bin/sh
echo "{name} ${{SLURM_CLUSTERS-local}}" >> {log}
test {name} = squeue && echo "CLUSTER: $SLURM_CLUSTERS"
said=$(env -u SLURM_CLUSTERS {real} "$@") || exit
test {name} = sbatch && said="$said on cluster $SLURM_CLUSTERS"
echo "$said"
"""


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({"SLURM_CLUSTERS": "north"}, {}),
        ({"SBATCH_CLUSTERS": "north"}, {}),
        ({"SLURM_CLUSTERS": "south"}, {"clusters": "north"}),
    ],
)
def test_all_commands_go_to_one_cluster(variables, options, monkeypatch, tmp_path):
    names, log = ("sbatch", "scancel", "squeue"), tmp_path / "calls"
    for name in names:
        Path(name).write_text(REDIRECTED.format(name=name, log=log, real=shutil.which(name)))
        Path(name).chmod(0o755)
    with monkeypatch.context() as shell:
        shell.setenv("PATH", str(tmp_path), prepend=":")
        for name, value in variables.items():
            shell.setenv(name, value)
        assert covey.map(abs, [-1], backend=covey.Slurm(**options)) == [1]
    assert set(log.read_text().splitlines()) == {f"{name} north" for name in names}


def test_what_can_never_work_is_an_error_with_the_cause():
    with pytest.raises(ValueError, match=r"sbatch refuses .*nowhere.*[Ii]nvalid partition"):
        covey.map(abs, [0], backend=covey.Slurm(partition="nowhere"))
    with pytest.raises(RuntimeError, match=r"(?s)before covey had started.*no such module"):
        covey.map(abs, [0], backend=covey.Slurm(setup="echo no such module; exit 1"))
    with pytest.raises(ValueError, match=r"no job can run in Slurm.*GPU"):
        covey.map(abs, [0], backend=covey.Slurm(), gpus=1)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_caller_that_ends_gives_its_allocations_back(ending, start):
    source = """
        import covey
        covey.map(abs, range(5), backend=covey.Slurm(3, partition="closed"))
    """
    caller = start(program=script(source))
    wait_until(lambda: len(queue()) == 3)
    assert "waits for Slurm to start an allocation (PartitionDown)" in caller.stderr.readline()
    caller.send_signal(ending)
    wait_until(lambda: not queue())
    assert caller.wait() == -ending
    wait_until(lambda: not list(Path().glob("covey-runs/*/slurm/*/data")))


def test_the_manuals_code():
    few, fifty = manual.run_on_cluster("covey.Slurm")
    assert [len(reports) for reports in few.reports + fifty.reports] == [6] * 58
    assert all(job["node"] for job in ps("runs/1slurm"))
