"""Messages through a file, which every cluster lets its login and compute nodes share."""

import os
import struct
import threading
import time
import zlib
from collections.abc import Iterable, Iterator

from covey._clusters.backend import Message
from covey._jobs import wire

_HEADER = struct.Struct("<II")  # the length and checksum of a batch
_QUICKEST_LOOK, _SLOWEST_LOOK = 0.005, 0.5
_HEARTBEAT = 10


def append(path: str, messages: Iterable[Message]) -> None:
    batch = wire.pack(b"batch", *(wire.pack(*message) for message in messages))
    # NFS shows a write to other hosts once the file is closed, and they open it again.
    with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(_HEADER.pack(len(batch), zlib.crc32(batch)) + batch)


class Reader:
    def __init__(self, path: str) -> None:
        self._path, self._offset = path, 0

    def batches(self) -> Iterator[list[Message]]:
        """Those that are new, and whole: on NFS a file may grow before its bytes arrive."""
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                length, checksum = _HEADER.unpack(header)
                batch = file.read(length)
                if not length or len(batch) < length or zlib.crc32(batch) != checksum:
                    return
                self._offset = file.tell()
                yield [wire.unpack(message) for message in wire.unpack(batch)[1:]]


class Mailbox:
    """One side of two files that exist. One thread may `give` while another `take`s."""

    def __init__(self, outgoing: str, incoming: str) -> None:
        self._outgoing, self._reader = outgoing, Reader(incoming)
        self._lock = threading.Lock()
        self.heard_at: float | None = None
        self._gave_at = self._busy_at = time.monotonic()
        self._has_given = threading.Event()

    def give(self, messages: list[Message]) -> None:
        with self._lock:
            append(self._outgoing, messages)
            self._gave_at = time.monotonic()
        if messages:
            self._busy_at = self._gave_at
            self._has_given.set()

    def take(self) -> list[Message]:
        """Looks once, after a pause that grows while nothing happens."""
        pause = (time.monotonic() - self._busy_at) / 10
        self._has_given.wait(min(max(pause, _QUICKEST_LOOK), _SLOWEST_LOOK))
        self._has_given.clear()
        batches = list(self._reader.batches())
        now = time.monotonic()
        messages = [message for batch in batches for message in batch]
        self.heard_at = now if batches else self.heard_at
        self._busy_at = now if messages else self._busy_at
        if now - self._gave_at > _HEARTBEAT:
            self.give([])
        return messages
