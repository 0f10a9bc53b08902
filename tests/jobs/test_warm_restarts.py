"""A warm job may start again, cold, but never has an effect twice."""

import concurrent.futures
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

import covey
from covey._base import libwatch
from covey._jobs.warm.restart import Restart
from warm_packages import ONLY_ONCE, in_turn, take


def test_after_a_jobs_first_effect_only_packages_without_compiled_code_are_warm(install):
    install(early=ONLY_ONCE, plain="", late=ONLY_ONCE + "VALUE = os.environ.get('STYLE')")

    def work(index):
        is_warm = take("early")[0]
        with open("work", "a") as file:
            file.write(str(index))
        if index:
            os.environ["STYLE"] = "dark"
        return is_warm, take("plain")[0], take("late")

    found = in_turn(work, dir="d")
    assert found == [(False, False, (False, None)), *[(True, True, (False, "dark"))] * 2]
    assert Path("work").read_text() == "012"
    assert not list(Path("d/logs").iterdir())  # no job has started again


def make_effects():
    def append():
        with open("effects", "a") as file:
            file.write("x")

    def in_thread():
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(append).result()

    def in_c():
        libc = ctypes.CDLL(None)
        libc.write(libc.open(b"effects", os.O_WRONLY | os.O_APPEND), b"x", 1)

    def send():
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as endpoint:
            endpoint.sendto(b"x", "socket")

    def serve():
        with socket.socket(socket.AF_UNIX) as endpoint:
            endpoint.bind("new")
            endpoint.listen()

    # The last four raise if they are done twice.
    return {
        "thread": in_thread,
        "c": in_c,
        "program": lambda: subprocess.run(["sh", "-c", "printf x >> effects"], check=True),
        "fork": lambda: os.wait() if os.fork() else os._exit(append() or 0),
        "socket": send,
        "report": lambda: covey.job().report({"x": 1}),
        "bind": serve,
        "mknod": lambda: os.mknod("new"),
        "mkdir": lambda: os.mkdir("new"),
        "rename": lambda: os.rename("old", "new"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("what", make_effects())
def test_a_job_that_needs_a_cold_start_has_no_effect_twice(install, what):
    install(reads=ONLY_ONCE + "VALUE = os.environ.get('STYLE')")
    effect = make_effects()[what]
    Path("effects").touch(), Path("old").touch()

    def work(index):
        if index == 2:
            effect()
            print("after")
            os.environ["STYLE"] = "dark"
        return take("reads")

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("socket")
        assert in_turn(work, dir="d") == [(False, None), (True, None), (False, "dark")]
    assert Path("d/logs/2.log").read_text().count("after\n") == 1
    assert Path("effects").read_text() == "x" * (what in ("thread", "c", "program", "fork"))


def test_a_job_that_does_without_a_compiled_package_starts_again_only_once(install, caplog):
    install(common=ONLY_ONCE, one=ONLY_ONCE, other=ONLY_ONCE)

    def work(name):
        found = take("common")[0], take(name)[0]
        covey.job().report({"x": 1})
        return found

    found = in_turn(work, ["one", "other", "one", "other"], dir="d")
    assert found == [(False, False)] * 2 + [(True, False)] * 2
    assert os.listdir("d/logs") == ["1.log"]
    assert "will run again" not in caplog.text


@pytest.mark.slow
def test_a_job_that_is_being_stopped_saves_its_work_and_does_not_start_again(install, frozen):
    install(compiled=ONLY_ONCE)

    def save(*_):
        Path("saved").write_text(str(signal.getitimer(signal.ITIMER_VIRTUAL)[0] > 0))
        sys.exit(1)

    def work(index):
        if index:
            signal.signal(signal.SIGTERM, save)
            with libwatch.searching():
                frozen.unlink(missing_ok=True)
            while True:
                time.sleep(0.01)
        return take("compiled")

    with pytest.raises(covey.JobsFailed, match="timed out"):
        in_turn(work, range(2), timeout=0.1, dir="d")
    assert Path("saved").read_text() == "True"  # in the attempt that was held
    assert "attempt 2" not in Path("d/logs/1.log").read_text()


def test_no_thread_has_an_effect_while_another_asks_to_start_again(install):
    install(compiled=ONLY_ONCE)

    def work(index):
        if not index:
            return take("compiled")
        # A run that does not answer stands in for a slow one.
        os.environ["COVEY_JOB"] = f"slow-{os.getpid()}-{os.urandom(8).hex()}/1"
        with libwatch.searching():
            run = socket.socket(socket.AF_UNIX)
            run.bind(f"\0covey/{os.environ['COVEY_JOB'][:-2]}")
            run.listen()
        (restart := Restart()).hold(b"", "")
        asks = threading.Thread(target=Path("first").touch)
        goes_on = threading.Thread(target=lambda: (take("compiled"), Path("second").touch()))
        asks.start()
        with run.accept()[0]:
            goes_on.start()
            goes_on.join(0.3)
            found = os.path.exists("first"), os.path.exists("second")
        asks.join(), goes_on.join(), restart.release()
        return found

    assert in_turn(work, range(2))[1] == (False, False)
    assert os.path.exists("first")
    assert os.path.exists("second")


def test_what_changes_nothing_outside_a_job_leaves_it_warm(install):
    install(compiled=ONLY_ONCE)

    def work(_):
        print(tempfile.gettempdir(), Path("site/compiled.py").read_text())
        os.makedirs("site", exist_ok=True)
        Path("absent").unlink(missing_ok=True)
        Path(os.devnull).write_text("x")
        return take("compiled")[0]

    assert in_turn(work) == [False, True, True]


def test_a_job_that_may_have_to_start_again_does_so_before_long_work(install):
    install(compiled=ONLY_ONCE)

    def work(index):
        is_held = bool(signal.getitimer(signal.ITIMER_VIRTUAL)[0])
        if is_held and index == 2:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
            while True:
                pass
        return is_held, take("compiled")[0], signal.getitimer(signal.ITIMER_VIRTUAL)[0]

    assert in_turn(work) == [(False, False, 0), (True, True, 0), (False, False, 0)]
