"""Synchronous PBT: members end each generation together, and take turns where they must."""

import collections
import csv
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

import covey
from fake_gpus import Card
from helpers import command, output_of, ps, script, states, wait_until

SPACE = {"lr": covey.loguniform(1e-3, 1)}


def pbt(**options):
    return covey.PBT(SPACE, metric="score", mode="max", **{"synchronous": True, **options})


def note(*words):
    with open("notes", "a") as file:
        print(*words, file=file)


def notes():
    return collections.Counter(Path("notes").read_text().splitlines())


def counting(config, after=lambda epoch: None, epochs=4):
    """It has no optimizer, and it returns a variable of its loop."""
    job, model = covey.job(), nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    note("start")
    for epoch in range(job.resume({"model": model}), epochs):
        note("train", job.index, epoch)
        model.weight.data += config["lr"]
        job.report({"score": model.weight.item()}, step=epoch, state={"model": model})
        job.report({"after": epoch})
        if after(epoch):
            break
    return epoch


def rising(count):
    return [{"lr": 0.05 * (1 + index)} for index in range(count)]


@pytest.mark.slow
def test_asynchronous_members_that_do_not_fit_hardly_copy_and_the_user_is_told(caplog):
    def train(_):
        job = covey.job()
        # In pairs, as two slots run them, but in a known order.
        wait_until(lambda: all(row.status == "done" for row in job.board[: job.index // 2 * 2]))
        for _ in range(6):  # a copy changes no score, so the order within a pair decides no rank
            job.report({"score": job.index}, state={})

    space = {"x": covey.choice([1])}
    policy = covey.PBT(space, metric="score", mode="max")
    results = covey.map(train, [{"x": 1}] * 8, policy=policy, max_jobs=2)
    assert {copy.member for copy in results.lineage} <= {0, 1}
    assert "room for only 2 of its 8 members" in caplog.text


@pytest.mark.slow
def test_eight_members_on_two_slots_make_every_copy(caplog):
    def train(config):
        return counting(config, epochs=6)

    results = covey.map(train, rising(8), policy=pbt(), max_jobs=2, seed=0, dir="d")
    copies = collections.Counter(copy.step for copy in results.lineage)
    assert [copies[step] for step in range(1, 6)] == [2] * 5
    for copy in results.lineage:
        order = sorted(range(8), key=lambda i: -results.reports[i][2 * copy.step - 2]["score"])
        assert copy.donor in order[:2]
        assert copy.member in order[-2:]
        assert copy.donor_step == copy.step
    assert results == [5] * 8
    trained = notes()
    assert trained.pop("start") == 8 + 5 * 6
    assert trained == {f"train {index} {epoch}": 1 for index in range(8) for epoch in range(6)}
    assert all([report["after"] for report in own[1::2]] == [*range(6)] for own in results.reports)
    assert [job["attempts"] for job in ps("d")] == [1] * 8
    assert not caplog.text
    assert not Path("d/states").exists()

    command("report", "d", "--json=r.json", "--csv=r.csv")
    members = json.loads(Path("r.json").read_text())["members"]
    assert sum(own.get("paused", 0) for member in members for own in member["attempts"]) == 5 * 6
    rows = csv.DictReader(Path("r.csv").read_text().splitlines())
    seconds = {int(row["job"]): float(row["seconds"]) for row in rows}
    for member in members:
        total = sum(own["ended"] - own["started"] for own in member["attempts"])
        assert seconds[member["job"]] == pytest.approx(total, abs=0.01)


def noisy(config):
    job = covey.job()
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    state = {"model": model, "optimizer": optimizer, "scheduler": StepLR(optimizer, 1, 0.9)}
    generator = torch.Generator().manual_seed(job.seed)

    def begin():  # as a trainer's callback does, away from the loop
        return job.resume(state)

    note("start")
    epoch = begin() if job.index % 2 else job.resume(state)
    while epoch < 7:
        optimizer.zero_grad()
        loss = (model(torch.randn(8, 3, generator=generator)) - random.random()).square().mean()
        loss.backward()
        optimizer.step()
        state["scheduler"].step()
        job.report({"score": -loss}, state=state)
        epoch += 1
    return model[0].weight.tolist(), config


@pytest.mark.slow
def test_taking_turns_changes_nothing_and_members_that_fit_never_restart():
    together = covey.map(noisy, rising(4), policy=pbt(every=2), max_jobs=4, seed=0)
    assert notes() == {"start": 4}
    in_turns = covey.map(noisy, rising(4), policy=pbt(every=2), max_jobs=1, seed=0)
    assert notes() == {"start": 4 + 4 + 3 * 3}
    assert (in_turns, in_turns.reports) == (together, together.reports)
    assert in_turns.lineage == together.lineage
    assert [copy.step for copy in in_turns.lineage] == [2, 4, 6]


@pytest.mark.slow
@pytest.mark.parametrize(("jobs_per_gpu", "starts"), [(1, 4 + 2), (2, 4)])
def test_members_take_turns_on_gpus_only_if_they_must(jobs_per_gpu, starts, gpus):
    gpus.install(Card(), Card())
    results = covey.map(
        lambda config: counting(config, epochs=2),
        rising(4),
        policy=pbt(),
        jobs_per_gpu=jobs_per_gpu,
    )
    assert (results, notes()["start"]) == ([1] * 4, starts)


def test_a_tie_does_not_depend_on_who_came_first():
    def train(_):
        for _ in range(covey.job().resume({}), 3):
            covey.job().report({"score": 1}, state={})

    space = {"x": covey.choice([1])}
    policy = covey.PBT(space, metric="score", mode="max", synchronous=True)
    results = covey.map(train, [{"x": 1}] * 3, policy=policy, max_jobs=1)
    assert [(c.step, c.member, c.donor) for c in results.lineage][:2] == [(1, 2, 0), (2, 2, 0)]


@pytest.mark.slow
def test_members_that_fail_finish_or_are_cancelled_hold_nobody_up():
    def after(epoch):
        index = covey.job().index
        if (index, epoch) == (5, 0):
            command("cancel", "d", 2)  # which is paused
        if (index, epoch) == (3, 1) and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        assert index != 0
        return index == 1

    options = {"max_jobs": 1, "retries": 1, "errors": "return", "dir": "d"}
    results = covey.map(lambda c: counting(c, after), rising(6), policy=pbt(), **options)
    assert states(ps("d")) == ["failed", "done", "cancelled", "done", "done", "done"]
    assert [results[1], *results[3:]] == [0, 3, 3, 3]
    assert [job["attempts"] for job in ps("d")] == [2, 1, 1, 2, 1, 1]
    assert 3 in {copy.step for copy in results.lineage}


@pytest.mark.slow
def test_waiting_for_a_member_that_hangs_does_not_count_against_the_timeout():
    def train(config):
        time.sleep(600 * (covey.job().index == 1))
        return covey.job().report({"score": 1}, state={"model": nn.ReLU()})

    # The first member's own work counts too, so on a busy machine it needs a longer limit.
    for timeout in (2, 15, 120):
        options = {"max_jobs": 2, "timeout": timeout, "errors": "return"}
        results = covey.map(train, rising(2), policy=pbt(), **options)
        if results[0] is False:
            break
    assert results[0] is False
    assert "timed out" in results[1].message


def test_a_job_that_swallows_its_pause_has_not_finished():
    def train(config):
        try:
            return counting(config, epochs=2)
        except BaseException:
            return "half done"

    assert covey.map(train, rising(2), policy=pbt(), max_jobs=1) == [1, 1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("no resume", "has not called job.resume"),
        ("ignores resume", "paused with epoch at 1, and came back with 0"),
        ("no state", "has no state="),
        ("optimizer", "would lose its optimizer, a SGD"),
        ("scheduler", "would lose its scheduler, a StepLR"),
        ("model", "would lose weights that its SGD trains"),
        ("rare state", "paused with epoch at 2, and came back with 1"),
        ("late scheduler", "would lose a step of its scheduler"),
    ],
)
def test_a_job_that_cannot_be_paused_says_why(mistake, message):
    def train(config):
        job, model = covey.job(), nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = StepLR(optimizer, 1)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        state.pop(mistake, None)
        first = 0
        if mistake == "ignores resume":
            job.resume(state)
        elif mistake != "no resume":
            first = job.resume(state)
        for epoch in range(first, 3):
            model(torch.ones(1)).backward()
            optimizer.step()
            if mistake != "late scheduler":
                scheduler.step()
            if (mistake, epoch) == ("rare state", 0):
                continue
            job.report({"score": config["x"]}, state=None if mistake == "no state" else state)
            if mistake == "late scheduler":
                scheduler.step()

    policy = covey.PBT({"x": covey.uniform(0, 1)}, metric="score", mode="max", synchronous=True)
    results = covey.map(train, [{"x": 1}, {"x": 0}], policy=policy, max_jobs=1, errors="return")
    assert message in results[0].message


def test_a_job_that_comes_back_at_another_pass_fails_also_in_a_later_call():
    def train(config):
        job, model = covey.job(), nn.Linear(1, 1)
        step = job.resume({"model": model}) * (1 + job.index)
        while step < 4:
            step += 1
            if step % 2 == 0:
                job.report({"score": config["x"]}, state={"model": model})

    policy = covey.PBT({"x": covey.uniform(0, 1)}, metric="score", mode="max", synchronous=True)
    for _ in range(2):
        options = {"policy": policy, "max_jobs": 1, "errors": "return", "dir": "d"}
        results = covey.map(train, [{"x": 1}, {"x": 0}], **options)
        assert "paused with step at 2, and came back with 1" in results[0].message
        assert (results[1], len(results.reports[0])) == (None, 1)


KILLED = """
import os, signal, sys, covey, torch
os.environ["OWNER"] = str(os.getpid())

def train(config):
    job, model = covey.job(), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    for epoch in range(job.resume({"model": model}), 5):
        if (job.index, epoch) == (2, 2) and os.path.exists("kill"):
            os.unlink("kill")
            os.kill(int(os.environ["OWNER"]), signal.SIGKILL)
            signal.pause()
        model.weight.data += config["x"]
        job.report({"score": model.weight.item()}, state={"model": model})

space = {"x": covey.uniform(0, 9)}
policy = covey.PBT(space, metric="score", mode="max", fraction=0.5, synchronous=True)
for folder in sys.argv[1:]:
    items = covey.grid(x=[1.0, 4.0, 3.0, 2.0])
    results = covey.map(train, items, policy=policy, max_jobs=1, dir=folder, seed=0)
    copies = sorted((copy for copy in results.lineage if copy.step < 5), key=repr)
    print(len(copies), copies, results.reports)
"""


@pytest.mark.slow
def test_a_killed_run_ends_as_one_that_was_not():
    line = script(KILLED)
    Path("kill").touch()
    assert subprocess.run([*line, "d"]).returncode == -signal.SIGKILL
    wait_until(lambda: "running" not in states(ps("d")))
    resumed, whole = output_of([*line, "d", "whole"]).splitlines()
    assert resumed == whole
    assert whole.startswith("8 ")
