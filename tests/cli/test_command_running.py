"""Commands as jobs: their surroundings, their failures, and what the command shows."""

import fcntl
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from helpers import (
    children,
    command,
    descendants,
    is_alive,
    logs,
    most_at_once,
    numbers,
    ps,
    refusal,
    run,
    states,
    wait_until,
)

CORES = len(os.sched_getaffinity(0))
DETACHING = "(setsid sh -c 'trap \"\" TERM; echo $$ > {}.pid; exec sleep 600' &) ; "
SPAN = "date +%s.%N; sleep 0.2; date +%s.%N"


def spans(jobs):
    return [tuple(map(float, log.split())) for log in logs(jobs)]


def pid_in(name):
    path = Path(f"{name}.pid")
    return int(wait_until(lambda: path.exists() and path.read_text()))


def test_seeds_are_distinct_and_independent_of_concurrency():
    def seeds(*options):
        return [job["seed"] for job in run(numbers(50), *options, "--", "true", "{i}")]

    first = seeds("--seed=1", "--max-jobs=1")
    assert first == seeds("--seed=1", "--max-jobs=7")
    assert len({*first, *seeds("--seed=2"), *seeds()}) == 150


def test_cores_are_shared_within_the_affinity():
    def threads(*options, **more):
        return set(logs(run(*options, "--", "sh", "-c", "printf $OMP_NUM_THREADS", **more)))

    assert threads(numbers(4 * CORES)) == {"1"}
    assert threads() == {str(CORES)}
    one = {min(os.sched_getaffinity(0))}
    assert threads(preexec_fn=lambda: os.sched_setaffinity(0, one)) == {"1"}
    assert threads(env=os.environ | {"OMP_NUM_THREADS": "1"}) == {"1"}


@pytest.mark.parametrize(
    ("option", "at_once"), [("--retries=0", CORES), ("--max-jobs=3", 3), (f"--cpus={CORES}", 1)]
)
def test_how_many_run_at_once(option, at_once):
    meet = f"echo >> began; until test $(wc -l < began) -ge {at_once}; do sleep 0.02; done"
    line = SPAN.replace("; ", f"; {meet}; ", 1)
    assert most_at_once(spans(run(option, "-", input=f"{line}\n" * (at_once + 2)))) == at_once


def test_each_kind_of_failure_is_that_jobs_alone(host, start):
    lines = "echo why >&2; exit 3\nkill -SEGV $$\nkill -KILL 0\nsleep 600\nno-such\necho fine"
    Path("list").write_text(lines)
    (host / "frozen").touch()  # so that time passes only once the sleeper is alone
    owner = start("run", "--dir=d", "--timeout=0.5", "--max-jobs=2", "--file=list")
    wait_until(lambda: states(ps("d")) == ["failed"] * 3 + ["running", "failed", "done"])
    (host / "frozen").unlink()
    said = owner.communicate()[1]
    assert owner.returncode == 1
    assert "Sanitizer" not in said
    assert [job["message"] for job in ps("d")] == [
        "exited with status 3",
        "killed by signal 11 (SIGSEGV)",
        "killed by signal 9 (SIGKILL)",
        "timed out after 0.5s",
        "exited with status 127",
        "",
    ]
    assert "failed: exited with status 3\n    why\n" in said
    assert "1 done, 5 failed" in said


def test_a_missing_program_is_named():
    assert 'cannot run "no such"' in logs(run("--", "no such", status=1))[0]


def test_a_job_that_exits_well_when_timed_out_has_failed():
    line = "trap 'exit 0' TERM; sleep 600 & wait"
    assert states(run("--timeout=0.3", "-", input=line, status=1)) == ["failed"]


def test_retries():
    lines = "echo >> tries; test $(wc -l < tries) = 3\necho no; false"
    jobs = run("--retries=2", "-", input=lines, status=1)
    assert [(job["state"], job["attempts"]) for job in jobs] == [("done", 3), ("failed", 3)]
    assert logs(jobs)[1].endswith("covey: attempt 3, after: exited with status 1\nno\n")


@pytest.mark.slow
def test_a_place_is_reused_only_when_the_whole_tree_is_gone():
    lines = DETACHING.format("a") + "until test -s a.pid; do :; done\n! kill -0 $(cat a.pid)"
    assert states(run("--max-jobs=1", "-", input=lines)) == ["done", "done"]


