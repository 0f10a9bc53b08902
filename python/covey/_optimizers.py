"""Reads torch.optim's settings and state for the native and vmap engines."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from covey._library import Algorithm, Optimizer
from covey._member import Member
from covey._messages import blaming
from covey._reach import Reach
from covey._rounds import Round

StateNames = tuple[tuple[tuple[str, str], ...], ...]  # per parameter group

_ALGORITHMS: dict[type, Algorithm] = {
    torch.optim.SGD: Algorithm.SGD,
    torch.optim.Adam: Algorithm.ADAM,
    torch.optim.AdamW: Algorithm.ADAM,
    torch.optim.RMSprop: Algorithm.RMSPROP,
}


def nested_schedulers(scheduler: Any) -> list[Any]:
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(s for child in inner for s in nested_schedulers(child))]


def is_known(optimizer: Any) -> bool:
    return type(optimizer) in _ALGORITHMS


def is_immutable(group: dict[str, Any]) -> bool:
    """Whether its settings can change only by being replaced."""
    values = [value for name, value in group.items() if name not in ("params", "param_names")]
    return not any(
        isinstance(v, Tensor | list | np.ndarray) for v in (*values, *group.get("betas", ()))
    )


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    everyone: Any = sys.modules["torch.optim.optimizer"]
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or everyone._global_optimizer_pre_hooks
        or everyone._global_optimizer_post_hooks
    )


def refusal(member: Member) -> str | None:
    """Why only PyTorch can take this member's optimizer steps."""
    optimizer = member.optimizer
    assert optimizer is not None
    name = type(optimizer).__name__
    if not is_known(optimizer):
        return f"the optimizer {name} is not torch.optim's SGD, Adam, AdamW or RMSprop"
    if has_step_hooks(optimizer):
        return "its optimizer has a step hook"
    own = vars(optimizer)
    if "zero_grad" in own or ("step" in own and not hasattr(own["step"], "_wrapped_by_lr_sched")):
        return "a method of its optimizer has been replaced"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "its optimizer is differentiable"
    parameters = list(map(id, member.optimized()))
    if len(set(parameters)) < len(parameters):
        return "its optimizer lists a parameter twice"
    if member.is_scheduled_each("step"):
        # Its rates are worked out ahead of the steps, so it must do nothing else.
        for scheduler in nested_schedulers(member.scheduler):
            if type(scheduler).step.__module__ != LRScheduler.__module__:
                return f"the scheduler {type(scheduler).__name__} has a step method of its own"
            reach = Reach(*vars(scheduler).values(), type(scheduler))
            if reach.rebinds or reach.holds_a_module():
                return f"the scheduler {type(scheduler).__name__} may change more than rates"
        if any(isinstance(group["lr"], Tensor) for group in optimizer.param_groups):
            return "its scheduled lr is a tensor"
    return None


def settings_of(optimizer: torch.optim.Optimizer) -> list[Optimizer]:
    """One per parameter group."""
    algorithm = _ALGORITHMS[type(optimizer)]
    settings = []
    for group in optimizer.param_groups:
        momentum, decay = group.get("momentum", 0), group.get("alpha", 0)
        if algorithm == Algorithm.ADAM:
            momentum, decay = group["betas"]
        decoupled = group.get("decoupled_weight_decay", type(optimizer) is torch.optim.AdamW)
        settings.append(
            Optimizer(
                algorithm,
                bool(group.get("maximize")),
                algorithm == Algorithm.SGD and bool(group["nesterov"]),
                algorithm == Algorithm.ADAM and bool(group["amsgrad"]),
                algorithm == Algorithm.RMSPROP and bool(group["centered"]),
                algorithm == Algorithm.ADAM and bool(decoupled),
                float(group["lr"]),
                float(group["weight_decay"]),
                float(group.get("eps", 0)),
                float(momentum),
                float(decay),
                float(group.get("dampening", 0)),
            )
        )
    return settings


def _group_state_names(settings: Iterable[Optimizer]) -> tuple[tuple[str, str], ...]:
    """The fields of covey_state that one group's steps use, with torch.optim's names for them."""
    names: dict[str, str] = {}
    for step in settings:
        if step.algorithm == Algorithm.ADAM:
            names.update(updates="step", momentum="exp_avg", squares="exp_avg_sq")
        elif step.algorithm == Algorithm.RMSPROP:
            names.update(updates="step", squares="square_avg")
        if step.algorithm != Algorithm.ADAM and step.momentum != 0:
            names["momentum"] = "momentum_buffer"
        if step.amsgrad or step.centered:
            names["extra"] = "max_exp_avg_sq" if step.amsgrad else "grad_avg"
    return tuple(names.items())


