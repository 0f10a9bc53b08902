"""Decides which engine runs each member on each kind of batch, and vets the batch on the way."""

import functools
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from covey import _optimizers as optimizers
from covey._bounds import check_bounds
from covey._data import Block
from covey._graph import Unsupported
from covey._member import Member, Purpose, name_members
from covey._messages import blaming, warn
from covey._plan import Plan, Threads
from covey._selfcheck import self_check
from covey._sharing import Use, check_ownership, clashes
from covey._snapshot import Snapshot
from covey._sources import Round, Sources, Stretch
from covey._trace import Trace, rehearse, snapshot_of
from covey._watch import Bound

T = TypeVar("T")


class Recent(Generic[T]):
    """A cache that forgets what was used longest ago."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.entries: OrderedDict[Any, T] = OrderedDict()

    def get(self, key: Any, make: Callable[[], T]) -> T:
        entry = self.entries.get(key)
        if entry is not None:
            self.entries.move_to_end(key)
            return entry
        entry = self.entries[key] = make()
        if len(self.entries) > self._capacity:
            self.entries.popitem(last=False)
        return entry


@dataclass(eq=False)
class _Compiled:
    plan: Plan
    verdicts: dict[Any, str | None] = field(default_factory=dict)


@dataclass(eq=False)
class _Traced:
    trace: Trace
    snapshot: Snapshot  # keeps alive the objects whose ids are in the key
    compiled: _Compiled | None = None


class Engine:
    """What a fleet and its views keep between calls."""

    def __init__(self, name: str, cpus: int | None, members: Sequence[Member]) -> None:
        self.name = name
        self.members = members
        self.lock = threading.Lock()
        self.threads = Threads(cpus)
        self.traces = Recent[_Traced](64 + 4 * len(members))
        self.plans = Recent[_Compiled](64 + 4 * len(members))


@dataclass(eq=False)
class Route:
    trace: Trace
    tensors: list[Tensor]
    plan: Plan | None  # None for the loop engine
    reason: str | None  # why not native


class _Description:
    """A snapshot's key, hashed once."""

    def __init__(self, *parts: Any) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Description) and self._parts == other._parts


def _global_refusal() -> str | None:
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    hooks = vars(sys.modules["torch.nn.modules.module"])
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return (
        "a global module hook is set" if any(hooks[f"_global_{k}_hooks"] for k in kinds) else None
    )


