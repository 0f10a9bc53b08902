"""A job that is paused comes back to where it was, or fails, whatever the shape of its loop."""

import contextlib
import itertools
import os
import textwrap
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import RLock

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from tqdm import tqdm

import covey
from covey._jobs.job import Job
from covey._jobs.process import frames, pauses, state_files
from covey._jobs.process.population import PolicyStop

POLICY = covey.PBT({"x": covey.uniform(0, 1)}, metric="score", mode="max", synchronous=True)

# Each trains passes 0 to 5, if it is never paused.
RIGHT = [
    "for e in range(job.resume(state), 6):\n train(e)\n report()",
    "for e in tqdm(np.arange(job.resume(state) + 1, 7), disable=True):\n train(e - 1)\n report()",
    "for e in range(2 * job.resume(state), 6):\n train(e)\n if e % 2: report()",
    "for _ in range(6 - job.resume(state)):\n train()\n report()",
    "start = job.resume(state)\nfor i in range(6 - start):\n train(start + i)\n report()",
    "start = job.resume(state)\nfor i, e in enumerate([*range(6)][start:]):\n train(e)\n report()",
    "start = job.resume(state)\nfor e in range(6):\n if e < start:\n  continue\n"
    " train(e)\n report()",
    "e = job.resume(state)\nwhile e < 6:\n train(e)\n report()\n e += 1",
    "e = 2 * job.resume(state)\nwhile True:\n train(e)\n e += 1\n if e % 2 == 0: report()\n"
    " if e == 6: break",
    "start = job.resume(state)\ne = 2 * start\nfor _ in range(start, 3):\n for i in range(2):\n"
    "  train(e)\n  e += 1\n report()",
    "def fit(e):\n while e < 6:\n  train(e)\n  e += 1\n  report()\nfit(job.resume(state))",
    "def run(e):\n n = e + 1\n train(e)\n report()\n return n\n"
    "for e in range(job.resume(state), 6):\n run(e)",
    "own.e = job.resume(state)\nwhile own.e < 6:\n train(own.e)\n own.e += 1\n report()",
    "own.first, start = 0, job.resume(state)\nfor _ in 'ab':\n pass\nown.first = start\n"
    "for e in range(own.first, 6):\n train(e)\n report()",
    # These have numbers that change, and that no later pass depends on.
    "for i in range(9): total = i\nfor e in range(job.resume(state), 6):\n total = 0\n"
    " for i in range(e + 1): total += i\n train(e)\n report()\n total / (i + 1)",
    "own.e = 0\nfor e in range(job.resume(state), 6):\n own.e = 0\n"
    " train(e)\n own.e += 7\n report()",
    "start = job.resume(state)\nsize = int(99 * config['x'])\nfor e in range(start, 6):\n"
    " train(e + 0 * size)\n if report(): size = int(99 * config['x'])",
]
WRONG = [
    "for e in range(job.resume(state), 6):\n train(e)\n if e % 2: report()",
    "e = job.resume(state)\nwhile e < 6:\n train(e)\n e += 1\n if e % 2 == 0: report()",
    "e = job.resume(state)\nwhile True:\n train(e)\n if e % 2: report()\n e += 1\n if e > 5: break",
    "e = job.resume(state)\nfor _ in itertools.repeat(None):\n train(e)\n e += 1\n"
    " if e % 2 == 0: report()\n if e > 5: break",
    "for e, _ in enumerate(range(6), job.resume(state)):\n train(e)\n if e % 2: report()",
    "for e in itertools.islice(range(6), job.resume(state), None):\n train(e)\n if e % 2: report()",
    "start = job.resume(state)\nfor i in range(6 - start):\n train()\n if i % 2: report()",
    "for e in range(job.resume(state), 3):\n for half in range(2):\n  train()\n  report()",
    "def fit(e):\n while e < 6:\n  train(e)\n  e += 1\n  if e % 2 == 0: report()\n"
    "fit(job.resume(state))",
    "def begin(): own.e = job.resume(state)\nbegin()\nwhile own.e < 6:\n train(own.e)\n"
    " own.e += 1\n if own.e % 2 == 0: report()",
    "at = {'e': job.resume(state)}\nwhile at['e'] < 6:\n train()\n at['e'] += 1\n"
    " if at['e'] % 2 == 0: report()",
    "def run():\n nonlocal e\n train(e)\n e += 1\n if e % 2 == 0: report()\n return e < 6\n"
    "e = job.resume(state)\nwhile run():\n pass",
    "global G\nG = job.resume(state)\nwhile G < 6:\n train(G)\n G += 1\n if G % 2 == 0: report()",
    "start = job.resume(state)\nstr(start)\nfor e in range(6):\n train(e)\n report()",
    "own.e = 0\njob.resume(state)\nwhile own.e < 6:\n train(own.e)\n own.e += 1\n report()",
    "own.e = 0\nn = job.resume(state)\nwhile own.e < 6:\n train(n)\n own.e += 1\n"
    " n += 1\n report()",
    "e = 0\nfor _ in range(job.resume(state), 6):\n train(e)\n e += 1\n report()",
    "job.resume(state)\nbar = tqdm(range(6), disable=True)\nfor _ in bar:\n train()\n report()",
    "job.resume(state)\ne = 0\nwhile e < 6:\n train(e)\n e = min(e + 1, 6)\n report()",
]