def state_names(settings: Sequence[Optimizer], groups: int) -> StateNames:
    """Those of each group, from [steps][groups] settings, flattened."""
    return tuple(_group_state_names(settings[group::groups]) for group in range(groups))


def group_numbers(optimizer: torch.optim.Optimizer | None) -> dict[int, int]:
    """By the id of each parameter."""
    groups = optimizer.param_groups if optimizer else ()
    return {id(p): number for number, group in enumerate(groups) for p in group["params"]}


def state_tensor(optimizer: Any, parameter: Tensor, name: str) -> tuple[Tensor, bool]:
    """That piece of a parameter's state, and whether it is new and not yet the optimizer's."""
    known = optimizer.state.get(parameter, {})
    value = known.get(name)
    if name == "step" and isinstance(value, int | float):
        value = known[name] = torch.tensor(float(value), dtype=torch.float32, device="cpu")
    if value is None and name == "step":
        is_kept_there = any(g.get("fused") or g.get("capturable") for g in optimizer.param_groups)
        device = parameter.device if is_kept_there else "cpu"
        return torch.zeros((), dtype=torch.float32, device=device), True
    if value is None:
        return torch.zeros_like(parameter.data), True
    if not isinstance(value, Tensor) or value.shape != (() if name == "step" else parameter.shape):
        raise ValueError(
            f"its optimizer's {name} does not fit a parameter of shape {list(parameter.shape)}"
        )
    return value, False


def fresh_copy(member: Member, stand_ins: dict[int, Tensor]) -> torch.optim.Optimizer:
    """Its optimizer without state, over the tensors that stand in for these ids of parameters."""
    original: Any = member.optimizer
    groups = [
        {**group, "params": [stand_ins[id(p)] for p in group["params"] if id(p) in stand_ins]}
        for group in original.param_groups
    ]
    for group in groups if all(t.is_cpu for t in stand_ins.values()) else ():
        group.update({k: v.cpu() for k, v in group.items() if isinstance(v, Tensor)})
        if group.get("capturable"):
            group["capturable"] = False
    optimizer: torch.optim.Optimizer = type(original)(groups)
    return optimizer


def separate_state(members: Iterable[Member]) -> None:
    """`load_state_dict` can leave two optimizers with the same tensors: gives each its own."""
    seen = set()
    for member in members:
        for state in member.optimizer.state.values() if member.optimizer else ():
            for name, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, Tensor) and value.layout == torch.strided:
                    address = value.data_ptr()
                    if address in seen:
                        state[name] = value.clone()
                    seen.add(address)


class Lookahead:
    """Steps a scheduler ahead of its member, and can take it back to where the member got."""

    def __init__(self, member: Member) -> None:
        assert member.optimizer is not None
        self._optimizer, self._scheduler = member.optimizer, member.scheduler
        dicts: list[Any] = [
            *map(vars, nested_schedulers(self._scheduler)),
            *self._optimizer.param_groups,
        ]
        self._before = [(entries, dict(entries)) for entries in dicts]
        self._steps = 0

    def settings(self, steps: int) -> list[Optimizer]:
        """[steps][groups], flattened."""
        table = []
        for _ in range(steps):
            table += settings_of(self._optimizer)
            self._steps += 1
            step_scheduler(self._optimizer, self._scheduler)
        return table

    def settle_at(self, steps: int) -> None:
        if steps != self._steps:
            for entries, before in self._before:
                entries.clear()
                entries.update(before)
            self._steps = 0
            self.settings(steps)


@contextlib.contextmanager
def settings_ahead(
    work: Round, current: Mapping[Member, list[Optimizer]], steps_done: Callable[[int], int]
) -> Iterator[list[list[Optimizer]]]:
    """Each member's, for all its steps if scheduled. Leaves each scheduler where its member got."""
    lookaheads, settings = {}, []
    try:
        for position, (member, block) in enumerate(work):
            if member.is_scheduled_each("step"):
                lookaheads[position] = Lookahead(member)
                with blaming(member):
                    settings.append(lookaheads[position].settings(block.steps))
            else:
                settings.append(current[member])
        yield settings
    finally:
        for position, lookahead in lookaheads.items():
            lookahead.settle_at(steps_done(position))


def step_scheduler(optimizer: Any, scheduler: Any, *metric: float) -> None:
    # Or the scheduler would warn that the optimizer, whose steps C takes, has taken none.
    optimizer._opt_called = True
    scheduler.step(*metric)
