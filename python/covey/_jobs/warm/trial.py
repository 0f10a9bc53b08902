"""Makes a job's imports in a warm server, and hides them again. A refusal ends the server."""

import contextvars
import cProfile
import functools
import gc
import importlib
import inspect
import os
import random
import signal
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import threadpoolctl
import torch

from covey._base.torch_internals import OPERATOR_REGISTRIES
from covey._jobs.warm import guards, hazards, loading, loggers
from covey._jobs.warm.changes import Change, Snapshot
from covey._jobs.warm.contents import ABSENT, globals_of, is_standard, package_of
from covey._jobs.warm.files import state_of
from covey._jobs.warm.job_imports import Imported, Lesson
from covey._jobs.warm.observer import Observer
from covey._jobs.warm.step import (
    THREAD_COUNTS,
    Step,
    is_of_one_job,
    search_path,
    tensor_defaults,
)

# An import hangs if this many seconds pass in which no module starts.
_LONGEST_MODULE = 20
# pandas and datasets load Arrow, whose allocator starts a thread that a fork does without anyway.
_ALLOCATOR, _NO_THREAD = "JE_ARROW_MALLOC_CONF", "background_thread:false"
_COVEYS_FOLDER = f"{Path(__file__).parents[1]}/"
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_FRESH_SEEDS = {"getpid", "monotonic", "now", "perf_counter", "seed", "time", "time_ns"}
# These draw from Python's generator as they are imported, for an id that decides no result.
_DRAW_IDS, _MOST_DRAWS = ("rich.style",), 8


@functools.cache
def servers_snapshot() -> Snapshot:
    """The server takes it once, for all the warm servers that it forks."""
    snapshot = Snapshot()
    gc.freeze()
    return snapshot


class Importer:
    def __init__(
        self, imported: Imported, settings: Callable[[], Any], refuse: Callable[[str], NoReturn]
    ) -> None:
        """The process must have the surroundings of a job. `settings` reads those that it took from
        its caller."""
        self.imported, self.refuse, self._settings = imported, refuse, settings
        self.gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ.update(dict.fromkeys(THREAD_COUNTS, "1"), CUDA_VISIBLE_DEVICES="")
        os.environ[_ALLOCATOR] = f"{os.environ.get(_ALLOCATOR, '')},{_NO_THREAD}".lstrip(",")
        self.loggers = loggers.registered()
        self.snapshot = servers_snapshot()
        self.snapshot.take_changes()  # the server's since, and the surroundings
        self._pools = {pool.filepath for pool in _pools()}

    def learn(self, lesson: Lesson) -> None:
        if lesson.name in sys.modules or lesson.name in self.imported.steps:
            return
        start = dict(os.environ)
        # No import can then set a seed that happens to be the present one.
        np.random.seed()
        torch.default_generator.seed()
        before = self._state()
        # Context variables cannot be unset, so the import gets a copy of them.
        step = contextvars.copy_context().run(_Trial(self, lesson).run)
        gc.collect()
        for deed, state in self._state().items():
            if state != before[deed]:
                self.refuse(f"its import {deed}")
        for name in os.environ.keys() - start.keys():
            del os.environ[name]
        os.environ.update(start)
        self.imported.steps.update(dict.fromkeys(step.modules, step))
        sys.path_importer_cache.clear()
        gc.freeze()

    def _state(self) -> dict[str, Any]:
        return hazards.process_state() | {"changes a setting of the caller's": self._settings()}

    def new_pools(self) -> list[Any]:
        new = [pool for pool in _pools() if pool.filepath not in self._pools]
        self._pools.update(pool.filepath for pool in new)
        return new


def _pools() -> list[Any]:
    return list(threadpoolctl.ThreadpoolController().lib_controllers)


