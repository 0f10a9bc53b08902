"""The fork server: a fresh Python that has imported PyTorch, and used neither CUDA nor a thread.

Each calling process starts one server and keeps it. serving.py is what that process runs.
"""

import atexit
import os
import select
import socket
import subprocess
import sys
import threading

from covey._base import wire
from covey._base.libcovey import built_file
from covey._jobs.pickling.shared_memory import memory_file
from covey._jobs.process.cores import give_cores, unbinding_variables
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
    "from covey._jobs.process.serving import Serving; Serving(*map(int, sys.argv[1:3])).run()"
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
        # A server that fails closes its socket some time before it exits.
        hang_up = select.poll()
        hang_up.register(self._socket, select.POLLHUP)
        try:
            self._process.wait(30 if hang_up.poll(0) else 0.1)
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
