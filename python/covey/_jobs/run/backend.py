"""What covey needs of a cluster."""

import abc
import importlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from covey._base import extras
from covey._jobs.pickling.shared_memory import BlockAddress

Message = list[bytes]

# The most bytes of a file, or of shared data, that one message to a node holds.
PIECE = 32 << 20


@dataclass
class NodeSetup:
    """What every node must be given before its first job."""

    options: bytes
    gpus: int | None
    held: list[Any]  # what the pickles refer to; complete once all items are submitted

    def shared_data(self) -> Iterator[Message]:
        places: list[BlockAddress] = [each.place for each in self.held if hasattr(each, "place")]
        for (pid, inode), fd in {(p.pid, p.inode): p.fd for p in places}.items():
            for offset in range(0, os.fstat(fd).st_size, PIECE):
                piece = os.pread(fd, PIECE, offset)
                yield [b"data", b"%d:%d" % (pid, inode), b"%d" % offset, piece]


@dataclass
class RunAddress:
    """Where a run's head, the supervisor on the caller's machine, can be reached."""

    folder: str
    control_name: str


class Nodes(abc.ABC):
    """The nodes that one call of `map` uses."""

    @abc.abstractmethod
    def scale(self, demand: int) -> str:
        """Requests nodes for this many waiting jobs, and says what the request is waiting for. It
        is called often, and raises if no node can be had."""

    @abc.abstractmethod
    def close(self) -> None:
        """Releases all the nodes."""


class Backend(abc.ABC):
    _needs_shells_variables = False

    def _scratch(self) -> str | None:
        """Where a run without `dir` makes its folder."""
        return None

    @abc.abstractmethod
    def _open(self, run: RunAddress, node_setup: NodeSetup) -> Nodes: ...


def require(package: str, extra: str) -> ModuleType:
    with extras.importing(package, extra.title(), extra):
        return importlib.import_module(package)
