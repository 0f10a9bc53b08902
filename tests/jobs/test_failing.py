"""Python jobs that fail, and owners that are stopped."""

import copy
import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import covey
from helpers import (
    COVEY,
    children,
    descendants,
    is_alive,
    named_memory,
    ps,
    script,
    states,
    wait_until,
)


@pytest.mark.slow
def test_each_kind_of_failure_is_that_jobs_alone(frozen):
    class Stubborn(Exception):
        def __init__(self):
            super().__init__("with a lock")
            self.lock = threading.Lock()

    def throw():
        raise Stubborn

    def hang():
        wait_until(lambda: sum(row.status in ("done", "failed") for row in covey.job().board) == 7)
        frozen.unlink()
        threading.Event().wait()

    def work(action):
        print("last words")
        return action()

    actions = [
        lambda: 1 / 0,
        throw,
        lambda: ctypes.string_at(0),
        lambda: os.kill(os.getpid(), signal.SIGKILL),
        lambda: os._exit(0),
        lambda: sys.exit(0),
        hang,
        lambda: "fine",
    ]
    with pytest.raises(covey.JobsFailed) as caught:
        covey.map(work, actions, timeout=0.5, max_jobs=4)
    error = caught.value
    assert "7 of 8 jobs failed" in str(error)
    assert error.results == [*error.failures, "fine"]
    assert [failure.message.removeprefix("test_failing.") for failure in error.failures] == [
        "ZeroDivisionError: division by zero",
        "Stubborn: with a lock",
        "killed by signal 11 (SIGSEGV)",
        "killed by signal 9 (SIGKILL)",
        "exited with status 0 and no result",
        "exited with no result, by sys.exit(0)",
        "timed out after 0.5s",
    ]
    assert all(failure.log.startswith("last words\n") for failure in error.failures)
    assert "lambda: 1 / 0" in error.failures[0].traceback
    assert all("in work" in error.failures[i].log for i in (2, 6))
    assert "last words\nTraceback" in str(error)
    assert Path(str(error).split("\n")[0].rpartition(" ")[2], "0.log").exists()
    assert copy.copy(error).failures == error.failures


def test_failures_can_be_returned_and_retried(caplog):
    def flaky(needed):
        with open(f"tries{needed}", "a") as tries:
            count = tries.tell() + tries.write("x")
        covey.job().report({"try": count})
        return [count][needed > count]

    results = covey.map(flaky, [2, 3], retries=1, errors="return")
    assert results[0] == 2
    assert isinstance(results[1], covey.Failure)
    assert results.reports == [[{"try": 2}]] * 2
    assert "job 0 will run again: IndexError" in caplog.text


@pytest.mark.slow
def test_a_failed_job_does_not_wait_for_its_threads():
    def work(_):
        threading.Thread(target=time.sleep, args=(600,)).start()
        raise ValueError("early")

    assert covey.map(work, [0], errors="return")[0].message == "ValueError: early"


def test_a_result_that_cannot_be_written_halts_the_run_and_it_resumes():
    def work(i):
        if i == 1 and not Path("room").exists():
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with open(f"ran{i}", "a") as file:
            file.write("x")
        return bytes(5000)

    with pytest.raises(RuntimeError, match=r"cannot write the result .* File too large") as caught:
        covey.map(work, range(3), dir="d", max_jobs=1, errors="return")
    assert caught.value.results[0] == bytes(5000)
    Path("room").touch()
    assert covey.map(work, range(3), dir="d") == [bytes(5000)] * 3
    assert [Path(f"ran{i}").read_text() for i in range(3)] == ["x", "xx", "x"]


OWNER = """
import os, signal, subprocess, sys, time, torch, covey
from pathlib import Path

data = covey.share(torch.ones(100_000))

def work(i):
    with open("ran", "a") as ran:
        ran.write(str(i))
    if i == 1 and not Path("detached").exists():
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        Path("detached").write_text(str(child.pid))
        time.sleep(600)
    return i + int(data[0])

try:
    if sys.argv[1] == "executor":
        executor = covey.Executor(max_jobs=1)
        futures = [executor.submit(work, i) for i in range(3)]
        futures[-1].result()
    else:
        print(covey.map(work, range(3), max_jobs=1, dir=sys.argv[1] or None))
except KeyboardInterrupt as stop:
    print(futures[0].result() if sys.argv[1] == "executor" else stop.results[0])
    sys.exit(130)
"""


