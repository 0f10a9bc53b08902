"""Checks the arguments of `Fleet`, and makes its members."""

import collections
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from covey._devices import place
from covey._each import Each, spread, spread_numbers
from covey._member import Member
from covey._sharing import check_ownership


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        hint = "; for one per member, use covey.each" if isinstance(value, list) else ""
        raise TypeError(f"{name} must be an integer, not {value!r}{hint}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def check_engine(engine: Any) -> None:
    if engine not in ("auto", "native", "vmap", "loop"):
        raise ValueError(f'engine must be "auto", "native", "vmap" or "loop", not {engine!r}')


def check_metrics(metrics: Any) -> Mapping[str, Any]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise TypeError("metrics must map names to functions of (output, target)")
    return metrics


def _listed(values: Any, name: str, count: int | None) -> list[Any]:
    values = values.values if isinstance(values, Each) else values
    is_one_model = isinstance(values, nn.Module) and not isinstance(values, nn.ModuleList)
    if is_one_model or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, one per member, not one {type(values).__name__}")
    listed = list(values)
    if count is not None and len(listed) != count:
        raise ValueError(f"there are {count} models but {len(listed)} {name}")
    return listed


def _check_member(member: Member, trains: bool) -> None:
    who = f"member {member.index}"
    if not isinstance(member.model, nn.Module):
        raise TypeError(f"{who}: a model must be an nn.Module, not {type(member.model).__name__}")
    if trains and not hasattr(member.optimizer, "param_groups"):
        raise TypeError(f"{who}: {type(member.optimizer).__name__} is not an optimizer")
    for name, function in (("loss", member.loss), ("forward", member.forward)):
        if isinstance(function, type):
            raise TypeError(f"{who}: {name} is a class; did you mean {function.__name__}()?")
        if function is not None and not callable(function):
            raise TypeError(
                f"{who}: {name} must be callable, not {type(function).__name__}; for one per "
                "member, use covey.each"
            )
    limit: Any = member.clip_norm
    if limit is not None and not (isinstance(limit, numbers.Real) and float(limit) > 0):
        raise ValueError(
            f"{who}: clip_norm must be a positive number, or covey.each of them, not {limit!r}"
        )
    if limit is not None:
        member.clip_norm = float(limit) if math.isfinite(limit) else None
    if member.scheduler is None:
        return
    if not callable(getattr(member.scheduler, "step", None)):
        raise TypeError(f"{who}: {type(member.scheduler).__name__} is not a scheduler")
    if (
        not trains
        or getattr(member.scheduler, "optimizer", member.optimizer) is not member.optimizer
    ):
        raise ValueError(f"{who}: its scheduler belongs to another optimizer")
    if member.schedule not in ("step", "epoch"):
        raise ValueError(
            f'{who}: schedulers need schedule="step" or "epoch", not {member.schedule!r}'
        )
    if member.schedule == "step" and isinstance(member.scheduler, ReduceLROnPlateau):
        raise ValueError(f'{who}: ReduceLROnPlateau needs schedule="epoch"')


def make_members(
    models: Any,
    optimizers: Any,
    loss: Any,
    forward: Any,
    schedulers: Any,
    schedule: Any,
    clip_norm: Any,
    devices: Any,
    seed: Any,
) -> list[Member]:
    models = _listed(models, "models", None)
    count = len(models)
    if count == 0:
        raise ValueError("a fleet needs at least one model")
    if schedule is not None and schedulers is None:
        raise ValueError("schedule is given, but no schedulers")
    if seed is None:  # from PyTorch's generator, so that torch.manual_seed decides it
        seed = int(torch.randint(2**62, (), device="cpu"))
    # Members with one seed share their batch order, but not their dropout.
    seeds = [whole_number(s, "seed", -(2**63)) % 2**64 for s in spread_numbers(seed, count, "seed")]
    streams, uses = [], collections.Counter[int]()
    for own in seeds:
        streams.append(uses[own])
        uses[own] += 1
    columns = (
        range(count),
        models,
        [None] * count if optimizers is None else _listed(optimizers, "optimizers", count),
        spread(loss, count, "loss"),
        spread(forward, count, "forward"),
        [None] * count if schedulers is None else _listed(schedulers, "schedulers", count),
        spread(schedule, count, "schedule"),
        spread_numbers(clip_norm, count, "clip_norm"),
        seeds,
        streams,
    )
    members = [Member(*row) for row in zip(*columns, strict=True)]
    for member in members:
        _check_member(member, trains=optimizers is not None)
    check_ownership(members)
    if devices is not None:
        place(members, devices)
    return members
