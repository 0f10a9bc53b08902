"""covey.map."""

import contextlib
import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

from covey._base import labels, libprivate, nested, wire
from covey._base.interrupts import Interrupts
from covey._base.progress import new_bar, shows_bar
from covey._base.text import escaping_errors
from covey._jobs.inputs import work
from covey._jobs.inputs.fingerprint import Fingerprints
from covey._jobs.pickling.pickler import Pickled, WithPolicy, pickle_for_job
from covey._jobs.pickling.tensor_buffers import Arena
from covey._jobs.process.context import Context
from covey._jobs.process.reruns import mark_caller
from covey._jobs.process.server import current_server
from covey._jobs.results import (
    NOT_RUN,
    JobsFailed,
    Results,
    Stopped,
    describe_failures,
    read_report,
)
from covey._jobs.run.backend import Backend, NodeSetup
from covey._jobs.run.cluster_run import ClusterRun
from covey._jobs.run.run import GRACE_MILLISECONDS, Outcome, Run, pack_options
from covey._jobs.run.supervisor import RunRequest
from covey._search import lineage
from covey._search.policies import PBT, Policy, check_policy, space_of

T = TypeVar("T")

_BATCH = 256


def map(
    fn: Callable[[T], Any],
    items: Iterable[T],
    *,
    gpus: int | None = None,
    gpu_memory: str | int | None = None,
    jobs_per_gpu: int | None = None,
    cpus: int | None = None,
    max_jobs: int | None = None,
    retries: int = 0,
    timeout: float | str | None = None,
    seed: int | None = None,
    dir: str | os.PathLike[str] | None = None,
    changed: Literal["error", "keep", "rerun"] = "error",
    errors: Literal["raise", "return"] = "raise",
    policy: Policy | None = None,
    backend: Backend | None = None,
    progress: bool | None = None,
) -> Results:
    """Calls `fn(item)` for each item, each in a fresh process, and gives the results in order.

    Args:
        gpus: for each job; by default 1 where there are GPUs, else 0.
        gpu_memory: lets jobs share a GPU: a size such as "3GB", with CUDA's context, or "auto".
        jobs_per_gpu: lets at most this many jobs share a GPU.
        cpus: cores for each job; by default an equal share.
        max_jobs: at most this many at once; by default what the GPUs hold, or one per core.
        retries: how often a failed job runs again.
        timeout: seconds, or a time such as "2h", after which an attempt fails.
        seed: from which the jobs' seeds derive; by default a new one.
        dir: keeps logs and results; the same call again skips the jobs that are done.
        changed: what to do if a job in `dir` ran with other code, files or variables than it
            would now: raise a ValueError that names them, keep its result, or run it again.
        errors: "raise" raises JobsFailed once every job has had its chance; "return" puts a
            Failure in the list.
        policy: covey.PBT, ASHA or EarlyStopping, which act when a job calls `report`.
        backend: covey.Slurm or covey.Ray, to run the jobs on a cluster's nodes.
        progress: whether to show a bar; by default on a terminal and in a notebook.
    """
    _check(fn, errors, policy, backend, dir)
    if changed not in ("error", "keep", "rerun"):
        raise ValueError(f'changed must be "error", "keep" or "rerun", not {changed!r}')
    for_each_job = pack_options(
        gpus=gpus, gpu_memory=gpu_memory, jobs_per_gpu=jobs_per_gpu, cpus=cpus, timeout=timeout
    )
    options = for_each_job + pack_options(
        max_jobs=max_jobs, retries=retries, seed=seed, changed=changed
    )
    options += pack_options(**policy._options()) if policy else b""
    configs = _listed(items)
    if not configs:
        return Results()
    if isinstance(policy, PBT):
        _check_members(configs)
    if backend is None:
        current_server()  # to import PyTorch while the function is pickled
    call = MapCall(fn, configs, None if dir is None else os.path.abspath(dir), policy, backend)
    request = RunRequest(options, call.folder)
    node_setup = NodeSetup(for_each_job, gpus, call.held)
    run = ClusterRun(request, backend, node_setup) if backend else Run(request)
    with contextlib.closing(run):
        call.submit(run)
        call.follow(run, shows_bar(progress))
    if call.failed and errors == "raise":
        failures = {call.name(index): call.results[index] for index in sorted(call.failed)}
        logs = os.path.join(run.folder, "logs")
        raise JobsFailed(describe_failures(failures, len(configs), logs), call.results)
    return call.results


