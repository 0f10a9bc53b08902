"""Warm servers: forks of the server, each with the imports of one kind of job.

A warm server imports what jobs of its kind are importing, while they do. If an import spoils it, it
ends, and a new fork makes the other imports again.
"""

import collections
import contextlib
import functools
import os
import pickle
import select
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from covey._base.libprivate import lib
from covey._jobs.process import context
from covey._jobs.warm.job_imports import Imported, Lesson, Misfit
from covey._jobs.warm.trial import Importer, servers_snapshot

LONGEST_MESSAGE = 1 << 18
_MOST_SERVERS = 4
# After this many false starts no job waits for a server, and after that many none is tried.
_WAITS_FOR, _MOST_STARTS = 4, 32

# Serves a link, in a new process.
Keep = Callable[[int, Imported], NoReturn]


@dataclass
class _Kind:
    setup: bytes
    lessons: dict[str, Lesson] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    outdated: set[str] = field(default_factory=set)  # imports whose files have changed once
    varies: bool = False  # its jobs differ in their compiled packages, so it takes no more of those
    starts: int = 0
    pid: int = 0
    channel: socket.socket | None = None
    # What the server has yet to import. It is busy with the first.
    backlog: collections.deque[Lesson] = field(default_factory=collections.deque)
    links: list[int] = field(default_factory=list)  # of the jobs that wait for that

    def lacks(self, lesson: Lesson) -> bool:
        is_new = lesson.name not in self.lessons and lesson.name not in sys.modules
        return is_new and self.takes(lesson) and (lesson.is_late or not self.varies)

    def takes(self, lesson: Lesson) -> bool:
        return not any(f"{lesson.name}.".startswith(f"{name}.") for name in self.refused)


class WarmServers:
    def __init__(self, owners_fd: int, keep: Keep, fork_cold: Callable[[int], None]) -> None:
        self._owners_fd, self._keep, self._fork_cold = owners_fd, keep, fork_cold
        self._kinds: dict[bytes, _Kind] = {}  # the latest used comes last
        self._poll = select.epoll()

    def fileno(self) -> int:
        """It can be read when `listen` has work."""
        return self._poll.fileno()

    def is_busy(self) -> bool:
        return any(kind.backlog for kind in self._kinds.values())

    def close_in_child(self) -> None:
        os.close(self._owners_fd)
        self._poll.close()
        for kind in self._kinds.values():
            for link in kind.links:
                os.close(link)
            if kind.channel:
                kind.channel.close()

    def start_keeper(self, name: bytes, link: int) -> None:
        if (kind := self._kinds.pop(name, None)) is None:
            self._fork_cold(link)
            return
        self._kinds[name] = kind
        kind.links.append(link)
        self._release(kind)

    def hear(self, name: bytes, message: bytes) -> None:
        setup, news = pickle.loads(message)
        if name not in self._kinds and not setup:
            return
        kind = self._kinds.setdefault(name, _Kind(setup))
        for each in news:
            if isinstance(each, Misfit):
                self._take_misfit(kind, each)
            elif kind.lacks(each):
                kind.lessons[each.name] = each
                kind.backlog.append(each)
                if not kind.channel:
                    self._start(kind)
                elif len(kind.backlog) == 1:
                    self._teach(kind)
        if len(self._kinds) > _MOST_SERVERS:
            self._stop(oldest := self._kinds[first := next(iter(self._kinds))])
            self._release(oldest)
            del self._kinds[first]

    def _take_misfit(self, kind: _Kind, misfit: Misfit) -> None:
        if misfit.server != kind.pid:
            return
        kind.varies |= misfit.is_unused
        if misfit.is_of_files and not misfit.names <= kind.outdated:
            kind.outdated |= misfit.names
        else:
            kind.refused |= dict.fromkeys(misfit.names, f"in an earlier job {misfit.reason}")
        self._start(kind)
        self._release(kind)

    def listen(self) -> None:
        ready = {fd for fd, _ in self._poll.poll(0)}
        for kind in [k for k in self._kinds.values() if k.channel and k.channel.fileno() in ready]:
            answer = _receive(kind)
            if not kind.backlog:  # it was killed
                self._start(kind)
            elif answer == b"ok":
                kind.backlog.popleft()
                self._teach(kind)
            else:
                kind.refused[kind.backlog[0].name] = os.fsdecode(answer) or "it crashes or hangs"
                self._start(kind)
            self._release(kind)

    def _teach(self, kind: _Kind) -> None:
        if kind.channel and kind.backlog:
            with contextlib.suppress(OSError):  # `listen` sees that it has ended
                kind.channel.send(pickle.dumps(kind.backlog[0]))

    def _release(self, kind: _Kind) -> None:
        """A job waits for imports that are under way, since its own would end no sooner."""
        while kind.links and (not kind.backlog or kind.starts > _WAITS_FOR):
            link = kind.links.pop(0)
            if not kind.backlog and (keeper := _hand_over(kind, link)):
                lib.covey_server_forked(keeper)
                os.close(link)
            else:
                self._fork_cold(link)

    def _stop(self, kind: _Kind) -> None:
        if kind.channel:
            self._poll.unregister(kind.channel)
            kind.channel.close()
            # An idle one ends by itself, and a busy one that has ended may have lost its pid.
            if kind.backlog and _is_running(kind.pid):
                os.kill(kind.pid, signal.SIGKILL)
        kind.channel, kind.pid = None, 0
        kind.backlog.clear()

    def _start(self, kind: _Kind) -> None:
        self._stop(kind)
        kind.starts += 1
        if kind.starts > _MOST_STARTS:
            return
        servers_snapshot()
        with contextlib.suppress(OSError):  # jobs then start cold
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs:
                lib.covey_server_forked(pid := os.fork())
                if not pid:
                    ours.close()
                    self.close_in_child()
                    _serve(theirs, kind, self._keep)
            kind.channel, kind.pid = ours, pid
            self._poll.register(ours, select.EPOLLIN)
            kind.backlog.extend(filter(kind.takes, kind.lessons.values()))
            self._teach(kind)


