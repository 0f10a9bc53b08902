"""Runs the command and scripts as users do, and watches their processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

# `make sanitize` names another build.
COVEY = os.environ.get("COVEY_TEST_COMMAND") or str(Path(sys.executable).with_name("covey"))

# No test limits how long anything takes. This only ends one that hangs.
SECONDS_OF_A_HANG = 600

# Text that a spreadsheet, a terminal or a browser would act on. The last needs only quoting.
UNFRIENDLY = [
    "=1+1",
    "@SUM(A1)",
    " -2+x",
    "\t+cmd|x",
    "a;=1+1",
    "\uff1d1",
    "\x1b[2J\x1b]0;title\x07\x9b1m\x7f",
    "</script><script>window.ran = 1</script>",
    "<img src=x onerror='window.ran = 1'><!--",
    "STUDY_AS_JSON __proto__",
    'caf\xe9, "\U0001f426" \\',
]


def command(*arguments, status=0, **options):
    line = [COVEY, *map(str, arguments)]
    result = subprocess.run(line, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Sanitizer" not in result.stderr
    assert "runtime error" not in result.stderr
    return result


def run(*arguments, **options):
    """The jobs of a `covey run`."""
    return json.loads(command("run", "--json", *arguments, **options).stdout)


def refusal(*arguments, **options):
    return command(*arguments, status=2, **options).stderr


def ps(*arguments):
    result = subprocess.run([COVEY, "ps", "--json", *arguments], capture_output=True, text=True)
    return json.loads(result.stdout or "[]")


def states(jobs):
    return [job["state"] for job in jobs]


def logs(jobs):
    return [Path(job["log"]).read_text() for job in jobs]


def numbers(count):
    return "--grid=i=" + ",".join(map(str, range(count)))


def hear_interrupts():
    """For preexec_fn: a shell that starts the tests in the background ignores SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def script(source, name="script.py"):
    Path(name).write_text(textwrap.dedent(source))
    return [sys.executable, name]


def output_of(arguments, **options):
    result = subprocess.run(arguments, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_until(condition):
    deadline = time.monotonic() + SECONDS_OF_A_HANG / 2
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return value


def stat(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return ["X", "0"]


def is_alive(pid):
    return stat(pid)[0] not in "ZX"


def parents():
    return {int(name): int(stat(name)[1]) for name in os.listdir("/proc") if name.isdigit()}


def children(pid):
    return [child for child, parent in parents().items() if parent == pid]


def descendants(pid):
    """From one listing, since a process whose parent ends would slip between two."""
    listing, found = parents(), [pid]
    for each in found:
        found += [child for child, parent in listing.items() if parent == each]
    return found[1:]


def open_files(pid):
    """The target and the status of each descriptor that stays open while it is read."""
    found = []
    with contextlib.suppress(OSError):  # the process may have ended
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                found.append((os.readlink(link), link.stat()))
    return found


def named_memory(pid):
    """The files of /dev/shm that this process has open or mapped. Other tests make some too."""
    inodes = {status.st_ino for target, status in open_files(pid) if "/dev/shm/" in target}
    with contextlib.suppress(OSError):
        maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
        inodes |= {int(line.split()[4]) for line in maps if "/dev/shm/" in line}
    with os.scandir("/dev/shm") as entries:
        return {entry.name for entry in entries if entry.inode() in inodes}


def most_at_once(spans):
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)
