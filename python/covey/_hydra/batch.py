"""One of a sweeper's batches, as a call like `map`'s."""

import contextlib
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from covey._base.text import escape_directions
from covey._hydra import configs
from covey._hydra.callbacks import Callbacks
from covey._hydra.task import Task
from covey._jobs.executor import echo_log, exception_of
from covey._jobs.inputs import work
from covey._jobs.inputs.fingerprint import Fingerprints
from covey._jobs.map import MapCall
from covey._jobs.modules.user_modules import ModuleSources, files_behind
from covey._jobs.pickling.pickler import Arguments, Pickled
from covey._jobs.process.context import Context
from covey._jobs.run.run import Outcome, Run

logger = logging.getLogger("covey")


@dataclass
class Program:
    """What all batches share. The code stays as it was first seen, as it would in one process."""

    task: Task
    callbacks: Callbacks
    fingerprint: str = ""
    sources: ModuleSources = field(default_factory=lambda: ModuleSources({}))
    launched: int = 0


@contextlib.contextmanager
def _without_arguments() -> Iterator[None]:
    """A task may log them, and they differ when it resumes. What they decide is in its config."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments


class Batch(MapCall):
    """A job is known by its overrides, and its composed config is one of its inputs."""

    def __init__(self, program: Program, composed: list[DictConfig], folder: str) -> None:
        self._program, self._composed = program, composed
        self._overrides = list(map(configs.overrides_of, composed))
        self._contents = list(map(configs.contents_of, composed))
        settings = list(map(configs.settings_of, self._overrides))
        task: Any = program.task  # which takes a trial beside its item
        super().__init__(task, settings, folder, None, None)
        self._outcomes: dict[int, Outcome] = {}
        self._waiting: dict[int, JobReturn] = {}  # for those before them
        self.returns: list[JobReturn] = []
        # By inode, since a log may be set aside. A failed job's log grows when it runs again.
        self._logs = Path(folder, "logs")
        earlier = map(os.stat, () if program.launched else self._logs.glob("*.log"))
        self._printed = {log.st_ino: log.st_size for log in earlier}

    def _capture_context(self, run: Run, fingerprints: Fingerprints) -> Pickled:
        program = self._program
        if not program.fingerprint:
            with _without_arguments():
                program.fingerprint = fingerprints.of_function(program.task.code())
        named = files_behind(set().union(*(each.dotted_names for each in self._contents)))
        context = Context(program.task, named | fingerprints.late_imports)
        context.sources = ModuleSources(context.sources.files | program.sources.files)
        program.sources, self._kind = context.sources, context.kind_of(program.task)
        modules = work.pack_modules(context.sources, self._function, fingerprints)
        run.send("work", program.fingerprint, modules, program.launched)
        return self._dump(context, "the context", with_settings=False)

    def _job_message(
        self, run: Run, index: int, context: Pickled, fingerprints: Fingerprints
    ) -> bytes:
        settings, (compared, definitions, _) = self.results.configs[index], self._contents[index]
        trial = self._program.task.trial(self._composed[index], definitions)
        call = Arguments((settings,), {"trial": trial})
        sent = self._dump(call, "the config", after=self._function)
        overrides = sorted(self._overrides[index])
        with _without_arguments():
            digest = work.key_of((compared, definitions), sent, fingerprints)
        return run.job_message(
            fingerprints.of_item(overrides),
            settings,
            self._name,
            self._kind,
            (context.data, self._function.data, sent.data),
            work.pack_mapped(self._function, sent),
            (shlex.join(overrides) or "the job", digest),
        )

    def _finish(self, index: int, outcome: Outcome) -> None:
        super()._finish(index, outcome)
        self._outcomes[index] = outcome

    def _take(self, run: Run, verb: str, index: int, fields: list[bytes]) -> None:
        super()._take(run, verb, index, fields)
        if verb not in ("started", "skipped", "ended"):
            return
        number = int(fields[0])
        name = escape_directions(f"#{number} : {' '.join(self._overrides[index])}".rstrip(" :"))
        if verb == "started":
            logger.info("\t%s", name)
            return
        if verb == "ended" and (log := self._logs / f"{number}.log").exists():
            echo_log(str(log), self._printed.get(log.stat().st_ino, 0))
        outcome = self._outcomes.pop(index)
        record = self._waiting[index] = configs.describe_job(self._composed[index], number)
        if outcome.failed:
            logger.error("\t%s failed: %s", name, outcome.value)
            record.status = JobStatus.FAILED
            record.return_value = exception_of(outcome, f"job {name}", str(self._logs))
        else:
            logger.info("\t%s %s", name, "is done" if verb == "ended" else "was done before")
            record.status, record.return_value = JobStatus.COMPLETED, outcome.value
        while (first := len(self.returns)) in self._waiting:
            self.returns.append(self._waiting.pop(first))
            self._program.callbacks.gather(self._composed[first], self.returns[first])
