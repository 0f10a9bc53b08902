"""A job's imports: it takes those that were made ahead of it, and tells its server of the others.

Modules that were imported ahead are hidden, and all that their imports changed is undone. A job
gets them at its own import statement, if all that they read is as it was. So a job that does not
import a package sees nothing of it.
"""

import contextlib
import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any, NamedTuple

from covey._base import libwatch
from covey._base.torch_internals import COMPILER, operator_count
from covey._jobs.warm import loading
from covey._jobs.warm.changes import steering_lists
from covey._jobs.warm.contents import package_of
from covey._jobs.warm.restart import LONGEST_HOLD, Restart
from covey._jobs.warm.step import Mismatch, Step, tensor_defaults


class Lesson(NamedTuple):
    """A job has begun to import this module."""

    name: str
    origin: str | None
    variables: dict[str, str | None]  # those that the job has set or deleted
    folder: str
    earlier: tuple[str, ...]  # what it has imported so far
    is_late: bool  # the job could no longer start again


class Misfit(NamedTuple):
    """A job could not use the imports of these modules."""

    names: set[str]
    reason: str
    server: int
    is_of_files: bool = False
    is_unused: bool = False  # it has not imported them in time


@dataclass
class Imported:
    """What a server has imported, by the name of each module, and why it has left others out."""

    steps: dict[str, Step] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    server: int = 0  # a warm server's pid


