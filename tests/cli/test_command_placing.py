"""Placement on simulated GPUs, through the real loader and the real supervisor."""

import itertools
import json
import os
from pathlib import Path

import pytest

from fake_gpus import GB, Card
from helpers import COVEY, command, logs, numbers, ps, refusal, run, states, wait_until


def gpu_jobs(count, *options, use=1, seconds=0.15, delay=0, **more):
    return run(numbers(count), *options, "--", "gpu_job", use, seconds, delay, "{i}", **more)


def attempts(jobs):
    return [job["attempts"] for job in jobs]


def devices():
    return json.loads(command("devices", "--json").stdout)["gpus"]


def test_each_job_has_a_card_to_itself(gpus):
    gpus.install(Card(), Card(), Card(), Card())
    gpus.meet(4)
    gpu_jobs(12)
    assert gpus.most_at_once() == {0: 1, 1: 1, 2: 1, 3: 1}


@pytest.mark.parametrize(
    ("visible", "cards"),
    [
        ("2,0", [2, 0]),
        ("3, 1", [3, 1]),
        ("GPU-a3c0ffee-0000-1111-2222-333344445555,GPU-a1", [3, 1]),
        ("0,2,-1,1", [0, 2]),
        ("1,9,2", [1]),
        ("1,GPU-a2", [1]),
        ("GPU-a", []),
        ("0,0", []),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("all", []),
    ],
)
def test_it_stays_inside_the_inherited_devices(gpus, monkeypatch, visible, cards):
    gpus.install(Card(), Card(), Card(), Card())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [card["uuid"] for card in devices()] == [gpus.uuid(i) for i in cards]
    if cards:
        gpu_jobs(4)
        assert set(gpus.most_at_once()) == set(cards)
    else:
        assert run("--", "true")[0]["gpus"] == []
        assert "0 GPUs are visible" in refusal("run", "--gpus=1", "--", "true")


@pytest.mark.parametrize(("order", "card"), [("FASTEST_FIRST", 2), ("PCI_BUS_ID", 0)])
def test_an_ordinal_means_what_it_means_to_cuda_on_mixed_cards(gpus, monkeypatch, order, card):
    gpus.install(Card(8), Card(16), Card(80))
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    gpu_jobs(2)
    assert gpus.most_at_once() == {card: 1}


def test_large_jobs_go_to_the_large_card(gpus):
    gpus.install(Card(8), Card(24), Card(8))
    gpus.meet(2)
    assert attempts(gpu_jobs(4, "--gpu-memory=10GB", use=10)) == [1] * 4
    assert gpus.most_at_once() == {1: 2}


@pytest.mark.parametrize(
    ("visible", "cards"), [(None, {1, 2, 3}), ("MIG-a2", {2}), ("MIG-{gpu}/3/0", {3})]
)
def test_mig_instances_are_cards(gpus, monkeypatch, visible, cards):
    gpus.install(Card(40), Card(10, parent=0), Card(10, parent=0), Card(20, parent=0))
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible.format(gpu=gpus.uuid(0)))
    gpu_jobs(4)
    assert gpus.most_at_once() == dict.fromkeys(cards, 1)
    assert "MIG instance" in refusal("run", "--gpus=2", "--", "true")


def test_hidden_and_prohibited_cards_get_no_job(gpus):
    gpus.install(Card(traits="H"), Card(), Card(traits="P"), Card())
    gpu_jobs(4)
    assert gpus.most_at_once() == {1: 1, 3: 1}


def test_without_nvml_cuda_names_the_cards(gpus, monkeypatch):
    gpus.install(Card(8), Card(16), Card(24), nvml_status=9)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    assert [(c["total_memory"], c["free_memory"]) for c in devices()] == [
        (8 * GB, None),
        (24 * GB, None),
    ]
    gpus.meet(4)
    gpu_jobs(6, "--gpu-memory=8GB", use=8, seconds=0.3)
    assert gpus.most_at_once() == {0: 1, 2: 3}


def test_no_gpus_hides_them_all(gpus):
    gpus.install(Card())
    assert "No CUDA GPUs" in logs(gpu_jobs(1, "--gpus=0", status=1))[0]


@pytest.mark.parametrize("traits", ["-", "N", "C"])
def test_memory_is_reserved_at_launch_beside_other_peoples(gpus, traits):
    gpus.install(Card(16, traits), release_seconds=0.1)
    gpus.occupy(0, 6)
    gpus.meet(3)
    assert attempts(gpu_jobs(9, "--gpu-memory=3GB", use=3, delay=0.15)) == [1] * 9
    assert gpus.most_at_once() == {0: 3}


