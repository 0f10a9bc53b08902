"""Lets a job start further ranks of itself, as Lightning's DDP does.

That runs `python -m` with the name of the main module, and with the program's arguments, which
would start the whole multirun again. So the name is that of a module which repeats this job's call.
"""

import atexit
import contextlib
import fcntl
import functools
import importlib.machinery
import multiprocessing
import os
import pickle
import sys
from collections.abc import Iterator

from covey._jobs.job import job
from covey._jobs.pickling.pickler import Unpickled
from covey._jobs.pickling.shared_memory import memory_file

_VARIABLE = "COVEY_HYDRA_CALL"


class _MainSpec(importlib.machinery.ModuleSpec):
    @property
    def parent(self) -> str:
        """For the script's relative imports."""
        return sys.modules["__main__"].__package__ or ""


@contextlib.contextmanager
def offering_call() -> Iterator[None]:
    """Unless the call fails, the job ends only once its ranks have, which all hold a lock."""
    _, definitions = vars(multiprocessing.current_process())["_config"]["covey"]
    os.write(fd := memory_file(), pickle.dumps(definitions.pickles))
    os.environ[_VARIABLE] = f"/proc/{os.getpid()}/fd/{fd}"
    # With this ending, multiprocessing's children still leave it alone.
    sys.modules["__main__"].__spec__ = _MainSpec(f"{__package__}.__main__", None)
    # This runs after the task's own handlers, which may leave the process group with the others.
    atexit.register(wait := functools.partial(fcntl.flock, fd, fcntl.LOCK_EX))
    try:
        yield
    except BaseException:
        atexit.unregister(wait)
        raise


def repeat_call() -> None:
    fcntl.flock(fd := os.open(os.environ[_VARIABLE], os.O_RDONLY), fcntl.LOCK_SH)
    context, task, call = pickle.loads(os.read(fd, os.fstat(fd).st_size))
    Unpickled(context).value.apply(dict(os.environ))
    loaded = Unpickled(task)
    arguments = Unpickled(call, after=loaded).value
    (job().config,), trial = arguments.args, arguments.kwargs["trial"]
    trial.config.hydra.output_subdir = None  # the first rank has written it
    loaded.value.run(trial.config)