class JobImports:
    def __init__(
        self, imported: Imported, connection: Callable[[], Any], restart: Restart, setup: Any
    ) -> None:
        """`setup` is what a warm server for this job needs, should there be none yet."""
        self._imported, self._connection, self._restart = imported, connection, restart
        self._setup = None if imported.server else setup
        self._pid, self._variables = os.getpid(), dict(os.environ)
        self._defaults = tensor_defaults()
        self._steering = steering_lists()
        self._revealed: set[Step] = set()
        self._mismatches: dict[Step, Mismatch] = {}
        self._outdated: set[Step] = set()  # as the server has been told
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._lessons: list[Lesson] = []
        self._earlier: list[str] = []
        self._teaches = bool(imported.server)
        # The steps that cannot run twice, until the job has taken them.
        self._awaited = {step for step in set(imported.steps.values()) if not step.can_run_twice}
        self._import_seconds = 0.0
        self._extensions = 0  # that the job has loaded itself
        self._has_more_to_teach = True

    def intercept(self) -> None:
        if not libwatch.library():  # as when the system ignores LD_PRELOAD
            return
        libwatch.library().covey_watch_await_effect()
        self._hold()
        loading.intercept(self._load)
        os.register_at_fork(after_in_child=self._renew_lock)

    def _hold(self) -> None:
        if names := {step.root for step in self._awaited}:
            reason = f"{min(names)} was not among its first imports"
            news = self._pack(Misfit(names, reason, self._imported.server, is_unused=True))
            self._restart.hold(news, reason)
        else:
            self._restart.release()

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
            if not self._awaited.isdisjoint(self._revealed):
                self._awaited -= self._revealed
                self._hold()
                self._send_lessons(has_ended=False)
        if mismatch is None:  # and the job may have deleted the module since, to import it anew
            return sys.modules[spec.name] if spec.name in sys.modules else loading.load(spec)
        _explain(spec.name, mismatch.reason)
        if not step.can_run_twice:
            reason = f"it needs its own import of {mismatch.step.root}: {mismatch.reason}"
            self._restart.now(self._pack(self._misfit(mismatch)), reason)
            raise ImportError(f"the job cannot start again, and {reason}", name=spec.name)
        if mismatch.is_of_files and mismatch.step not in self._outdated:
            self._outdated.add(mismatch.step)
            self._tell(self._misfit(mismatch))
        return loading.load(spec)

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
        step.redo_settings()
        step.repeat_in_job()
        return None

    def _in_place_of(self, holder: Any) -> Any:
        """A job may put another list in the place of one, as `catch_warnings` does."""
        pairs = zip(self._steering, steering_lists(), strict=True)
        return next((present for first, present in pairs if first is holder), holder)

    def _check(self, step: Step, name: str) -> Mismatch | None:
        # One module of a step brings all the others.
        if name != step.root and package_of(step.root) not in sys.modules:
            return Mismatch(step, f"{name} was imported without {step.root}")
        for earlier in step.follows:
            if step.can_run_twice and not (earlier in self._revealed or earlier.only_adds_names):
                return Mismatch(earlier, f"{name} was imported without {earlier.root}")
        for needed, needed_name in ({s: s.root for s in step.follows} | step.needs).items():
            if mismatch := self._reveal(needed, needed_name):
                return mismatch
        return step.mismatch(self._variables.get("CUDA_VISIBLE_DEVICES"))

    @loading.as_importlib
    def _load_cold(self, spec: ModuleSpec) -> Any:
        if not loading.is_installed(spec) or os.getpid() != self._pid:
            return loading.load(spec)
        self._extensions += isinstance(spec.loader, ExtensionFileLoader)
        if spec.name in self._imported.refused:  # the modules that it imports may yet be taken
            _explain(spec.name, self._imported.refused[spec.name])
            return loading.load(spec)
        if getattr(self._thread, "is_within", False):
            self._teach(spec)
            return loading.load(spec)
        return self._load_outermost(spec)

    @loading.as_importlib
    def _load_outermost(self, spec: ModuleSpec) -> Any:
        had_effect, start = _had_effect(), time.process_time()
        # Well within the limit, since a later job may be slower.
        is_late = had_effect or start - self._import_seconds > LONGEST_HOLD / 2
        compiled = self._extensions - isinstance(spec.loader, ExtensionFileLoader), operator_count()
        self._add_lesson(spec, is_late)
        self._teach(spec)
        self._thread.is_within = True
        try:
            return loading.load(spec)
        finally:
            self._thread.is_within = False
            self._import_seconds += time.process_time() - start
            # A job that takes this import repeats none of its effects.
            if not had_effect:
                libwatch.library().covey_watch_await_effect()
            if is_late and compiled != (self._extensions, operator_count()):
                _explain(spec.name, "it has compiled code, and comes after the job's first effect")
                # Later imports may need this one.
                self._has_more_to_teach = False
                self._lessons = [each for each in self._lessons if each.name != spec.name]
            self._send_lessons(has_ended=True)

    def _add_lesson(self, spec: ModuleSpec, is_late: bool) -> None:
        if self._has_more_to_teach and tensor_defaults() == self._defaults:
            now, start = dict(os.environ), self._variables
            changed = {n: now.get(n) for n in now | start if now.get(n) != start.get(n)}
            with contextlib.suppress(OSError):  # the folder has been removed
                place = changed, os.getcwd(), (*self._earlier,)
                self._lessons.append(Lesson(spec.name, spec.origin, *place, is_late))
            self._earlier.append(spec.name)

    def _teach(self, spec: ModuleSpec) -> None:
        # A few more of PyTorch's own modules are not worth a server.
        self._teaches |= package_of(spec.name) not in sys.modules
        self._send_lessons(has_ended=False, always=spec.name == COMPILER)

    def _send_lessons(self, has_ended: bool, always: bool = False) -> None:
        """A late import is a lesson only if it ends with no compiled code loaded."""
        ready = [each for each in self._lessons if has_ended or not each.is_late]
        # A held job may turn out to import other packages than the server has, and not more.
        if (self._teaches and ready and not self._restart.is_held) or always:
            self._lessons = self._lessons[len(ready) :]
            self._tell(*ready)

    def _misfit(self, mismatch: Mismatch) -> Misfit:
        step, reason, is_of_files = mismatch
        # Other steps that read the same would each cost a later job its start.
        others = set(self._imported.steps.values()) - self._revealed
        names = {each.root for each in others if not each.reads().isdisjoint(reason.split())}
        return Misfit({step.root, *names}, reason, self._imported.server, is_of_files)

    def _pack(self, *news: Lesson | Misfit) -> bytes:
        setup, self._setup = self._setup, None
        return pickle.dumps((pickle.dumps(setup) if setup else b"", news))

    def _tell(self, *news: Lesson | Misfit) -> None:
        if os.getpid() != self._pid:
            return
        # The run may have ended.
        with contextlib.suppress(RuntimeError, OSError), libwatch.searching():
            self._connection().ask("imports", self._pack(*news))


def _had_effect() -> bool:
    return bool(libwatch.library().covey_watch_had_effect())


def _explain(name: str, reason: str) -> None:
    logging.getLogger("covey").debug("covey: this job imports %s itself, since %s", name, reason)
