"""What lasts from call to call, and how a call finds its router."""

import contextlib
import threading
from collections.abc import Container, Iterator, Sequence

import torch

from covey import _router
from covey._member import Member, Purpose
from covey._plan import Threads
from covey._recent import Recent
from covey._rounds import ReadAhead, Round, Stretch
from covey._router import Compiled, Router, Traced
from covey._sources import Sources
from covey._traffic import Traffic
from covey._vmap.audition import Auditions

_KEPT_ROUTERS = 8  # for a fleet's views and purposes


class Engine:
    """What a fleet and its views keep between calls."""

    def __init__(self, name: str, cpus: int | None, members: Sequence[Member]) -> None:
        self.name = name
        self.members = members
        self._lock = threading.Lock()
        self.threads = Threads(cpus)
        self.traffic = Traffic()
        capacity = 2 * _router.KEPT_SHAPES + 4 * len(members)
        self.traces, self.plans = Recent[Traced](capacity), Recent[Compiled](capacity)
        self.auditions = Auditions(capacity)
        self._routers = Recent[Router](_KEPT_ROUTERS)
        self._latest: dict[Purpose, Router] = {}

    def router(self, members: Sequence[Member], purpose: Purpose) -> Router:
        key = (purpose, *members)
        if key in self._routers.entries and not self._routers.entries[key].survey.holds():
            del self._routers.entries[key]
        router = self._routers.get(key, lambda: Router(self, members, purpose))
        if self._latest.get(purpose) is not router:  # a view may have run them otherwise
            self._latest[purpose] = router
            router.note_routes()
        return router

    @contextlib.contextmanager
    def call(self, traces_anew: Container[Purpose]) -> Iterator[None]:
        """Traces may have frozen something that cannot be watched, so long calls drop theirs. They
        drop their stacks too when they end; `step` keeps both."""
        if not self._lock.acquire(blocking=False):
            raise RuntimeError("this fleet, or a view of it, is already in a call")
        caches = torch.is_autocast_cache_enabled()
        try:
            # Autocast would keep its copies of the weights from one step to the next.
            torch.set_autocast_cache_enabled(False)
            torch.clear_autocast_cache()
            self.auditions.for_single_steps = not traces_anew
            if traces_anew:
                for key in [key for key in self.traces.entries if key[0] in traces_anew]:
                    del self.traces.entries[key]
                self.auditions.limits.clear()
            for router in self._routers_for(traces_anew):
                router.forget()
            yield
        finally:
            try:
                torch.set_autocast_cache_enabled(caches)
                self.traffic = Traffic()
                for router in self._routers_for(traces_anew):
                    router.vmap.forget()
                if traces_anew:
                    self.threads.trim()
            finally:
                self._lock.release()

    def _routers_for(self, purposes: Container[Purpose]) -> list[Router]:
        return [router for router in self._routers.entries.values() if router.purpose in purposes]

    def limiting_pytorch(self) -> contextlib.AbstractContextManager[None]:
        return _on_threads(self.threads.limit)


@contextlib.contextmanager
def _on_threads(limit: int | None) -> Iterator[None]:
    threads = torch.get_num_threads()
    try:
        if limit is not None and limit < threads:
            torch.set_num_threads(limit)
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _read_on_one_thread(stretches: Iterator[Stretch]) -> Iterator[Stretch]:
    """PyTorch's other threads would spin on the cores that train."""
    while True:
        with _on_threads(1):
            stretch = next(stretches, None)
        if stretch is None:
            return
        yield stretch


class Routing:
    """Finds a router when it is needed, and again after the user's code may have run."""

    def __init__(self, engine: Engine, members: Sequence[Member], purpose: Purpose) -> None:
        self.engine, self._members, self._purpose = engine, members, purpose
        self._router: Router | None = None
        self._ahead: ReadAhead | None = None

    def router(self) -> Router:
        self._router = self._router or self.engine.router(self._members, self._purpose)
        return self._router

    def release(self) -> None:
        if self._router is not None:
            self._router.release()

    def close(self) -> None:
        self.release()
        self._router = None

    def retire(self) -> None:
        """Also frees its stacks, for members that will not run together again."""
        if self._router is not None:
            self._router.vmap.forget()
        self.close()

    def vet(self, sources: Sources) -> None:
        """Finds bad input now, where that takes no reading of the user's Dataset or iterable."""
        for _ in self.rounds(Sources([s for s in sources.sources if not s.rereads])):
            pass

    def read_ahead(self) -> None:
        """For a thread that would otherwise wait for the current round."""
        if self._ahead is not None:
            self._ahead.read()

    def rounds(self, sources: Sources) -> Iterator[tuple[Router, Round]]:
        """One epoch, each stretch of it checked and routed before any of its rounds is given."""
        is_first, epoch = True, sources.epoch()
        stretches = ReadAhead(_read_on_one_thread(epoch) if sources.overlaps else epoch)
        self._ahead = stretches if sources.overlaps else None
        for stretch in stretches:
            if sources.interferes or (sources.rereads and is_first):
                self.close()
            router = self.router()
            router.prepare(stretch)
            is_first = False
            yield from ((router, work) for work in stretch)
            if sources.interferes:
                self.release()
