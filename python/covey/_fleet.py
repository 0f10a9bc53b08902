"""The public face of a fleet."""

import copy
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor, nn

from covey import _checkpoint as checkpoint
from covey import _inference as inference
from covey import _profile
from covey import _training as training
from covey._arguments import check_engine, check_metrics, make_members, whole_number
from covey._each import Each
from covey._engine import Engine
from covey._fitting import Fit, History
from covey._inference import Inference, Metrics
from covey._member import Forward, Loss, Member, Purpose, name_members
from covey._population.policies import Policy, check_policy
from covey._prediction import predict
from covey._sources import Sources

Device = str | int | torch.device


class Fleet:
    """Trains many models at once. Each takes the steps that it would have taken alone.

    Between calls the models and optimizers are the truth: what was trained is in them, and what
    you change in them is what the next call uses.

    Args:
        models: ordinary modules, which may differ in architecture.
        optimizers: one per model. Without them the fleet only infers.
        loss: any callable `loss(output, target)`.
        forward: `forward(model, batch) -> (output, target)`. By default
            `model(*batch[:-1]), batch[-1]`.
        schedulers: one per model, or None for a model that has none.
        schedule: "step" or "epoch": when the schedulers advance. Required with them.
        clip_norm: the largest norm of a member's gradients, as in `clip_grad_norm_`.
        devices: where to move the models: a device, a list to spread them over by cost and free
            memory, or "cuda" for all visible GPUs. By default they stay where they are.
        engine: "native", "vmap" or "loop". "auto" takes "native" where that can run a member, and
            else the faster of the others. On a GPU, `covey doctor` must have passed it first.
        cpus: the most threads to use. By default, all cores that the process may use, or its job's.
        seed: decides the batch order and dropout. By default it is drawn from PyTorch's generator.

    `loss`, `forward`, `schedule`, `clip_norm`, `devices` and `seed` also take `covey.each`.

    Example:
        >>> models = [Net() for _ in range(20)]
        >>> optimizers = [torch.optim.Adam(model.parameters()) for model in models]
        >>> fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss())
        >>> fleet.fit((x, y), epochs=2)
        >>> fleet.evaluate((x_test, y_test))["accuracy"]
    """

    def __init__(
        self,
        models: Iterable[nn.Module],
        optimizers: Iterable[torch.optim.Optimizer] | None = None,
        loss: Loss | Each[Loss] | None = None,
        *,
        forward: Forward | Each[Forward] | None = None,
        schedulers: Iterable[Any] | None = None,
        schedule: str | Each[str] | None = None,
        clip_norm: float | Each[float | None] | None = None,
        devices: Device | Sequence[Device] | Each[Device] | None = None,
        engine: str = "auto",
        cpus: int | None = None,
        seed: int | Each[int] | None = None,
    ) -> None:
        check_engine(engine)
        cpus = None if cpus is None else min(whole_number(cpus, "cpus", 1), 2**16)
        self._members = make_members(
            models, optimizers, loss, forward, schedulers, schedule, clip_norm, devices, seed
        )
        if engine in ("vmap", "loop") and any(m.assigned_gpu is not None for m in self._members):
            raise ValueError(f'engine="{engine}" cannot use a GPU, since this PyTorch sees none')
        self._engine = Engine(engine, cpus, self._members)

    def fit(
        self,
        data: Any,
        *,
        epochs: int = 1,
        batch_size: int | Each[int] | None = None,
        shuffle: bool | Each[bool] | None = None,
        validation: Any = None,
        metrics: Metrics | None = None,
        policy: Policy | None = None,
        progress: bool | None = None,
    ) -> History:
        """Trains every member. Two calls of one epoch equal one call of two.

        Args:
            data: a tuple of tensors or arrays, a Dataset, an iterable of batches, or `covey.each`
                of these. No row is dropped or padded.
            epochs: passes over the data.
            batch_size: 32 by default. An error with an iterable.
            shuffle: true by default. An error with an iterable.
            validation: data to evaluate after each epoch.
            metrics: for the validation, as in `evaluate`.
            policy: covey.PBT, ASHA or EarlyStopping, which rank by the validation's results, or
                else by the training "loss". The next call with an equal policy carries it on.
            progress: whether to show a bar. By default, in a terminal or notebook.

        Returns:
            A history: `loss` and `validation[name]` are `[epochs, members]`, and `configs` holds
            each member's optimizer options. A policy adds `stopped`, `lineage` and `schedule`.
        """
        epochs, metrics = whole_number(epochs, "epochs", 0), check_metrics(metrics)
        check_policy(policy)
        if metrics and validation is None:
            raise ValueError("metrics are computed on the validation data, and there is none")
        with self._engine.call(traces_anew=(Purpose.TRAIN, Purpose.EVALUATE)):
            sources = Sources.of(self._members, data, batch_size, shuffle)
            sources.require_epochs(epochs)
            held_out = None
            if validation is not None:
                rows = Sources.of(
                    self._members, validation, batch_size, in_order=True, lenient=True
                )
                rows.require_epochs(epochs)
                held_out = Inference(self._engine, self._members, rows, Purpose.EVALUATE)
            return Fit(self._engine, self._members, sources, held_out, metrics, policy).run(
                epochs, progress
            )

    def step(self, *batch: Any) -> Tensor:
        """Takes one step on one batch, and returns the losses before it, `[members]`.

        Any part of the batch, or all of it, may be `covey.each`.
        """
        with self._engine.call(traces_anew=()):
            return training.step(self._engine, self._members, batch)

    def evaluate(
        self,
        data: Any,
        *,
        batch_size: int | Each[int] | None = None,
        metrics: Metrics | None = None,
    ) -> dict[str, Tensor]:
        """Scores every member, in eval mode.

        Returns:
            `[members]` for "loss", for "accuracy" if the targets are class labels, and for each of
            `metrics`, which are called once as `metric(output, target)` on the whole set.
        """
        metrics = check_metrics(metrics)
        with self._engine.call(traces_anew=[Purpose.EVALUATE]):
            sources = Sources.of(self._members, data, batch_size, in_order=True)
            run = Inference(self._engine, self._members, sources, Purpose.EVALUATE)
            return inference.evaluate(run, metrics)

    def predict(self, *inputs: Any, batch_size: int | Each[int] | None = None) -> Any:
        """`model(*inputs)` for every member, in eval mode, as `[members, rows, ...]`.

        A model that returns a tuple or dict gives one of such tensors.
        """
        with self._engine.call(traces_anew=[Purpose.PREDICT]):
            sources = Sources.of(self._members, inputs, batch_size, in_order=True, as_rows=True)
            return predict(Inference(self._engine, self._members, sources, Purpose.PREDICT))

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, indices: SupportsIndex | slice | Iterable[Any]) -> "Fleet":
        """A view on some members, which shares their state.

        Takes an index, a slice, or a list, array or tensor of indices or of booleans.
        """
        where: Any = indices.tolist() if isinstance(indices, Tensor) else indices
        if isinstance(where, Iterable) and not isinstance(where, np.ndarray):
            where = [i.item() if isinstance(i, Tensor) else i for i in where]
        chosen = np.atleast_1d(np.arange(len(self))[where]).tolist()
        if not chosen or len(set(chosen)) != len(chosen):
            raise ValueError(f"a view needs at least one member, and each only once, not {chosen}")
        view = copy.copy(self)
        view._members = [self._members[index] for index in chosen]
        return view

    @property
    def engines(self) -> list[str]:
        """The engine that last trained each member, or else last ran it.

        The choice needs a batch, so until the first call this is the `engine` argument.
        """
        return [
            next((member.ran[p][0] for p in Purpose if p in member.ran), self._engine.name)
            for member in self._members
        ]

    def explain(self, *, profile: Any = None) -> str:
        """Says what ran where in the latest calls, and why anything fell back.

        Args:
            profile: one batch, such as `(x[:32], y[:32])`. It adds the time of each op in a native
                training step on the CPU, measured on a copy of one member of each plan.
        """
        tables = []
        if profile is not None:
            with self._engine.call(traces_anew=[Purpose.TRAIN]):
                batch = profile if isinstance(profile, tuple) else (profile,)
                tables = _profile.profile(self._engine, self._members, batch)
        lines = [f"A fleet of {len(self)}, on up to {self._engine.threads.count} threads."]
        for purpose in Purpose:
            groups: dict[tuple[str, str], list[Member]] = {}
            for member in self._members:
                if purpose in member.ran:
                    groups.setdefault(member.ran[purpose], []).append(member)
            lines += [
                f"{purpose.value.capitalize()} of {name_members(members)}: {engine} engine, {how}."
                for (engine, how), members in groups.items()
            ]
        if waiting := [member for member in self._members if not member.ran]:
            lines.append(f"Not yet run, so without an engine: {name_members(waiting)}.")
        return "\n".join(lines + tables)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the models and the optimizer, scheduler, random and policy state, atomically."""
        with self._engine.call(traces_anew=()):
            checkpoint.save(self._members, Path(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Loads what `save` wrote into the members' objects, or changes nothing."""
        with self._engine.call(traces_anew=()):
            checkpoint.load(self._members, Path(path), self._engine.members)
