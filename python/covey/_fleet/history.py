"""What `fit` returns. For its report, the covey command ranks and draws it as it does a run."""

import html
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey._base import labels, nested, report_command, wire
from covey._base.report_command import File, Names
from covey._search import lineage
from covey._search.lineage import Copy, Values
from covey._search.policies import Mode

Configs = Sequence[Mapping[str, Any]]


def _no_steps() -> Tensor:
    return torch.zeros(0, dtype=torch.int64, device="cpu")


@dataclass(frozen=True, eq=False)
class History:
    """What `Fleet.fit` returns. It has a row for each epoch, or for each `every` steps.

    Attributes:
        loss: `[rows, members]`: each row's batch losses, averaged by their sizes. NaN after a
            member stops.
        training: likewise, `[rows, members, ...]` for each name that `step` returns, over the
            steps that gave it. Without `step` there is only "loss".
        validation: likewise, for each name that `Fleet.evaluate` gives.
        steps: `[rows]`: how many steps the members had taken by each row's end, in all calls.
            Where they differ, it is the most.
        configs: each member's optimizer options (those of its first group) when the call began.
            Under PBT they are those at its end, with the other keys of the space.
        stopped: for each member that the policy has stopped, after how many of the policy's rows.
        lineage: under PBT, who copied whom.
    """

    loss: Tensor
    validation: dict[str, Tensor]
    configs: list[dict[str, Any]]
    stopped: dict[int, int] = field(default_factory=dict)
    lineage: list[Copy] = field(default_factory=list)
    _origins: list[Values] = field(default_factory=list, repr=False)
    # The policy's name, metric and mode, since the policy itself may not pickle.
    _ranking: tuple[str, str, Mode] | None = field(default=None, repr=False)
    _epochs_before: Sequence[int] = field(default=(), repr=False)
    training: dict[str, Tensor] = field(default_factory=dict)
    steps: Tensor = field(default_factory=_no_steps)
    _counts_steps: bool = field(default=False, repr=False)  # in its report, in place of epochs
    _ranked_at: Sequence[int] = field(default=(), repr=False)  # the steps of the policy's rows
    _seeds: Sequence[int] = field(default=(), repr=False)
    _model_kinds: Sequence[int] = field(default=(), repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """One that an earlier release pickled has only the loss, and no steps."""
        vars(self).update({"training": {"loss": state["loss"]}, "steps": _no_steps()} | state)

    def schedule(self, member: int) -> list[tuple[int, Values]]:
        """Under PBT, each set of values that its weights trained with, and from which row."""
        return lineage.schedule(self.lineage, self._origins or [{}] * len(self.configs), member)

    def report(
        self,
        html: File | None = None,
        *,
        csv: File | None = None,
        json: File | None = None,
        tensorboard: File | None = None,
        configs: Configs | None = None,
        metric: str | None = None,
        mode: Mode | None = None,
        over: Names | None = None,
    ) -> str:
        """Gives the leaderboard as text, and writes the files that `covey report` would.

        Args:
            html, csv, json: files to write.
            tensorboard: a folder for event files.
            configs: for each member, settings that its optimizer does not show, such as a width.
            metric, mode: what ranks the members, and whether "min" or "max" is best. By default
                the policy's, or else the validation's accuracy, or else the loss.
            over: a setting, or several. Members that differ only in these form a group, which is
                ranked by its mean. By default any named seed or fold; `[]` for no groups.
        """
        names, given = report_command.names_in(over), _checked(self, configs)
        files = {"html": html, "csv": csv, "json": json, "tensorboard": tensorboard}
        flags = report_command.flags_for(files, metric and _column(self, metric), mode, names)
        if names and "seed" in names:
            given = _with_seeds(self, given)
        return report_command.run(_describe(self, given), flags).rstrip("\n")

    def _repr_html_(self) -> str:
        """In a frame, so that the page's style and script cannot reach the notebook."""
        page = html.escape(report_command.run(_describe(self, _checked(self, None)), ["--html"]))
        style = "width: 100%; height: 720px; border: 0; resize: vertical"
        frame = f'<iframe sandbox="allow-scripts" title="Fleet" style="{style}"'
        return f'{frame} srcdoc="{page}"></iframe>'


def _column(history: History, metric: str) -> str:
    """As for a policy, a metric is the validation's, or else the training's."""
    if metric in history.validation:
        return f"validation.{metric}"
    return f"train.{metric}" if metric in history.training else metric


def _with_seeds(history: History, given: Configs) -> Configs:
    """Adds the seeds that `covey.each` gave the members, unless the configs have their own."""
    if len(set(history._seeds)) < 2 or any(map(_has_seed, given)):
        return given
    settings, kinds = _settings(history, given), history._model_kinds
    if len(set(zip(settings, kinds, strict=False))) > len(set(settings)):
        # Or the mean would be over different models.
        given = [{**own, "model_kind": kind} for own, kind in zip(given, kinds, strict=True)]
    return [{**own, "seed": seed} for own, seed in zip(given, history._seeds, strict=True)]


def _has_seed(config: Mapping[str, Any]) -> bool:
    return any(
        str(key).split(".")[-1] == "seed" or (isinstance(value, Mapping) and _has_seed(value))
        for key, value in config.items()
    )


def _checked(history: History, configs: Configs | None) -> Configs:
    count = len(history.configs)
    given = [{}] * count if configs is None else [nested.as_dicts(own) for own in configs]
    if len(given) != count or not all(isinstance(own, Mapping) for own in given):
        raise ValueError(f"configs must hold a dict for each of the {count} members")
    return given


def _settings(history: History, given: Configs) -> list[str]:
    varied = history._origins[0].keys() if history._origins else ()
    return [
        json.dumps(labels.settings({**known, **own, **{key: known[key] for key in varied}}))
        for known, own in zip(history.configs, given, strict=True)
    ]


def _describe(history: History, configs: Configs) -> Iterator[bytes]:
    """The messages that `covey --report` reads."""
    tables = {"train.loss": history.loss} if "loss" in history.training else {}
    tables |= {f"train.{name}": t for name, t in history.training.items() if t.dim() == 2}
    tables |= {f"validation.{name}": table for name, table in history.validation.items()}
    curves = {name: t.detach().to("cpu", torch.float64).T.numpy() for name, t in tables.items()}
    yield wire.message("member", "step" if history._counts_steps else "epoch")
    for member, settings in enumerate(_settings(history, configs)):
        before = history._epochs_before[member] if history._epochs_before else 0
        stop = history.stopped.get(member)
        rows = len(history.loss) if stop is None else max(stop - before, 0)
        epochs = np.arange(len(history.loss)) + before + 1
        axis = (history.steps.numpy() if history._counts_steps else epochs)[:rows].astype(float)
        own = [part for name, t in curves.items() for part in (name, t[member, :rows].tobytes())]
        state = "done" if stop is None else "stopped"
        yield wire.message("member", state, settings, axis.tobytes(), *own)
    for copy in history.lineage:
        values = json.dumps(labels.plain(copy.config))
        step = history._ranked_at[copy.step - 1] if history._counts_steps else copy.step
        yield wire.message("copy", copy.member, copy.donor or 0, step, step, values)
    if history._ranking:
        policy, metric, mode = history._ranking
        yield wire.message("policy", policy, _column(history, metric), mode == "max")