def test_a_job_that_allocates_while_its_card_is_read_hides_no_other_program(gpus, start):
    gpus.install(Card(16))
    gpus.occupy(0, 6)
    first = "touch began; until test -e go; do sleep 0.02; done; gpu_job 6 600"
    Path("list").write_text(f"{first}\nsleep 600\n")
    start("run", "--dir=d", "--gpu-memory=6GB", "--file=list")
    wait_until(Path("began").exists)
    with gpus.between_readings():
        Path("go").touch()
        wait_until(lambda: len(os.listdir(gpus.folder / "memory")) == 2)
    # The request is answered only after the decision that was in progress.
    assert "no job 9" in refusal("cancel", "d", "9")
    assert states(ps("d")) == ["running", "queued"]


def test_jobs_per_gpu(gpus):
    gpus.install(Card(), Card(traits="E"))
    gpus.meet(4)
    gpu_jobs(10, "--jobs-per-gpu=3", seconds=0.3)
    assert gpus.most_at_once() == {0: 3, 1: 1}


@pytest.mark.parametrize("traits", ["-", "N"])
@pytest.mark.slow
def test_a_card_is_reused_when_its_memory_is_back(gpus, traits):
    gpus.install(Card(16, traits), release_seconds=0.4)
    jobs = gpu_jobs(3, use=7, seconds=0) + gpu_jobs(1, use=15, seconds=0)
    assert attempts(jobs) == [1] * 4
    uses = gpus.uses()
    assert all(after[1] - before[2] >= 0.4 for before, after in itertools.pairwise(uses))


def test_an_unknown_reading_is_not_zero(gpus):
    gpus.install(Card(16, "X"))
    assert "unknown" in command("devices").stdout
    gpu_jobs(2, "--gpu-memory=3GB")
    assert gpus.most_at_once() == {0: 1}
    gpus.meet(2)
    gpu_jobs(2, "--jobs-per-gpu=2", seconds=0.3)
    assert gpus.most_at_once() == {0: 2}