def _check(fn: Any, errors: Any, policy: Any, backend: Any, folder: Any) -> None:
    if not callable(fn):
        raise TypeError(f"map takes a function and then the items, not a {type(fn).__name__}")
    if errors not in ("raise", "return"):
        raise ValueError(f'errors must be "raise" or "return", not {errors!r}')
    check_policy(policy)
    if backend is not None and not isinstance(backend, Backend):
        raise TypeError(f"backend must be covey.Slurm(...) or covey.Ray(...), not {backend!r}")
    if folder is not None and (not os.fspath(folder) or "\0" in os.fsdecode(folder)):
        raise ValueError(f"dir must name a folder, not {folder!r}")


def _check_members(items: list[Any]) -> None:
    if len(items) < 2:
        raise ValueError("PBT needs at least two items")
    for index, item in enumerate(items):
        if not (nested.is_mapping(item) or nested.has_attributes(item)):
            raise TypeError(
                "PBT changes a job's item, so that must be a dict, a dataclass, a Namespace or an "
                f"OmegaConf config, but items[{index}] is a {type(item).__name__}"
            )


def _listed(items: Iterable[Any]) -> list[Any]:
    listed, as_drawn = [], []
    for item in itertools.islice(items, libprivate.JOB_LIMIT + 1):
        listed.append(item)
        if isinstance(items, Iterator):
            as_drawn.append(item.copy() if type(item) in (dict, list) else item)
    libprivate.check_job_count(len(listed))
    # A generator may change one dict and yield it again.
    is_reused = any(first is second for first, second in itertools.pairwise(listed))
    return as_drawn if as_drawn and is_reused else listed


