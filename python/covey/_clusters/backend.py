"""What covey needs of a cluster."""

import abc
import importlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from covey._jobs.segments import Place

Message = list[bytes]

# The most that is held in memory of one file, or of shared data, on its way to a node.
PIECE = 32 << 20


@dataclass
class Brief:
    """What every node must be given before its first job."""

    options: bytes
    gpus: int | None
    held: list[Any]  # by the call; complete only once its items have been submitted

    def shared_data(self) -> Iterator[Message]:
        places: list[Place] = [each.place for each in self.held if hasattr(each, "place")]
        for (pid, inode), fd in {(p.pid, p.inode): p.fd for p in places}.items():
            for offset in range(0, os.fstat(fd).st_size, PIECE):
                piece = os.pread(fd, PIECE, offset)
                yield [b"data", b"%d:%d" % (pid, inode), b"%d" % offset, piece]


@dataclass
class Site:
    """Where the head of a run is."""

    folder: str
    control_name: str


class Nodes(abc.ABC):
    """Those of one call."""

    @abc.abstractmethod
    def tend(self, demand: int) -> str:
        """Gets nodes for this many waiting jobs, and says what it is waiting for. It is called
        often, and raises if no node can be had."""

    @abc.abstractmethod
    def close(self) -> None:
        """Gives them all back."""


class Backend(abc.ABC):
    _needs_shells_variables = False

    def _scratch(self) -> str | None:
        """Where a run without `dir` makes its folder."""
        return None

    @abc.abstractmethod
    def _open(self, site: Site, brief: Brief) -> Nodes: ...


def require(package: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        message = f"covey.{extra.title()} needs {package}: install it, or covey's extra [{extra}]"
        raise ModuleNotFoundError(message, name=package) from None
