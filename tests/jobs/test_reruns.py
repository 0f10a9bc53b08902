"""Jobs that run their caller's script again, as some libraries do for their other ranks."""

import json
import subprocess
import sys

import pytest

import covey
from helpers import output_of, script

SCRIPT = """
import json, os, signal, subprocess, sys
import covey

def rerun(way):
    if way == "for other work":
        return subprocess.check_output([sys.executable, __file__, "inner"], text=True)
    if way == "nested":
        return covey.map(rerun, [None])
    if way == "as a rank":
        subprocess.Popen([sys.executable, *sys.argv, "--local-rank=1"])
        signal.pause()

if sys.argv[1:] == ["inner"]:
    print(covey.Executor().submit(abs, -1).result())
else:
    ways = ["as a rank", "for other work", "nested"]
    results = covey.map(rerun, ways, dir="run", errors="return")
    print(json.dumps([getattr(each, "message", each) for each in results]))
"""


@pytest.mark.slow
def test_the_script_may_do_other_work_but_not_start_the_same_jobs():
    as_rank, *others = json.loads(output_of(script(SCRIPT)))
    assert "may not run its caller's script again" in as_rank
    assert others == ["1\n", [None]]


def test_the_main_module_is_not_started():
    def start(_):
        subprocess.Popen([sys.executable, "-m", sys.modules["__main__"].__spec__.name, "--version"])

    (failure,) = covey.map(start, [0], errors="return")
    assert "may not run its caller's script again" in failure.message
