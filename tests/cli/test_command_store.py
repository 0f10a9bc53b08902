"""The run folder: resuming, one writer, bad disks and old formats."""

import contextlib
import os
import random
import re
import resource
import shutil
import signal
import sqlite3
import time
from collections import Counter
from pathlib import Path

import pytest

from helpers import children, command, numbers, ps, refusal, run, states, wait_until

FIXTURES = Path(__file__).parents[1] / "fixtures"


def ran():
    return Counter(Path("ran").read_text().split())


def sql(statement):
    with contextlib.closing(sqlite3.connect("d/run.db")) as database:
        return database.execute(statement).fetchall()


def test_jobs_match_by_content():
    def resume(values, status=0):
        line = "echo {v} >> ran; test {v} != bad"
        return run("--dir=d", f"--grid=v={values}", "--", "sh", "-c", line, status=status)

    first = resume("a,b,a,bad", status=1)
    second = resume("c,a,a,a,b,bad", status=1)
    assert ran() == {"a": 3, "b": 1, "c": 1, "bad": 2}
    assert [job["job"] for job in second] == [4, 0, 2, 5, 1, 3]
    assert second[4]["seed"] == first[1]["seed"]
    assert [job["job"] for job in resume("b")] == [1]
    assert states(resume("a,c")) == ["done", "done"]
    assert sum(ran().values()) == 7


def test_another_seed_is_refused_and_changes_nothing():
    before = run("--dir=d", "--seed=1", "--", "true")
    assert "ran with seed 1, not 2" in refusal("run", "--dir=d", "--seed=2", "--", "false")
    assert ps("d") == before


@pytest.mark.slow
def test_it_resumes_after_kills_at_any_moment(start):
    arguments = ["--dir=d", numbers(400), "--max-jobs=2", "--", "sh", "-c", "echo {i} >> ran"]
    moments = random.Random(0)
    Path("ran").touch()
    done = {}
    for kill in range(20):
        owner = start("run", "--quiet", *arguments)
        if kill % 3 == 2:  # on a slow machine the other kills all come before the first job
            enough = min(400, len(done) + 1)
            wait_until(lambda enough=enough: states(ps("d")).count("done") >= enough)
        time.sleep(moments.random() * 0.05)
        for pid in children(owner.pid) if kill % 2 else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        owner.kill()
        owner.wait()
        finished = [job["config"]["i"] for job in ps("d") if job["state"] == "done"]
        counts = ran()
        done = {name: counts[name] for name in finished} | done
    assert done
    assert set(states(run(*arguments))) == {"done"}
    assert len(ran()) == 400
    assert all(ran()[name] == count for name, count in done.items())
    assert sql("PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("echo {i} >> ran; printf x%020000d 0", "run.db"),
        ("echo {i} >> ran; head -c 400000 /dev/zero", "log of job"),
    ],
)
def test_a_full_disk_halts_the_run_and_it_resumes(line, message):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    arguments = [
        "--dir=d",
        numbers(60),
        "--max-jobs=2",
        "--metric=long=x0+",
        "--",
        "sh",
        "-c",
        line,
    ]
    said = command("run", *arguments, status=1, preexec_fn=small_disk).stderr
    assert "cannot write" in said
    assert message in said
    done = [job["config"]["i"] for job in ps("d") if job["state"] == "done"]
    assert len(ran()) < 60
    assert set(states(run(*arguments))) == {"done"}
    assert len(ran()) == 60
    assert all(ran()[name] == 1 for name in done)


def test_a_job_is_announced_as_done_only_once_that_is_recorded():
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    # The metrics alone exceed the limit, however often SQLite empties its log.
    options = ["--dir=d", numbers(60), "--max-jobs=1", "--metric=long=x0+"]
    arguments = [*options, "--", "printf", "x%010000d {i}", "0"]
    said = command("run", *arguments, status=1, preexec_fn=small_disk).stderr
    assert "cannot write" in said
    announced = {int(number) for number in re.findall(r"job (\d+) \S+ done", said)}
    assert announced
    assert announced == {job["job"] for job in ps("d") if job["state"] == "done"}


@pytest.mark.slow
def test_a_checkpoint_that_fails_takes_back_no_recorded_end(start):
    line = "touch began; until test -e go; do sleep 0.02; done; printf x%010000d 0"
    run("--dir=d", "--grid=i=0,1,2,3", "--metric=long=x0+", "--", "printf", "x%060000d {i}", "0")
    owner = start("run", "--dir=d", "--metric=long=x0+", "--", "sh", "-c", line)
    wait_until(Path("began").exists)
    (supervisor,) = children(owner.pid)
    (keeper,) = children(supervisor)
    os.kill(supervisor, signal.SIGSTOP)
    size = os.path.getsize("d/run.db")  # so the log can grow, and the record cannot
    resource.prlimit(supervisor, resource.RLIMIT_FSIZE, (size, size))
    Path("go").touch()
    wait_until(lambda: not children(keeper))
    time.sleep(1)  # for the checkpoint to be due when the supervisor hears of the end
    os.kill(supervisor, signal.SIGCONT)
    said = owner.communicate()[1]
    (state,) = states(ps("d"))
    assert ("1 done" in said) == (state == "done")


