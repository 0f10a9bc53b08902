"""Which loops covey knows to count their passes from what `job.resume` gave."""

import itertools
import sys
from types import SimpleNamespace

import pytest

from covey._jobs.process.loops import Loop

COUNTED = [
    "for epoch in range(job.resume(state), last):",
    "for epoch in range(job.resume({'a': state}) + 1, last + 1):",
    "for epoch in tqdm(range(job.resume(state), args.last), desc=f'job {last}'):",
    "for epoch in itertools.count(job.resume(state)):",
    "start = job.resume(state); str(start); for epoch in trange(start, last, desc='a'):",
    "start = job.resume(state); for epoch in range(start, last + 1):",
    "start = job.resume(state); for epoch in tqdm(range(start + 1, last + 1)):",
    "start = job.resume(state); bar = tqdm(range(start, last)); str(bar); for epoch in bar:",
]
OTHERS = [
    "for epoch in range(job.resume(state) * 2, last):",
    "for epoch in range(last - job.resume(state)):",
    "for epoch in range(double(job.resume(state)), last):",
    "start = job.resume(state); for epoch in range(start + last, 99):",
    "start = job.resume(state); for epoch in range(args.start, last):",
    "start = job.resume(state); start *= 2; for epoch in range(start, last):",
    "start = job.resume(state); for epoch in tqdm(range(last), initial=start):",
]


@pytest.mark.parametrize("header", COUNTED + OTHERS)
def test_a_loops_pass_is_known_only_if_it_plainly_starts_at_resume(header):
    loops = []

    def resume(_):
        loops.append(Loop(sys._getframe(1)))
        return 3

    names = {
        "itertools": itertools,
        "tqdm": lambda passes, **_: passes,
        "trange": lambda *ends, **_: range(*ends),
        "double": lambda number: 2 * number,
        "args": SimpleNamespace(start=1, last=9),
        "loops": loops,
    }
    body = "\n ".join([*header.split("; "), " if loops: return loops[0].epoch()"])
    exec(f"def train(job, state, last):\n {body}", names)
    assert names["train"](SimpleNamespace(resume=resume), {}, 9) == (
        3 if header in COUNTED else None
    )
