"""Inference in eval mode."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from covey._data.rounds import GroupSink, Round
from covey._fleet.grad_mode import GradMode
from covey._members.member import Member, Purpose
from covey._routing.call_data import CallData
from covey._routing.epoch import Routing
from covey._routing.router import Router
from covey._routing.session import Session


class Inference:
    """Runs members in eval mode over some data, any number of times."""

    def __init__(
        self, session: Session, members: Sequence[Member], call_data: CallData, purpose: Purpose
    ) -> None:
        self.members, self.call_data = members, call_data
        self.session, self._routing = session, Routing(session, members, purpose)
        self._find_mode()

    def _find_mode(self) -> None:
        self._mode = self.session.eval_mode(self._routing.members)
        self.runs_user_code = self.call_data.rereads or self._mode.runs_user_code
        self._has_new_mode = True

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        if not self._has_new_mode:  # a step, a scheduler or a loader may have added modules
            self._mode = self.session.eval_mode(self._routing.members)
            self.runs_user_code |= self._mode.runs_user_code
        self._has_new_mode = False
        with self._mode, GradMode(False):
            try:
                yield
            finally:
                self._routing.write_back()

    def check_data(self) -> None:
        with self.evaluating():
            self._routing.check_data(self.call_data)

    def close(self) -> None:
        """The guards are checked again before the next run."""
        self._routing.close()

    def follow_options(self) -> None:
        self._routing.follow_options()

    def renew(self) -> None:
        """For models that may have gained or lost modules."""
        self.close()
        self._find_mode()

    def narrow_to(self, members: Sequence[Member]) -> None:
        self._routing.narrow_to(members)
        self.members, self.call_data = members, self.call_data.only_for(set(members))

    def routed(self) -> tuple[list[Round], Router]:
        """All rounds of the data, and the router that has given each its routes."""
        rounds = list(itertools.chain(*self._routing.windows(self.call_data)))
        return rounds, self._routing.router()

    def run(self, take: GroupSink) -> None:
        """Passes on each member's results in order."""
        if self._routing.is_steady() and not self.runs_user_code:
            self._routing.infer_again(take)  # without eval mode, which no plan reads
            return
        with self.evaluating():
            self._routing.infer(self._routing.windows(self.call_data), take)
