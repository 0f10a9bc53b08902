"""A node's end of a run: it starts a branch there, and carries that supervisor's messages."""

import importlib.metadata
import json
import os
import sys
from collections.abc import Iterable

from covey._clusters.backend import Message
from covey._jobs import segments, wire
from covey._jobs.supervisor import Opening, Supervisor
from covey._library import Status, lib


def versions() -> str:
    """Functions travel as bytecode, and messages have no version of their own."""
    python = ".".join(map(str, sys.version_info[:2]))
    return f"covey {importlib.metadata.version('covey')} on Python {python}"


class Agent:
    """It has its process to itself. One thread may `give` while another `take`s."""

    def __init__(self) -> None:
        self._copies: dict[str, segments.Segment] = {}
        self._early: list[Message] = []
        self._branch: Supervisor | None = None

    def store(self, data: Iterable[Message]) -> None:
        """Makes this node's copy of the caller's shared memory."""
        for _, name, offset, piece in data:
            if name.decode() not in self._copies:
                self._copies[name.decode()] = segments.Segment()
            if len(piece) > lib.covey_available_memory():
                raise MemoryError("the node has too little memory for its copy of the jobs' data")
            with open(self._copies[name.decode()].fd, "wb", closefd=False) as file:
                file.seek(int(offset))
                file.write(piece)

    def start(self, name: str, options: bytes, cores: int, wanted: str, home: str = "") -> None:
        """`wanted` are the caller's versions. The first message says how this went."""
        copies = {key: (os.getpid(), each.fd, each.inode) for key, each in self._copies.items()}
        os.environ[segments.COPIES] = json.dumps(copies)
        # As if it ran inside a job: it keeps to its cores, and competes with no other run.
        variables = {"COVEY_JOB": f"node/{os.getpid()}", "COVEY_JOB_CPUS": str(cores)}
        opening = Opening(options, asks_first=True, role="branch", home=home, variables=variables)
        notes: list[str] = []
        try:
            if wanted != versions():
                raise ValueError(f"it has {versions()}, and the caller {wanted}")
            self._branch = Supervisor(opening, notes.append)
        except (ValueError, RuntimeError, OSError) as error:
            status = Status.INVALID if isinstance(error, ValueError) else Status.SYSTEM
            self._early = [[b"closed", b"%d" % status, str(error).encode()]]
        else:
            self._early = [[b"join", name.encode(), os.fsencode(self._branch.folder)]]
            self._early += [[b"note", note.encode()] for note in notes]

    @property
    def folder(self) -> str:
        return self._branch.folder if self._branch else ""

    def give(self, messages: Iterable[Message]) -> None:
        if self._branch:
            self._branch.send_packed(b"".join(wire.message(*each) for each in messages))

    def take(self, timeout: float) -> list[Message]:
        """The last of all is "closed"."""
        if self._early or not self._branch:
            messages, self._early = self._early, []
            return messages
        channel = self._branch.channel
        if channel.has_news(timeout):
            channel.receive()
        messages = list(iter(channel.take, None))
        if channel.ended:
            messages.append([b"closed", b"%d" % Status.CANCELLED, b"its supervisor was killed"])
        for message in messages:
            if message[0] == b"closed" and message[2]:
                message[2] = self._branch.explain_halt(wire.text(message[2])).encode()
        return messages

    def close(self) -> None:
        if self._branch:
            self._branch.close()


def is_last(messages: list[Message]) -> bool:
    return any(message[0] == b"closed" for message in messages)
