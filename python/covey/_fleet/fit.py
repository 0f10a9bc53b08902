"""`fit`: rows of training and validation, with the schedulers, the policy and the callback."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covey._base.interrupts import Interrupts
from covey._base.progress import Progress
from covey._base.tensors import as_tensor
from covey._fleet.divergence import report_bad_weights, report_divergence
from covey._fleet.evaluate import Metrics, evaluate
from covey._fleet.grad_mode import GradMode
from covey._fleet.history import History
from covey._fleet.history_rows import Rows
from covey._fleet.inference import Inference
from covey._fleet.member_arrays import MemberIndex
from covey._fleet.pace import Length, Pace
from covey._fleet.population import Population, Standing, require_restored
from covey._fleet.train import RowLosses, training_routing
from covey._members.errors import blaming, warn
from covey._members.member import Member
from covey._members.position import Sums
from covey._members.schedulers import require_metrics, step_scheduler
from covey._routing.call_data import CallData
from covey._routing.session import FleetCall
from covey._search.policies import Policy

Callback = Callable[[History], Any]


def _is_true(answer: Any) -> bool:
    """Only a boolean stops the call, since a callback may pass on what `write` returns."""
    kind = answer.dtype if isinstance(answer, Tensor | np.ndarray) else type(answer)
    return kind in (bool, np.bool_, torch.bool) and bool(answer)


def _means(sums: Iterable[Sums]) -> dict[str, Tensor]:
    own = [{name: total / weight for name, total, weight in each} for each in sums]
    return {
        name: torch.tensor([means.get(name, math.nan) for means in own], device="cpu")
        for name in dict.fromkeys(name for means in own for name in means)
    }


def _scores(means: dict[str, Tensor], losses: Tensor) -> dict[str, Tensor]:
    """The last row's means that are one number for each member. The loss always becomes one."""
    scores = {name: own[-1] for name, own in means.items() if own.dim() == 2}
    return scores | {"loss": losses[-1]} if "loss" in means else scores


@contextlib.contextmanager
def _drawing_aside(members: Sequence[Member]) -> Iterator[None]:
    """For a validation that one longer call would not have made."""
    counts = [member.inference_steps for member in members]
    with torch.random.fork_rng(devices=[]):
        yield
    for member, count in zip(members, counts, strict=True):
        member.inference_steps = count