class MapCall:
    @escaping_errors
    def __init__(
        self,
        fn: Callable[[Any], Any],
        configs: list[Any],
        folder: str | None,
        policy: Policy | None,
        backend: Backend | None,
    ) -> None:
        mark_caller(fn)  # before a script that is run again finds its folder in use
        self.folder = folder
        self._space = space_of(policy)
        self.results = Results([NOT_RUN] * len(configs))
        self.results.configs = configs
        self.results.reports = [[] for _ in configs]
        if policy:
            self.results._ranking = policy._options()["policy"], policy.metric, policy.mode
        self.failed: set[int] = set()
        self._ended = 0
        self._running: set[int] = set()
        self._last: dict[int, tuple[bytes, bytes]] = {}  # the last report of each running job
        self._name = labels.name_of(fn)
        self.held: list[Any] = []
        arena = Arena(is_frozen=True, is_remote=bool(backend))
        self._dump = functools.partial(pickle_for_job, arena=arena, held=self.held)
        self._function = self._dump(WithPolicy(fn, policy) if policy else fn, self._name)
        self._fn, self._policy, self._backend = fn, policy, backend

    def name(self, index: int) -> str:
        return f"job {index} ({labels.describe(self.results.configs[index])[0]})"

    def _capture_context(self, run: Run, fingerprints: Fingerprints) -> Pickled:
        """Pickles the context. The fingerprint comes first, since making it finds the modules that
        the function will import."""
        lines = work.fingerprint_of(self._fn, self._policy, fingerprints) if self.folder else ""
        copies_shell_variables = bool(self._backend and self._backend._needs_shells_variables)
        imports = fingerprints.late_imports
        context = Context(self._fn, imports, bool(self._backend), copies_shell_variables)
        self._kind = context.kind_of(self._fn)
        if self.folder:
            modules = work.pack_modules(context.sources, self._function, fingerprints)
            run.send("work", lines, modules)
        return self._dump(context, "the context", with_settings=False)

    @escaping_errors
    def submit(self, run: Run) -> None:
        """Nothing is recorded or started unless every item can be sent."""
        fingerprints = Fingerprints(os.getcwd() if run.has_relative_paths else None)
        context = self._capture_context(run, fingerprints)
        batch = []
        for index in range(len(self.results)):
            batch.append(self._job_message(run, index, context, fingerprints))
            if len(batch) == _BATCH:
                run.send_packed(b"".join(batch))
                batch.clear()
        run.send_packed(b"".join([*batch, wire.message("close"), wire.message("go")]))

    def _job_message(
        self, run: Run, index: int, context: Pickled, fingerprints: Fingerprints
    ) -> bytes:
        item = self.results.configs[index]
        # Two parts of an item may be one object, and PBT must vary only the one that it names.
        own = nested.copy_for(item, self._space) if self._space else item
        sent = self._dump(own, f"items[{index}]", after=self._function)
        pickles = context.data, self._function.data, sent.data
        key = work.key_of(item, sent, fingerprints) if self.folder else b"%d" % index
        mapped = work.pack_mapped(self._function, sent)
        return run.job_message(key, item, self._name, self._kind, pickles, mapped)

    @escaping_errors
    def follow(self, run: Run, has_bar: bool) -> None:
        bar = new_bar(total=len(self.results), unit=" jobs", smoothing=0) if has_bar else None
        try:
            self._listen(run, bar)
            if run.fatal_error:
                raise run.fatal_error
        except BaseException as error:
            error.results = self.results  # type: ignore[attr-defined]
            if not run.is_over:
                run.send("stop", GRACE_MILLISECONDS)
                # A second Ctrl-C leaves at once, which kills the jobs.
                with contextlib.suppress(KeyboardInterrupt):
                    self._listen(run, bar)
            raise
        finally:
            self._trace_lineage(run.lineage)
            if bar is not None:
                bar.close()

    def _listen(self, run: Run, bar: Any) -> None:
        while True:
            with Interrupts() as interrupts:
                while message := run.take():
                    self._take(run, *message)
                    interrupts.allow()
            if bar is not None:
                self._draw(run, bar)
            if run.is_over:
                return
            run.wait(math.inf if bar is None else 1)

    def _take(self, run: Run, verb: str, index: int, fields: list[bytes]) -> None:
        reports = self.results.reports[index]
        if verb == "started":
            self._running.add(index)
            reports.clear()
        elif verb == "report":
            self._add_reports(index, [(fields[0], fields[1])])
        elif verb == "resumed":
            reports.clear()
            self._add_reports(index, wire.pairs(fields[0]))
        elif verb in ("requeued", "paused"):
            self._running.discard(index)
        elif verb == "skipped":
            self._add_reports(index, wire.pairs(fields[2]))
            self._finish(index, run.load(fields[0], fields[1]))
        elif verb == "ended":
            self._finish(index, run.outcome(fields))

    def _add_reports(self, index: int, reports: Iterable[tuple[bytes, bytes]]) -> None:
        for report in reports:
            self.results.reports[index].append(read_report(*report))
            self._last[index] = report

    def _finish(self, index: int, outcome: Outcome) -> None:
        self.results[index] = outcome.value
        step, metrics = self._last.pop(index, (b"", b""))
        if outcome.was_stopped:
            count = len(self.results.reports[index])
            self.results[index] = Stopped(
                read_report(b"", metrics), int(step or count), outcome.value
            )
        self._running.discard(index)
        self._ended += 1
        if outcome.failed:
            self.failed.add(index)

    def _trace_lineage(self, copies: bytes) -> None:
        results, space = self.results, self._space
        if space:
            results._origins = [
                {key: nested.read(item, key) for key in space if nested.path_to(item, key)}
                for item in results.configs
            ]
        for packed in wire.unpack(copies):
            *numbers, changes = wire.unpack(packed)
            index, step, donor, donor_step = (int(number) for number in numbers)
            config = lineage.decode(json.loads(changes), space)
            results.lineage.append(
                lineage.Copy(step, index, None if donor < 0 else donor, donor_step, config)
            )
            # The caller owns the original.
            results.configs[index] = nested.copy_for(results.configs[index], config)
            nested.update(results.configs[index], config)

    def _draw(self, run: Run, bar: Any) -> None:
        notes = [f"{len(self._running)} running"]
        notes += [f"{len(self.failed)} failed"] if self.failed else []
        notes += [f"the next waits for {run.waiting}"] if run.waits_for_others else []
        bar.set_postfix_str(", ".join(notes), refresh=False)
        bar.miniters = 0
        bar.update(self._ended - bar.n)
