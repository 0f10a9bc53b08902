"""What a fleet and its views share between calls: the lock, the caches and the routers."""

import contextlib
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from covey._base.interrupts import Interrupts
from covey._base.lru import Key, Recent
from covey._data.blocks import Streak
from covey._members.eval_mode import EvalMode
from covey._members.member import Member, Purpose
from covey._routing.caches import Caches
from covey._routing.functions import Functions
from covey._routing.loop_step import LoopStep
from covey._routing.resources import Resources
from covey._routing.router import Router

_KEPT_ROUTERS = 8  # for each purpose: those of a fleet's views, and of the functions of `apply`


class Session:
    def __init__(self, engine: str, cpus: int | None, members: Sequence[Member]) -> None:
        """`engine` and `cpus` are the arguments of `Fleet`."""
        self.engine, self.cpus, self.members = engine, cpus, members
        self.resources, self._caches = Resources(cpus), Caches(len(members))
        self.thread_count = self.resources.thread_count
        self.lock = threading.Lock()
        self.loop_step: LoopStep | None = None  # repeats the latest `step`, if it ran on loop
        self.streak = Streak()  # of the batches that `step` was given
        self.functions = Functions()
        self.open_epochs: dict[Member, Any] = {}  # what `fit` keeps of data that it has part read
        self._routers = {purpose: Recent[Router](_KEPT_ROUTERS) for purpose in Purpose}
        self._latest: dict[Purpose, Router] = {}
        self._eval_modes = Recent[EvalMode](_KEPT_ROUTERS)

    def eval_mode(self, members: Sequence[Member]) -> EvalMode:
        key, modes = tuple(members), self._eval_modes
        if (mode := modes.entries.get(key)) is not None and not mode.is_current():
            del modes.entries[key]
        return modes.get(key, lambda: EvalMode(members))

    def unchecked_router(self, members: Sequence[Member], purpose: Purpose) -> Router | None:
        return self._routers[purpose].entries.get((None, *members))

    def valid_router(
        self, members: Sequence[Member], purpose: Purpose, call: Key | None
    ) -> Router | None:
        """An earlier call's, with the routes that still serve. `call` is the key of an `apply`."""
        key, routers = (call, *members), self._routers[purpose].entries
        if (router := routers.get(key)) is None:
            return None
        if not router.refresh():
            del routers[key]
            return None
        routers.move_to_end(key)
        if self._latest.get(purpose) is not router:  # a view may have run them on other engines
            self._latest[purpose] = router
            router.note_routes()
        return router

    def router(self, members: Sequence[Member], purpose: Purpose) -> Router:
        call = members[0].applied.key if members[0].applied else None
        if (router := self.valid_router(members, purpose, call)) is None:
            router = self._latest[purpose] = self._routers[purpose].get(
                (call, *members),
                lambda: Router(
                    self.engine, members, self.members, purpose, self._caches, self.resources
                ),
            )
        return router

    def eager_steps(self, member: Member, purpose: Purpose) -> int:
        """How many steps the member took in PyTorch because no trace covered them."""
        return self._caches.eager_steps(member, purpose)

    def begin_long_call(self, purposes: Collection[Purpose]) -> None:
        self.loop_step = None
        self._caches.begin_long_call(purposes)
        for router in self._routers_for(purposes):
            router.is_in_new_call = True

    def resume_long_call(self, loaders: list[Any]) -> None:
        if loaders and self.resources.loaders is not loaders:  # a callback has made a long call
            self.begin_long_call([Purpose.TRAIN])
        self.loop_step, self.resources.loaders = None, loaders
        self._caches.races.for_single_steps = False

    def end_call(self, long_for: Collection[Purpose]) -> None:
        if long_for:
            self._caches.end_long_call()
            for router in self._routers_for(long_for):
                router.free_stacks()
        self.resources.end_call(bool(long_for))

    def forget_routers(self) -> None:
        routers = self._routers_for(tuple(Purpose))
        for kept in self._routers.values():
            kept.entries.clear()
        self._latest.clear()
        for router in routers:
            router.write_back()

    def _routers_for(self, purposes: Collection[Purpose]) -> list[Router]:
        return [
            router for purpose in purposes for router in self._routers[purpose].entries.values()
        ]


class FleetCall:
    """One call of a fleet or of a view. Only one runs at a time."""

    def __init__(self, session: Session, long_for: Collection[Purpose] = ()) -> None:
        """A long call, such as `fit`, looks again at the members that are not native for these
        purposes, and frees its vmap stacks when it ends. `step` does neither."""
        self.session, self._lock, self._long_for = session, session.lock, long_for
        self._autocast_caches = torch.is_autocast_cache_enabled()

    def __enter__(self) -> "FleetCall":
        if not self._lock.acquire(blocking=False):
            raise RuntimeError("this fleet, or a view of it, is already in a call")
        try:
            # Autocast would keep its copies of the weights from one step to the next.
            torch.set_autocast_cache_enabled(False)
            torch.clear_autocast_cache()
            if self._long_for:
                self.session.begin_long_call(self._long_for)
        except BaseException:
            self.__exit__()
            raise
        return self

    def lengthen(self, long_for: Collection[Purpose]) -> None:
        """Makes a long call of one that began as a short one."""
        self._long_for = long_for
        self.session.begin_long_call(long_for)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Lets a callback make calls of its own."""
        loaders = self.session.resources.loaders
        torch.set_autocast_cache_enabled(self._autocast_caches)
        try:
            self._lock.release()
            yield
        finally:
            with Interrupts():
                self._lock.acquire()
                torch.set_autocast_cache_enabled(False)
                torch.clear_autocast_cache()
                self.session.resume_long_call(loaders)

    def __exit__(self, kind: type[BaseException] | None = None, *rest: object) -> None:
        try:
            torch.set_autocast_cache_enabled(self._autocast_caches)
            self.session.end_call(self._long_for)
            # Unlike bad input, Ctrl-C may come at any line, such as between a route and its guards.
            if kind is not None and not issubclass(kind, ValueError):
                self.session.forget_routers()
        finally:
            self._lock.release()