class Router:
    """Routes for one purpose, good until the user's code next runs."""

    def __init__(self, engine: Engine, members: Sequence[Member], purpose: Purpose) -> None:
        self.engine, self.purpose = engine, purpose
        if purpose is Purpose.TRAIN:
            check_ownership(engine.members)
            optimizers.separate_state(engine.members)
        self.bindings: dict[Any, Any] = {}  # the native engine's, which expire with the routes
        self._snapshots = {member: snapshot_of(member, purpose) for member in members}
        self._descriptions = {member: self._describe(member) for member in members}
        self._refusals = {member: self._refusal(member) for member in members}
        self._routes: dict[tuple[Member, Any], Route] = {}
        self._written: dict[Member, set[int]] | None = None

    def _describe(self, member: Member) -> _Description:
        snapshot, trained = self._snapshots[member], set()
        if self.purpose is Purpose.TRAIN:
            trained = set(map(id, member.optimized()))
        flags = tuple(id(tensor) in trained for tensor in snapshot.tensors)
        settings = (torch.get_default_dtype(), _global_refusal())
        return _Description(self.purpose, snapshot.key, snapshot.hazard, flags, settings)

    def _refusal(self, member: Member) -> str | None:
        if self.engine.name == "loop":
            return 'engine="loop" was asked for'
        if self.purpose is Purpose.TRAIN:
            if member.schedule == "step" and self._snapshots[member].optimizers:
                return (
                    "its forward pass can read an optimizer or scheduler, which each step changes"
                )
            return _global_refusal() or optimizers.refusal(member)
        return _global_refusal()

    def route(self, member: Member, block: Block) -> Route:
        return self._routes[member, block.signature]

    def divide(self, work: Round) -> tuple[Round, Round]:
        """The native engine's share, and the loop engine's."""
        shares: tuple[Round, Round] = ([], [])
        for pair in work:
            shares[self.route(*pair).plan is None].append(pair)
        return shares

    def prepare(self, stretch: Stretch) -> None:
        """Raises on bad input, or else leaves every block with a route. Changes no member."""
        work = [pair for pairs in stretch for pair in pairs]
        new = {
            (member, block.signature): (block, self._traced(member, block))
            for member, block in work
            if (member, block.signature) not in self._routes
        }
        vetted: set[Any] = set()
        for member, block in work:
            key = (member, block.signature)
            if key in new or not block.is_fixed:
                trace = new[key][1].trace if key in new else self._routes[key].trace
                check_bounds(member, block, trace.bounds, vetted)
        if new:
            self._separate({member: traced.trace for (member, _), (_, traced) in new.items()})
        for (member, signature), (block, traced) in new.items():
            with blaming(member, block):
                self._routes[member, signature] = self._decide(member, block, traced)
        if new:
            self._report([(member, self._routes[member, signature]) for member, signature in new])

    def _traced(self, member: Member, block: Block) -> _Traced:
        def make() -> _Traced:
            bounds: list[Bound] = []
            try:
                with blaming(member, block):
                    trace = rehearse(member, self.purpose, block.batch(0), bounds)
            except ValueError:
                check_bounds(member, block, bounds, set())  # says it better, if that was it
                raise
            return _Traced(trace, self._snapshots[member])

        return self.engine.traces.get((self._descriptions[member], block.signature), make)

    def _separate(self, traces: dict[Member, Trace]) -> None:
        """Members that can see each other's changes must take their steps in turn."""
        before, self._written = self._written, {m: set() for m in self._snapshots}
        for member, written in self._written.items():
            written.update(before[member] if before else ())
            written.update(traces[member].written if member in traces else ())
        trains = self.purpose is Purpose.TRAIN
        if before == self._written or not (trains or any(self._written.values())):
            return
        uses = []
        for member, snapshot in self._snapshots.items():
            trained = {id(p) for p in member.optimized() if p.requires_grad} if trains else ()
            uses += [
                Use(tensor, member, id(tensor) in trained or number in self._written[member])
                for number, tensor in enumerate(snapshot.tensors)
            ]
        for writer, other in clashes(uses):
            reason = "two of its tensors share memory that a step writes"
            if writer.member is not other.member:
                reason = "one member reaches a tensor that another changes"
            for member in (writer.member, other.member):
                self._refusals[member] = self._refusals[member] or reason

    def _decide(self, member: Member, block: Block, traced: _Traced) -> Route:
        trace, tensors = traced.trace, self._snapshots[member].tensors
        reason = self._refusals[member] or trace.refusal
        if reason is not None:
            return Route(trace, tensors, None, reason)
        if traced.compiled is None:
            outputs = [output.value for output in trace.outputs if output.value]
            key = (*trace.graph.calls, trace.loss and trace.loss.id, *(v.id for v in outputs))
            try:
                traced.compiled = self.engine.plans.get(
                    key, lambda: _Compiled(Plan(trace.graph, trace.loss, outputs))
                )
            except Unsupported as refusal:
                return Route(trace, tensors, None, str(refusal))
        plan, verdicts = traced.compiled.plan, traced.compiled.verdicts
        kinds = (type(member.model), type(member.loss), type(member.optimizer))
        if kinds in verdicts:
            reason = verdicts[kinds]
        else:
            threads = self.engine.threads
            reason, lasts = self_check(member, self.purpose, trace, plan, tensors, block, threads)
            if lasts:
                verdicts[kinds] = reason
        self._refusals[member] = reason  # a fault found on one shape may hide on the next
        return Route(trace, tensors, None if reason else plan, reason)

    def _report(self, routes: list[tuple[Member, Route]]) -> None:
        fallen: dict[str, list[Member]] = {}
        for member, route in routes:
            if route.reason and (self.engine.name == "native" or not member.fallback_reported):
                fallen.setdefault(route.reason, []).append(member)
        causes = "; ".join(f"{name_members(members)}: {why}" for why, members in fallen.items())
        if fallen and self.engine.name == "native":
            raise ValueError(f'engine="native" cannot run {causes}')
        if fallen and self.engine.name == "auto":
            for members in fallen.values():
                for member in members:
                    member.fallback_reported = True
            warn(f"covey falls back on the slower loop engine for {causes}")
        ran: dict[Member, tuple[str, str]] = {}
        for (member, _), route in self._routes.items():
            if route.reason:
                ran[member] = ("loop", f"because {route.reason}")
            elif route.plan and member not in ran:
                ran[member] = ("native", f"in {route.plan.description}")
        for member, how in ran.items():
            member.ran[self.purpose] = how


class Routing:
    """A router that is made when it is needed, and again after the user's code may have run."""

    def __init__(self, engine: Engine, members: Sequence[Member], purpose: Purpose) -> None:
        self._make = functools.partial(Router, engine, members, purpose)
        self._router: Router | None = None

    def expire(self) -> None:
        self._router = None

    def vet(self, sources: Sources) -> None:
        """Finds bad input now, where that takes no reading of the user's Dataset or iterable."""
        for _ in self.rounds(Sources([s for s in sources.sources if not s.rereads])):
            pass

    def rounds(self, sources: Sources) -> Iterator[tuple[Router, Round]]:
        """One epoch, each stretch of it checked and routed before any of its rounds is given."""
        is_first = True
        for stretch in sources.epoch():
            if sources.interferes or (sources.rereads and is_first):
                self.expire()
            self._router = self._router or self._make()
            self._router.prepare(stretch)
            is_first = False
            yield from ((self._router, work) for work in stretch)
