"""The fork server: a fresh Python that has imported PyTorch, and used neither CUDA nor a thread.

Each owner starts one and keeps it. It forks keepers, and they fork jobs.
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

from covey._jobs.native import lib
from covey._jobs.segments import memory_file
from covey._library import lib as covey_lib

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# Read when Python or PyTorch starts, so a change needs a new server.
_READ_AT_START = (
    *("PYTHON", "LD_", "LANG", "LC_", "PYTORCH_", "TORCH", "ATEN_", "NPY_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_"),
)
_NOT_READ_AT_START = (*_THREAD_COUNTS, "TORCHINDUCTOR_CACHE_DIR")

# Collection during the import would only waste time.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]; "
    "from covey._jobs.server import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
)


def _start_settings() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.copy().items()
        if name.startswith(_READ_AT_START) and name not in _NOT_READ_AT_START
    }


class Server:
    """The owner's end."""

    def __init__(self) -> None:
        self.settings = _start_settings()
        environment = os.environ | dict.fromkeys(_THREAD_COUNTS, "1")
        # With these, no import starts CUDA to count the GPUs.
        environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        self._output = memory_file()
        self.socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(None)
        theirs.settimeout(None)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        path = [entry for entry in sys.path if isinstance(entry, str)]
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    *flags,
                    "-uc",
                    _BOOT,
                    str(theirs.fileno()),
                    str(os.getpid()),
                    *path,
                ],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def last_words(self) -> str:
        size = os.fstat(self._output).st_size
        return os.pread(self._output, 4000, max(0, size - 4000)).decode(errors="replace").strip()

    def __del__(self) -> None:
        if hasattr(self, "process"):
            self.close()
            os.close(self._output)

    def close(self) -> None:
        self.socket.close()
        # In a forked child, poll finds no such child and counts it as ended.
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait()


_lock = threading.Lock()
_current: Server | None = None


def current_server() -> Server:
    """A run keeps the one it got, which lives for as long."""
    global _current
    with _lock:
        if (
            not _current
            or _current.process.poll() is not None
            or _current.settings != _start_settings()
        ):
            _current = Server()
        return _current


def _forget() -> None:
    global _current, _lock
    _current, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
atexit.register(_forget)


def _refuse_started_cuda() -> None:
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
            sys.exit(
                "Starting Python or importing torch also starts CUDA here, so jobs could not use "
                "it. Look for a sitecustomize.py, a .pth file or a PyTorch plug-in that does so."
            )


def serve(fd: int, owner: int) -> NoReturn:
    importlib.import_module("numpy.random")
    entry = importlib.import_module("covey._jobs.entry")
    pools = importlib.import_module("threadpoolctl").ThreadpoolController()
    run_job = functools.partial(entry.run_job, pools=pools)
    _prepare_to_fork(entry)
    # The first jobs need not wait for what only makes later ones faster.
    for _ in range(covey_lib.covey_available_cores()):
        if (link := lib.covey_server_next(fd, owner, False)) >= 0:
            _fork_keeper(fd, link, run_job, serves_once=True)
    # Building any optimizer imports it, which would cost every job a second or two.
    importlib.import_module("torch._dynamo")
    _prepare_to_fork(entry)
    lib.covey_server_compact()
    while (link := lib.covey_server_next(fd, owner, True)) >= 0:
        _fork_keeper(fd, link, run_job, serves_once=False)
    os._exit(0)


def _prepare_to_fork(entry: ModuleType) -> None:
    entry.prepare_server()
    _refuse_started_cuda()
    # A job's collections then leave these objects alone, and their pages shared.
    gc.freeze()


def _fork_keeper(fd: int, link: int, run_job: Callable[[bytes], None], serves_once: bool) -> None:
    with contextlib.suppress(OSError):  # the supervisor sees the link close
        child = os.fork()
        lib.covey_server_forked(child)
        if child == 0:
            os.close(fd)
            gc.enable()
            _keep(link, run_job, serves_once)
    os.close(link)


def _keep(link: int, run_job: Callable[[bytes], None], serves_once: bool) -> NoReturn:
    status = 1
    try:
        keeper = lib.covey_keeper_open(link, serves_once)
        while lib.covey_keeper_next(keeper):
            try:
                child = os.fork()
            except OSError as error:
                child = -(error.errno or 1)
            if child == 0:
                length = ctypes.c_int64()
                launch = lib.covey_keeper_enter(keeper, length)
                run_job(ctypes.string_at(launch, length.value))
            lib.covey_keeper_watch(keeper, child)
        status = 0
    finally:
        os._exit(status)