def test_unified_memory_is_the_hosts(gpus):
    gpus.install(Card(16, "U"))
    assert devices()[0]["total_memory"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    gpus.meet(3)
    gpu_jobs(3, "--gpu-memory=100MB", use=0.1, seconds=0.3)
    assert gpus.most_at_once() == {0: 3}


def test_a_busy_card_is_avoided(gpus):
    gpus.install(Card(), Card())
    gpus.occupy(0, 5)
    gpu_jobs(3)
    assert gpus.most_at_once() == {1: 1}


def test_a_waiting_job_says_what_it_waits_for(gpus, start):
    gpus.install(Card(16))
    gpus.occupy(0, 14)
    owner = start("run", "--dir=d", "--gpu-memory=3GB", "--", "gpu_job", 3, 0)
    reason = "waits for 3.0 GB on 1 GPU: other programs use 14.0 GB of GPU 0's 16.0 GB"
    owner.stderr.readline()
    assert reason in owner.stderr.readline()
    wait_until(lambda: reason in command("ps", "d").stdout)
    gpus.vacate()
    assert owner.wait() == 0


def test_what_can_never_fit_is_refused_with_the_figures(gpus):
    gpus.install(Card(8), Card(24))
    said = refusal("run", "--gpu-memory=30GB", "--", "true")
    assert (
        "needs 30.0 GB on 1 GPU, but 2 GPUs are visible: GPU 0 has 8.0 GB, GPU 1 has 24.0" in said
    )
    assert "needs 3 GPUs" in refusal("run", "--gpus=3", "--", "true")


@pytest.mark.parametrize("traits", ["-", "N"])
def test_auto_measures_the_first_job_and_packs_the_rest(gpus, traits):
    gpus.install(Card(16, traits))
    gpus.hold_until_read()
    gpus.meet(4, after=1)
    assert attempts(gpu_jobs(9, "--gpu-memory=auto", use=3, seconds=0.3)) == [1] * 9
    first, *rest = gpus.uses()
    assert all(start > first[2] for _, start, _ in rest)
    assert gpus.most_at_once() == {0: 4}


def test_out_of_memory_gets_more_room_and_fails_only_alone_on_the_largest_card(gpus):
    gpus.install(Card(8), Card(16))
    gpus.meet(9)  # the eight small jobs keep their memory until the first job has tried
    crowded = "until ls $FAKE_GPUS/memory/1.*.2000000000.*; do sleep 0.02; done"
    first = f"{crowded}; gpu_job 15 0 || ! printf ......... >> $FAKE_GPUS/arrivals"
    lines = f"{first}\n" + "gpu_job 2 0.4\n" * 8 + "gpu_job 20 0"
    jobs = run("--gpu-memory=3GB", "-", input=lines, status=1)
    assert states(jobs) == ["done"] * 9 + ["failed"]
    assert jobs[0]["attempts"] > 1
    assert "with a GPU to itself; free there: 16.0 GB" in jobs[9]["message"]


@pytest.mark.parametrize(("traits", "faults"), [("L", 0), ("B", 2)])
def test_a_bad_card_cannot_drain_the_queue(gpus, traits, faults):
    gpus.install(Card(traits=traits), Card(), Card(traits=traits))
    Path("faults0").touch()
    # The good card must not empty the queue before the first card has failed often enough.
    line = "gpu_job 1 0 0 {i} || { echo >> faults$CUDA_VISIBLE_DEVICES; exit 1; }; "
    line += f"until test $(wc -l < faults0) -ge {faults}; do sleep 0.02; done"
    said = command("run", numbers(8), "--", "sh", "-c", line).stderr
    assert "GPU 0 is set aside" in said
    assert {card for card, _, _ in gpus.uses()} == {1}


def test_a_card_lost_under_a_job_is_left_for_another(gpus, start):
    gpus.install(Card(), Card())
    first = "test -e lost || { touch began; sleep 600; }; gpu_job 1 0"
    Path("list").write_text(f"{first}\nuntil test -e lost; do sleep 0.02; done; sleep 0.8\n")
    owner = start("run", "--dir=d", "--file=list")
    wait_until(lambda: Path("began").exists() and states(ps("d")) == ["running"] * 2)
    gpus.install(Card(traits="L"), Card())
    Path("lost").touch()
    assert "will run again: GPU 0 was lost" in owner.communicate()[1]
    assert (owner.returncode, gpus.most_at_once()) == (0, {1: 1})


def test_when_every_card_is_lost_the_rest_stay_queued(gpus):
    gpus.install(Card())
    lines = f"sed -i 's/ - / L /' {gpus.folder}/cards\ntrue\ntrue"
    result = command("run", "--dir=d", "-", input=lines, status=1)
    assert "no job can start any more" in result.stderr
    first, *rest = states(ps("d"))
    assert first in ("done", "failed")  # by whether it ends before its card's loss is seen
    assert rest == ["queued", "queued"]


def test_jobs_that_blame_the_card_wrongly_fail_alone_and_idle_no_card(gpus):
    gpus.install(Card(), Card(), Card())
    gpus.meet(2)
    lines = f"until test $(wc -l < {gpus.folder}/uses) = 4; do sleep 0.05; done; gpu_job 1 0\n"
    lines += "CUDA_VISIBLE_DEVICES=7 gpu_job 1 0\n" * 4 + "gpu_job 1 0.1\n" * 4
    assert states(run("-", input=lines, status=1)) == ["done"] + ["failed"] * 4 + ["done"] * 4
    assert [card for card, _, _ in gpus.uses()][-1] == 0
    assert set(gpus.most_at_once()) == {0, 1, 2}


def test_an_error_that_was_caught_is_not_the_cause(gpus):
    gpus.install(Card())
    start = "echo CUDA out of memory; echo 'Traceback (most recent call last):'"
    lines = f"{start}; echo KeyError; false\n{start}; echo ChildFailedError; false"
    assert attempts(run("--jobs-per-gpu=2", "-", input=lines, status=1)) == [1, 2]


def test_jobs_that_end_together_do_not_hide_each_others_memory(gpus):
    gpus.install(Card(16), release_seconds=0.5)
    jobs = run("--grid=gb=3.5,3.5,7,7", "--jobs-per-gpu=2", "--", "gpu_job", "{gb}", 0.1)
    assert attempts(jobs) == [1] * 4


def test_runs_see_each_other_and_a_wide_job_is_not_starved(gpus, start):
    gpus.install(Card(), Card(), Card())
    stream = start("run", "--dir=a", "--quiet", numbers(3000), "--", "gpu_job", 1, 0.07, 0, "{i}")
    wait_until(lambda: (gpus.folder / "uses").exists())
    wait_until(lambda: sum(card["jobs"] for card in devices()) > 0)
    assert [job["gpus"] for job in gpu_jobs(2, "--gpus=3")] == [[0, 1, 2]] * 2
    assert stream.poll() is None
    assert gpus.most_at_once() == {0: 1, 1: 1, 2: 1}


def test_a_dead_runs_reservations_vanish(gpus, start):
    gpus.install(Card())
    holder = start("run", "--dir=a", "--", "sleep", 600)
    wait_until(lambda: states(ps("a")) == ["running"])
    waiter = start("run", "--dir=b", "--", "gpu_job", 1, 0)
    wait_until(lambda: any("another covey run has GPU 0" in each["waiting"] for each in ps()))
    holder.kill()
    assert waiter.wait() == 0
    wait_until(lambda: os.listdir("state") == [])  # the dead run's supervisor may still be leaving


def test_a_run_inside_a_job_divides_that_jobs_card(gpus):
    gpus.install(Card(), Card())
    gpus.occupy(0, 12)
    gpus.meet(2)
    run("--", COVEY, "run", numbers(2), "--jobs-per-gpu=2", "--", "gpu_job", 1, 0.3, 0, "{i}")
    assert gpus.most_at_once() == {1: 2}
    (gpus.folder / "uses").unlink()
    inner = [COVEY, "run", numbers(2), "--gpu-memory=7GB", "--", "gpu_job", 7, 0.2, 0, "{i}"]
    run("--gpu-memory=8GB", "--", *inner)
    assert gpus.most_at_once() == {1: 1}