@pytest.mark.parametrize("victim", ["owner", "supervisor", "keeper"])
def test_no_process_survives_a_kill(victim, start):
    owner = start("run", "--dir=d", "--", "sh", "-c", DETACHING.format("a") + "sleep 600")
    detached = pid_in("a")
    everyone = descendants(owner.pid)
    assert detached in everyone
    (supervisor,) = children(owner.pid)
    (keeper,) = children(supervisor)
    os.kill(
        {"owner": owner.pid, "supervisor": supervisor, "keeper": keeper}[victim], signal.SIGKILL
    )
    assert owner.wait() != 0
    wait_until(lambda: not any(map(is_alive, everyone)))
    assert states(ps("d")) == ["failed" if victim == "keeper" else "interrupted"]


def pending_signals(pid):
    mask = Path(f"/proc/{pid}/status").read_text().split("ShdPnd:")[1].split()[0]
    return sum(int(mask, 16) >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGTERM))


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.slow
def test_ctrl_c_keeps_what_is_done_and_starts_nothing(presses, start, host):
    Path("list").write_text("true\ntrap '' TERM; echo $$ > a.pid; exec sleep 600\ntouch late\n")
    owner = start("run", "--dir=d", "--max-jobs=1", "--file=list")
    stubborn = pid_in("a")
    (supervisor,) = children(owner.pid)
    os.kill(supervisor, signal.SIGSTOP)  # so that it finds all the presses waiting at once
    if presses == 2:
        (host / "frozen").touch()  # so that the job's time to end by itself never runs out
        owner.send_signal(signal.SIGINT)
        assert any("Ctrl-C again" in line for line in owner.stderr)
    owner.send_signal(signal.SIGINT)
    wait_until(lambda: pending_signals(supervisor) == presses)
    os.kill(supervisor, signal.SIGCONT)
    assert owner.wait() == -signal.SIGINT
    assert not is_alive(stubborn)
    assert states(ps("d")) == ["done", "interrupted", "queued"]
    assert not Path("late").exists()


def test_ps_logs_and_cancel_on_a_live_run(start):
    Path("list").write_text("echo early; sleep 600\nsleep 600\necho third\nsleep 601\n")
    owner = start("run", "--dir=d", "--max-jobs=1", "--file=list")
    wait_until(lambda: Path("d/logs/0.log").exists() and Path("d/logs/0.log").read_text())
    assert command("logs", "d", "0").stdout == "early\n"
    wait_until(lambda: "a running job to end" in command("ps").stdout)
    (live,) = ps()
    assert (live["pid"], live["running"], live["queued"]) == (owner.pid, 1, 3)
    follower = start("logs", "-f", "d", "2")
    assert "no job 9; nothing was cancelled" in refusal("cancel", "d", "0", "9")
    command("cancel", "d", "1", "0")
    assert follower.communicate()[0] == "third\n"
    command("cancel", "d")
    assert owner.wait() == 1
    assert states(ps("d")) == ["cancelled", "cancelled", "done", "cancelled"]
    assert "==> job 2: echo third <==\nthird\n" in command("logs", "d").stdout
    assert ps() == []
    assert "no run is in progress" in refusal("cancel", "d")
    assert "has no job 4" in refusal("logs", "d", "4")
    assert "not the folder of a run" in refusal("ps", "tmp")


def test_ps_waits_for_a_run_that_is_slow_with_the_ledger(start):
    Path("state").mkdir()
    ledger = os.open("state", os.O_RDONLY)
    fcntl.flock(ledger, fcntl.LOCK_EX)
    asking = start("ps", "--json")
    with pytest.raises(subprocess.TimeoutExpired):
        asking.wait(0.8)
    os.close(ledger)
    assert (asking.communicate()[1], asking.returncode) == ("", 0)


def test_metrics_are_read_from_unmodified_output():
    output = r"loss: 2\rloss: \033[1m1.5e-1\033[0m, acc=nan\nbest is net-a\nloss: .125."
    rules = [r"loss=loss: (\S+)", r"acc=acc=(\w+)", r"best=(?<=best is ).*"]
    (job,) = run(*(f"--metric={rule}" for rule in rules), "--dir=d", "--", "printf", output)
    assert job["metrics"] == {"loss": 0.125, "acc": None, "best": "net-a"}
    assert command("ps", "d").stdout.splitlines()[1].split()[3:6] == ["0.125", "NaN", '"net-a"']


@pytest.mark.slow
def test_a_script_under_the_command_has_its_job():
    code = "import covey; j = covey.job(); j.report({'seed': j.seed, 'all': [float('nan'), 'N']})"
    (job,) = run("--", sys.executable, "-c", code)
    assert job["metrics"] == {"seed": job["seed"], "all": [None, "N"]}


def test_a_jobs_control_codes_do_not_reach_the_terminal():
    result = command(
        "run", "--grid=a=\033]0;x\007", "--", "sh", "-c", "echo '{a}'; false", status=1
    )
    assert "\033" not in result.stdout + result.stderr


