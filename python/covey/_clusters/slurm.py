"""covey.Slurm."""

import contextlib
import hashlib
import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from covey._arguments import whole_number
from covey._clusters import allocation, mailbox
from covey._clusters.agent import versions
from covey._clusters.backend import Backend, Brief, Message, Nodes, Site, require
from covey._clusters.link import Gone, Link
from covey._jobs.run import notify

_OURS = (
    *("array", "clusters", "error", "job_name", "no_requeue", "nodes", "ntasks", "ntasks_per_node"),
    *("ntasks_per_gpu", "output", "parsable", "quiet", "requeue", "signal", "wait", "wrap"),
)
_OUR_VARIABLES = (*(f"SBATCH_{name.upper()}" for name in (*_OURS, "array_inx")), "SLURM_CLUSTERS")
_PASSING_REFUSAL = re.compile("SubmitJob|timed out|temporarily")
_STRIKE_LIMIT = 3
_QUICKEST_QUERY, _SLOWEST_QUERY = 1, 30
_SUBMISSION_PAUSE = 30
# Longer than an allocation's own patience, so that it has left by then.
_SILENCE = allocation.PATIENCE + 60
_SECONDS_FOR_LEFTOVERS = 300


class Slurm(Backend):
    """Runs the jobs of `covey.map` in Slurm allocations, each of which takes job after job.

    Args:
        allocations: the most that are queued or running at once. Each is on one node.
        setup: shell lines to run first in each, such as "module load cuda".
        sbatch: options of `sbatch` for each, with underscores: `time="4:00:00"`, `gpus=4`,
            `cpus_per_task=16`, `mem="64G"`, `partition="gpu"`, `exclusive=True`.
    """

    def __init__(
        self,
        allocations: int = 1,
        *,
        setup: str | Sequence[str] = (),
        **sbatch: str | int | bool | None,
    ) -> None:
        self._allocations = whole_number(allocations, "allocations", 1)
        self._setup = [setup] if isinstance(setup, str) else list(setup)
        if not all(isinstance(line, str) for line in self._setup):
            raise TypeError(f"setup must be lines of text, not {setup!r}")
        given = {k: v for k, v in sbatch.items() if v is not None and v is not False}
        self._sbatch = {name.replace("-", "_"): value for name, value in given.items()}
        for name, value in self._sbatch.items():
            if name in _OURS:
                raise ValueError(
                    f"covey sets {name} itself; each allocation is one task on one node"
                )
            if not isinstance(value, (str, int)) or re.search(r"[\n\0]", f"{name}{value}"):
                raise TypeError(f"{name} must be a whole number or one line of text, not {value!r}")
        require("submitit", "slurm")

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._sbatch.items())
        return f"Slurm({self._allocations}{options})"

    def _command(self, script: Path) -> list[str]:
        """Variables override the options in a script, and flags override both."""
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in self._sbatch.items()
        ]
        unset = [f"--unset={name}" for name in _OUR_VARIABLES]
        return ["env", *unset, "sbatch", *flags, str(script)]

    def _scratch(self) -> str:
        """Nodes rarely share /tmp."""
        os.makedirs(folder := os.path.abspath("covey-runs"), exist_ok=True)
        return folder

    def _open(self, site: Site, brief: Brief) -> Nodes:
        if not shutil.which("sbatch"):
            raise RuntimeError("covey.Slurm needs Slurm's commands, and sbatch is not on the PATH")
        if re.search(r'[%\\\n\'"]', site.folder):
            raise ValueError(f"Slurm cannot log to {site.folder}: it has %, a quote or a backslash")
        return _Allocations(self, site, brief)


