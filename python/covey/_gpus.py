"""GPUs as the native engine sees them, through the driver and without PyTorch."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator, Sequence

from torch import Tensor

from covey._interrupt import Interrupts
from covey._library import GpuInfo, check, last_error, lib

_CONTEXT_BYTES = 512 << 20


def count() -> tuple[int, str]:
    """With the reason, if there are none."""
    found = ctypes.c_int()
    status = lib.covey_gpu_count(found)
    return found.value, last_error() if status else ""


def describe(gpu: int) -> GpuInfo:
    info = GpuInfo()
    check(lib.covey_gpu_describe(info, gpu))
    return info


def free_bytes(gpu: int) -> int:
    found = ctypes.c_int64()
    check(lib.covey_gpu_free_memory(found, gpu))
    return min(found.value, allowance())


def allowance() -> int:
    """In a job that shares its card, what looks free may be reserved for the others."""
    reserved = os.environ.get("COVEY_JOB_GPU_MEMORY", "")
    if not reserved.isdecimal() or not int(reserved):
        return sys.maxsize
    return max(int(reserved) - _CONTEXT_BYTES, int(reserved) // 4)  # as the allocator is capped


def refusal(gpu: int, needs_verdict: bool) -> str | None:
    """Why the native engine must not use it."""
    info = GpuInfo()
    if lib.covey_gpu_describe(info, gpu):
        return last_error()
    if needs_verdict and not info.is_verified:
        return f"the native kernels are used on GPU {gpu} only once `covey doctor` has passed them"
    return None


@contextlib.contextmanager
def on_host(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Within it they hold copies on the CPU, where PyTorch's ops are the ones that covey knows."""
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original.to("cpu", copy=True)
        yield
    finally:
        with Interrupts():
            for tensor, original in zip(tensors, originals, strict=True):
                tensor.data = original