@pytest.mark.parametrize("cut", [1, 100, 2000, 4096, 5 * 4096, None])
def test_a_record_that_was_cut_short_is_refused(cut):
    arguments = ["--dir=d", numbers(100), r"--metric=v=(\d+)", "--", "echo", "{i}"]
    run(*arguments)
    os.truncate("d/run.db", os.path.getsize("d/run.db") - cut if cut else 0)
    before = Path("d/run.db").read_bytes()
    for line in (["ps", "d"], ["report", "d", "--csv"], ["logs", "d", "0"], ["run", *arguments]):
        assert re.search("run.db.* (damaged or cut short|malformed)", refusal(*line))
    assert Path("d/run.db").read_bytes() == before


def test_a_reader_on_another_host_leaves_the_writers_log_alone(start):
    Path("list").write_text("true\nsleep 600")
    start("run", "--quiet", "--dir=d", "--max-jobs=1", "--file=list")
    wait_until(lambda: states(ps("d")) == ["done", "running"])
    # As another host sees it: the same files, without the writer's shared memory and locks.
    shutil.copytree("d", "seen")
    Path("seen/run.lock").write_text("1 elsewhere 0\n")
    before = {path: path.read_bytes() for path in Path("seen").glob("run.*")}
    assert states(ps("seen"))[0] == "done"
    assert {path: path.read_bytes() for path in Path("seen").glob("run.*")} == before
    assert not list(Path("tmp").glob("covey-??????"))


def test_a_second_writer_is_refused(start):
    owner = start("run", "--dir=d", "--", "sleep", "600")
    wait_until(lambda: states(ps("d")) == ["running"])
    assert f"in use by another run: process {owner.pid}" in refusal("run", "--dir=d/", "--", "true")
    assert states(ps("d")) == ["running"]


def test_a_folder_of_other_things_is_left_alone():
    Path("d/logs").mkdir(parents=True)
    Path("d/logs/0.log").write_text("mine")
    assert '"logs" would be written over' in refusal("run", "--dir=d", "--", "echo")
    assert os.listdir("d") == ["logs"]
    shutil.rmtree("d/logs")
    sql("CREATE TABLE mine (x)")
    assert "not the record of a covey run" in refusal("run", "--dir=d", "--", "echo")
    Path("d/run.db").write_text("no database, but long enough to look like one" * 9)
    assert "not a database" in refusal("run", "--dir=d", "--", "echo")


def test_nfs_gets_no_write_ahead_log(host):
    assert run("--dir=local", "--", "test", "-e", "local/run.db-wal")
    (host / "nfs").touch()
    assert run("--dir=d", "--", "test", "!", "-e", "d/run.db-wal")
    (host / "nolocks").touch()
    assert "without working locks" in refusal("run", "--dir=d", "--", "true")


def test_a_later_format_is_refused():
    run("--dir=d", "--", "true")
    sql("PRAGMA user_version = 5")
    for arguments in (["ps", "d"], ["run", "--dir=d", "--", "true"]):
        assert "has format 5, and this covey reads up to 4" in refusal(*arguments)


def test_format_1_opens_and_resumes():
    shutil.copytree(FIXTURES / "run-1-commands", "d")
    before = ps("d")
    assert [(job["state"], job["metrics"]) for job in before] == [
        ("done", {"loss": 0.5}),
        ("failed", {"loss": 2}),
    ]
    assert command("logs", "d", "0").stdout == f"loss 0.5 {before[0]['seed']}\n"
    Path("ok").touch()
    line = "echo loss {x} {seed}; test {x} = 0.5 -o -e ok"
    after = run("--dir=d", "--grid=x=0.5,2", r"--metric=loss=loss (\S+)", "--", "sh", "-c", line)
    assert after[0] == before[0]
    assert (after[1]["attempts"], after[1]["seed"]) == (2, before[1]["seed"])


def test_a_run_whose_folder_is_replaced_stops():
    lines = "rm -r d; mkdir -p d/jobs d/logs; touch d/run.lock\ntouch ran"
    said = command("run", "--dir=d", "--max-jobs=1", "-", input=lines, status=1).stderr
    assert "was deleted or moved during the run" in said
    assert not Path("ran").exists()


def test_a_job_that_is_done_keeps_its_values():
    arguments = ["--dir", Path("d").absolute(), "--table=-", "--", "echo", "{name}"]
    run(*arguments, input="name,lr\na,1")
    run(*arguments, input="name,lr\na,2")
    assert ps("d")[0]["config"] == {"name": "a", "lr": "1"}


def test_a_reader_on_nfs_delays_the_record_and_not_the_jobs(host, start):
    (host / "nfs").touch()
    Path("list").write_text("until test -e go; do sleep 0.05; done\ntouch ran")
    owner = start("run", "--quiet", "--dir=d", "--max-jobs=1", "--file=list")
    wait_until(lambda: "running" in states(ps("d")))
    with contextlib.closing(sqlite3.connect("d/run.db")) as reader:
        rows = reader.execute("SELECT * FROM jobs")
        Path("go").touch()
        assert "nothing is saved until it lets go" in owner.stderr.readline()
        wait_until(Path("ran").exists)
        rows.close()
    assert owner.wait() == 0
    assert states(ps("d")) == ["done", "done"]