class Fit:
    def __init__(
        self,
        call: FleetCall,
        members: Sequence[Member],
        call_data: CallData,
        length: Length,
        validation: Inference | None,
        metrics: Metrics,
        policy: Policy | None,
        callback: Callback | None,
        has_batch_size: bool,
    ) -> None:
        self._call, self._session, self._members = call, call.session, members
        self._length, self._metrics, self._callback = length, metrics, callback
        # These six shrink as members stop.
        self._active, self._call_data, self._validation = members, call_data, validation
        self._index = MemberIndex(members)
        self._scheduled = [member for member in members if member.scheduler is not None]
        self._routing = training_routing(self._session, members)
        self._resources = self._session.resources
        self._resources.loaders = call_data.loaders
        self._pace = Pace(call_data, length, self._session.open_epochs)
        self._population, fleet = None, self._session.members
        if policy is not None and validation is not None:
            self._population = Population(
                members, policy, call_data, validation.call_data, True, fleet
            )
            validation.call_data = self._population.scored_on
        elif policy is not None:
            is_whole = self._pace.is_by_whole_epochs()
            self._population = Population(members, policy, call_data, call_data, is_whole, fleet)
            self._call_data = self._population.scored_on
        if self._population:
            self._population.restore_batch_sizes(has_batch_size)
            self._follow_batch_sizes(self._population)
        # The user's code may anneal something between epochs, and then the traces are stale.
        self._may_change_data = (
            call_data.rereads
            or callback is not None
            or (validation is not None and (validation.runs_user_code or bool(metrics)))
        )
        self._runs_user_code = self._may_change_data or bool(self._scheduled)
        self._rows = Rows(members, length, self._population, validation is not None)
        self._has_trained = False
        self._losses: NDArray[Any] | None = None  # of the latest row

    def run(self, show_progress: bool | None) -> History:
        with GradMode(True):
            try:
                self._check_arguments()
                is_cut_short = self._train(show_progress)
            finally:
                self._routing.close()
            if self._population and self._has_trained:
                with Interrupts():
                    self._population.restore_best()
        return self._rows.history(is_complete=not is_cut_short)

    def _check_arguments(self) -> None:
        population = self._population
        # The names that a step returns are known only once it has run.
        knows_names = all(member.step is None for member in self._members)
        if population and knows_names and self._validation is None:
            population.check_metric(["loss"], "; the others need validation=")
        elif population and knows_names:
            population.check_metric(dict.fromkeys(["loss", "accuracy", *self._metrics]))
        if population:
            self._pace.require_equal_rows(bool(population.batch_sizes()))
            population.reconsider_stopped()
        if not self._drop_stopped():
            warn("the policy has stopped every member; a fit without it lets them train again")
            self._rows.note_configs({})
            return
        if population:
            population.restore_choices()
        require_restored(self._members)
        self._routing.check_data(self._call_data)
        self._rows.note_configs(self._routing.router().settings())
        if self._validation is not None:
            self._validation.check_data()
        elif knows_names:
            require_metrics(self._scheduled, ["loss"])
        if population:
            population.begin()
        else:
            Standing.drop(self._members)

    def _drop_stopped(self) -> bool:
        """Takes stopped members out of the call. False if none is left."""
        active = self._population.active() if self._population else self._active
        if active and len(active) < len(self._active):
            self._routing.narrow_to(active)
            if self._validation is not None:
                self._validation.narrow_to(active)
            self._active, self._index = active, MemberIndex(active)
            self._scheduled = [member for member in active if member.scheduler is not None]
            self._regroup()
        return bool(active)

    def _regroup(self) -> None:
        self._call_data = self._call_data.only_for(set(self._active))
        self._pace.follow(self._call_data)

    def _follow_batch_sizes(self, population: Population) -> None:
        if (sizes := population.batch_sizes()) and sizes != self._call_data.batch_sizes():
            self._routing.retire()
            self._call_data = self._call_data.rebatched(sizes)
            self._pace.follow(self._call_data)

    def _has_steps_left(self) -> bool:
        active = self._population.active() if self._population else self._active
        return not self._pace.is_done(active) and self._drop_stopped()

    def _train(self, show_progress: bool | None) -> bool:
        """Gives whether the callback has stopped it."""
        pace, is_stopped = self._pace, False
        with Progress.open(show_progress, *pace.outlook()) as progress:
            while not is_stopped and self._has_steps_left():
                span = self._span()
                if progress is not None:
                    progress.begin(*pace.outlook(span))
                is_stopped = self._row(span, progress) and self._call_back()
        self._routing.write_back()
        if self._losses is not None:
            # The user's code may have freed the memory that the tasks point at.
            finite = () if self._runs_user_code else self._routing.known_finite()
            report_bad_weights(self._active, self._losses, finite)
        return is_stopped

    def _epochs_in_a_run(self) -> int:
        """Short epochs are run several at a time, so that Python's share of each is small."""
        return 1 if self._scheduled else self._pace.epochs_at_once(self._routing.brief_steps())

    def _span(self) -> int:
        """How many rows of the history to take at once."""
        is_watched = self._runs_user_code or self._validation or self._population
        if is_watched or self._length.every is not None or not self._routing.is_steady():
            return 1
        return self._epochs_in_a_run()

    def _take_steps(self, results: RowLosses) -> list[Member]:
        """Those of one row. Gives the members whose epoch ends with it."""
        routing, pace, ended = self._routing, self._pace, list[Member]()
        is_first, is_disturbed = True, self._call_data.rereads or bool(self._scheduled)
        while pace.aim(results.span if self._length.every is None else self._epochs_in_a_run()):
            if is_disturbed or (is_first and self._runs_user_code):
                routing.close()
            if ended:
                with Interrupts():
                    self._count_epoch(ended)
            if self._has_trained and (
                self._may_change_data if is_first else self._call_data.rereads
            ):
                self._resources.forget_copies()
            self._has_trained, is_first = True, False
            routing.train(routing.windows(self._call_data), results.add)
            ended = pace.advance()
        if self._runs_user_code or self._validation is not None or self._population:
            routing.write_back()
        return ended

    def _count_epoch(self, members: Sequence[Member]) -> None:
        for member in members:
            member.epochs += 1
        ended = set(members) if self._scheduled else ()
        for member in self._scheduled:
            if member in ended and member.is_scheduled_each("epoch"):
                with blaming(member):
                    step_scheduler(member)

    def _validate(self, is_stale: bool, is_full: bool) -> dict[str, Tensor]:
        if self._validation is None:
            return {}
        if is_stale:
            self._validation.close()
        with contextlib.nullcontext() if is_full else _drawing_aside(self._active):
            return evaluate(self._validation, self._metrics)

    def _row(self, span: int, progress: Progress | None) -> bool:
        """Gives whether the history has gained rows."""
        active, pace, population = self._active, self._pace, self._population
        is_changed = False
        if population and population.has_copies_to_make():
            self._routing.write_back()
            with Interrupts():
                is_changed = population.make_copies()
            if is_changed:
                self._routing.close()
            self._follow_batch_sizes(population)
            self._routing.follow_options()
            if self._validation is not None:
                self._validation.follow_options()
        pace.begin_row()
        results = RowLosses(self._index, span, progress)
        self._rows.begin(active, results.span)
        ended, full = self._take_steps(results), pace.full_rows()
        # An iterable's end may show only in the row, or the call, after its last batch.
        if not (results.has_steps or any(full)):
            with Interrupts():
                self._count_epoch(ended)
            return False
        self._note_losses(results.means(absent=0))  # since no loss is no sign of divergence
        losses = as_tensor(results.means())
        training, sums = results.by_name(losses), {}
        if not all(full) or pace.has_earlier_sums():
            sums = results.sums(pace.earlier_sums)
        held_out = self._validate(self._runs_user_code or is_changed, any(full))
        scores = (_means(sums.values()) if sums else _scores(training, losses)) | held_out
        # The best state is put back as the call ends, so the last one must be among those ranked.
        is_ranked = population is not None and (all(full) or population.keeps_best)
        require_metrics(self._scheduled, scores)
        with Interrupts():
            self._count_epoch(ended)
            pace.end_row(sums, closes_all=is_ranked)
            self._pass_scores(scores, is_ranked)
            if population and is_ranked and population.end_row(active, scores):
                self._routing.close()
                if self._validation is not None:
                    self._validation.renew()
        if results.has_steps:
            self._rows.add(active, losses, training, held_out, is_ranked)
        return results.has_steps

    def _note_losses(self, losses: NDArray[Any]) -> None:
        is_usual = len(losses) == 1 or np.isfinite(losses).all()
        for row in range(1 if is_usual else len(losses)):
            when = functools.partial(self._rows.where, self._active, row, len(losses))
            report_divergence(self._active, losses[row], "the loss", when)
        self._losses = losses[-1]

    def _pass_scores(self, scores: dict[str, Tensor], is_ranked: bool) -> None:
        """To the schedulers that watch one."""
        lists = {name: own.tolist() for name, own in scores.items()} if self._scheduled else {}
        for member in self._scheduled:
            if member.is_scheduled_each("epoch") and (is_ranked or self._pace.has_full_row(member)):
                position = self._index.positions[member]
                with blaming(member):
                    step_scheduler(member, {name: own[position] for name, own in lists.items()})

    def _call_back(self) -> bool:
        """Gives whether the callback asks to stop."""
        if self._callback is None:
            return False
        self._routing.close()
        with self._call.paused():
            answer = self._callback(self._rows.history(is_complete=False))
        if self._pace.have_parted():
            self._regroup()
        self._pace.follow_data()
        if self._validation is not None:
            self._validation.renew()
        return _is_true(answer)
