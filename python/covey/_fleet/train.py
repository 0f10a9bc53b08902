"""The losses of a row of training, and `step`."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covey._base.progress import Progress
from covey._data.rounds import News
from covey._data.staging import Arguments
from covey._fleet.divergence import report_divergence
from covey._fleet.grad_mode import GradMode
from covey._fleet.member_arrays import MemberIndex, means
from covey._fleet.step_results import Averages, by_row, loss_in, stacked
from covey._members.member import Member, Purpose, note_origins
from covey._members.position import Sums
from covey._members.returned import NOTHING, Returned, by_name, indexed
from covey._routing.call_data import one_round
from covey._routing.epoch import Routing
from covey._routing.loop_step import LoopStep
from covey._routing.session import Session


class RowLosses:
    """Each member's mean loss, so far, over `span` rows of the history that are taken at once."""

    def __init__(self, index: MemberIndex, span: int, progress: Progress | None) -> None:
        self._index, self.span, self._progress = index, span, progress
        self._totals = np.zeros((len(index.members), span))
        self._rows = np.zeros(len(index.members))  # of data, in each of those
        self._returned = Averages(index, span)  # of the members that have steps of their own
        self.has_steps = False

    @np.errstate(all="ignore")  # a member may have diverged
    def add(self, news: Sequence[News], is_final: bool) -> None:
        if not is_final and self._progress is None:
            return
        totals, rows = self._totals, self._rows
        if not is_final:
            totals, rows = totals.copy(), rows.copy()
        for own in news:
            self.has_steps |= own.steps > 0
            if isinstance(own.gave, float | np.ndarray):
                where, gave = self._index.of(own.members), np.asarray(own.gave)
                sums = by_row(gave, self.span) if gave.ndim == 2 else gave[..., None] / self.span
                totals[where] += sums * own.rows
                rows[where] += own.steps / self.span * own.rows
            elif is_final:
                self._returned.add(own, own.gave)
        if self._progress is not None:
            steps = sum(own.steps * len(own.members) for own in news)
            totals, rows = self._with_returned(totals, rows)
            self._progress.show(steps, is_final, means(totals, rows)[rows > 0, -1])

    @np.errstate(all="ignore")
    def _with_returned(self, totals: Any, rows: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        if (own := self._returned.scalar_sums().get("loss")) is None:
            return totals, rows
        return totals + own[0], rows + own[1]

    def means(self, absent: float = math.nan) -> NDArray[Any]:
        """`[span, members]`. `absent` stands for the loss of one whose steps returned none."""
        totals, rows = self._with_returned(self._totals, self._rows)
        return np.where(rows > 0, means(totals, rows).T, absent)

    def by_name(self, losses: Tensor) -> dict[str, Tensor]:
        """The mean of all that the steps gave, as `[span, members, ...]`."""
        return self._returned.means() | ({"loss": losses} if self._rows.any() else {})

    @np.errstate(all="ignore")
    def sums(self, earlier: Callable[[Member], Sums]) -> dict[Member, Sums]:
        """What the members' scores are the means of, together with those of an earlier call."""
        named = self._returned.scalar_sums() | {
            "loss": self._with_returned(self._totals, self._rows)
        }
        lists = {name: (own[0][:, -1].tolist(), own[1].tolist()) for name, own in named.items()}
        all_sums = {}
        for number, member in enumerate(self._index.members):
            sums = {name: (total, weight) for name, total, weight in earlier(member)}
            for name, (totals, weights) in lists.items():
                total, weight = sums.get(name, (0.0, 0))
                sums[name] = total + totals[number], weight + int(weights[number])
            all_sums[member] = tuple((name, *own) for name, own in sums.items() if own[1])
        return all_sums


def training_routing(session: Session, members: Sequence[Member]) -> Routing:
    for member in members if members[0].optimizer is None else ():
        if not member.trains:
            raise ValueError(f"member {member.index}: without optimizers a fleet only infers")
    note_origins(session.members)
    return Routing(session, members, Purpose.TRAIN)


def step(session: Session, members: Sequence[Member], batch: tuple[Any, ...]) -> Any:
    fast = session.loop_step
    if fast and fast.members == members and torch.is_grad_enabled():
        results = fast.run(batch)
        if results is not None:
            return _joined(members, results)
    session.loop_step, routing = None, training_routing(session, members)
    with GradMode(True), contextlib.closing(routing):
        return _step(session, routing, members, batch)


def _joined(members: Sequence[Member], results: Sequence[Any]) -> Any:
    if set(map(type, results)) == {float}:
        report_divergence(members, results, "the loss")
        return torch.tensor(results, device="cpu")
    report_divergence(members, list(map(loss_in, results)), "the loss")
    return stacked(members, results)


def _checked(members: Sequence[Member], whole: Returned) -> Any:
    """For results that come stacked."""
    if (loss := by_name(whole).get("loss")) is not None:
        sums = loss if loss.dim() == 1 else loss.flatten(1).sum(1)
        report_divergence(
            members, (sums if sums.dtype is torch.float32 else sums.double()).numpy(), "the loss"
        )
    return None if whole is NOTHING else whole


def _size_to_pad_to(session: Session, members: Sequence[Member], arguments: Arguments) -> int:
    """Only a batch for all is padded, or a member's rounding would depend on the others' data."""
    rows = arguments.rows() if arguments.is_shared and arguments.key is not None else None
    full_size = session.streak.add(rows or 0)
    return full_size if full_size and any(m.gpu() is not None for m in members) else 0


def _step(
    session: Session, routing: Routing, members: Sequence[Member], batch: tuple[Any, ...]
) -> Any:
    router, arguments = routing.router(), Arguments(batch, len(members))
    if full_size := _size_to_pad_to(session, members, arguments):
        arguments.key = arguments.key, full_size  # so that a run of short batches is not padded
    fast, found = router.native_step(arguments), dict[Member, float | Returned]()
    if fast and fast.run(arguments):
        if whole := fast.stacked():
            trace, tensors = whole[0][0].trace, whole[1]
            return _checked(members, trace.returned(tensors) if trace.loss is None else tensors[0])
        if len(found := fast.results()) == len(members):
            return _joined(members, list(found.values()))
        routing.close()  # since the others' steps may have changed what is guarded
        router = routing.router()

    def keep(news: Sequence[News], is_final: bool) -> None:
        for own, _, _, gave in news if is_final else ():
            if isinstance(gave, float | np.ndarray):
                found.update(zip(own, np.ravel(gave).tolist(), strict=True))
            else:
                found.update({member: indexed(gave, n) for n, member in enumerate(own)})

    work = one_round(members, batch, Purpose.TRAIN, full_size)
    routing.train([[routing.prepare_rest(work, found)]], keep)
    router.keep_native_step(work, arguments)
    if len({block for _, block in work}) == 1 and router.is_all_on_loop(members, work[0][1]):
        routes = [router.route(*pair) for pair in work]
        session.loop_step = LoopStep.of([router.runner(*p) for p in work], routes, session.cpus)
    return _joined(members, [found[member] for member in members])
