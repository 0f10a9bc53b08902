"""Gives traced members the fastest engine that runs them rightly."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from covey._base import cuda_driver, torch_cuda
from covey._base.libcovey import SystemFault
from covey._data.blocks import Block
from covey._engines.native.verify import self_check
from covey._engines.route import Route
from covey._engines.tapes.task import TapeTask, grouped
from covey._engines.verify import Subject
from covey._members.errors import blaming, first_line, warn
from covey._members.member import Member, Purpose
from covey._routing.caches import Caches
from covey._routing.member_guards import MemberGuards
from covey._routing.race import Outcome
from covey._routing.resources import Resources
from covey._routing.trace_cache import Compiled, Traced
from covey._trace.gpu_autocast import GpuAutocast
from covey._trace.graph import Unsupported
from covey._trace.graph_recorder import GraphRecorder
from covey._trace.plan import Plan
from covey._trace.trace import Trace
from covey._trace.tracer import Tracer


class Candidate(NamedTuple):
    member: Member
    block: Block
    traced: Traced


@contextlib.contextmanager
def _as_on_the_gpu(trace: Trace, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Within it, PyTorch computes on the CPU what it would on the member's GPU."""
    casts = GpuAutocast() if trace.autocasts_on_gpus else contextlib.nullcontext()
    with cuda_driver.on_host(tensors), casts:
        yield