def test_a_terminal_gets_a_live_table(start):
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    line = "echo loss 0.25; until test -e seen; do sleep 0.05; done"
    arguments = [
        numbers(3),
        "--max-jobs=2",
        r"--metric=loss=loss (\S+)",
        "--",
        "sh",
        "-c",
        line,
        "{i}",
    ]
    owner = start("run", *arguments, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    shown = bytearray()

    def shows_both():
        with open(screen, "rb", buffering=0, closefd=False) as file:
            shown.extend(file.read() or b"")
        return shown.rpartition(b"\033[J")[2].count(b"0.25") == 2

    summary = b"0 done, 2 running, 1 queued; the next waits for a running job"
    wait_until(lambda: shows_both() and summary in shown)
    assert b"JOB  STATE    TIME  loss  WHAT" in shown
    Path("seen").touch()
    assert owner.wait() == 0
    os.close(screen)
    os.close(terminal)


@pytest.mark.slow
def test_waiting_wakes_nobody(start):
    owner = start("run", numbers(3), "--max-jobs=1", "--", "sh", "-c", "echo $$ > a.pid; sleep 600")
    pid_in("a")
    (supervisor,) = children(owner.pid)

    def both_rest():
        """For a second, by the nanoseconds that they have run."""
        files = [Path(f"/proc/{pid}/schedstat") for pid in (owner.pid, supervisor)]
        before = [file.read_text() for file in files]
        time.sleep(1)
        return [file.read_text() for file in files] == before

    wait_until(both_rest)


def test_jobs_wait_for_host_memory(host):
    (host / "meminfo").write_text("MemAvailable: 100000 kB\n")
    assert most_at_once(spans(run("--max-jobs=3", "-", input=f"{SPAN}\n" * 3))) == 1


def test_a_job_killed_for_host_memory_runs_again_until_it_is_alone(host):
    (host / "vmstat").write_text("\noom_kill 0\n")
    killed = f"printf '\\noom_kill %s\\n' $(date +%s%N) > $$; mv $$ {host}/vmstat; kill -KILL $$"
    later = "until test -s first && ! kill -0 $(cat first); do sleep 0.02; done"
    lines = f"test -e first && exit; echo $$ > first; {killed}\n"
    lines += f"{later}; sleep 0.2; {killed}\n{later}; sleep 0.5"
    jobs = run("--max-jobs=3", "-", input=lines, status=1)
    assert states(jobs) == ["done", "failed", "done"]
    assert jobs[0]["attempts"] == 2
    assert "out of host memory, with no other job running" in jobs[1]["message"]


def test_runs_respect_each_others_cores(start):
    Path("list").write_text(f"{SPAN}\n" * 3)
    owners = [start("run", f"--cpus={CORES}", "--file=list", f"--dir={name}") for name in "ab"]
    assert [owner.wait() for owner in owners] == [0, 0]
    assert most_at_once(spans(ps("a") + ps("b"))) == 1


def test_the_users_files_beside_the_ledger_are_left_alone():
    Path("state").mkdir()
    names = {"run-all.sh", "covey-run-notes"}
    for name in names:
        Path("state", name).touch()
    run("--", "true")
    assert set(os.listdir("state")) == names


def test_work_left_in_the_background_is_not_ended_in_silence():
    assert "line 2 ends in &" in refusal("run", "-", input="echo '&' \\&\nsleep 9 & # late")
    result = command("run", "--quiet", "--", "sh", "-c", "sleep 600 &")
    assert "job 0 left processes running" in result.stderr


def test_metrics_keep_their_digits_and_a_pattern_that_never_matched_is_named():
    line = "head -c 131068 /dev/zero | tr '\\0' x; echo n=12345678901234567891 h=1234e567"
    rules = [r"--metric=n=n=(\d+)", r"--metric=h=h=(\w+)", "--metric=typo=absent"]
    assert (
        "--metric typo matched no line" in command("run", "--dir=d", *rules, "-", input=line).stderr
    )
    assert ps("d")[0]["metrics"] == {"n": 12345678901234567891, "h": "1234e567"}


def test_ctrl_c_works_while_the_output_is_blocked(start):
    line = "seq 50000; test {i} = 0 || { echo $$ > a.pid; sleep 600; }"
    owner = start("run", "--print", "--max-jobs=1", numbers(9), "--", "sh", "-c", line)
    job = pid_in("a")
    owner.send_signal(signal.SIGINT)
    wait_until(lambda: not is_alive(job))
    owner.send_signal(signal.SIGINT)
    assert owner.wait() == -signal.SIGINT
