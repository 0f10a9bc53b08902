"""How one member runs one kind of batch, and how the user is told."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from covey._member import Member, Purpose, name_members
from covey._messages import warn
from covey._plan import Plan
from covey._trace import Trace

ENGINES = ("native", "vmap", "loop")  # the fastest first


@dataclass(eq=False)
class Route:
    trace: Trace
    tensors: list[Tensor]
    engine: str = "loop"
    plan: Plan | None = None  # the native engine's
    reason: str | None = None  # why no faster engine runs it
    draws_as_vmap: bool = False  # so that its masks do not depend on which engine won a race


def report_fallbacks(asked: str, routes: Iterable[tuple[Member, Route]]) -> None:
    """An error if an engine was asked for, and else a warning, once for each member."""
    fallen: dict[str | None, list[Member]] = {}
    for member, route in routes:
        if route.engine == "loop" and not (asked == "auto" and member.fallback_reported):
            fallen.setdefault(route.reason, []).append(member)
    if not fallen or asked == "loop":
        return
    causes = "; ".join(f"{name_members(members)}: {why}" for why, members in fallen.items())
    if asked != "auto":
        raise ValueError(f'engine="{asked}" cannot run {causes}')
    for members in fallen.values():
        for member in members:
            member.fallback_reported = True
    warn(f"covey falls back on the slower loop engine for {causes}")


def note_engines(purpose: Purpose, routes: Iterable[tuple[Member, Route]]) -> None:
    """For `engines` and `explain`. Of a member's routes, the slowest counts."""
    slowest: dict[Member, Route] = {}
    for member, route in routes:
        if ENGINES.index(route.engine) > ENGINES.index(slowest.setdefault(member, route).engine):
            slowest[member] = route
    for member, route in slowest.items():
        how = f"in {route.plan.description}" if route.plan else f"because {route.reason}"
        member.ran[purpose] = (route.engine, how)