class _Queue:
    """The allocations of one run's folder, which share a name."""

    def __init__(self, folder: str) -> None:
        digest = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()
        self.name = f"covey-{digest[:12]}"
        self._selection = [f"--user={os.getuid()}", f"--name={self.name}"]
        # A user's default filters would hide some.
        self._environment = {
            k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))
        }

    def _run(self, *line: str) -> str | None:
        with contextlib.suppress(subprocess.SubprocessError):
            return subprocess.check_output(
                line, text=True, env=self._environment, stderr=subprocess.DEVNULL, timeout=60
            )
        return None

    def read(self) -> dict[str, str] | None:
        """By id, why each waits, or "". None if Slurm does not answer."""
        table = self._run("squeue", "--all", "--noheader", "--format=%i %t %r", *self._selection)
        if table is None:
            return None
        rows = (line.split(" ", 2) for line in table.splitlines())
        return {row[0]: row[2] if row[1] == "PD" and row[2] != "None" else "" for row in rows}

    def cancel(self, *ids: str) -> None:
        self._run("scancel", *(ids or self._selection))

    def cancel_once_closed(self, data: Path) -> "subprocess.Popen[bytes]":
        """And removes `data`. Its input closes even if the caller is killed."""
        return subprocess.Popen(
            ["sh", "-c", 'read -r _; scancel "$@"; rm -f "$0"', data, *self._selection],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=self._environment,
            start_new_session=True,
        )


class _Allocation:
    def __init__(self, number: str, post: mailbox.Mailbox, log: Path, site: Site) -> None:
        self.id, self.log, self._post = number, log, post
        self.reason = ""
        self.is_listed = True
        self.was_cancelled = self.was_judged = False
        self.link = Link(self, site.control_name)

    def give(self, messages: list[Message]) -> None:
        self._post.give(messages)

    def take(self) -> list[Message]:
        was_listed = self.is_listed  # before the look, which must find all that it wrote
        if messages := self._post.take():
            return messages
        if not was_listed:
            raise Gone("it ended before covey had started in it")
        if time.monotonic() - (self._post.heard_at or math.inf) > _SILENCE:
            raise TimeoutError(f"it has been silent for {_SILENCE} s")
        return []

    @property
    def is_pending(self) -> bool:
        return not (self.link.has_joined or self.link.is_over or self.was_cancelled)

    def account(self) -> str:
        try:
            tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])
        except OSError:
            tail = "It left no log. Was it cancelled, or can its node not see this folder?"
        return f"Slurm's job {self.id} failed: {self.link.trouble}\nIn {self.log}:\n{tail}"


