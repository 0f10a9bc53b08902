"""The fork server's own process. It forks keepers, or has a warm server do so. A keeper forks one
job at a time, and waits for it."""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import sys
from typing import NoReturn

import threadpoolctl

from covey._base import wire
from covey._base.libcovey import lib as covey_lib
from covey._base.libprivate import lib
from covey._base.torch_internals import COMPILER
from covey._jobs.process import entry
from covey._jobs.process.warm_servers import LONGEST_MESSAGE, WarmServers
from covey._jobs.warm.hazards import cuda_status
from covey._jobs.warm.job_imports import Imported


class Serving:
    def __init__(self, fd: int, owner: int) -> None:
        importlib.import_module("numpy.random")
        self._fd, self._owner = fd, owner
        self._pools = threadpoolctl.ThreadpoolController()
        self._buffer = ctypes.create_string_buffer(LONGEST_MESSAGE)
        # A warm keeper serves once, since the next job may be of another kind.
        self._warm = WarmServers(fd, functools.partial(self._keep, serves_once=True), self._fork)

    def run(self) -> NoReturn:
        self._prepare_to_fork()
        # The first jobs need not wait for what only makes later ones faster.
        news = []
        for _ in range(covey_lib.covey_available_cores()):
            link, fields = self._next(waits=False)
            if link >= 0:
                self._fork(link, serves_once=True)
            else:
                news.append((link, fields))
        lib.covey_server_compact()
        while True:
            link, fields = news.pop(0) if news else self._next(waits=True)
            if link >= 0:
                self._warm.start_keeper(fields[1], link)
            elif fields and fields[0] == b"imports":
                self._hear(*fields[1:])
            else:
                self._warm.listen()

    def _next(self, waits: bool) -> tuple[int, list[bytes]]:
        link, buffer, watched = ctypes.c_int(), self._buffer, (self._fd, self._warm.fileno())
        length = lib.covey_server_next(link, buffer, len(buffer), *watched, self._owner, waits)
        if length < 0:
            os._exit(0)
        return link.value, wire.unpack(ctypes.string_at(buffer, length))

    def _hear(self, kind: bytes, news: bytes) -> None:
        # Building any optimizer imports this module, as do most packages, so all kinds share it.
        if is_first := COMPILER not in sys.modules:
            importlib.import_module(COMPILER)
            self._prepare_to_fork()
        self._warm.hear(kind, news)
        if is_first and not self._warm.is_busy():  # which would lose its share of the pages
            lib.covey_server_compact()

    def _prepare_to_fork(self) -> None:
        entry.prepare_server()
        if cuda_status() == 0:
            sys.exit(
                "Starting Python or importing torch also starts CUDA here, so jobs could not use "
                "it. Look for a sitecustomize.py, a .pth file or a PyTorch plug-in that does so."
            )
        # A job's garbage collector then leaves these objects alone, so their pages stay shared.
        gc.freeze()

    def _fork(self, link: int, serves_once: bool = False) -> None:
        with contextlib.suppress(OSError):  # the supervisor sees the link close
            child = os.fork()
            lib.covey_server_forked(child)
            if child == 0:
                self._warm.close_in_child()
                self._keep(link, Imported(), serves_once)
        os.close(link)

    def _keep(self, link: int, imported: Imported, serves_once: bool) -> NoReturn:
        status = 1
        try:
            gc.enable()
            keeper = lib.covey_keeper_open(link, serves_once)
            while lib.covey_keeper_next(keeper):
                try:
                    child = os.fork()
                except OSError as error:
                    child = -(error.errno or 1)
                if child == 0:
                    length = ctypes.c_int64()
                    launch = lib.covey_keeper_enter(keeper, length)
                    entry.run_job(ctypes.string_at(launch, length.value), imported, self._pools)
                lib.covey_keeper_watch(keeper, child)
            status = 0
        finally:
            os._exit(status)