def start_owner(start, mode):
    owner = start(mode, program=script(OWNER))
    wait_until(lambda: Path("detached").exists() and Path("detached").read_text())
    everyone = descendants(owner.pid)
    assert int(Path("detached").read_text()) in everyone
    return owner, everyone


@pytest.mark.parametrize("mode", ["d", "executor"])
@pytest.mark.slow
def test_ctrl_c_ends_everything_and_keeps_what_is_done(start, mode):
    owner, everyone = start_owner(start, mode)
    owner.send_signal(signal.SIGINT)
    assert owner.communicate()[0] == "1\n"
    assert owner.returncode == 130
    wait_until(lambda: not any(map(is_alive, everyone)))
    assert Path("ran").read_text() == "01"


@pytest.mark.parametrize("folder", ["d", ""])
@pytest.mark.slow
def test_a_killed_owner_leaves_nothing_and_resumes(start, folder):
    owner, everyone = start_owner(start, folder)
    shared = set().union(*map(named_memory, [owner.pid, *everyone]))
    owner.kill()
    wait_until(lambda: not any(map(is_alive, everyone)))
    assert shared.isdisjoint(os.listdir("/dev/shm"))
    assert list(Path("tmp").glob("covey*")) == os.listdir("state") == []
    if folder:
        assert states(ps("d")) == ["done", "interrupted", "queued"]
        assert start("d", program=script(OWNER)).communicate()[0] == "[1, 2, 3]\n"
        assert Path("ran").read_text() == "0112"


# A thread that ends at once starts the run. Then a child keeps all of the owner's sockets open.
FORKING_OWNER = """
import ctypes, os, time, covey
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

def begin():
    executor = covey.Executor(max_jobs=1)
    executor.submit(abs, -1).result()
    return executor

def work():
    Path("working").touch()
    time.sleep(600)

with ThreadPoolExecutor() as threads:
    executor = threads.submit(begin).result()
libc = ctypes.PyDLL(None)
if (child := libc.fork()) == 0:
    libc.sleep(600)
    os._exit(0)
print(child, flush=True)
executor.submit(work).result()
"""


@pytest.mark.slow
def test_a_run_ends_with_its_owner_whatever_its_threads_and_children_do(start):
    owner = start(program=script(FORKING_OWNER))
    child = int(owner.stdout.readline())
    try:
        wait_until(lambda: Path("working").exists() or owner.poll() is not None)
        others = set(descendants(owner.pid)) - {child}
        assert len(others) >= 4  # the supervisor, the server, a keeper and the job
        owner.kill()
        wait_until(lambda: not any(map(is_alive, others)))
        assert is_alive(child)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_killed_supervisor_is_an_error_and_not_a_hang():
    owner = os.getpid()

    def work(_):
        Path("job").write_text(str(os.getpid()))
        for pid in children(owner):
            if b"--supervise" in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(pid, signal.SIGKILL)
        time.sleep(600)

    with pytest.raises(RuntimeError, match="supervisor was killed"):
        covey.map(work, [0])
    wait_until(lambda: not is_alive(int(Path("job").read_text())))


@pytest.mark.slow
@pytest.mark.usefixtures("frozen")
def test_a_job_that_returns_after_sigterm_is_done_only_if_it_ignored_that():
    def work(catches):
        heard = []
        signal.signal(signal.SIGTERM, (lambda *_: heard.append(1)) if catches else signal.SIG_IGN)
        subprocess.run([COVEY, "cancel", "d", str(covey.job().index)])
        wait_until(lambda: heard or not catches)
        return "half trained" if heard else "trained"

    caught, ignored = covey.map(work, [True, False], dir="d", errors="return")
    assert (caught.message, ignored) == ("cancelled", "trained")
