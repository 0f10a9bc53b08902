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
import random
import signal
import sys
import threading
import traceback
import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from covey._jobs import labels, returning, wire
from covey._jobs.identity import main_globals
from covey._jobs.job import job
from covey._jobs.member import Stop
from covey._jobs.results import STOPPED
from covey._jobs.shipping import Call, Governed, Parcel, Receipt

_LONGEST_MESSAGE = 2000
_LONGEST_TRACE = 1 << 20
_LARGEST_EXCEPTION = 64 << 20


@dataclass
class _Definitions:
    """Gives a spawned child the caller's functions and classes, in place of running its script."""

    parcels: tuple[Parcel, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_definitions, (self.parcels,)


def _load_definitions(parcels: tuple[Parcel, ...]) -> _Definitions:
    Receipt(parcels[0]).value.sources.install()
    _open(*parcels[1:])
    return _Definitions(parcels)


def _open(function_parcel: Parcel, call_parcel: Parcel) -> tuple[Any, Call]:
    function = Receipt(function_parcel)
    item = Receipt(call_parcel, after=function).value
    governed = (
        function.value if isinstance(function.value, Governed) else Governed(function.value, None)
    )
    job()._policy = governed.policy
    call = item if isinstance(item, Call) else Call((item,), {})
    job().config = call.args[0] if len(call.args) == 1 else call.kwargs
    return governed.function, call


def prepare_server() -> None:
    """Does once what every job would repeat."""
    torch.manual_seed(0)
    returning.dump_exception(ValueError(torch.zeros(1, device="cpu")))
    # Its listings of folders would go stale.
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
            # Not before the job itself starts CUDA, after which it cannot fork a user of it.
            cap = functools.partial(torch.cuda.set_per_process_memory_fraction, fraction, device)
            torch.cuda._lazy_call(cap)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _call(parcels: tuple[Parcel, ...]) -> Any:
    current = job()
    # Before, for what imports draw; and after, since they may set seeds of their own.
    _seed(current.seed)
    function, call = _open(*parcels[1:])
    # A new process copies this dict, and unpickles it before its target.
    inherited: Any = vars(multiprocessing.current_process())["_config"]
    inherited["covey"] = _Definitions(parcels)
    _seed(current.seed)
    torch.manual_seed(current.seed)
    result = None
    with contextlib.suppress(Stop):
        result = function(*call.args, **call.kwargs)
    member = vars(current).get("_member")
    return {STOPPED: member.final_state} if member and member.is_stopped else result


def _shut_down() -> None:
    """What the interpreter does at its end, without the second that tearing PyTorch down takes."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    main_globals().clear()
    # Only the job's own objects are listed: the server froze the rest.
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    files = [each for each in objects if type(each) in kinds]
    del objects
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
            if not isinstance(file, io.RawIOBase):  # which holds nothing back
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
    job()._ask("outcome", "raised", 0, 0, message, trace, details)


def _work(launch: bytes, pools: Any) -> int:
    variables, payload = wire.unpack(launch)[2:]
    assigned = dict(os.fsdecode(each).split("=", 1) for each in wire.unpack(variables))
    os.environ.update(assigned)
    job.cache_clear()
    job()
    pid = os.getpid()
    try:
        result_path, order = wire.unpack(payload)
        *parcels, is_durable = pickle.loads(order)
        _set_signals()
        context = Receipt(parcels[0]).value
        context.apply(assigned)
        if context.travels and not os.path.isdir(context.folder):
            job()._ask("notice", f"a node has no {context.folder}, so relative paths differ there")
        _take_resources(pools)
        result = _call(tuple(parcels))
        if os.getpid() != pid:
            return 0
        size = returning.save(result, os.fsdecode(result_path), is_durable)
    except returning.CannotSave as error:
        job()._ask("outcome", "unsaved", 0, 0, str(error))
        return 1
    except BaseException as error:
        if os.getpid() != pid:
            raise
        _tell_failure(error)
        _shut_down()
        return 1
    peak, summary = _gpu_peak(), labels.summarize(result)
    # First, since the job's threads may still be writing its files.
    _shut_down()
    ignores_sigterm = signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
    job()._ask("outcome", "returned", size, peak, "", "", "", summary, ignores_sigterm)
    return 0


def run_job(launch: bytes, pools: Any) -> NoReturn:
    status = 1
    try:
        status = _work(launch, pools)
    except SystemExit as leaving:  # of a process that the job forked
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
