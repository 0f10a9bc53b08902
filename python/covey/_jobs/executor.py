"""covey.Executor."""

import atexit
import concurrent.futures
import contextlib
import functools
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeVar

from covey._interrupt import Interrupts
from covey._jobs import labels, native, returning
from covey._jobs.cargo import Arena
from covey._jobs.context import Context
from covey._jobs.results import JobsFailed, account_of, describe_failures
from covey._jobs.run import GRACE_MILLISECONDS, Ending, Run, pack_options
from covey._jobs.shipping import Call, ship
from covey._jobs.supervisor import Opening

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Runs each submitted call as a job, in a fresh process. The options are those of `map`.

    A future raises the job's own exception where that can be pickled, and JobsFailed otherwise.
    """

    def __init__(
        self,
        *,
        gpus: int | None = None,
        gpu_memory: str | int | None = None,
        jobs_per_gpu: int | None = None,
        cpus: int | None = None,
        max_jobs: int | None = None,
        retries: int = 0,
        timeout: float | str | None = None,
        seed: int | None = None,
    ) -> None:
        options = pack_options(
            gpus=gpus,
            gpu_memory=gpu_memory,
            jobs_per_gpu=jobs_per_gpu,
            cpus=cpus,
            max_jobs=max_jobs,
            retries=retries,
            timeout=timeout,
            seed=seed,
        )
        self._queue = _Queue(Run(Opening(options, asks_first=True)))
        weakref.finalize(self, self._queue.close).atexit = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self._queue.submit(fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._queue.close()
        if cancel_futures:
            self._queue.cancel_all()
        if wait:
            self._queue.join()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> Literal[False]:
        # Jobs are not in the terminal's process group, so Ctrl-C has not reached them.
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._queue.stop()
        self.shutdown()
        return False


class _Future(Future[Any]):
    """Ctrl-C during a wait stops the jobs, as it would the workers of a process pool."""

    def __init__(self, queue: "_Queue") -> None:
        super().__init__()
        self._queue = weakref.ref(queue)

    def _wait(self, method: Callable[[float | None], Any], timeout: float | None) -> Any:
        try:
            return method(timeout)
        except KeyboardInterrupt:
            if queue := self._queue():
                queue.stop()
            raise

    def result(self, timeout: float | None = None) -> Any:
        return self._wait(super().result, timeout)

    def exception(self, timeout: float | None = None) -> Any:
        return self._wait(super().exception, timeout)


class _JobTraceback(Exception):
    """The cause of a job's exception, which shows where it was raised."""


@dataclass
class _Task:
    future: Future[Any]
    name: str
    held: list[Any]
    is_claimed: bool = False

    def claim(self) -> bool:
        """False if it was cancelled."""
        if not self.is_claimed:
            self.is_claimed = True
            self.future.set_running_or_notify_cancel()
        return not self.future.cancelled()


_queues: "weakref.WeakSet[_Queue]" = weakref.WeakSet()


class _Queue:
    """Apart from the Executor, so that its thread does not keep an abandoned one alive."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.echoes_logs = False
        self._arena = Arena(is_frozen=False)
        self._tasks: dict[int, _Task] = {}
        self._submitted = 0
        self._is_closed = False
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="covey", daemon=True)
        run.send("go")
        self._thread.start()
        _queues.add(self)

    def submit(self, fn: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Future[Any]:
        if not callable(fn):
            raise TypeError(f"submit takes a function, not a {type(fn).__name__}")
        name = labels.name_of(fn)
        held: list[Any] = []
        function = ship(fn, name, self._arena, held)
        call = ship(Call(arguments, keywords), "the call", self._arena, held, after=function)
        context = ship(Context.capture(fn), "the context", self._arena, held)
        parcels = context.parcel, function.parcel, call.parcel
        shown = arguments[0] if len(arguments) == 1 else keywords or arguments
        future = _Future(self)
        with self._lock, Interrupts():
            if self._run.halt:
                raise BrokenExecutor(str(self._run.halt))
            if self._is_closed or self._run.is_over:
                raise RuntimeError("cannot schedule new futures after shutdown")
            native.check_job_count(len(self._tasks) + 1)
            index = self._submitted
            message = self._run.job_message(b"%d" % index, shown, name, parcels)
            self._submitted += 1
            self._tasks[index] = _Task(future, f"job {index} ({name})", held)
            self._run.send_packed(message)
        future.add_done_callback(
            functools.partial(_drop_if_cancelled, weakref.ref(self._run), index)
        )
        return future

    def close(self) -> None:
        if self._pid == os.getpid():
            with self._lock:
                self._is_closed = True
                self._run.send("close")

    def cancel_all(self) -> None:
        for task in list(self._tasks.copy().values()):
            task.future.cancel()

    def stop(self) -> None:
        self._run.send("stop", GRACE_MILLISECONDS)
        self.cancel_all()

    def join(self) -> None:
        if self._pid != os.getpid() or threading.current_thread() is self._thread:
            return
        try:
            self._finished.wait()
        except KeyboardInterrupt:
            self.stop()
            self._finished.wait()
            raise

    def _follow(self) -> None:
        run = self._run
        try:
            while not run.is_over:
                run.wait()
                while message := run.take():
                    self._take(*message)
        except BaseException as error:  # such as a callback's SystemExit
            run.halt = RuntimeError(f"the executor's thread failed with {error!r}")
        with self._lock:
            run.is_over = True
        try:
            run.close()
            while self._tasks:
                task = self._tasks.popitem()[1]
                if task.claim():
                    task.future.set_exception(BrokenExecutor(str(run.halt or "it was stopped")))
        finally:
            self._finished.set()

    def _take(self, verb: str, index: int, fields: list[bytes]) -> None:
        if verb == "placed":
            self._run.send("confirm" if self._tasks[index].claim() else "cancel", index)
        elif verb == "ended" and fields[1] != b"interrupted":
            task = self._tasks.pop(index)
            if not task.claim():
                return
            ending = self._run.ending(fields)
            if ending.failed:
                task.future.set_exception(self._exception(task, ending))
                return
            if self.echoes_logs:
                _echo(os.path.join(self._run.folder, "logs", f"{int(fields[0])}.log"))
            task.future.set_result(ending.value)

    def _exception(self, task: _Task, ending: Ending) -> Exception:
        error = returning.load_exception(ending.pickled_exception)
        if error is None:
            logs = os.path.join(self._run.folder, "logs")
            return JobsFailed(describe_failures({task.name: ending.value}, 1, logs), [ending.value])
        error.__cause__ = _JobTraceback(f"from {task.name}:\n{account_of(ending.value)}")
        return error


def _echo(log: str) -> None:
    # A job that wrote nothing has no log, and the output may be closed.
    with (
        contextlib.suppress(OSError, ValueError, AttributeError),
        open(log, errors="replace") as file,
    ):
        shutil.copyfileobj(file, sys.stdout)


def _drop_if_cancelled(reference: "weakref.ref[Run]", index: int, future: Future[Any]) -> None:
    if future.cancelled() and (run := reference()):
        run.send("cancel", index)


@atexit.register
def _finish_all() -> None:
    """As with Python's own executors, a program waits for what it has submitted."""
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for queue in list(_queues):
        if was_interrupted:
            queue.stop()
        queue.close()
        queue.join()
