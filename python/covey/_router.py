"""Decides which engine runs each member on each kind of batch, and vets the batch on the way."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from covey import _cards as cards
from covey import _gpus as gpus
from covey import _optimizers as optimizers
from covey._attempt import Subject
from covey._bounds import check_bounds
from covey._data import Block
from covey._graph import Unsupported
from covey._integers import largest
from covey._library import SystemFault
from covey._listener import Listener
from covey._loop import Loop
from covey._member import Member, Purpose
from covey._messages import blaming, first_line
from covey._plan import Plan
from covey._recent import Recent
from covey._recorder import Recorder
from covey._rounds import Round, Stretch
from covey._route import ENGINES, Route, note_engines, report_fallbacks
from covey._selfcheck import self_check
from covey._sharing import entanglements
from covey._snapshot import Snapshot
from covey._survey import Survey, has_global_hooks
from covey._trace import Trace, rehearse
from covey._trial import step_seconds
from covey._vmap.engine import Share, Vmap, grouped
from covey._vmap.tape import Tape
from covey._watch import Bound

if TYPE_CHECKING:
    from covey._engine import Engine

_KEPT_BINDINGS = 8  # per member
KEPT_SHAPES = 128  # of batches, whose traces and plans are kept


@dataclass(eq=False)
class Compiled:
    plan: Plan
    verdicts: dict[Any, str | None] = field(default_factory=dict)


@dataclass(eq=False)
class Traced:
    trace: Trace
    snapshot: Snapshot  # keeps alive the objects whose ids are in the key
    compiled: dict[bool, Compiled] = field(default_factory=dict)  # by whether it is for SGD only


class Router:
    """Routes for one purpose, good while its survey holds."""

    def __init__(self, engine: "Engine", members: Sequence[Member], purpose: Purpose) -> None:
        self.engine, self.purpose = engine, purpose
        self.survey = Survey(members, engine.members, purpose)
        self.vmap = Vmap(purpose, engine.auditions.limits)
        self.bindings = Recent[Any](_KEPT_BINDINGS * len(members))  # the native engine's
        self.forget()

    def forget(self) -> None:
        self.vmap.forget()
        self.repeat: Any = None  # the native engine's latest step
        self._entangled: dict[Member, str] = {}
        self._routes: dict[tuple[Member, Any], Route] = {}
        self._written: dict[Member, set[int]] | None = None
        self._refusals: dict[Member, str | None] = {}
        self._native_faults: dict[Member, str] = {}
        self._races: dict[Member, tuple[bool, str]] = {}
        self._native_races: dict[Member, tuple[bool, str]] = {}
        self._gpu_refusals: dict[int, str | None] = {}

    def release(self) -> None:
        """Makes the user's objects show all steps."""
        self.vmap.release()
        for member, (_, note) in self.vmap.notes.items():
            engine, how = member.ran[self.purpose]
            if engine == "vmap":
                member.ran[self.purpose] = (engine, f"{note}, {how[how.index('because') :]}")
        self.vmap.notes.clear()

    def _refusal(self, member: Member) -> str | None:
        """Why only the loop engine can run it, whatever its ops."""
        if member not in self._refusals:
            self._refusals[member] = self._find_refusal(member)
        return self._refusals[member] or self._entangled.get(member)

    def _find_refusal(self, member: Member) -> str | None:
        if self.engine.name == "loop":
            return 'engine="loop" was asked for'
        if has_global_hooks():
            return "a global module hook is set"
        if self.purpose is not Purpose.TRAIN:
            return None
        if member.schedule == "step" and self.survey.snapshots[member].optimizers:
            return "its forward pass can read an optimizer or scheduler, which each step changes"
        return optimizers.refusal(member)

    def route(self, member: Member, block: Block) -> Route:
        return self._routes[member, block.signature]

    def subject(self, member: Member, block: Block) -> Subject:
        route = self.route(member, block)
        return Subject(member, self.purpose, block, route.trace, route.tensors)

    def loop(self, work: Round) -> Loop:
        routes = {member: self.route(member, block) for member, block in work}
        alone = {
            m for m, route in routes.items() if m in self._entangled or not route.trace.is_pure
        }
        drawing = {member for member, route in routes.items() if route.draws_as_vmap}
        return Loop(work, self.engine.traffic, alone, drawing)

    def divide(self, work: Round) -> dict[str, Round]:
        """Each engine's share. Members that are not the vmap engine's leave its stacks."""
        shares: dict[str, Round] = {engine: [] for engine in ENGINES}
        for pair in work:
            shares[self.route(*pair).engine].append(pair)
        self.vmap.release(member for member, _ in (*shares["native"], *shares["loop"]))
        return shares

    def prepare(self, stretch: Stretch) -> None:
        """Raises on bad input, or else leaves every block with a route. Changes no member."""
        if len(self._routes) > KEPT_SHAPES * len(self.survey.snapshots):
            self._routes.clear()
        work = [pair for pairs in stretch for pair in pairs]
        new: dict[tuple[Member, Any], tuple[Block, Traced]] = {}
        vetted: dict[Any, Any] = {}
        listener = Tape if self.engine.name == "vmap" else Recorder
        for member, block in work:
            key = (member, block.signature)
            if key not in self._routes and key not in new:
                self.release()
                new[key] = (block, self._traced(member, block, listener))
            if key in new or not block.is_fixed:
                trace = new[key][1].trace if key in new else self._routes[key].trace
                check_bounds(member, block, trace.bounds, vetted)
        if new:
            self._separate({member: traced.trace for (member, _), (_, traced) in new.items()})
        routes = {key: self._native_route(key[0], *pair) for key, pair in new.items()}
        for member, block in work:
            key = (member, block.signature)
            route = routes.get(key) or self._routes[key]
            if route.plan and _has_large_integers(route, block, vetted):
                reason = "it computes with integers that are too large for float32"
                routes[key] = Route(route.trace, route.tensors, reason=reason)
        if routes and self.engine.name in ("auto", "vmap"):
            self._offer_vmap({key: (new[key][0], routes[key]) for key in new})
        if any(route.gpu is not None for route in routes.values()):
            cards.free_cached_memory()
        if routes:
            report_fallbacks(self.engine.name, ((key[0], route) for key, route in routes.items()))
            self._routes.update(routes)
            self.note_routes()

    def _traced(
        self, member: Member, block: Block, listener: type[Listener], for_gpu: bool = False
    ) -> Traced:
        def make() -> Traced:
            bounds: list[Bound] = []
            try:
                with blaming(member, block), self._on_host(member, for_gpu):
                    trace = rehearse(member, self.purpose, block.batch(0), bounds, listener)
            except ValueError:
                check_bounds(member, block, bounds, {})  # says it better, if that was it
                raise
            return Traced(trace, self.survey.snapshots[member])

        key = (self.purpose, self.survey.descriptions[member], block.signature, listener, for_gpu)
        return self.engine.traces.get(key, make)

    def _on_host(self, member: Member, is_needed: bool) -> contextlib.AbstractContextManager[None]:
        return gpus.on_host(self.survey.snapshots[member].tensors if is_needed else ())

    def _separate(self, traces: dict[Member, Trace]) -> None:
        """Members that can see each other's changes must take their steps in turn."""
        before, self._written = self._written, {m: set() for m in self.survey.snapshots}
        for member, written in self._written.items():
            written.update(before[member] if before else ())
            written.update(traces[member].written if member in traces else ())
        trains = self.purpose is Purpose.TRAIN
        if before != self._written and (trains or any(self._written.values())):
            self._entangled = entanglements(self.survey.snapshots, self._written, trains)

    def _native_route(self, member: Member, block: Block, traced: Traced) -> Route:
        route = Route(traced.trace, self.survey.snapshots[member].tensors)
        route.reason = (
            self._refusal(member)
            or ('engine="vmap" was asked for' if self.engine.name == "vmap" else None)
            or ("autocast is on" if torch.is_autocast_enabled("cpu") else None)
            or self._native_faults.get(member)
        )
        if route.reason is not None:
            return route
        gpu = member.gpu()
        try:
            traced = traced if gpu is None else self._traced_for_gpu(member, block, traced, gpu)
            if traced.trace.refusal is not None:
                raise Unsupported(traced.trace.refusal)
            plan = self._checked_plan(member, block, traced, gpu)
        except Unsupported as refusal:
            route.reason = str(refusal)
            return route
        return Route(traced.trace, route.tensors, "native", plan, gpu)

    def _traced_for_gpu(self, member: Member, block: Block, in_place: Traced, gpu: int) -> Traced:
        """On the CPU, which must be seen to change nothing that it computes."""
        if gpu not in self._gpu_refusals:
            self._gpu_refusals[gpu] = gpus.refusal(gpu, needs_verdict=self.engine.name == "auto")
            cards.free_cached_memory()
        if refusal := self._gpu_refusals[gpu] or self.survey.snapshots[member].hazard:
            raise Unsupported(refusal)
        if in_place.trace.autocasts_on_gpus:
            raise Unsupported("autocast is on")
        if len({t.device for t in self.survey.snapshots[member].tensors if not t.is_cpu}) > 1:
            raise Unsupported("its tensors are on several GPUs")
        try:
            traced = self._traced(member, block, Recorder, for_gpu=True)
        except (MemoryError, ValueError) as error:
            raise Unsupported(f"it cannot be traced on the CPU ({first_line(error)})") from error
        if traced.trace.refusal is None and traced.trace.calls != in_place.trace.calls:
            raise Unsupported("it computes something else on the CPU, where it is traced")
        return traced

    def _checked_plan(self, member: Member, block: Block, traced: Traced, gpu: int | None) -> Plan:
        trace = traced.trace
        sgd_only = gpu is None and bool(trace.loss) and type(member.optimizer) is torch.optim.SGD
        if sgd_only not in traced.compiled:
            outputs = [output.value for output in trace.outputs if output.value]
            key = (*trace.graph.calls, trace.loss and trace.loss.id, *(v.id for v in outputs))
            options = gpu is not None, sgd_only
            with blaming(member, block, sparing=Unsupported):
                traced.compiled[sgd_only] = self.engine.plans.get(
                    (*key, options),
                    lambda: Compiled(Plan(trace.graph, trace.loss, outputs, *options)),
                )
        plan, verdicts = traced.compiled[sgd_only].plan, traced.compiled[sgd_only].verdicts
        kinds = (
            type(member.model),
            type(member.loss),
            type(member.optimizer),
            trace.graph.constants,
            gpu,
        )
        fault = verdicts.get(kinds)
        if kinds not in verdicts:
            tensors = self.survey.snapshots[member].tensors
            subject = Subject(member, self.purpose, block, trace, tensors)
            if _has_large_integers(Route(trace, tensors), block, {}):
                return plan  # which this block will not use
            with (
                blaming(member, block, sparing=SystemFault),
                self._on_host(member, gpu is not None),
            ):
                fault, lasts = self_check(subject, plan, self.engine.threads, gpu)
            if lasts:
                verdicts[kinds] = fault
        if fault:
            self._native_faults[member] = fault  # one found on one shape may hide on the next
            raise Unsupported(fault)
        return plan

    def _offer_vmap(self, routes: dict[tuple[Member, Any], tuple[Block, Route]]) -> None:
        """Upgrades those bound for the loop engine where it can, and races those on GPUs."""
        offers: dict[Share, Route] = {}
        for (member, _), (block, route) in routes.items():
            if (route.plan and route.gpu is None) or self._refusal(member):
                continue
            trace = self._traced(member, block, Tape).trace
            if trace.refusal is None:
                settings = self.survey.settings()[member] if self.purpose is Purpose.TRAIN else []
                subject = Subject(member, self.purpose, block, trace, route.tensors)
                offers[Share(subject, settings)] = route
            elif route.plan is None:
                self._add_reason(route, trace.refusal)
        with self.engine.limiting_pytorch():
            for group in grouped(offers):
                fault = self.engine.auditions.fault(group[0])
                if not fault:
                    self._race_native({s: offers[s] for s in group if offers[s].plan})
                left = [share for share in group if offers[share].plan is None]
                for share in left:
                    route = offers[share]
                    wins, why = (False, fault) if fault else self._race(share.member, left)
                    if why is not None:
                        self._add_reason(route, why)
                    if wins:
                        route.engine, route.trace = "vmap", share.subject.trace
                    route.draws_as_vmap = not fault and share.tape.draws

    def _race_native(self, routes: dict[Share, Route]) -> None:
        """Takes the plan from those that vmap runs faster."""
        for gpu in {route.gpu for route in routes.values()}:
            group = [share for share, route in routes.items() if route.gpu == gpu]
            if any(share.member not in self._native_races for share in group):
                entrants = [(share.subject, routes[share]) for share in group]
                engine = self.engine
                timer = functools.partial(
                    step_seconds, entrants, engine.threads, engine.traffic.feeds
                )
                result = engine.auditions.race_native(group, timer)
                self._native_races = {s.member: result for s in group} | self._native_races
            for share in group:
                route, (has_lost, times) = routes[share], self._native_races[share.member]
                if has_lost:
                    route.engine, route.plan, route.gpu, route.reason = "loop", None, None, times
                else:
                    route.note = f"; `covey doctor` has passed the card, and {times}"

    def _race(self, member: Member, group: Sequence[Share]) -> tuple[bool, str | None]:
        """A member's first race stands for all its shapes of batch."""
        if self.engine.name == "vmap":
            return True, None
        if member not in self._races:
            result = self.engine.auditions.race(group)
            self._races = {share.member: result for share in group} | self._races
        return self._races[member]

    def _add_reason(self, route: Route, reason: str) -> None:
        is_alone = self.engine.name == "vmap" or reason == route.reason
        route.reason = reason if is_alone else f"{route.reason}, and {reason}"

    def note_routes(self) -> None:
        note_engines(self.purpose, ((key[0], route) for key, route in self._routes.items()))


def _has_large_integers(route: Route, block: Block, known: dict[Any, Any]) -> bool:
    for source, limit in route.trace.integer_limits.items():
        values = (block.columns if source.is_column else route.tensors)[source.number]
        if id(values) not in known:
            known[id(values)] = largest(values)
        if known[id(values)] > limit:
            return True
    return False
