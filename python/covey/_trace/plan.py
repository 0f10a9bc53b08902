"""Compiled plans, and the threads that run them."""

import ctypes
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from covey._base.cuda_driver import Target
from covey._base.interrupts import Interrupts
from covey._base.libcovey import PlanOptions, Status, array, check, error_for, last_error, lib
from covey._base.torch_cuda import divide_allowance
from covey._members.member import Member
from covey._trace.graph import Graph, Unsupported, Value

_POLL_SECONDS = 0.05
_OK, _RUNNING = int(Status.OK), int(Status.RUNNING)  # an enum is slow to look up


class Plan:
    """Its outputs go to the host's memory, on whichever device it runs."""

    any_is_for_gpu = False  # until then, no run can take memory on a GPU

    def __init__(
        self,
        graph: Graph,
        summed: Value | None,
        outputs: Sequence[Value],
        target: Target | None = None,
        sgd_only: bool = False,
        padded_rows: int = 0,
    ) -> None:
        for_gpu = target is not None
        ids = array(ctypes.c_int, [value.id for value in outputs])
        self.handle = ctypes.c_void_p()
        options = PlanOptions(
            0, ids, len(ids), False, for_gpu, sgd_only, summed.id if summed else 0
        )
        options.has_host_outputs, options.padded_rows = True, padded_rows
        if target is not None:
            options.gpu_architecture, options.allows_tf32 = target
        status = lib.covey_plan_create(ctypes.byref(self.handle), graph.handle, options)
        if status == Status.INVALID and not last_error().startswith("COVEY_KERNELS"):
            raise Unsupported(last_error())
        check(status)
        Plan.any_is_for_gpu |= for_gpu
        # Not at exit, when a daemon thread may still be running it.
        weakref.finalize(self, lib.covey_plan_destroy, self.handle).atexit = False
        self.trained = tuple(lib.covey_plan_trains(self.handle, i) for i in range(len(graph.slots)))
        self.output_shapes = [tuple(value.shape) for value in outputs]
        self._output_dtypes = [value.dtype for value in outputs]
        info = lib.covey_plan_describe(self.handle)
        self.uses_tf32: bool = info.uses_tf32
        self.bytes: int = info.bytes
        self.passes: int = info.passes
        size = f"{info.bytes / 1e6:.3g} MB"
        if not for_gpu:
            self.description = (
                f"{info.passes} passes of {info.kernels.decode()} kernels over {size}"
            )
        elif info.kernels.startswith(b"resident"):
            self.description = "one CUDA kernel that keeps it on the chip for many steps"
        else:
            self.description = f"a CUDA graph of {info.passes} launches over {size}"

    def empty_outputs(self, *leading: int) -> list[torch.Tensor]:
        forms = zip(self.output_shapes, self._output_dtypes, strict=True)
        return [torch.empty(leading + shape, dtype=dtype, device="cpu") for shape, dtype in forms]


def _destroy(fleet: ctypes.c_void_p) -> None:
    lib.covey_fleet_destroy(fleet)
    divide_allowance()


class Threads:
    def __init__(self, limit: int | None) -> None:
        self.count: int = min(limit or sys.maxsize, lib.covey_available_cores())
        self._handle = ctypes.c_void_p()
        check(lib.covey_fleet_create(ctypes.byref(self._handle), limit or 0))
        weakref.finalize(self, _destroy, self._handle).atexit = False

    def trim(self, kept_bytes: int = sys.maxsize) -> None:
        """Frees each GPU's copies of data, and all but so much of its tables and working memory."""
        if Plan.any_is_for_gpu:
            lib.covey_fleet_trim_to(self._handle, kept_bytes)
            divide_allowance()

    def run(
        self,
        tasks: Any,
        members: Sequence[Member],
        interrupts: Interrupts,
        tick: Callable[[], None] | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        """However this ends, the run has ended, and the tasks say how far each one got."""
        if not (count := len(tasks)):
            return
        if Plan.any_is_for_gpu:
            divide_allowance()
        status = lib.covey_fleet_start(self._handle, tasks, count)
        if status == _OK:
            status = _RUNNING
            try:
                if meanwhile is None:
                    interrupts.allow()
                else:
                    interrupts.allow_during(meanwhile)
                while (status := lib.covey_fleet_wait(self._handle, _POLL_SECONDS)) == _RUNNING:
                    interrupts.allow()
                    if tick is not None:
                        tick()
            finally:
                if status == _RUNNING:
                    lib.covey_fleet_cancel(self._handle)
                    lib.covey_fleet_wait(self._handle, -1)
                if Plan.any_is_for_gpu:
                    divide_allowance()
        if status != _OK:
            message = re.sub(
                r"^task (\d+)",
                lambda task: f"member {members[int(task[1])].index}" if members else "drawing",
                last_error(),
            )
            raise error_for(status, message)
