"""Keeps a job from running its caller's script again, which would start all the jobs again.

Some libraries make their other ranks in that way. A job may still run that script for other work,
so the script is stopped only where it is sure to repeat the caller.
"""

import contextlib
import functools
import hashlib
import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from covey._base import labels
from covey._jobs.identity import main_globals
from covey._jobs.job import job

_VARIABLE = "COVEY_JOB_CALLER"
_REFUSAL = (
    "a job may not run its caller's script again, as Lightning's default DDP does for its other "
    'ranks; give Lightning devices=1 or strategy="ddp_spawn", start ranks with mp.spawn, or make '
    "each job a script of its own with `covey run`"
)
_first_calls: dict[str, str] = {}  # by the script that has made it


@functools.cache
def refuse_main_module() -> None:
    """A job's `__main__` has a made-up name, which Lightning would pass to `python -m`.

    An audit hook would do, but would make each `id` in the job five times as slow.
    """
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def checked(self: Any, args: Any, *more: Any, **named: Any) -> None:
        spec = main_globals().get("__spec__")
        name = spec.name if type(spec) is ModuleSpec else None  # a Hydra job's name can be run
        if isinstance(args, list | tuple) and list(args[:3]) == [sys.executable, "-m", name]:
            raise RuntimeError(_REFUSAL)
        start(self, args, *more, **named)

    subprocess.Popen.__init__ = checked  # type: ignore[method-assign]


def mark_caller(function: Any) -> dict[str, str]:
    """The variable by which this script would know that one of its jobs has started it.

    Fails if that is so. A script that is run again begins with the same function as the first time.
    """
    # The `__main__` of a job, or of its multiprocessing children, was not loaded from a file.
    script = getattr(main_globals().get("__loader__"), "path", None)
    if not script:
        return {}
    if script not in _first_calls:
        code = getattr(getattr(function, "func", function), "__code__", None)
        call = os.path.realpath(script), labels.name_of(function), code and code.co_firstlineno
        _first_calls[script] = hashlib.sha256(ascii(call).encode()).hexdigest()[:16]
    if os.environ.get(_VARIABLE) == _first_calls[script]:
        # This ends the job, which may be waiting for this process as one of its ranks.
        with contextlib.suppress(RuntimeError, OSError):  # the job has ended
            job()._ask("outcome", "raised", 0, 0, f"RuntimeError: {_REFUSAL}")
        raise RuntimeError(_REFUSAL)
    return {_VARIABLE: _first_calls[script]}
