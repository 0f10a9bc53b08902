"""The public face of a fleet."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor, nn

from covey._base.checks import whole_number
from covey._base.each import Each
from covey._base.text import escape_directions, escaping_errors
from covey._fleet import checkpoint
from covey._fleet.apply import apply
from covey._fleet.evaluate import Metrics, evaluate
from covey._fleet.fit import Callback, Fit
from covey._fleet.history import History
from covey._fleet.inference import Inference
from covey._fleet.pace import Length
from covey._fleet.population import require_restored
from covey._fleet.predict import predict
from covey._fleet.profile import profile_tables
from covey._fleet.train import step as one_step
from covey._members.create import check_engine, check_metrics, make_members
from covey._members.member import Forward, Inputs, Loss, Member, Purpose, Step, name_members
from covey._routing.call_data import CallData
from covey._routing.session import FleetCall, Session
from covey._search.policies import Policy, check_policy

DeviceName = str | int | torch.device


class Fleet:
    """Trains many models at once. Each takes the steps that it would have taken alone.

    Between calls the models and optimizers are the truth: what was trained is in them, and what
    you change in them is what the next call uses.

    Args:
        models: ordinary modules, which may differ in architecture.
        optimizers: one per model; with `step`, each may be a tuple, list or dict of several.
            Without them or `step` the fleet only infers.
        loss: any callable `loss(output, target)`. Without it `forward` gives the loss; with
            neither, a mapping batch goes to `model(**batch)`, whose result is or has the loss.
        forward: `forward(model, batch)`, which gives `(output, target)` for `loss`, or else the
            loss itself. By default `model(*batch[:-1]), batch[-1]`.
        step: `step(model, optimizer, batch)`, the whole body of your training loop. It returns
            the loss, a mapping of names to tensors or numbers, or None. `loss` and `forward` then
            serve only validation.
        schedulers: for each model one, None, or a tuple, list or dict of several.
        schedule: "step" or "epoch": when the schedulers advance. Required with them.
        clip_norm: the largest norm of a member's gradients, as in `clip_grad_norm_`.
        devices: where to move the models: a device, a list to spread them over by cost and free
            memory, or "cuda" for all visible GPUs. By default they stay where they are.
        engine: "native", "vmap", "graphs" or "loop". On the CPU, "auto" takes "native" where that
            can run a member. Otherwise it times those that can, and takes the fastest.
        cpus: the most threads to use. By default, all cores that the process may use, or its job's.
        seed: decides the batch order and dropout. By default it is drawn from PyTorch's generator.

    `loss`, `forward`, `step`, `schedule`, `clip_norm`, `devices` and `seed` take `covey.each`.

    Example:
        >>> models = [Net() for _ in range(20)]
        >>> optimizers = [torch.optim.Adam(model.parameters()) for model in models]
        >>> fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss())
        >>> fleet.fit((x, y), epochs=2)
        >>> fleet.evaluate((x_test, y_test))["accuracy"]
    """

    @escaping_errors
    def __init__(
        self,
        models: Iterable[nn.Module],
        optimizers: Iterable[Any] | None = None,
        loss: Loss | Each[Loss] | None = None,
        *,
        forward: Forward | Each[Forward] | None = None,
        step: Step | Each[Step] | None = None,
        schedulers: Iterable[Any] | None = None,
        schedule: str | Each[str] | None = None,
        clip_norm: float | Each[float | None] | None = None,
        devices: DeviceName | Sequence[DeviceName] | Each[DeviceName] | None = None,
        engine: str = "auto",
        cpus: int | None = None,
        seed: int | Each[int] | None = None,
    ) -> None:
        check_engine(engine)
        cpus = None if cpus is None else min(whole_number(cpus, "cpus", 1), 2**16)
        self._members = make_members(
            models, optimizers, loss, forward, step, schedulers, schedule, clip_norm, devices, seed
        )
        needs_pytorch = engine not in ("auto", "native")
        if needs_pytorch and any(m.assigned_gpu is not None for m in self._members):
            raise ValueError(f'engine="{engine}" cannot use a GPU, since this PyTorch sees none')
        self._session = Session(engine, cpus, self._members)

    @escaping_errors
    def fit(
        self,
        data: Any,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        every: int | None = None,
        batch_size: int | Each[int] | None = None,
        shuffle: bool | Each[bool] | None = None,
        drop_last: bool | Each[bool] = False,
        validation: Any = None,
        metrics: Metrics | None = None,
        policy: Policy | None = None,
        callback: Callback | None = None,
        progress: bool | None = None,
    ) -> History:
        """Trains every member. A call goes on where the last one ended, so two equal one.

        Args:
            data: a tuple of tensors or arrays, a Dataset, an iterable of batches, or `covey.each`
                of these.
            epochs: passes over the data. One by default.
            steps: in place of `epochs`, the steps to take, through the data as often as needed.
            every: after how many steps the history gets a row. By default, after each epoch.
            batch_size: 32 by default. An error with an iterable. If PBT varies it, the first one.
            shuffle: true by default. An error with an iterable.
            drop_last: whether to leave out an epoch's last batch, if that is smaller.
            validation: data to evaluate for each row.
            metrics: for the validation, as in `evaluate`.
            policy: covey.PBT, ASHA or EarlyStopping, which rank by the validation's results, or
                else by the training's. The next call with an equal policy carries it on.
            callback: `callback(history)` after each row. It may read and change the members, and
                call the fleet. If it returns True, the call ends.
            progress: whether to show a bar. By default, in a terminal or notebook.

        Returns:
            A history: `loss` and `validation[name]` are `[rows, members]`, `steps` has each row's
            count, and `configs` each member's optimizer options. A policy adds `stopped`,
            `lineage` and `schedule`.
        """
        length, metrics = Length.of(epochs, steps, every), check_metrics(metrics)
        check_policy(policy)
        if not (callback is None or callable(callback)):
            raise TypeError(f"callback must be a function, not a {type(callback).__name__}")
        if metrics and validation is None:
            raise ValueError("metrics are computed on the validation data, and there is none")
        with FleetCall(self._session, long_for=(Purpose.TRAIN, Purpose.EVALUATE)) as call:
            call_data = CallData.of(self._members, data, batch_size, shuffle, drop_last)
            if (length.epochs or 0) > 1:
                call_data.require_rereading(f"{length.epochs} epochs")
            held_out = None
            if validation is not None:
                rows = CallData.of(
                    self._members,
                    validation,
                    batch_size,
                    purpose=Purpose.EVALUATE,
                    lenient=True,
                    for_metrics=bool(metrics),
                )
                if length.counts_steps:
                    rows.require_rereading("each row of the history")
                elif (length.epochs or 0) > 1:
                    rows.require_rereading(f"{length.epochs} epochs")
                held_out = Inference(self._session, self._members, rows, Purpose.EVALUATE)
            arguments = length, held_out, metrics, policy, callback, batch_size is not None
            return Fit(call, self._members, call_data, *arguments).run(progress)

    @escaping_errors
    def step(self, *batch: Any) -> Any:
        """Takes one step on one batch, and returns the losses before it, `[members]`.

        With `step=` it returns what that does, with each value stacked as `[members, ...]`.
        Any part of the batch, or all of it, may be `covey.each`.
        """
        with FleetCall(self._session):
            require_restored(self._members)
            return one_step(self._session, self._members, batch)

    @escaping_errors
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
        with FleetCall(self._session, long_for=[Purpose.EVALUATE]):
            require_restored(self._members)
            call_data = CallData.of(
                self._members, data, batch_size, purpose=Purpose.EVALUATE, for_metrics=bool(metrics)
            )
            run = Inference(self._session, self._members, call_data, Purpose.EVALUATE)
            return evaluate(run, metrics)

    @escaping_errors
    def predict(
        self, /, *inputs: Any, batch_size: int | Each[int] | None = None, **named: Any
    ) -> Any:
        """`model(*inputs, **named)` for every member, in eval mode, as `[members, rows, ...]`.

        Tensors are cut into batches; numbers, text and None go to each batch as they are. A model
        that returns a tuple, a mapping or another object gives one that holds such tensors.
        """
        with FleetCall(self._session) as call:
            require_restored(self._members)
            return predict(call, self._members, Inputs(inputs, named), batch_size)

    @escaping_errors
    def apply(
        self, fn: Callable[..., Any] | Each[Callable[..., Any]], /, *args: Any, **kwargs: Any
    ) -> Any:
        """`fn(model, *args, **kwargs)` for every member, as `[members, ...]` on their device.

        The modules stay in their modes, and gradients are off unless `fn` turns them on. `fn` may
        write to the model. Any argument may be `covey.each`, and none is cut into batches.

        Example:
            >>> actions = fleet.apply(lambda model, seen: model.act(seen), covey.each(observations))
        """
        with FleetCall(self._session):
            require_restored(self._members)
            return apply(self._session, self._members, fn, Inputs(args, kwargs))

    @property
    def models(self) -> list[nn.Module]:
        """The members' models: your own objects, not copies."""
        return [member.model for member in self._members]

    @property
    def optimizers(self) -> list[Any]:
        """The members' optimizers, as you gave them. Empty for a fleet that only infers."""
        return [member.optimizer for member in self._members if member.trains]

    def __copy__(self) -> "Fleet":
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        return view

    def __getstate__(self) -> dict[str, Any]:
        """A copy has members of its own, and traces them anew."""
        state = dict(vars(self))
        session = state.pop("_session")
        with FleetCall(session):
            # A parameter's own copy lacks the gradient, which a step may have left for the next.
            stepping = [member for member in session.members if member.step is not None]
            parameters = [p for member in stepping for p in member.named_parameters().values()]
            state["_gradients"] = [(p, p.grad.detach()) for p in parameters if p.grad is not None]
            return state | {"_engine": (session.engine, session.cpus, session.members)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for parameter, gradient in vars(self).pop("_gradients", ()):
            parameter.grad = gradient
        self._session = Session(*vars(self).pop("_engine"))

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
        view = self.__copy__()
        view._members = [self._members[index] for index in chosen]
        return view

    @property
    def engines(self) -> list[str]:
        """The engine that last trained each member, or else last ran it.

        The choice needs a batch, so until the first call this is the `engine` argument.
        """
        return [
            next((member.ran[p][0] for p in Purpose if p in member.ran), self._session.engine)
            for member in self._members
        ]

    @escaping_errors
    def explain(self, *, profile: Any = None) -> str:
        """Says what ran where in the latest calls, and why anything fell back.

        Args:
            profile: one batch, such as `(x[:32], y[:32])`. It adds the time of each op in a native
                training step, or on a GPU of each launch. It is measured on copies of the members.
        """
        tables = []
        if profile is not None:
            with FleetCall(self._session, long_for=[Purpose.TRAIN]):
                batch = profile if isinstance(profile, tuple) else (profile,)
                tables = profile_tables(self._session, self._members, batch)
        lines = [f"A fleet of {len(self)}, on up to {self._session.thread_count} threads."]
        for purpose in Purpose:
            groups: dict[tuple[str, str], list[Member]] = {}
            for member in self._members:
                if purpose in member.ran:
                    engine, how = member.ran[purpose]
                    shared = self._session.resources.shared_fractions[purpose].get(member)
                    if shared and engine == "native":
                        how += (
                            f"; about {int(100 * shared)}% of its work is shared, and computed once"
                        )
                    groups.setdefault((engine, how), []).append(member)
            lines += [
                f"{purpose.value.capitalize()} of {name_members(members)}: {engine} engine, {how}."
                for (engine, how), members in groups.items()
            ]
        for purpose in Purpose:
            counts = {m: self._session.eager_steps(m, purpose) for m in self._members}
            if eager := [member for member, count in counts.items() if count]:
                lines.append(
                    f"{purpose.value.capitalize()} of {name_members(eager)} took "
                    f"{sum(counts.values())} steps in PyTorch, in all, that no trace covered."
                )
        if waiting := [member for member in self._members if not member.ran]:
            lines.append(f"Not yet run, so without an engine: {name_members(waiting)}.")
        return escape_directions("\n".join(lines + tables))

    @escaping_errors
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the models and the optimizer, scheduler, random and policy state, atomically.

        A file that it replaces keeps its permissions, and a link is followed.
        """
        with FleetCall(self._session):
            checkpoint.save(self._members, Path(path), self._session.members)

    @escaping_errors
    def load(self, path: str | os.PathLike[str]) -> None:
        """Loads what `save` wrote into the members' objects, or changes nothing.

        A damaged file, or one that does not fit, is a ValueError.
        """
        with FleetCall(self._session):
            checkpoint.load(self._members, Path(path), self._session.members)