def _is_running(child: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    return False


def _receive(kind: _Kind) -> bytes:
    """Empty if the server has ended."""
    with contextlib.suppress(OSError):
        return kind.channel.recv(LONGEST_MESSAGE) if kind.channel else b""
    return b""


def _hand_over(kind: _Kind, link: int) -> int:
    """Gives the keeper's pid, or 0."""
    with contextlib.suppress(OSError):
        if kind.channel:
            socket.send_fds(kind.channel, [b"keeper"], [link])
    return int(_receive(kind) or 0)


def _serve(channel: socket.socket, kind: _Kind, keep: Keep) -> NoReturn:
    def refuse(reason: str) -> NoReturn:
        try:
            os.write(channel.fileno(), os.fsencode(reason[:1000]))
        finally:
            os._exit(1)  # for which the server ends whatever this process has started

    try:
        lib.covey_server_follow()
        surroundings, variables = pickle.loads(kind.setup)
        keep = functools.partial(_keep_as_server, keep, dict(os.environ), sys.path[:])
        surroundings.apply(variables)
        imported = Imported(refused=kind.refused, server=os.getpid())
        importer = Importer(imported, context.settings, refuse)
        while True:
            message, links, *_ = socket.recv_fds(channel, LONGEST_MESSAGE, 1)
            if links:
                _fork_keeper(channel, links[0], imported, keep)
            elif message:
                importer.learn(pickle.loads(message))
                channel.send(b"ok")
            else:
                os._exit(0)
    except BaseException as error:
        refuse(f"covey failed with {error!r}")


def _keep_as_server(
    keep: Keep, variables: dict[str, str], path: list[str], link: int, imported: Imported
) -> NoReturn:
    """On a cluster's node, a job adds to the variables and the path that it finds."""
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:] = path
    keep(link, imported)


def _fork_keeper(channel: socket.socket, link: int, imported: Imported, keep: Keep) -> None:
    """Forks twice, so that the keeper is the first server's child, and outlasts this one."""
    if not (child := os.fork()):
        try:
            if not (keeper := os.fork()):
                channel.close()
                keep(link, imported)
            channel.send(b"%d" % keeper)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(link)
    if os.waitpid(child, 0)[1]:
        channel.send(b"0")