def run_loop(config, job):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = {"model": model, "optimizer": optimizer, "scheduler": StepLR(optimizer, 1)}

    def train(number="?"):
        if config.get("steps", True):
            optimizer.step()
        with open(job.dir / "passes", "a") as file:
            print(number, file=file)

    def report():
        return job.report({"score": 1, "x": config["x"]}, state=state)

    names = {"itertools": itertools, "np": np, "tqdm": tqdm}
    body = textwrap.indent(config["loop"], " ")
    exec(f"def loop(job, config, state, train, report, own):\n{body}", names)
    names["loop"](job, config, state, train, report, types.SimpleNamespace())


class Supervisor:
    """Pauses one job after `every` reports, and spares the test a process for each turn."""

    def __init__(self, copies, every=1):
        self.copies, self.every, self.notices = copies, every, []
        self.state = self.position = b""
        self.reports = 0
        self.has_reported = False

    def ask(self, verb, *values):
        if verb in ("report", "copied"):
            name = state_files.file_name(values[2 if verb == "report" else 0])
            self.state = bytes(Path("states/0", name))
        if verb == "report":
            self.reports, self.has_reported = self.reports + 1, True
        if verb == "paused":
            self.position = values[1].encode()
        if verb == "notice":
            self.notices += values
        is_due = self.reports % self.every == 0
        verdict = [b"copy", self.state] if self.copies and (self.every == 1 or not is_due) else []
        answers = {
            "layout": values,
            "fetch": [self.state],
            "resume": [self.reports, 0, self.reports],
            "position": [self.position],
            "await": [b"pause"] if self.has_reported and is_due else verdict,
        }
        return answers.get(verb, [])

    def run(self, config):
        with ThreadPoolExecutor() as pool:  # whose stack has none of pytest's frames
            pool.submit(self.take_turns, config).result()

    def take_turns(self, config):
        while self.reports < 9:
            job, self.has_reported = Job(), False
            job._address, job._policy, job.dir = "none", POLICY, Path("jobs/0")
            job._connection = types.SimpleNamespace(pid=os.getpid(), lock=RLock(), ask=self.ask)
            job.dir.mkdir(parents=True, exist_ok=True)
            job.config = config | {"x": 0.5}
            with contextlib.suppress(PolicyStop):
                return job._finish(run_loop(job.config, job))
        raise AssertionError("the job never ends")


@pytest.fixture
def one_process(monkeypatch):
    """As in a job, covey finds only the objects of the present turn."""

    def instances_of(kind):
        state = next(f.f_locals["state"] for f in frames.stack() if f.f_code is run_loop.__code__)
        return [part for part in state.values() if isinstance(part, kind)]

    monkeypatch.setattr(pauses, "instances_of", instances_of)


WAYS = {"plain": (True, False), "no optimizer": (False, False), "copies": (True, True)}


