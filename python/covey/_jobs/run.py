"""The owner's end of a run. src/jobs/supervisor/supervisor.h lists the messages."""

import contextlib
import datetime
import logging
import math
import numbers
import os
import pickle
import select
import socket
import subprocess
import tempfile
import threading
import time
import traceback
import weakref
from dataclasses import dataclass
from typing import Any

from covey._interrupt import Interrupts
from covey._jobs import labels, returning, wire
from covey._jobs.results import STOPPED, Failure
from covey._jobs.server import current_server
from covey._jobs.shipping import Parcel
from covey._library import built_file, error_for

logger = logging.getLogger("covey")

GRACE_MILLISECONDS = 5000
_SECONDS_TO_LEAVE = 30
# A log hears of a wait only if it lasts, and then rarely, since its figures keep moving.
_WAIT_WORTH_A_LINE = 1
_WAIT_REMINDER = 60


def pack_options(**options: Any) -> bytes:
    """The supervisor checks the values, as it does those of `covey run`."""
    fields = []
    for name, value in options.items():
        if isinstance(value, datetime.timedelta):
            value = value.total_seconds()
        if isinstance(value, bool) or not (value is None or isinstance(value, (str, numbers.Real))):
            hint = "; CUDA_VISIBLE_DEVICES chooses the cards" if name == "gpus" else ""
            raise TypeError(f"{name} must be a number, not {value!r}{hint}")
        if value is not None and not (name == "timeout" and value == math.inf):
            fields += [name, str(value)]
    return wire.pack(*fields)


@dataclass
class Ending:
    """A job's result, or its Failure and perhaps the exception that it raised."""

    value: Any
    failed: bool = False
    pickled_exception: bytes = b""
    was_stopped: bool = False  # by the policy, and then the value is its state


_open_runs: "weakref.WeakSet[Run]" = weakref.WeakSet()


class Run:
    def __init__(self, options: bytes, folder: str | None, function: str, asks_first: bool) -> None:
        """`function` is its fingerprint. Without a folder, the run has a temporary one."""
        self._server = current_server()
        self._is_temporary = folder is None
        self._lock = threading.RLock()
        self._mention_wait_at = math.inf
        self.waits_for_others = False
        self.waiting = ""
        self.halt: Exception | None = None
        self.is_over = False
        self.lineage = b""
        ours, theirs = socket.socketpair()
        self._channel = wire.Channel(ours)
        server = self._server.socket.fileno()
        with theirs:
            self._process = subprocess.Popen(
                [built_file("covey"), "--supervise", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), server],
                start_new_session=True,
            )
        _open_runs.add(self)
        try:
            self.folder = folder or tempfile.mkdtemp(prefix="covey-")
            path = os.fsencode(self.folder)
            self.send(
                "open", path, "python", function, server, asks_first, not folder, options, b""
            )
            self._await_opening()
        except BaseException:
            self.close()
            raise

    def _await_opening(self) -> None:
        while (fields := self._channel.wait()) and fields[0] == b"note":
            logger.warning("covey: %s", wire.text(fields[1]))
        if not fields:
            raise RuntimeError("covey's supervisor ended as it started")
        if fields[0] != b"opened":
            raise error_for(int(fields[1]), wire.text(fields[2]))

    def send(self, *values: wire.Value) -> None:
        self.send_packed(wire.message(*values))

    def send_packed(self, messages: bytes) -> None:
        # Half a message would spoil all that follow.
        with self._lock, Interrupts():
            if self._channel.socket.fileno() >= 0:
                self._channel.send(messages)

    def job_message(self, key: bytes, item: Any, name: str, parcels: tuple[Parcel, ...]) -> bytes:
        label, config = labels.describe(item)
        order = pickle.dumps((*parcels, not self._is_temporary))
        return wire.message("job", key, label, name, config, order)

    def wait(self, longest: float = math.inf) -> None:
        """Waits for news, and changes nothing that an interrupt could leave half done."""
        timeout = min(longest, self._mention_wait_at - time.monotonic())
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        if poller.poll(None if timeout == math.inf else max(timeout, 0) * 1000):
            with Interrupts():
                self._channel.receive()
        if time.monotonic() >= self._mention_wait_at:
            self._mention_wait_at = math.inf
            logger.warning("covey: the next job waits for %s", self.waiting)

    def take(self) -> tuple[str, int, list[bytes]] | None:
        """The next message about a job: its verb, the job's index, and the rest."""
        while fields := self._channel.take():
            verb = fields[0].decode()
            if verb == "note":
                logger.warning("covey: %s", wire.text(fields[1]))
            elif verb == "waiting":
                self._note_wait(wire.text(fields[1]), bool(int(fields[2])))
            elif verb == "lineage":
                self.lineage = fields[1]
            elif verb == "closed":
                self._note_end(wire.text(fields[2]))
            else:
                if verb == "requeued":
                    index, reason = int(fields[1]), wire.text(fields[2])
                    logger.warning("covey: job %d will run again: %s", index, reason)
                return verb, int(fields[1]), fields[2:]
        if self._channel.ended and not self.is_over:
            self._note_end("the run's supervisor was killed, and its jobs with it")
        return None

    def _note_wait(self, reason: str, is_for_others: bool) -> None:
        if not is_for_others:
            self._mention_wait_at = math.inf
        elif self._mention_wait_at == math.inf:
            pause = _WAIT_REMINDER if self.waits_for_others else _WAIT_WORTH_A_LINE
            self._mention_wait_at = time.monotonic() + pause
        self.waiting, self.waits_for_others = reason, is_for_others

    def _note_end(self, cause: str) -> None:
        self.is_over = True
        if not cause:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._server.process.wait(0.1)
            cause = f"{cause}\n{self._server.last_words()}".strip()
        self.halt = RuntimeError(cause)

    def load(self, job_id: bytes, state: bytes) -> Ending:
        path = os.path.join(self.folder, "results", f"{int(job_id)}.pt")
        if state == b"stopped" and not os.path.exists(path):
            return Ending(None, was_stopped=True)
        try:
            value = returning.load(path)
        except Exception as error:
            self.send("keep")
            message = f"its result {path} cannot be loaded: {type(error).__name__}: {error}"
            return Ending(Failure(message, traceback.format_exc()), failed=True)
        if self._is_temporary:
            os.unlink(path)
        if state == b"stopped":
            return Ending(value.get(STOPPED) if type(value) is dict else None, was_stopped=True)
        return Ending(value)

    def ending(self, fields: list[bytes]) -> Ending:
        job_id, state, message, tail, details = fields
        if state in (b"done", b"stopped"):
            return self.load(job_id, state)
        if state == b"failed":
            self.send("keep")
        trace, exception = wire.unpack(details) if details else (b"", b"")
        failure = Failure(wire.text(message), wire.text(trace), wire.text(tail))
        return Ending(failure, failed=True, pickled_exception=exception)

    def close(self) -> None:
        """Kills the jobs that still run."""
        with self._lock:
            # Unlike close, it also works if a fork has copied the socket.
            with contextlib.suppress(OSError):
                self._channel.socket.shutdown(socket.SHUT_RDWR)
            self._channel.socket.close()
        try:
            self._process.wait(_SECONDS_TO_LEAVE)
        except subprocess.TimeoutExpired:  # as when a driver hangs
            self._process.kill()

    def _disown(self) -> None:
        self._lock = threading.RLock()
        self._channel.socket.close()
        self._process.poll()
        self.is_over = True


def _disown_runs() -> None:
    for run in _open_runs:
        run._disown()


os.register_at_fork(after_in_child=_disown_runs)
