"""Starts a supervisor, and holds the line to it. src/jobs/supervisor/supervisor.h has its words."""

import contextlib
import os
import socket
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from covey._interrupt import Interrupts
from covey._jobs import wire
from covey._jobs.server import current_server
from covey._library import built_file, error_for

_SECONDS_TO_LEAVE = 30


@dataclass
class Opening:
    options: bytes
    folder: str | None = None  # without one, the run has a temporary one, in `scratch`
    function: str = ""  # its fingerprint
    asks_first: bool = False
    role: Literal["alone", "head", "branch"] = "alone"
    home: str = ""  # of a branch that shares its head's folder
    scratch: str | None = None
    variables: dict[str, str] = field(default_factory=dict)


_open: "weakref.WeakSet[Supervisor]" = weakref.WeakSet()


class Supervisor:
    def __init__(self, opening: Opening, hear_note: Callable[[str], None]) -> None:
        self.server = None if opening.role == "head" else current_server()
        self.is_temporary = opening.folder is None
        self.is_over = False
        self._lock = threading.RLock()
        ours, theirs = socket.socketpair()
        self.channel = wire.Channel(ours)
        server = [self.server.socket.fileno()] if self.server else []
        with theirs:
            self._process = subprocess.Popen(
                [built_file("covey"), "--supervise", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *server],
                env=os.environ | opening.variables,
                start_new_session=True,
            )
        _open.add(self)
        try:
            self.folder = opening.folder or tempfile.mkdtemp(prefix="covey-", dir=opening.scratch)
            self.send(
                *("open", os.fsencode(self.folder), "python", opening.function),
                *(server[0] if server else -1, opening.asks_first, self.is_temporary),
                *(opening.options, b"", opening.role, os.fsencode(opening.home)),
            )
            self.control_name = self._await_opening(hear_note)
        except BaseException:
            self.close()
            raise

    def _await_opening(self, hear_note: Callable[[str], None]) -> str:
        while (fields := self.channel.wait()) and fields[0] == b"note":
            hear_note(wire.text(fields[1]))
        if not fields:
            raise RuntimeError("covey's supervisor ended as it started")
        if fields[0] != b"opened":
            raise error_for(int(fields[1]), wire.text(fields[2]))
        return wire.text(fields[1])

    def explain_halt(self, cause: str) -> str:
        """With the last words of the server, if that has died."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self.server:
                self.server.process.wait(0.1)
                return f"{cause}\n{self.server.last_words()}".strip()
        return cause

    def send(self, *values: wire.Value) -> None:
        self.send_packed(wire.message(*values))

    def send_packed(self, messages: bytes) -> None:
        # Half a message would spoil all that follow.
        with self._lock, Interrupts():
            if self.channel.socket.fileno() >= 0:
                self.channel.send(messages)

    def close(self) -> None:
        """Kills the jobs that still run."""
        with self._lock:
            self.channel.shut_down()
            self.channel.socket.close()
        try:
            self._process.wait(_SECONDS_TO_LEAVE)
        except subprocess.TimeoutExpired:  # as when a driver hangs
            self._process.kill()

    def _disown(self) -> None:
        self._lock = threading.RLock()
        self.channel.socket.close()
        self._process.poll()
        self.is_over = True


def _disown_all() -> None:
    for supervisor in _open:
        supervisor._disown()


os.register_at_fork(after_in_child=_disown_all)