@pytest.mark.usefixtures("one_process")
@pytest.mark.parametrize(("steps", "copies"), WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("loop", RIGHT, ids=range(len(RIGHT)))
def test_a_loop_that_comes_back_trains_each_pass(loop, steps, copies):
    Supervisor(copies).run({"loop": loop, "steps": steps})
    passes = Path("jobs/0/passes").read_text().split()
    if loop.startswith("def fit") and not steps:  # it is paused only at its next score
        passes = list(dict.fromkeys(passes))
    assert passes in (list("012345"), ["?"] * 6)


@pytest.mark.usefixtures("one_process")
@pytest.mark.parametrize(("steps", "copies"), WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("loop", WRONG, ids=range(len(WRONG)))
def test_a_loop_that_comes_back_elsewhere_fails(loop, steps, copies):
    with pytest.raises(ValueError, match=r"job\.resume gives the number of reports"):
        Supervisor(copies).run({"loop": loop, "steps": steps})


@pytest.mark.usefixtures("one_process")
def test_a_copy_may_bring_any_count_of_scheduler_steps():
    loop = (
        "def fit(start):\n for e in range(start, 3):\n  train(e)\n  report()\n"
        "start = job.resume(state)\nstate['scheduler'].last_epoch = start\nfit(start)"
    )
    Supervisor(copies=True).run({"loop": loop})
    assert Path("jobs/0/passes").read_text().split() == list("012")


EPOCHS = "for e in range(job.resume(state), 2):\n train(e)\n report()\n "


@pytest.mark.usefixtures("one_process")
@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (EPOCHS + "state['model'].bias.data += 1", "would lose a change of its state"),
        (
            "def fit(start):\n for e in range(start, 2):\n  train(e)\n  report()\n"
            "  state['scheduler'].step()\nfit(job.resume(state))",
            r"scheduler\.last_epoch at 1, and came back with 0",
        ),
        (
            "e = job.resume(state)\nwhile e < 3:\n" + 2 * " train()\n report()\n" + " e += 1",
            "did not come back to the line",
        ),
    ],
)
def test_a_job_that_would_lose_what_follows_its_report_fails(loop, message):
    with pytest.raises(ValueError, match=message):
        Supervisor(copies=False).run({"loop": loop})


@pytest.mark.usefixtures("one_process")
def test_other_variables_that_start_afresh_are_named():
    before = "import time\nbest, seen, kept, then = 0, [], None, time.time()\n"
    after = "best = max(best, 0.5)\n seen.append(then)\n kept = kept or {}\n then = time.time_ns()"
    (supervisor := Supervisor(copies=False)).run({"loop": before + EPOCHS + after})
    assert sorted(notice.split()[3] for notice in supervisor.notices) == ["best", "kept", "seen"]


PASSES = "for e in range(start, 4):\n train(e)\n report()\n"
BAR = "bar = tqdm(range(start, 4), file=io.StringIO(), mininterval=0)\n"
# Each trains passes 0 to 3, and has the variables that must be named as starting afresh.
ORDINARY = {
    "patience": ("bad = 0\n" + PASSES + " if e == 0: bad = 0\n else:\n  bad += 1", ["bad"]),
    "patience in a line": ("bad = 0\n" + PASSES + " bad = bad + 1 if e else 0", ["bad"]),
    "best count": ("best = 0\n" + PASSES + " best = max(best, e + 9)", ["best"]),
    "best epoch": ("at = start\n" + PASSES + " if e < 2:\n  at = e\nreturn at", ["at"]),
    "long inner loop": (
        "best = 0.0\nfor e in range(start, 4):\n for i in range(2):\n"
        + "  str(i).strip().lower()\n" * 50
        + " train(e)\n report()\n best = max(best, 0.5)",
        ["best"],
    ),
    "own epoch": ("own.e = 0\nfor e in range(start, 4):\n own.e = e\n train(own.e)\n report()", []),
    "epoch in a log": ("log = {'epoch': start}\n" + PASSES + " log['epoch'] = e", []),
    "numbered bar": (BAR + "for i, e in enumerate(bar):\n train(e)\n report()", []),
    "bar's count": (BAR + "for e in bar:\n train(e)\n report()\n bar.set_postfix({'n': e})", []),
    "passes left": ("left = range(4 - start)\nfor i in left:\n train(start + i)\n report()", []),
    "steps by a varied size": (
        "step = start * int(1e6 * config['x'])\n" + PASSES + " step += int(1e6 * config['x'])",
        [],
    ),
}


@pytest.mark.usefixtures("one_process")
@pytest.mark.parametrize(("loop", "named"), ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_loop_goes_on_and_hears_only_of_what_it_loses(loop, named):
    loop = f"import io\nstart = job.resume(state)\n{loop}"
    (supervisor := Supervisor(copies="config" in loop, every=2)).run({"loop": loop})
    assert Path("jobs/0/passes").read_text().split() == list("0123")
    assert [notice.split()[3] for notice in supervisor.notices] == named