class _Allocations(Nodes):
    def __init__(self, backend: Slurm, site: Site, brief: Brief) -> None:
        self._backend, self._site, self._brief = backend, site, brief
        self._submitit = require("submitit", "slurm")
        self._queue = _Queue(site.folder)
        self._all: list[_Allocation] = []  # until Slurm no longer lists them
        self._folder: Path | None = None
        self._guard: subprocess.Popen[bytes] | None = None
        self._tries = self._submitted = 0
        self._strikes: list[str] = []
        self._keeps_logs = self._has_worked = False
        self._query_at = self._submit_at = 0.0
        self._query_pause = 0.0
        self._obstacle = ""

    def _prepare(self) -> Path:
        self._clear_leftovers()
        (parent := Path(self._site.folder, "slurm")).mkdir(exist_ok=True)
        for stale in parent.glob("*/data"):
            stale.unlink()
        # Private, since what is read from here is run.
        self._folder = folder = Path(tempfile.mkdtemp(prefix="", dir=parent))
        self._guard = self._queue.cancel_once_closed(folder / "data")
        (folder / "data").touch()
        for message in self._brief.shared_data():
            mailbox.append(str(folder / "data"), [message])
        return folder

    def _clear_leftovers(self) -> None:
        """Those of a caller whose machine died might still write in the folder."""
        deadline = time.monotonic() + _SECONDS_FOR_LEFTOVERS
        if left := self._queue.read():
            notify(f"cancelling Slurm's jobs {', '.join(left)}, of an earlier call in this folder")
            self._queue.cancel()
        while left:
            if time.monotonic() > deadline:
                raise RuntimeError(f"Slurm's jobs {', '.join(left)} still use {self._site.folder}")
            time.sleep(_QUICKEST_QUERY)
            left = left if (listed := self._queue.read()) is None else listed

    def _submit(self) -> None:
        folder = self._folder or self._prepare()
        # New for each try, since sbatch may fail after it has queued one.
        self._tries += 1
        down, up = (folder / f"{self._tries}.{end}" for end in ("down", "up"))
        down.touch()
        up.touch()
        executor = self._submitit.SlurmExecutor(folder)
        executor.update_parameters(
            job_name=self._queue.name,
            time=None,
            wckey=None,
            stderr_to_stdout=True,
            # Under srun, submitit's warning signal would reach the jobs, and kill them.
            use_srun=False,
            # The shell must outlive SIGTERM, or Slurm kills the jobs before they can save.
            setup=[*self._backend._setup, "trap : TERM"],
            additional_parameters={"no_requeue": True, "ntasks": 1},
        )
        executor._make_submission_command = self._backend._command
        paths = self._site.folder, str(folder / "data"), str(up), str(down)
        job = executor.submit(
            allocation.serve, allocation.Order(*paths, self._brief.options, versions())
        )
        post = mailbox.Mailbox(str(down), str(up))
        self._all.append(_Allocation(job.job_id, post, job.paths.stdout, self._site))
        self._submitted += 1
        self._query_soon()

    def _try_to_submit(self) -> None:
        try:
            self._submit()
            self._obstacle = ""
        except self._submitit.core.utils.FailedJobError as error:
            words = " ".join(str(error).replace("sbatch: error: ", "").split())
            if not self._submitted and not _PASSING_REFUSAL.search(words):
                raise ValueError(f"sbatch refuses {self._backend!r}: {words}") from None
            if words != self._obstacle:
                notify(f"sbatch refuses an allocation, and will be asked again: {words}")
            self._obstacle, self._submit_at = words, time.monotonic() + _SUBMISSION_PAUSE

    def _query_soon(self) -> None:
        self._query_pause = _QUICKEST_QUERY
        self._query_at = min(self._query_at, time.monotonic() + _QUICKEST_QUERY)

    def _query(self) -> None:
        listed = self._queue.read()
        for each in self._all if listed is not None else ():
            each.is_listed = each.id in (listed or {})
            each.reason = (listed or {}).get(each.id, "")
        self._query_at = time.monotonic() + self._query_pause
        self._query_pause = min(self._query_pause * 1.3, _SLOWEST_QUERY)

    def _cancel(self, allocations: list[_Allocation]) -> None:
        for each in allocations:
            each.was_cancelled = True
        if allocations:
            self._queue.cancel(*(each.id for each in allocations))
            self._query_soon()

    def _judge(self, ended: _Allocation) -> None:
        ended.was_judged = True
        self._query_soon()
        if ended.link.is_refusal and not self._has_worked:
            raise ValueError(f"no job can run in {self._backend!r}: {ended.link.trouble}")
        if ended.link.has_worked:
            self._strikes.clear()
        if ended.link.trouble and not ended.was_cancelled:
            self._keeps_logs = True
            self._strikes.append(ended.account())
            notify(self._strikes[-1].partition("\n")[0])
            self._cancel([ended])

    def tend(self, demand: int) -> str:
        if self._all and time.monotonic() >= self._query_at:
            self._query()
        for each in self._all:
            self._has_worked |= each.link.has_worked
            if each.link.is_over and not each.was_judged:
                self._judge(each)
        self._all = [each for each in self._all if each.is_listed or not each.was_judged]
        pending = [each for each in self._all if each.is_pending]
        if not demand:
            self._cancel(pending)
        if len(self._strikes) >= _STRIKE_LIMIT:
            if demand and not self._all:
                raise RuntimeError(self._strikes[-1])
        else:
            for _ in range(min(demand - len(pending), self._backend._allocations - len(self._all))):
                if time.monotonic() >= self._submit_at:
                    self._try_to_submit()
        reasons = sorted({each.reason for each in pending if each.reason})
        if reasons:
            return f"Slurm to start an allocation ({', '.join(reasons)})"
        return f"sbatch to take an allocation ({self._obstacle})" if self._obstacle else ""

    def close(self) -> None:
        for each in self._all:
            each.link.cut()
        for each in self._all:
            each.link.join(2)
        if self._guard:
            # Not by closing its input alone, which a fork of this process may have copied.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._guard.communicate(b"\n", timeout=60)
        if self._folder and not self._keeps_logs:
            shutil.rmtree(self._folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._folder.parent.rmdir()
