"""covey.Executor."""

import atexit
import concurrent.futures
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeVar

from covey._base import labels, libprivate
from covey._base.interrupts import Interrupts
from covey._base.text import escape_directions, escaping_errors
from covey._jobs import returning
from covey._jobs.pickling.pickler import Arguments, pickle_for_job
from covey._jobs.pickling.tensor_buffers import Arena
from covey._jobs.process.context import Context
from covey._jobs.results import JobsFailed, account_of, describe_failures
from covey._jobs.run.run import GRACE_MILLISECONDS, Outcome, Run, pack_options
from covey._jobs.run.supervisor import RunRequest

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Runs each submitted call as a job, in a fresh process. The options are those of `map`.

    A future raises the job's own exception where that can be pickled, and JobsFailed otherwise.
    """

    _echoes_logs = False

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
        self._queue = _JobQueue(Run(RunRequest(options, asks_first=True)), self._echoes_logs)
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


class JoblibExecutor(Executor):
    """Prints its jobs' output, as joblib's own workers do, and can stop the jobs."""

    _echoes_logs = True

    def stop(self) -> None:
        self._queue.stop()
        self.shutdown()


class _Future(Future[Any]):
    """Ctrl-C during a wait stops the jobs, as it would the workers of a process pool."""

    def __init__(self, queue: "_JobQueue") -> None:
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
class _Submission:
    future: Future[Any]
    name: str
    held: list[Any]
    is_claimed: bool = False

    def claim(self) -> bool:
        """Marks the future as running. False if it was cancelled."""
        if not self.is_claimed:
            self.is_claimed = True
            self.future.set_running_or_notify_cancel()
        return not self.future.cancelled()


_queues: "weakref.WeakSet[_JobQueue]" = weakref.WeakSet()


class _JobQueue:
    """Separate from the Executor, so that this thread does not keep an abandoned Executor alive."""

    def __init__(self, run: Run, echoes_logs: bool) -> None:
        self._run, self._echoes_logs = run, echoes_logs
        self._arena = Arena(is_frozen=False)
        self._tasks: dict[int, _Submission] = {}
        self._submitted = 0
        self._is_closed = False
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="covey", daemon=True)
        run.send("go")
        self._thread.start()
        _queues.add(self)

    @escaping_errors
    def submit(self, fn: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Future[Any]:
        if not callable(fn):
            raise TypeError(f"submit takes a function, not a {type(fn).__name__}")
        name = labels.name_of(fn)
        held: list[Any] = []
        dump = functools.partial(pickle_for_job, arena=self._arena, held=held)
        function = dump(fn, name)
        call = dump(Arguments(arguments, keywords), "the call", after=function)
        context = Context(fn)
        pickles = dump(context, "the context", with_settings=False).data, function.data, call.data
        kind = context.kind_of(fn)
        shown = arguments[0] if len(arguments) == 1 else keywords or arguments
        future = _Future(self)
        with self._lock, Interrupts():
            if self._run.fatal_error:
                raise BrokenExecutor(str(self._run.fatal_error))
            if self._is_closed or self._run.is_over:
                raise RuntimeError("cannot schedule new futures after shutdown")
            libprivate.check_job_count(len(self._tasks) + 1)
            index = self._submitted
            message = self._run.job_message(b"%d" % index, shown, name, kind, pickles)
            self._submitted += 1
            label = escape_directions(f"job {index} ({name})")
            self._tasks[index] = _Submission(future, label, held)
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
        for task in self._tasks.copy().values():
            task.future.cancel()

    def stop(self) -> None:
        try:
            self.cancel_all()  # first, since the run's end would mark them as broken
        finally:
            self._run.send("stop", GRACE_MILLISECONDS)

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
            run.fatal_error = RuntimeError(f"the executor's thread failed with {error!r}")
        with self._lock:
            run.is_over = True
        try:
            run.close()
            while self._tasks:
                task = self._tasks.popitem()[1]
                if task.claim():
                    cause = str(run.fatal_error or "it was stopped")
                    task.future.set_exception(BrokenExecutor(cause))
        finally:
            self._finished.set()

    def _take(self, verb: str, index: int, fields: list[bytes]) -> None:
        if verb == "placed":
            self._run.send("confirm" if self._tasks[index].claim() else "cancel", index)
        elif verb == "ended" and fields[1] != b"interrupted":
            task = self._tasks.pop(index)
            if not task.claim():
                return
            outcome = self._run.outcome(fields)
            logs = os.path.join(self._run.folder, "logs")
            if outcome.failed:
                task.future.set_exception(exception_of(outcome, task.name, logs))
                return
            if self._echoes_logs:
                echo_log(os.path.join(logs, f"{int(fields[0])}.log"))
            task.future.set_result(outcome.value)


def exception_of(outcome: Outcome, name: str, logs: str) -> Exception:
    """A failed job's own exception where that could be pickled, and JobsFailed otherwise."""
    error = returning.load_exception(outcome.pickled_exception)
    if error is None:
        return JobsFailed(describe_failures({name: outcome.value}, 1, logs), [outcome.value])
    error.__cause__ = _JobTraceback(f"from {name}:\n{account_of(outcome.value)}")
    return error


def echo_log(log: str, start: int = 0) -> None:
    """Prints a job's log from a byte on: escaped for a terminal, and otherwise unchanged."""
    # A job that wrote nothing has no log, and the output may be closed.
    with (
        contextlib.suppress(OSError, ValueError, AttributeError),
        open(log, errors="replace", newline="") as file,  # or each tick of a bar would be a line
    ):
        file.seek(start)
        shown = escape_directions if hasattr(sys.stdout, "isatty") and sys.stdout.isatty() else str
        while block := file.read(1 << 16):
            sys.stdout.write(shown(block))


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
