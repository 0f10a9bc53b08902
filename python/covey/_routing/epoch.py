"""Cuts an epoch into rounds that the engines can run without any of the user's code in between."""

import collections
import itertools
import operator
from collections.abc import Container, Iterable, Iterator, Sequence

from covey._data.rounds import (
    GroupSink,
    LossSink,
    ReadAhead,
    Round,
    Window,
    distinct_blocks,
    first_steps,
    steps_after,
)
from covey._members.member import Member, Purpose, next_steps
from covey._routing import dispatch
from covey._routing.call_data import CallData
from covey._routing.lineup import Lineup
from covey._routing.resources import on_threads
from covey._routing.router import Router
from covey._routing.session import Session

_MOST_PAUSES = 8  # in one window
_BRIEF_BYTES = 256 << 20  # one core goes through so much working memory in about 0.1 s
_MOST_BRIEF_STEPS = 1024
_MOST_REPEATED = 16  # rounds. A longer pass gains nothing from being kept

_Routed = tuple[Router, Lineup, Round]


class Routing:
    """Finds a router when it is needed, and again after the user's code may have run."""

    def __init__(self, session: Session, members: Sequence[Member], purpose: Purpose) -> None:
        self._session, self._resources = session, session.resources
        self.members, self._purpose = members, purpose  # the router's, though some may have stopped
        self._router: Router | None = None
        self._eager_rounds = 0  # the count when the guards were last known to hold
        self._ahead: tuple[ReadAhead, CallData] | None = None
        self._may_have_made_state = False  # of an optimizer
        self._latest: list[_Routed] = []  # the latest pass, if it was native and on tensors
        self._is_undisturbed = False  # whether the router has been open and unchecked since then
        self._stretch = object()

    def router(self) -> Router:
        if self._router is not None and self._eager_rounds != self._resources.eager_rounds:
            self._check()
        if self._router is None:
            self._router = self._session.router(self.members, self._purpose)
            self._eager_rounds = self._resources.eager_rounds
        return self._router

    def _check(self) -> None:
        self._eager_rounds, self._is_undisturbed = self._resources.eager_rounds, False
        if self._router is not None and not self._router.refresh():
            self.close()

    def write_back(self) -> None:
        if self._router is not None:
            self._router.write_back()

    def close(self) -> None:
        self.write_back()
        if self._router is not None and self._may_have_made_state:
            # The guards must see the optimizer state that was made, before the user can clear it.
            self._router.guards_hold()
        self._router, self._may_have_made_state, self._is_undisturbed = None, False, False

    def follow_options(self) -> None:
        """After optimizers' numbers have changed. Only a trace that read them can be stale."""
        if self._router is not None and self._router.reads_options():
            self.close()

    def retire(self) -> None:
        """Closes and frees the vmap stacks, for members that will not run together again."""
        if self._router is not None:
            self._router.free_stacks()
        self.close()

    def narrow_to(self, members: Sequence[Member]) -> None:
        """For when the others have stopped. A native route does not depend on the other members,
        so its router stays. The other engines' routes are chosen together."""
        self._is_undisturbed = False  # since the latest pass had the others too
        if any(member.ran.get(self._purpose, ())[:1] != ("native",) for member in self.members):
            self.retire()
            self.members = members

    def check_data(self, call_data: CallData) -> None:
        """Finds bad input now, where that takes no reading of the user's Dataset or iterable."""
        collections.deque(self.windows(call_data.in_place()), 0)

    def _read_ahead(self) -> None:
        """Reads the next window, on a thread that would otherwise wait for the current round."""
        if self._ahead is None:
            return
        windows, call_data = self._ahead
        if call_data.reads_ahead():
            with on_threads(1), call_data.while_training():  # or PyTorch's threads would spin
                windows.read()

    def _update_prefetch(self, call_data: CallData) -> None:
        """A step that has not been observed may change anything, so nothing is read ahead of it."""
        router = self.router()
        call_data.allow_reading_ahead(
            lambda data: router.is_pure() and not router.data_interferes(data)
        )

    def windows(self, call_data: CallData) -> Iterator[Window]:
        """One epoch. Each window is checked and routed before it is given."""
        runs_code = bool(call_data.loaders)
        call_data.begin_epoch(lambda data: self.router().data_interferes(data))
        if runs_code:
            self.write_back()
        windows = ReadAhead(call_data.epoch())
        self._ahead = (windows, call_data) if runs_code else None
        held: list[Window] = []
        for window in windows:
            router = self._router
            if runs_code and router and not held and all(map(router.leaves_alone, window)):
                yield window  # there is nothing to check, and nothing is read ahead
                continue
            if runs_code:
                self._check()
            self.router().prepare(window)
            held.append(window)
            if runs_code:
                self._update_prefetch(call_data)
                # Reading stopped only so that a new kind of batch could be traced.
                if call_data.reads_ahead() and call_data.has_paused() and len(held) < _MOST_PAUSES:
                    continue
            yield list(itertools.chain(*held))
            held = []
            if runs_code:
                self._update_prefetch(call_data)
                if not call_data.reads_ahead():
                    self.write_back()
        if held:
            yield list(itertools.chain(*held))

    def prepare_rest(self, work: Round, done: Container[Member]) -> Round:
        """Checks and routes what a fast path has left: all, or the members on a new path."""
        left = [pair for pair in work if pair[0] not in done]
        self.router().prepare([left])
        return left

    def train(self, windows: Iterable[Window], watch: LossSink) -> None:
        is_steady = self.is_steady()
        for router, lineup, work in self._rounds(windows):
            if not (is_steady and lineup.is_steady):
                is_steady, self._stretch = False, object()
            router.native.stretch = self._stretch
            self._may_have_made_state |= not lineup.is_native or lineup.changes_objects
            dispatch.train(router, self._resources, lineup, work, watch, self._read_ahead)
        self._resources.wait_for_results()

    def infer(self, windows: Iterable[Window], take: GroupSink) -> None:
        for router, lineup, work in self._rounds(windows):
            dispatch.infer(router, self._resources, lineup, work, take)
        self._resources.wait_for_results()

    def infer_again(self, take: GroupSink) -> None:
        """Repeats the latest pass, which must be steady."""
        for router, lineup, work in self._latest:
            dispatch.infer(router, self._resources, lineup, work, take)

    def is_steady(self) -> bool:
        """Whether the latest pass can be repeated without any of the user's code. The caller must
        `close` after such code of its own."""
        is_open = self._is_undisturbed and self._eager_rounds == self._resources.eager_rounds
        return is_open and all(lineup.is_steady for _, lineup, _ in self._latest)

    def brief_steps(self) -> int:
        """How many steps like those of the latest pass would take one short native run."""
        # A GPU would be sent each member's order of rows, and new tables for a run's new length.
        is_on_host = self._latest and not any(lineup.gpus for _, lineup, _ in self._latest)
        steps = _MOST_BRIEF_STEPS if is_on_host else 0
        for _, lineup, work in self._latest:
            most = dispatch.most_steps(self._purpose, self._resources, lineup, work)
            steps = min(steps, most, _BRIEF_BYTES // max(1, lineup.working_bytes))
        return steps

    def known_finite(self) -> tuple[Member, ...]:
        """Those whose weights are sure to be finite, if it has been open since they trained."""
        if self._router is None or self._eager_rounds != self._resources.eager_rounds:
            return ()
        return self._router.native.known_finite()

    def _rounds(self, windows: Iterable[Window]) -> Iterator[_Routed]:
        """Each round must have been run before the next is asked for."""
        self._latest, self._is_undisturbed = [], False
        seen: list[_Routed] = []
        is_native = True
        for whole in itertools.chain.from_iterable(windows):
            for router, lineup, work in self._finish(whole):
                is_native &= lineup.is_native and all(own.is_fixed for own in distinct_blocks(work))
                is_native &= len(seen) < _MOST_REPEATED
                if is_native:
                    seen.append((router, lineup, work))
                yield router, lineup, work
        if is_native and seen:
            self._latest, self._is_undisturbed = seen, self._router is not None

    def _finish(self, work: Round, is_a_turn: bool = False) -> Iterator[_Routed]:
        """Rounds, until each member has taken all steps of its block."""
        if self._router is not None and self._router.leaves_alone(work):
            yield self._router, self._router.lineup(work), work
            return
        while work:
            router, part = self.router(), None
            router.prepare([work], checks_data=False)
            lineup = router.lineup(work)
            steps = dispatch.most_steps(self._purpose, self._resources, lineup, work)
            if lineup.is_steady and first_steps(work, steps) is work:
                yield router, lineup, work
                return
            before = next_steps(lineup.members, self._purpose)
            if not is_a_turn and lineup.takes_turns:
                for turn in lineup.turns(work):
                    self.write_back()
                    yield from self._finish(turn, is_a_turn=True)
            elif lineup.has_eager_steps:
                yield from self._eager_steps(router, work)
            else:
                yield router, lineup, (part := first_steps(work, steps))
            taken = list(map(operator.sub, next_steps(lineup.members, self._purpose), before))
            if taken == [block.steps for _, block in work]:
                return
            for (member, block), steps in zip(part, taken, strict=True) if part else ():
                if steps < block.steps:
                    router.divert(member, block)
            work = steps_after(work, taken)

    def _eager_steps(self, router: Router, work: Round) -> Iterator[_Routed]:
        router.write_back()
        # Members on loop go with them, since all steps in PyTorch keep the members' order.
        plain = first_steps([pair for pair in work if router.route(*pair).engine == "loop"], 1)
        eager = [pair for pair in work if router.route(*pair).is_eager_step]
        yield router, router.lineup(plain), plain
        self._resources.wait_for_results()  # so that each member's results stay in order
        router.end_eager_steps(eager)
        # The step may have been a call's last, and `engines` should tell of the next.
        self.router().prepare([[pair for pair in eager if self._purpose not in pair[0].ran]])
