"""What an import may leave in a process that jobs must not share, or that covey cannot undo."""

import contextlib
import ctypes
import decimal
import gc
import locale
import logging
import multiprocessing
import os
import pickle
import random
import resource
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch

from covey._jobs.warm.changes import steering_lists

_CUDA_NOT_INITIALIZED = 3
_LIMITS = [number for name, number in vars(resource).items() if name.startswith("RLIMIT_")]
_STATUS = ("Umask", "SigIgn", "SigBlk", "Cpus_allowed:")
_ATTENTION_KERNELS = [f for name, f in vars(torch.backends.cuda).items() if "_sdp_enabled" in name]
_REDUCED_PRECISION = [f"allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")]


def cuda_status() -> int:
    """0 once CUDA has started, and the cause if it has failed to."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return int(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
    return _CUDA_NOT_INITIALIZED


def _has_children() -> bool:
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def process_state() -> dict[str, Any]:
    """Each part, under the words that say what an import did if the part has changed."""
    status = Path("/proc/self/status").read_text().splitlines()
    maps = Path("/proc/self/maps").read_bytes().splitlines()
    return {
        "starts CUDA": (cuda_status(), torch.cuda.is_initialized()),
        "starts a thread": len(os.listdir("/proc/self/task")),
        "starts a process": _has_children(),
        "keeps a file or a socket open": len(os.listdir("/proc/self/fd")),
        "maps shared memory": [line for line in maps if b" rw-s " in line],
        "seeds or draws random numbers": (
            random.getstate(),
            pickle.dumps(np.random.get_state(legacy=False)),
            torch.get_rng_state().numpy().tobytes(),
        ),
        "handles a signal": list(map(signal.getsignal, signal.valid_signals())),
        "disables logging": logging.root.manager.disable,
        "changes the process": (
            [line for line in status if line.startswith(_STATUS)],
            (os.getcwd(), os.nice(0), list(map(resource.getrlimit, _LIMITS)), sys.argv[:]),
            (sys.stdin, sys.stdout, sys.stderr, sys.gettrace(), sys.getprofile()),
            (locale.setlocale(locale.LC_ALL), socket.getdefaulttimeout(), threading.stack_size()),
            (gc.isenabled(), gc.get_threshold(), decimal.getcontext().prec),
            multiprocessing.get_start_method(allow_none=True),
            list(map(id, steering_lists())),
        ),
        "changes a setting of NumPy or PyTorch": (
            (np.geterr(), np.get_printoptions(), torch.get_default_device()),
            (torch.is_grad_enabled(), torch.is_anomaly_enabled(), torch.get_num_threads()),
            (torch.backends.mkldnn.enabled, torch.multiprocessing.get_sharing_strategy()),
            [is_enabled() for is_enabled in _ATTENTION_KERNELS],
            [getattr(torch.backends.cuda.matmul, name) for name in _REDUCED_PRECISION],
            sys.float_info.min / 2 > 0,  # a library that was built with -ffast-math flushes it
        ),
    }
