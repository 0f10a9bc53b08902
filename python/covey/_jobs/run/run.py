"""The caller's end of a run: it submits jobs, and reads the supervisor's messages about them."""

import datetime
import logging
import math
import numbers
import os
import pickle
import time
import traceback
from dataclasses import dataclass
from typing import Any

from covey._base import labels, wire
from covey._base.interrupts import Interrupts
from covey._base.libcovey import error_for
from covey._base.text import escape_directions, escaping_errors
from covey._jobs import returning
from covey._jobs.pickling.pickler import PickleData
from covey._jobs.results import STOPPED, Failure
from covey._jobs.run.supervisor import RunRequest, Supervisor
from covey._jobs.warm.restart import COLD_START

logger = logging.getLogger("covey")

GRACE_MILLISECONDS = 5000
# A wait is logged only if it lasts, and then rarely, since its figures keep changing.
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
class Outcome:
    """A job's result, or its Failure and perhaps the exception that it raised."""

    value: Any
    failed: bool = False
    pickled_exception: bytes = b""
    was_stopped: bool = False  # by the policy; the value is then the job's state


def notify(note: str) -> None:
    logger.warning("covey: %s", escape_directions(note))


class Run(Supervisor):
    @escaping_errors
    def __init__(self, request: RunRequest) -> None:
        self._mention_wait_at = math.inf
        self.waits_for_others = False
        self.waiting = ""
        self.fatal_error: Exception | None = None
        self.lineage = b""
        super().__init__(request, notify)

    def job_message(
        self,
        key: bytes,
        item: Any,
        name: str,
        kind: bytes,
        pickles: tuple[PickleData, ...],
        mapped: bytes = b"",
        composed: tuple[str, bytes] | tuple[()] = (),
    ) -> bytes:
        """`composed` has the name and the digest of a config that the key leaves out."""
        label, config = labels.describe(item)
        order = wire.pack(kind, pickle.dumps((*pickles, not self.is_temporary)))
        return wire.message("job", key, label, name, config, order, mapped, *composed)

    def wait(self, longest: float = math.inf) -> None:
        """Waits for a message, and changes nothing that an interrupt could leave half done."""
        timeout = min(longest, self._mention_wait_at - time.monotonic())
        if self._channel.has_news(timeout):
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
                notify(wire.text(fields[1]))
            elif verb == "waiting":
                self._note_wait(wire.text(fields[1]), bool(int(fields[2])))
            elif verb == "lineage":
                self.lineage = fields[1]
            elif verb == "refused":
                cause = escape_directions(wire.text(fields[2]))
                self.fatal_error = error_for(int(fields[1]), cause)
            elif verb == "closed":
                self._note_end(wire.text(fields[2]))
            else:
                if verb == "requeued":
                    index, reason = int(fields[1]), wire.text(fields[2])
                    if not reason.startswith(COLD_START):
                        notify(f"job {index} will run again: {reason}")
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
        self.waiting, self.waits_for_others = escape_directions(reason), is_for_others

    def _note_end(self, cause: str) -> None:
        self.is_over = True
        if cause:
            self.fatal_error = RuntimeError(escape_directions(self.explain_end(cause)))

    def load(self, job_id: bytes, state: bytes) -> Outcome:
        path = os.path.join(self.folder, "results", f"{int(job_id)}.pt")
        if state == b"stopped" and not os.path.exists(path):
            return Outcome(None, was_stopped=True)
        try:
            value = returning.load(path)
        except Exception as error:
            self.send("keep")
            message = f"its result {path} cannot be loaded: {type(error).__name__}: {error}"
            return Outcome(Failure(message, traceback.format_exc()), failed=True)
        if self.is_temporary:
            os.unlink(path)
        if state == b"stopped":
            return Outcome(value.get(STOPPED) if type(value) is dict else None, was_stopped=True)
        return Outcome(value)

    def outcome(self, fields: list[bytes]) -> Outcome:
        job_id, state, message, tail, details = fields[:5]
        if state in (b"done", b"stopped"):
            return self.load(job_id, state)
        if state == b"failed":
            self.send("keep")
        trace, exception = wire.unpack(details) if details else (b"", b"")
        failure = Failure(wire.text(message), wire.text(trace), wire.text(tail))
        return Outcome(failure, failed=True, pickled_exception=exception)
