"""A job's imports: it takes those that were made ahead of it, and tells its server of the others.

Modules that were imported ahead are hidden, and all that their imports changed is undone. A job
gets them at its own import statement, if all that they read is as it was. So a job that does not
import a package sees nothing of it.
"""

import contextlib
import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple, NoReturn

from covey._base.torch_internals import COMPILER
from covey._jobs.warm import loading
from covey._jobs.warm.changes import package_of, steering_lists
from covey._jobs.warm.step import Mismatch, Step, tensor_defaults

# A job that cannot use a warm import may have to start again, so later imports are never warm.
_EARLY_SECONDS = 30


class Lesson(NamedTuple):
    """A job has begun to import this module."""

    name: str
    origin: str | None
    variables: dict[str, str | None]  # those that the job has set or deleted
    folder: str
    earlier: tuple[str, ...]  # what it has imported so far


class Misfit(NamedTuple):
    """A job could not use the imports of these modules."""

    names: set[str]
    reason: str
    is_of_files: bool
    server: int


@dataclass
class Imported:
    """What a server has imported, by the name of each module, and why it has left others out."""

    steps: dict[str, Step] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    server: int = 0  # a warm server's pid


class JobImports:
    def __init__(self, imported: Imported, ask: Callable[..., Any], setup: Any) -> None:
        """`setup` is what a warm server for this job needs, should there be none yet."""
        self._imported, self._ask = imported, ask
        self._setup = None if imported.server else setup
        self._pid, self._variables = os.getpid(), dict(os.environ)
        self._defaults = tensor_defaults()
        self._steering = steering_lists()
        self._revealed: set[Step] = set()
        self._mismatches: dict[Step, Mismatch] = {}
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._lessons: list[Lesson] = []
        self._earlier: list[str] = []
        self._teaches = bool(imported.server)
        self._work_began = time.monotonic()  # had its imports taken no time

    def intercept(self) -> None:
        loading.intercept(self._load)
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    @loading.as_importlib
    def _load(self, spec: ModuleSpec) -> Any:
        step = self._imported.steps.get(spec.name)
        if step is None:
            return self._load_cold(spec)
        with self._lock:
            if spec.name == step.root and spec.origin != step.origin:
                self._mismatches[step] = Mismatch(step, f"{spec.origin} was found instead")
            mismatch = self._reveal(step, spec.name)
        if mismatch is None:  # and the job may have deleted the module since, to import it anew
            return sys.modules[spec.name] if spec.name in sys.modules else loading.load(spec)
        _explain(spec.name, mismatch.reason)
        if not step.can_run_twice:
            self._start_again(mismatch)
        if mismatch.is_of_files:
            self._tell_of(mismatch)
        try:
            return loading.load(spec)
        except Exception:  # as when a registry has its names already
            self._start_again(mismatch)

    def _reveal(self, step: Step, name: str) -> Mismatch | None:
        if step in self._revealed:
            return None
        if mismatch := self._mismatches.get(step) or self._check(step, name):
            self._mismatches[step] = mismatch
            return mismatch
        self._revealed.add(step)
        self._earlier.append(step.root)
        for change in step.changes:
            change.redo(self._in_place_of(change.holder))
        sys.modules.update(step.modules)
        step.assign_variables()
        step.repeat_in_job()
        return None

    def _in_place_of(self, holder: Any) -> Any:
        """A job may put another list in the place of one, as `catch_warnings` does."""
        pairs = zip(self._steering, steering_lists(), strict=True)
        return next((present for first, present in pairs if first is holder), holder)

    def _check(self, step: Step, name: str) -> Mismatch | None:
        # One module of a step brings all the others, which must then be harmless.
        is_foreign = name != step.root and package_of(step.root) not in sys.modules
        if is_foreign and (step.can_run_twice or any(each.replaces for each in step.changes)):
            return Mismatch(step, f"{name} was imported without {step.root}")
        for earlier in step.follows:
            if step.can_run_twice and not (earlier in self._revealed or earlier.only_adds_names):
                return Mismatch(earlier, f"{name} was imported without {earlier.root}")
        for needed, needed_name in ({s: s.root for s in step.follows} | step.needs).items():
            if mismatch := self._reveal(needed, needed_name):
                return mismatch
        return step.mismatch(self._variables.get("CUDA_VISIBLE_DEVICES"))

    def _start_again(self, mismatch: Mismatch) -> NoReturn:
        self._tell_of(mismatch)
        reason = f"it needs its own import of {mismatch.step.root}, since {mismatch.reason}"
        try:
            self._ask("outcome", "stale", 0, 0, reason)
        finally:
            # An exception could be caught, and would run the job's clean-up.
            with contextlib.suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)
            os._exit(1)

    @loading.as_importlib
    def _load_cold(self, spec: ModuleSpec) -> Any:
        if spec.name in self._imported.refused:  # the modules that it imports may yet be taken
            _explain(spec.name, self._imported.refused[spec.name])
            return loading.load(spec)
        if os.getpid() != self._pid or not loading.is_installed(spec):
            return loading.load(spec)
        was_within = getattr(self._thread, "is_within", False)
        self._note(spec, is_outermost=not was_within)
        self._thread.is_within, start = True, time.monotonic()
        try:
            return loading.load(spec)
        finally:
            self._thread.is_within = was_within
            self._work_began += 0 if was_within else time.monotonic() - start

    def _note(self, spec: ModuleSpec, is_outermost: bool) -> None:
        is_early = time.monotonic() - self._work_began < _EARLY_SECONDS
        if is_outermost and is_early and tensor_defaults() == self._defaults:
            now, start = dict(os.environ), self._variables
            changed = {n: now.get(n) for n in now | start if now.get(n) != start.get(n)}
            with contextlib.suppress(OSError):  # the folder has been removed
                lesson = Lesson(spec.name, spec.origin, changed, os.getcwd(), (*self._earlier,))
                self._lessons.append(lesson)
            self._earlier.append(spec.name)
        # A few more of PyTorch's own modules are not worth a server.
        self._teaches |= package_of(spec.name) not in sys.modules
        if (self._teaches and self._lessons) or spec.name == COMPILER:
            lessons, self._lessons = self._lessons, []
            self._tell(*lessons)

    def _tell_of(self, mismatch: Mismatch) -> None:
        step, reason, is_of_files = mismatch
        # Other steps that read the same would each cost a later job its start.
        others = set(self._imported.steps.values()) - self._revealed
        names = {each.root for each in others if not each.reads().isdisjoint(reason.split())}
        self._tell(Misfit({step.root, *names}, reason, is_of_files, self._imported.server))

    def _tell(self, *news: Lesson | Misfit) -> None:
        setup, self._setup = self._setup, None
        with contextlib.suppress(RuntimeError, OSError):  # the run has ended
            self._ask("imports", pickle.dumps((pickle.dumps(setup) if setup else b"", news)))


def _explain(name: str, reason: str) -> None:
    logging.getLogger("covey").debug("covey: this job imports %s itself, since %s", name, reason)
