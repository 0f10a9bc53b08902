"""A job's own process, from the fork to its exit."""

import atexit
import contextlib
import faulthandler
import functools
import gc
import io
import logging
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import sys
import threading
import traceback
import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from covey._base import labels, libwatch, wire
from covey._base.heap import instances_of
from covey._base.torch_internals import when_cuda_starts
from covey._jobs import returning
from covey._jobs.identity import main_globals
from covey._jobs.inputs import inputs
from covey._jobs.job import job
from covey._jobs.pickling.pickler import Arguments, PickleData, Unpickled, WithPolicy
from covey._jobs.process.connection import Connection
from covey._jobs.process.generators import seed_cpu_generators
from covey._jobs.process.population import PolicyStop
from covey._jobs.process.reruns import refuse_main_module
from covey._jobs.warm.job_imports import Imported, JobImports
from covey._jobs.warm.restart import Restart

_LONGEST_MESSAGE = 2000
_LONGEST_TRACE = 1 << 20
_LARGEST_EXCEPTION = 64 << 20


@dataclass
class _Definitions:
    """Gives a spawned child the caller's functions and classes, in place of running its script."""

    pickles: tuple[PickleData, ...]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Unpickled(self.pickles[0]).value.sources.install()
        _open(*self.pickles[1:])


def _open(function_data: PickleData, call_data: PickleData) -> tuple[Any, Arguments]:
    loaded = Unpickled(function_data)
    function, item = loaded.value, Unpickled(call_data, after=loaded).value
    if isinstance(function, WithPolicy):
        function, job()._policy = function.function, function.policy
    call = item if isinstance(item, Arguments) else Arguments((item,), {})
    job().config = call.args[0] if len(call.args) == 1 else call.kwargs
    return function, call


def prepare_server() -> None:
    """Does once what every job would repeat."""
    torch.manual_seed(0)
    libwatch.library()
    refuse_main_module()
    returning.dump_exception(ValueError(torch.zeros(1, device="cpu")))
    # The importers' listings of folders would go stale.
    sys.path_importer_cache.clear()
    # What PyTorch does at exit would take a job five times as long as all the rest.
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    atexit._clear()
    for handler in (
        logging.shutdown,
        vars(multiprocessing.util)["_exit_function"],
        finalize._exitfunc,
    ):
        atexit.register(handler)


def _set_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    faulthandler.disable()
    faulthandler.enable()
    # The log of a job that timed out then shows where it was.
    faulthandler.register(signal.SIGTERM, chain=True)
    os.register_at_fork(after_in_child=_stop_tracing_sigterm)


def _stop_tracing_sigterm() -> None:
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.unregister(signal.SIGTERM)


def _take_resources(pools: Any) -> None:
    threads = int(os.environ["COVEY_JOB_CPUS"])
    torch.set_num_threads(threads)
    if threads > 1:
        pools.limit(limits=threads, user_api="blas")
    fractions = os.environ.pop("COVEY_JOB_GPU_FRACTIONS")
    for device, fraction in enumerate(map(float, fractions.split(",") if fractions else ())):
        if fraction:
            # Lazily, since a job that has started CUDA cannot fork a process that uses CUDA.
            cap = functools.partial(torch.cuda.set_per_process_memory_fraction, fraction, device)
            when_cuda_starts(cap)


def _call(pickles: tuple[PickleData, ...], witness: inputs.Witness | None) -> Any:
    current = job()
    # Seed before unpickling, since imports may draw numbers; and after, since they may set seeds.
    seed_cpu_generators(current.seed)
    function, call = _open(*pickles[1:])
    # A new process copies this dict, and unpickles it before its target.
    inherited: Any = vars(multiprocessing.current_process())["_config"]
    inherited["covey"] = witness, _Definitions(pickles)
    seed_cpu_generators(current.seed)
    torch.manual_seed(current.seed)
    result = None
    try:
        result = function(*call.args, **call.kwargs)
    except (PolicyStop, Exception) as error:
        if not current._is_stopped_by(error):
            raise
    return current._finish(result)