class _Trial:
    def __init__(self, importer: Importer, lesson: Lesson) -> None:
        self._importer, self._lesson = importer, lesson
        self._snapshot, self._refuse = importer.snapshot, importer.refuse
        self._step = Step(lesson.name, lesson.origin, tensor_defaults(), search_path=search_path())
        self._observer = Observer(self._step, self._refuse, importer.gpus)
        self._profile = cProfile.Profile(subcalls=False, builtins=False)  # lists the code that ran
        self._earlier = sys.modules.copy()
        self._redone: list[Step] = []  # the earlier steps whose changes are in effect
        self._revealed: set[Step] = set()  # those whose modules can be seen too
        self._context = dict(contextvars.copy_context())  # as the import finds it
        steps = importer.imported.steps
        self._job_had = [steps[name] for name in lesson.earlier if name in steps]

    def run(self) -> Step:
        step = self._step
        for earlier in self._job_had:
            if package_of(earlier.root) != package_of(step.root):
                self._redo(earlier)
            elif earlier not in self._revealed:
                step.follows.append(earlier)
                self._reveal(earlier)
        settings = guards.settings()
        self._import()
        self._collect_modules()
        self._check_variables()
        self._check_generators()
        if step.folder not in (None, self._lesson.folder):
            self._refuse("the job changes its working directory before that import")
        self._add_guards(settings)
        step.changes += self._snapshot.take_changes()
        step.can_run_twice &= not any(c.home.startswith(OPERATOR_REGISTRIES) for c in step.changes)
        if self._lesson.is_late and not step.can_run_twice:
            self._refuse("it has compiled code, and the job imports it after its first effect")
        self._snapshot.add(
            (m for m in sys.modules.items() if self._earlier.get(m[0]) is not m[1]),
            [(c.home, c.new) for c in step.changes] + [(step.root, [*step.context.values()])],
        )
        for each in (step, *reversed(self._redone)):
            self._hide(each)
        loggers.hide_all_but(self._importer.loggers)
        return step

    def _import(self) -> None:
        sys.meta_path.insert(0, self)
        loading.intercept(self._load)
        try:
            with self._observer.watching(), self._profile:
                importlib.import_module(self._step.root)
        except BaseException as error:
            self._refuse(f"its import raises {error!r}")
        signal.alarm(0)
        loading.intercept(loading.load)
        sys.meta_path.remove(self)
        self._step.loggers.finish()
        for variable, value in contextvars.copy_context().items():
            if self._context.get(variable, ABSENT) is not value:
                self._step.context[variable] = value

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if "." not in name and not is_standard(name):
            self._step.sought.add(name)

    @loading.as_importlib
    def _load(self, spec: ModuleSpec) -> Any:
        signal.alarm(_LONGEST_MODULE)
        imported = self._importer.imported
        with self._observer.paused():
            if (earlier := imported.steps.get(spec.name)) and earlier not in self._revealed:
                self._step.needs[earlier] = spec.name
                self._reveal(earlier)
                return sys.modules[spec.name]
            if spec.name in imported.refused or (spec.has_location and loading.is_users(spec)):
                self._refuse(f"it imports {spec.name}")
            if spec.name == self._step.root and spec.origin != self._step.origin:
                self._refuse("the job finds it elsewhere")
        return self._load_drawing(spec) if spec.name in _DRAW_IDS else loading.load(spec)

    def _load_drawing(self, spec: ModuleSpec) -> Any:
        """Leaves the draws to the job, whose later numbers are then those of a cold start."""
        before = random.getstate()
        module = loading.load(spec)
        (replay := random.Random(0)).setstate(before)
        for words in range(_MOST_DRAWS):
            if replay.getstate() == random.getstate():
                self._step.actions.append(functools.partial(random.getrandbits, 32 * words))
                random.setstate(before)
                break
            replay.getrandbits(32)
        return module

    def _redo(self, step: Step) -> None:
        if step in self._redone:
            return
        for needed in (*step.follows, *step.needs):
            self._redo(needed)
        # A cold job would import it only now, after what this import has done so far.
        if self._step.needs and (
            self._step.assigned.keys() & step.variables or self._is_disturbed(step)
        ):
            self._refuse(f"it sets something that the import of {step.root} reads")
        self._redone.append(step)
        for change in step.changes:
            change.redo(change.holder)
            change.redo(self._copy_of(change.holder))
        step.redo_settings()
        self._context |= step.context

    def _is_disturbed(self, step: Step) -> bool:
        """Python's own modules have the observer's wrappers now, and its filter."""
        own = (g for g in step.guards if not is_standard(g.name) or ".getLogger(" in g.name)
        return any(g.changed() for g in own) or not all(change.fits() for change in step.changes)

    def _reveal(self, step: Step) -> None:
        self._redo(step)
        for needed in (*step.follows, *step.needs):
            if needed not in self._revealed:
                self._reveal(needed)
        self._revealed.add(step)
        sys.modules.update(step.modules)
        self._earlier.update(step.modules)

    def _copy_of(self, holder: Any) -> Any:
        return self._earlier if holder is sys.modules else self._snapshot.copy_of(holder)

    def _hide(self, step: Step) -> None:
        for change in reversed(step.changes):
            change.undo(change.holder)
            change.undo(self._copy_of(change.holder))
        step.loggers.undo()
        for name in step.modules:
            sys.modules.pop(name, None)

    def _collect_modules(self) -> None:
        step = self._step
        for name, module in self._earlier.items():
            if (present := sys.modules.get(name, ABSENT)) is not module:
                step.changes.append(Change(name, sys.modules, name, module, present, True))
        step.modules = {
            n: m for n, m in sys.modules.items() if not (n in self._earlier or is_standard(n))
        }
        hidden = self._importer.imported.steps
        for name in step.modules.keys() & hidden.keys():
            self._refuse(f"its import replaces {name}")
        step.missed = step.sought - sys.modules.keys() - hidden.keys()
        for module in step.modules.values():
            path = globals_of(module).get("__file__")
            if isinstance(path, str):
                step.files.add(path, state_of(path))
                step.can_run_twice &= not path.endswith(".so")
        step.files.pack()
        if not step.can_run_twice or self._observer.read_by_c.intersection(THREAD_COUNTS):
            step.pools = self._importer.new_pools()

    def _check_variables(self) -> None:
        step = self._step
        # A job sets the size of the pools that threadpoolctl knows.
        by_c = self._observer.read_by_c.difference(
            [_ALLOCATOR], THREAD_COUNTS if step.pools else ()
        )
        step.variables = {
            n: os.environ.get(n) for n in by_c - step.assigned.keys()
        } | step.variables
        for earlier in self._revealed:  # which guards them itself, and a job reveals it first
            for name in earlier.assigned:
                step.variables.pop(name, None)
        for name, value in step.variables.items():
            if is_of_one_job(name):
                self._refuse(f"its import reads {name}, which covey sets for each job")
            if self._lesson.variables.get(name, value) != value:
                self._refuse(f"its import reads {name}, which the job sets")

    def _check_generators(self) -> None:
        for code, names in {code: names for _, code, names in self._observer.imports}.items():
            is_fresh = code.co_name == "<module>" and _FRESH_SEEDS & _names_at_import(code)
            if is_fresh and any(issubclass(type(value), _GENERATORS) for value in names.values()):
                self._refuse(f"{names.get('__name__')} may seed a generator by its time or process")

    def _add_guards(self, settings: list[guards.Condition]) -> None:
        step, imports = self._step, self._observer.imports
        ran = [each.code for each in self._profile.getstats()]
        codes = [code for code in ran if isinstance(code, types.CodeType)]
        reach = guards.Reach(self._snapshot, (c for c in codes if not _is_coveys(c)))
        for module, code, _ in imports:
            reach.follow(module, code.co_filename)
        for name, module in self._earlier.items():
            if not is_standard(name):
                reach.follow(module, str(globals_of(module).get("__file__")))
        step.guards += reach.guards(self._context)
        step.guards += step.loggers.conditions.values()
        for setting in settings:
            names = setting.name.split()
            if reach.has_any(names) or (step.output and setting.name == guards.OUTPUT):
                step.guards.append(setting._replace(name=names[-1]))


def _is_coveys(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_COVEYS_FOLDER)


def _names_at_import(code: types.CodeType) -> set[str]:
    """The names in the code and in its class bodies, but not in functions that it only defines."""
    names = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType) and not inner.co_flags & inspect.CO_OPTIMIZED:
            names |= _names_at_import(inner)
    return names
