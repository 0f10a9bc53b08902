"""Compiled plans, and the threads that run them."""

import ctypes
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from covey._graph import Graph, Unsupported, Value
from covey._interrupt import Interrupts
from covey._library import PlanOptions, Status, array, check, error_for, last_error, lib
from covey._member import Member

_POLL_SECONDS = 0.05


class Plan:
    def __init__(
        self,
        graph: Graph,
        loss: Value | None,
        outputs: Sequence[Value],
        for_gpu: bool = False,
        sgd_only: bool = False,
    ) -> None:
        ids = array(ctypes.c_int, [value.id for value in outputs])
        self.handle = ctypes.c_void_p()
        status = lib.covey_plan_create(
            ctypes.byref(self.handle),
            graph.handle,
            PlanOptions(loss.id if loss else 0, ids, len(ids), for_gpu=for_gpu, sgd_only=sgd_only),
        )
        if status == Status.INVALID and not last_error().startswith("COVEY_KERNELS"):
            raise Unsupported(last_error())
        check(status)
        # Not at exit, when a daemon thread may still be running it.
        weakref.finalize(self, lib.covey_plan_destroy, self.handle).atexit = False
        self.trained = tuple(lib.covey_plan_trains(self.handle, i) for i in range(len(graph.slots)))
        self.output_shapes = [value.shape for value in outputs]
        info = lib.covey_plan_describe(self.handle)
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


class Threads:
    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.count: int = min(limit or sys.maxsize, lib.covey_available_cores())
        self._handle = ctypes.c_void_p()
        check(lib.covey_fleet_create(ctypes.byref(self._handle), limit or 0))
        weakref.finalize(self, lib.covey_fleet_destroy, self._handle).atexit = False

    def trim(self) -> None:
        lib.covey_fleet_trim(self._handle)

    def run(
        self,
        tasks: Any,
        members: Sequence[Member],
        interrupts: Interrupts,
        tick: Callable[[], None] = lambda: None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """However this ends, the run has ended, and the tasks say how far each one got."""
        if not tasks:
            return
        status = lib.covey_fleet_start(self._handle, tasks, len(tasks))
        if status == Status.OK:
            status = Status.RUNNING
            try:
                interrupts.allow_during(meanwhile)
                while (
                    status := lib.covey_fleet_wait(self._handle, _POLL_SECONDS)
                ) == Status.RUNNING:
                    interrupts.allow()
                    tick()
            finally:
                if status == Status.RUNNING:
                    lib.covey_fleet_cancel(self._handle)
                    lib.covey_fleet_wait(self._handle, -1)
        if status != Status.OK:
            message = re.sub(
                r"^task (\d+)", lambda task: f"member {members[int(task[1])].index}", last_error()
            )
            raise error_for(status, message)
