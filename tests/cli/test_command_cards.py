"""Cards that are not simply shared by memory, and waits that must end."""

import json
import os
from pathlib import Path

import pytest

from fake_gpus import Card
from helpers import command, logs, numbers, ps, refusal, run, states, wait_until

# In a container, memory without a process may be another container's.
sees_everyone = pytest.mark.skipif(
    os.stat("/proc/self/ns/pid").st_ino != 0xEFFFFFFC, reason="needs the host's process ids"
)


def attempts(jobs):
    return [job["attempts"] for job in jobs]


def waits_for(words):
    wait_until(lambda: any(words in each["waiting"] for each in ps()))


@pytest.fixture
def _mps(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))


@pytest.mark.parametrize(("traits", "held"), [("E", 0.01), ("EC", 0.01), ("EN", 0.3)])
def test_an_exclusive_card_is_waited_for_however_little_its_holder_takes(gpus, start, traits, held):
    gpus.install(Card(16, traits))
    gpus.occupy(0, held)
    owner = start("run", "--dir=d", numbers(2), "--", "gpu_job", 1, 0, 0, "{i}")
    waits_for("another program has GPU 0, which takes one process")
    gpus.vacate()
    assert owner.wait() == 0
    assert attempts(ps("d")) == [1, 1]


def test_a_desktop_does_not_hold_an_exclusive_card(gpus):
    gpus.install(Card(16, "ED"))
    gpus.occupy(0, 0.5)
    assert run("--", "true")[0]["gpus"] == [0]


def test_a_job_that_is_beaten_to_an_exclusive_card_runs_again(gpus, start):
    gpus.install(Card(16, "E"))
    line = "touch began; until test -e go; do sleep 0.02; done; gpu_job 1 0"
    owner = start("run", "--dir=d", "--", "sh", "-c", line)
    wait_until(Path("began").exists)
    gpus.occupy(0, 0.5)
    Path("go").touch()
    waits_for("which takes one process")
    gpus.vacate()
    assert owner.wait() == 0
    assert attempts(ps("d")) == [2]


def test_a_job_that_locks_itself_out_fails(gpus):
    gpus.install(Card(16, "E"))
    line = "gpu_job 1 600 & until ls $FAKE_GPUS/memory/0.$!.*; do sleep 0.02; done; "
    line += "gpu_job 1 0; s=$?; kill $!; wait; exit $s"
    (job,) = run("--", "sh", "-c", line, status=1)
    assert job["attempts"] == 3
    assert "busy or unavailable" in logs([job])[0]


@pytest.mark.usefixtures("_mps")
def test_under_mps_an_exclusive_card_is_shared(gpus):
    gpus.install(Card(16, "EM"))
    gpus.occupy(0, 6)
    assert "is shared through MPS" in command("devices").stdout
    gpus.meet(3)
    jobs = run(numbers(6), "--gpu-memory=3GB", "--", "gpu_job", 3, 0.5, 0, "{i}")
    assert (attempts(jobs), gpus.most_at_once()) == ([1] * 6, {0: 3})


@pytest.mark.usefixtures("_mps")
def test_jobs_take_turns_where_the_mps_daemon_is_gone(gpus):
    gpus.install(Card(16, "E"))
    gpus.meet(3)  # one holds the card until the other two have been refused
    line = "gpu_job 1 0.1 0 {i} || ! printf . >> $FAKE_GPUS/arrivals"
    jobs = run(numbers(4), "--jobs-per-gpu=3", "--", "sh", "-c", line)
    assert (sorted(attempts(jobs)), gpus.most_at_once()) == ([1, 1, 2, 2], {0: 1})


@pytest.mark.usefixtures("_mps")
def test_a_fault_that_mps_passes_on_fails_only_its_culprit(gpus):
    gpus.install(Card(16, "M"))
    fault = "echo CUDA error: an illegal memory access was encountered; false"
    lines = f"{fault}\ntest -e again && exit; touch again; {fault}"
    jobs = run("--jobs-per-gpu=2", "-", input=lines, status=1)
    assert (states(jobs), attempts(jobs)) == (["failed", "done"], [2, 2])


@pytest.mark.parametrize("traits", ["KG", pytest.param("K", marks=sees_everyone)])
@pytest.mark.slow
def test_memory_that_stays_counted_holds_up_no_job(gpus, traits):
    gpus.install(Card(64, traits))
    jobs = run("--grid=gb=40,10,11", "--gpu-memory=40GB", "--", "gpu_job", "{gb}", 0)
    assert attempts(jobs) == [1] * 3


def test_a_living_program_still_counts_on_such_a_card(gpus, start):
    gpus.install(Card(16, "KG"))
    gpus.occupy(0, 12)
    owner = start("run", "--gpu-memory=8GB", "--", "gpu_job", 8, 0)
    waits_for("other programs use 12.0 GB")
    gpus.vacate()
    assert owner.wait() == 0


def test_a_raised_reservation_shrinks_to_what_the_idle_card_has(gpus, start):
    gpus.install(Card(10))
    first = "gpu_job 4.4 600 & until test -e go; do sleep 0.02; done; kill $!; wait"
    second = "until ls $FAKE_GPUS/memory/0.*; do sleep 0.02; done; gpu_job 6 0"
    Path("list").write_text(f"{first}\n{second}\n")
    owner = start("run", "--dir=d", "--gpu-memory=4.5GB", "--file=list")
    assert any("next it gets 9.0 GB" in line for line in owner.stderr)
    gpus.occupy(0, 1.5)
    Path("go").touch()
    assert owner.wait() == 0
    assert attempts(ps("d")) == [1, 2]


def test_a_measured_reservation_shrinks_too(gpus, start):
    gpus.install(Card(10))
    gpus.hold_until_read()
    pause = "touch measured; until test -e go; do sleep 0.02; done"
    Path("list").write_text(f"gpu_job 4 0\n{pause}\ngpu_job 4 0\n")
    owner = start("run", "--gpu-memory=auto", "--max-jobs=1", "--file=list")
    wait_until(Path("measured").exists)
    gpus.occupy(0, 5.5)
    Path("go").touch()
    assert "each gets 4.8 GB" in owner.communicate()[1]
    assert owner.returncode == 0


ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "2"}
SHOW = ("--", "printenv", "CUDA_VISIBLE_DEVICES")


def test_an_allocation_without_gpus_shows_its_jobs_none(gpus):
    gpus.install(Card(), Card())
    inside = {"env": os.environ | ALLOCATION}
    result = command("run", "--json", *SHOW, **inside)
    assert logs(json.loads(result.stdout)) == ["\n"]
    assert "Slurm gave this allocation no GPU" in result.stderr
    assert "0 GPUs are visible" in refusal("run", "--gpus=1", *SHOW, **inside)


@pytest.mark.parametrize(
    ("variables", "seen"),
    [(ALLOCATION | {"CUDA_VISIBLE_DEVICES": "1"}, "1\n"), ({"SLURM_JOB_ID": "7"}, "0\n")],
    ids=["given a card", "salloc's shell"],
)
def test_other_shells_under_slurm_keep_their_gpus(gpus, variables, seen):
    gpus.install(Card(), Card())
    assert logs(run(*SHOW, env=os.environ | variables)) == [seen]