class Choice:
    """Chooses engines. A member's faults and races hold for all its kinds of batch."""

    def __init__(
        self, engine: str, guards: MemberGuards, caches: Caches, resources: Resources
    ) -> None:
        self._engine, self._guards, self._purpose = engine, guards, guards.purpose
        self._plans, self._races, self._verdicts = caches.plans, caches.races, caches.verdicts
        self._resources = resources
        self._native_faults: dict[Member, str] = {}
        self._loop_races: dict[Member, Outcome] = {}
        self._gpus: dict[int, cuda_driver.Access] = {}

    def forget(self, members: Collection[Member]) -> None:
        for member in members:
            for known in (self._native_faults, self._loop_races):
                known.pop(member, None)
        self._gpus.clear()

    def route_for(self, member: Member, traced: Traced, reason: str | None = None) -> Route:
        """A route on the loop engine, which the caller may upgrade."""
        snapshot = self._guards.describe(member, traced.reads)[0]
        return Route(
            traced.trace, traced.tensors(snapshot), traced.variables(snapshot), reason=reason
        )

    def native(self, candidate: Candidate) -> Route:
        """A route on the native engine, or else one on loop with the reason."""
        member, block, traced = candidate
        gpu = member.gpu()
        try:
            if member in self._native_faults:
                raise Unsupported(self._native_faults[member])
            own = traced if gpu is None else self._on_host(candidate, gpu)
            route = self.route_for(member, own)
            route.engine, route.gpu = "native", gpu
            if refusal := own.trace.refusal or route.misfit(block):
                raise Unsupported(refusal)
            route.plan = self._checked_plan(Candidate(member, block, own), route)
        except Unsupported as refusal:
            return self.route_for(member, traced, str(refusal))
        return route

    def _access(self, gpu: int) -> cuda_driver.Access:
        if gpu not in self._gpus:
            torch_cuda.free_cached_memory()
            self._gpus[gpu] = cuda_driver.access_to(gpu, needs_verdict=self._engine == "auto")
            if warning := self._gpus[gpu].warning:
                warn(warning)
        return self._gpus[gpu]

    def _on_host(self, candidate: Candidate, gpu: int) -> Traced:
        """Traces on CPU copies, and refuses if the ops differ from those on the GPU."""
        member, block, traced = candidate
        if not traced.trace.is_pure and traced.trace.refusal:
            raise Unsupported(traced.trace.refusal)
        if refusal := self._access(gpu).refusal:
            raise Unsupported(refusal)
        snapshot = self._guards.describe(member, traced.reads)[0]
        if len({tensor.device for tensor in snapshot.tensors if not tensor.is_cpu}) > 1:
            raise Unsupported("its tensors are on several GPUs")
        if traced.on_host is None:
            tracer = Tracer(member, self._purpose, block, GraphRecorder, for_gpu=True)
            try:
                with blaming(member, block), _as_on_the_gpu(traced.trace, snapshot.tensors):
                    trace = tracer.trace()
            except (MemoryError, ValueError) as error:
                traced.on_host = f"it cannot be traced on the CPU ({first_line(error)})"
            else:
                differs = trace.first_step or trace.calls != traced.trace.calls
                traced.on_host = Traced(trace, traced.reads, snapshot, traced.step)
                if differs and trace.refusal is None:
                    traced.on_host = "it computes something else on the CPU, where it is traced"
        if isinstance(traced.on_host, str):
            raise Unsupported(traced.on_host)
        return traced.on_host

    def _checked_plan(self, candidate: Candidate, route: Route) -> Plan:
        (member, block, traced), trace, gpu = candidate, route.trace, route.gpu
        is_sgd = all(type(own) is torch.optim.SGD for own in member.optimizers)
        sgd_only = gpu is None and bool(trace.groups) and is_sgd
        target = None if gpu is None else self._access(gpu).target()
        # A full batch gets the masks too, so that a short one can run its kernels.
        options = target, sgd_only, 0 if gpu is None else block.full_size or block.batch_size
        if options not in traced.compiled:
            outputs = [trace.loss] if trace.loss else [o.value for o in trace.outputs if o.value]
            key = (*trace.graph.calls, trace.loss and trace.loss.id, *(v.id for v in outputs))
            with blaming(member, block, sparing=Unsupported):
                traced.compiled[options] = self._plans.get(
                    (*key, options),
                    lambda: Compiled(Plan(trace.graph, trace.loss, outputs, *options)),
                )
        plan, verdicts = traced.compiled[options].plan, traced.compiled[options].verdicts
        classes = (member.model, member.loss, *member.optimizers)
        kinds = (*map(type, classes), trace.graph.constants, gpu)
        fault = verdicts.get(kinds)
        if kinds not in verdicts:
            subject = Subject(
                member, self._purpose, trace.fed(block), trace, route.tensors, route.variables
            )
            with (
                blaming(member, block, sparing=SystemFault),
                contextlib.nullcontext() if gpu is None else _as_on_the_gpu(trace, route.tensors),
            ):
                fault, lasts = self_check(subject, plan, self._resources.threads, gpu)
            if lasts:
                verdicts[kinds] = fault
        if fault:
            self._native_faults[member] = fault  # a fault on one shape may hide on the next
            raise Unsupported(fault)
        return plan

    def task_for(self, candidate: Candidate) -> TapeTask | str:
        """The candidate has a tape. Gives the reason if that does not serve."""
        member, block, traced = candidate
        trace = traced.trace
        if refusal := trace.refusal or trace.first_step or trace.misfit(block):
            return refusal
        settings = self._guards.settings()[member] if self._purpose is Purpose.TRAIN else []
        own = self.route_for(member, traced)
        self._guards.guard(member, traced.reads)
        fed = trace.fed(block)
        return TapeTask(
            Subject(member, self._purpose, fed, trace, own.tensors, own.variables), settings
        )

    def offer_vmap(self, routes: Sequence[tuple[Candidate, Route]]) -> None:
        """Moves routes from loop to vmap where that is faster. The candidates have tapes."""
        offers: dict[TapeTask, Route] = {}
        for candidate, route in routes:
            if isinstance(task := self.task_for(candidate), str):
                self.refuse_vmap(route, task)
            else:
                offers[task] = route
        with self._resources.limiting_pytorch():
            for group in grouped(offers):
                self._offer_group({task: offers[task] for task in group})

    def _offer_group(self, routes: dict[TapeTask, Route]) -> None:
        fault = self._verdicts.fault("vmap", routes)
        for task, route in routes.items():
            wins, why = (False, fault) if fault else self._race_loop(task.member, list(routes))
            if why is not None:
                self.refuse_vmap(route, why)
            if wins:
                route.engine = "vmap"
                route.trace, route.tensors = task.trace, list(task.tensors)
                route.variables = list(task.subject.variables)
            elif not fault and task.tape.draws:  # so that no race decides its dropout masks
                route.matches_draws = True

    def _race_loop(self, member: Member, group: Sequence[TapeTask]) -> tuple[bool, str | None]:
        """A member's first race stands for all its shapes of batch."""
        if self._engine == "vmap":
            return True, None
        if member not in self._loop_races:
            result = self._races.against_loop(group)
            self._loop_races = {task.member: result for task in group} | self._loop_races
        return self._loop_races[member]

    def refuse_vmap(self, route: Route, reason: str) -> None:
        is_alone = self._engine == "vmap" or reason == route.reason
        route.reason = reason if is_alone else f"{route.reason}, and {reason}"
