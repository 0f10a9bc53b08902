"""Collects the rows of a history."""

import array
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey._engines.native.tasks import SettingsOf
from covey._fleet.history import History
from covey._fleet.pace import Length
from covey._fleet.population import Population
from covey._members.member import Member, Purpose, next_steps
from covey._members.optimizers import stock_name
from covey._search.optimizer_options import plain

_PRINTED: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _model_kinds(members: Sequence[Member]) -> list[int]:
    """Models that print alike get one number. Only members with seeds of their own need it."""
    if all(member.seed == members[0].seed for member in members):
        return []
    kinds: dict[int, int] = {}
    for model in (member.model for member in members if member.model not in _PRINTED):
        _PRINTED[model] = hash(repr(model))
    return [kinds.setdefault(_PRINTED[member.model], len(kinds)) for member in members]


class _Tables:
    """Each name's `[rows, members, ...]`, with NaN in the rows that lack it.

    They grow by doubling, since a callback gets them after each row.
    """

    def __init__(self) -> None:
        self._tables: dict[str, Tensor] = {}
        self._rows = 0

    def _make_room(self, name: str, rows: int) -> Tensor:
        table = self._tables[name]
        if table.shape[0] < rows:
            self._tables[name] = table.new_full([2 * rows, *table.shape[1:]], math.nan)
            self._tables[name][: len(table)] = table
        return self._tables[name]

    def add(self, rows: Mapping[str, Tensor], count: int) -> None:
        """Each tensor is `[count, members, ...]`."""
        for name, values in rows.items():
            if name not in self._tables:
                self._tables[name] = values[:0]
            if values.shape[1:] != (shape := self._tables[name].shape[1:]):
                raise ValueError(
                    f"a step's {name} must always have one shape, but it was "
                    f"{list(shape[1:])} and then {list(values.shape[2:])}"
                )
            self._make_room(name, self._rows + count)[self._rows : self._rows + count] = values
        self._rows += count

    def first(self, rows: int) -> dict[str, Tensor]:
        return {name: self._make_room(name, rows)[:rows] for name in self._tables}


def _config(member: Member) -> dict[str, Any]:
    """Of several optimizers, each one's options have its path, as in "optimizer.critic.lr"."""
    return {
        f"{path}.{name}" if "." in path else name: plain(value)
        for path, optimizer in member.named_optimizers().items()
        for name, value in optimizer.param_groups[0].items()
        if name in optimizer.defaults
    }


def _configs(members: Sequence[Member], settings: SettingsOf) -> list[dict[str, Any]]:
    """A member's is kept with its settings, which last until one of its options changes."""
    configs = []
    for member in members:
        own = settings.get(member)
        if not (config := own and own[0].config):
            config = _config(member)
            # A wrapper's groups may be those of another object, which nothing watches.
            if own and all(map(stock_name, member.optimizers)):
                own[0].config = config
        configs.append(config.copy())
    return configs


class Rows:
    """Those of one call."""

    def __init__(
        self,
        members: Sequence[Member],
        length: Length,
        population: Population | None,
        validates: bool,
    ) -> None:
        self._members, self._length, self._population = members, length, population
        self._validates, self._configs = validates, list[dict[str, Any]]()
        self._blank = torch.full([len(members)], math.nan, device="cpu")
        self._loss, self._training, self._validation = _Tables(), _Tables(), _Tables()
        self._steps = array.array("q")
        self._epochs_before = self._epochs_then = [member.epochs for member in members]
        self._steps_then: list[int] = []  # before several rows that are taken at once
        self._ranked = 0  # how many of them the policy has seen

    def note_configs(self, settings: SettingsOf) -> None:
        """Must come before any row. `settings` has those that are known."""
        self._configs = _configs(self._members, settings)

    def _for_all(
        self, active: Sequence[Member], rows: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        """The active members' values, with NaN for the members that have stopped."""
        count = len(self._members)
        if len(active) == count:
            return rows
        own = set(active)
        mask = torch.tensor([member in own for member in self._members], device="cpu")
        whole = {n: v.new_full([len(v), count, *v.shape[2:]], math.nan) for n, v in rows.items()}
        for name, values in rows.items():
            whole[name][:, mask] = values
        return whole

    def _steps_by_row(self, active: Sequence[Member], count: int) -> list[int]:
        steps = next_steps(active, Purpose.TRAIN)
        if count == 1:
            return [max(steps)]
        ends = np.linspace(self._steps_then, steps, count + 1).round().astype(np.int64)
        most: list[int] = ends[1:].max(1).tolist()
        return most

    def where(self, active: Sequence[Member], row: int, count: int) -> str:
        """One of the `count` rows that are under way, in words."""
        if self._length.counts_steps:
            return f" by step {self._steps_by_row(active, count)[row]}"
        return f" in epoch {len(self._steps) + row + 1}"

    def begin(self, active: Sequence[Member], count: int) -> None:
        if not self._steps:
            self._epochs_then = [member.epochs for member in self._members]
        if count > 1:
            self._steps_then = next_steps(active, Purpose.TRAIN)

    def add(
        self,
        active: Sequence[Member],
        losses: Tensor,
        training: Mapping[str, Tensor],
        validation: Mapping[str, Tensor],
        is_ranked: bool,
    ) -> None:
        """`losses` and `training` have an axis of rows. With `validation` there is only one."""
        if not self._steps:
            self._epochs_before = self._epochs_then
        count, held_out = len(losses), {name: own[None] for name, own in validation.items()}
        self._training.add(self._for_all(active, training), count)
        self._loss.add(self._for_all(active, {"loss": losses}), count)
        self._validation.add(self._for_all(active, held_out), count)
        self._steps.extend(self._steps_by_row(active, count))
        self._ranked += is_ranked

    def history(self, is_complete: bool) -> History:
        """If it `is_complete`, it has a row for each epoch, also after all members have stopped."""
        population, members, rows = self._population, self._members, len(self._steps)
        if is_complete and not self._length.counts_steps:
            rows = max(rows, self._length.epochs or 0)
        blank = self._blank.expand(rows, -1)
        loss = self._loss.first(rows).get("loss") if self._steps else blank.clone()
        assert loss is not None
        training, validation = self._training.first(rows), self._validation.first(rows)
        if any(member.step is None for member in members):
            training["loss"] = loss
        if population and self._validates and rows and not validation:
            validation = {population.metric: blank.clone()}
        last = self._steps[-1] if self._steps else max(member.steps for member in members)
        steps = np.concatenate([self._steps, [last] * (rows - len(self._steps))]).astype(np.int64)
        history = History(
            loss,
            validation,
            self._configs,
            _epochs_before=self._epochs_before,
            training=training,
            steps=torch.from_numpy(steps),
            _counts_steps=self._length.counts_steps,
            _seeds=[member.seed for member in members],
            _model_kinds=_model_kinds(members),
        )
        return self._with_policy(history, population) if population else history

    def _with_policy(self, history: History, population: Population) -> History:
        configs = history.configs
        if values := population.values():
            configs = [_config(m) | own for m, own in zip(self._members, values, strict=True)]
        ranked_at = population.ranked_at()
        return replace(
            history,
            configs=configs,
            stopped=dict(population.stopped),
            lineage=population.lineage(),
            _origins=population.origins(),
            _ranking=population.ranking,
            _epochs_before=[len(ranked_at) - self._ranked] * len(self._members),
            _ranked_at=ranked_at,
        )
