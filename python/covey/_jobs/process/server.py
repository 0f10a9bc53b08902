"""The fork server: a fresh Python that has imported PyTorch, and used neither CUDA nor a thread.

Each calling process starts one server and keeps it. The server forks keepers, or has a warm server
do so. A keeper forks one job at a time, and waits for it.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

from covey._base import wire
from covey._base.libcovey import built_file
from covey._base.libcovey import lib as covey_lib
from covey._base.libprivate import lib
from covey._base.torch_internals import COMPILER
from covey._jobs.pickling.shared_memory import memory_file
from covey._jobs.process.cores import give_cores, unbinding_variables
from covey._jobs.process.warm_servers import LONGEST_MESSAGE, WarmServers
from covey._jobs.warm.hazards import cuda_status
from covey._jobs.warm.job_imports import Imported
from covey._jobs.warm.step import THREAD_COUNTS

# Python or PyTorch reads these variables as it starts, so a change needs a new server.
_READ_AT_START = (
    *("PYTHON", "LD_", "LANG", "LC_", "PYTORCH_", "TORCH", "ATEN_", "NPY_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_"),
)
_NOT_READ_AT_START = (*THREAD_COUNTS, "TORCHINDUCTOR_CACHE_DIR")

# Garbage collection during the import would only waste time.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]; "
    "from covey._jobs.process.server import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
)


def _start_settings() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.copy().items()
        if name.startswith(_READ_AT_START) and name not in _NOT_READ_AT_START
    }


class Server:
    """The caller's handle on the server's process."""

    def __init__(self) -> None:
        self._settings = _start_settings()
        environment = os.environ | dict.fromkeys(THREAD_COUNTS, "1") | unbinding_variables()
        # With these two settings, no import starts CUDA to count the GPUs.
        environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        # By a descriptor, since LD_PRELOAD cannot hold a path with a space in it.
        self._watcher = os.open(built_file("libcovey_watch.so"), os.O_RDONLY)
        watcher = f"/proc/{os.getpid()}/fd/{self._watcher}"
        environment["LD_PRELOAD"] = f"{environment.get('LD_PRELOAD', '')}:{watcher}"
        self._output = memory_file()
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)
        theirs.settimeout(None)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        path = [entry for entry in sys.path if isinstance(entry, str)]
        arguments = [str(theirs.fileno()), str(os.getpid()), *path]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-uc", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        give_cores(self._process.pid)

    def fileno(self) -> int:
        return self._socket.fileno()

    def is_usable(self) -> bool:
        return self._process.poll() is None and self._settings == _start_settings()

    def last_output(self) -> str:
        """What the server printed last, if it has died."""
        try:
            self._process.wait(0.1)
        except subprocess.TimeoutExpired:
            return ""
        size = os.fstat(self._output).st_size
        return wire.text(os.pread(self._output, 4000, max(0, size - 4000))).strip()

    def __del__(self) -> None:
        if not hasattr(self, "_process"):
            return
        self._socket.close()
        # In a forked child, poll finds no such child and counts it as ended.
        if self._process.poll() is None:
            self._process.kill()
            self._process.wait()
        os.close(self._output)
        os.close(self._watcher)


_lock = threading.Lock()
_current: Server | None = None


def current_server() -> Server:
    """The server for a new run. A run keeps its server alive, even once another is current."""
    global _current
    with _lock:
        if not _current or not _current.is_usable():
            _current = Server()
        return _current


def _forget() -> None:
    global _current, _lock
    _current, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
atexit.register(_forget)


def serve(fd: int, owner: int) -> NoReturn:
    importlib.import_module("numpy.random")
    entry = importlib.import_module("covey._jobs.process.entry")
    pools = importlib.import_module("threadpoolctl").ThreadpoolController()
    _Serving(fd, owner, entry, functools.partial(entry.run_job, pools=pools)).run()


class _Serving:
    def __init__(
        self, fd: int, owner: int, entry: ModuleType, run_job: Callable[[bytes, Imported], None]
    ) -> None:
        self._fd, self._owner, self._entry, self._run_job = fd, owner, entry, run_job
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
        # Building any optimizer imports this module, which would cost every job a second or two.
        importlib.import_module(COMPILER)
        self._prepare_to_fork()
        lib.covey_server_compact()
        while True:
            link, fields = news.pop(0) if news else self._next(waits=True)
            if link >= 0:
                self._warm.start_keeper(fields[1], link)
            elif fields and fields[0] == b"imports":
                self._warm.hear(*fields[1:])
            else:
                self._warm.listen()

    def _next(self, waits: bool) -> tuple[int, list[bytes]]:
        link, buffer, watched = ctypes.c_int(), self._buffer, (self._fd, self._warm.fileno())
        length = lib.covey_server_next(link, buffer, len(buffer), *watched, self._owner, waits)
        if length < 0:
            os._exit(0)
        return link.value, wire.unpack(ctypes.string_at(buffer, length))

    def _prepare_to_fork(self) -> None:
        self._entry.prepare_server()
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
                    self._run_job(ctypes.string_at(launch, length.value), imported)
                lib.covey_keeper_watch(keeper, child)
            status = 0
        finally:
            os._exit(status)