def _may_write_on_closing(file: io.IOBase) -> bool:
    """Others stay open, since closing one would wait for any daemon thread that is reading it."""
    if isinstance(file, io.RawIOBase):  # which has no buffer
        return False
    return not file.readable() or (file.writable() and type(file).__module__ != "_io")


def _shut_down() -> None:
    """What the interpreter does at its end, without the second that tearing PyTorch down takes."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    main_globals().clear()
    # Only the job's own objects are listed: the server froze the rest.
    files = instances_of(io.IOBase)
    # Outermost first, since a gzip file still writes as it closes.
    files.sort(
        key=lambda file: (type(file) is not io.TextIOWrapper, type(file).__module__ == "_io")
    )
    for file in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(Exception):
            file.flush()
    gc.collect()
    for file in files:
        with contextlib.suppress(Exception):
            if _may_write_on_closing(file):
                file.close()


def _gpu_peak() -> int:
    if not torch.cuda.is_initialized():
        return 0
    with contextlib.suppress(RuntimeError):
        return max(map(torch.cuda.max_memory_reserved, range(torch.cuda.device_count())))
    return 0


def _tell_failure(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))[-_LONGEST_TRACE:]
    with contextlib.suppress(OSError):
        os.write(2, trace.encode(errors="backslashreplace"))
    message = "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_MESSAGE]
    if isinstance(error, SystemExit):
        message = f"exited with no result, by sys.exit({error.code!r})"
    pickled = returning.dump_exception(error)
    details = wire.pack(trace, pickled if len(pickled) <= _LARGEST_EXCEPTION else b"")
    inputs.tell(job()._ask, is_last=True)
    job()._ask("outcome", "raised", 0, 0, message, trace, details)


def _work(launch: bytes, pools: Any, imported: Imported) -> int:
    variables, payload = wire.unpack(launch)[2:]
    assigned = dict(os.fsdecode(each).split("=", 1) for each in wire.unpack(variables))
    os.environ.update(assigned)
    job.cache_clear()
    job()
    pid, address, restart = os.getpid(), os.environ["COVEY_JOB"], Restart()
    # Not the job's own, whose connecting tells a warm job that it is about to report.
    connection = functools.cache(lambda: Connection(address))
    try:
        result_path, order = wire.unpack(payload)
        *pickles, is_durable = pickle.loads(wire.unpack(order)[1])
        _set_signals()
        context = Unpickled(pickles[0]).value
        context.apply(assigned)
        if context.is_remote and not os.path.isdir(context.folder):
            notice = f"a node has no {context.folder}, so relative paths differ there"
            connection().ask("notice", notice)
        _take_resources(pools)
        folder = os.path.dirname(os.path.dirname(os.fsdecode(result_path)))
        witness = inputs.Witness(folder, context.sources.files) if is_durable else None
        setup = context.without_sources(), assigned
        JobImports(imported, connection, restart, setup).intercept()
        result = _call(tuple(pickles), witness)
        if os.getpid() != pid:
            return 0
        with libwatch.searching():
            size = returning.save(result, os.fsdecode(result_path), "result", is_durable)
    except returning.CannotSave as error:
        restart.release()
        job()._ask("outcome", "unsaved", 0, 0, str(error))
        return 1
    except BaseException as error:
        if os.getpid() != pid:
            raise
        restart.release()
        _tell_failure(error)
        _shut_down()
        return 1
    peak, summary = _gpu_peak(), labels.summarize(result)
    # Shut down first, since the job's threads may still be writing its files.
    _shut_down()
    restart.release()
    inputs.tell(job()._ask, is_last=True)
    ignores_sigterm = signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
    job()._ask("outcome", "returned", size, peak, "", "", "", summary, ignores_sigterm)
    return 0


def run_job(launch: bytes, imported: Imported, pools: Any) -> NoReturn:
    status = 1
    try:
        status = _work(launch, pools, imported)
    except SystemExit as leaving:  # in a process that the job has forked
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
