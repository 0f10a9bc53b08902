"""One optimizer step for many members, each with settings of its own, that allocates nothing."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covey._library import Algorithm


class Rule(NamedTuple):
    """What members must have in common to share an update."""

    algorithm: int
    has_extra: bool  # AMSGrad, or centering


@dataclass(eq=False)
class Slab:
    """Parameters that have taken the same steps with the same settings, as [members, elements]."""

    rule: Rule
    group: int
    positions: list[int]  # in the stack's state
    values: Tensor
    gradient: Tensor
    moments: dict[str, Tensor]  # by covey_state's field
    scratch: Tensor | None
    counts: NDArray[np.float64]  # of each member's updates; for SGD, those that used momentum


# Each factor, and the value at which its work can be left out.
NEUTRAL = {
    "sign": 1,
    "decay": 0,
    "shrink": 1,
    "step": None,
    "kept": None,
    "intake": 1,
    "of_momentum": 1,
    "of_gradient": 0,
    "square_kept": None,
    "square_intake": None,
    "eps": None,
}


def counted(settings: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray((settings["algorithm"] != Algorithm.SGD) | (settings["momentum"] != 0))


@np.errstate(all="ignore")  # an infinite rate is reported as the divergence that it causes
def factors(slab: Slab, settings: NDArray[Any]) -> NDArray[np.float64]:
    """[steps, factors, members], from [steps, members] of covey_optimizer."""
    lr, momentum, decay = settings["lr"], settings["momentum"], settings["decay"]
    number = slab.counts + counted(settings).cumsum(0)
    decoupled, moves, nesterov = settings["decoupled"], momentum != 0, settings["nesterov"]
    table = {
        "sign": np.where(settings["maximize"], -1, 1),
        "decay": np.where(decoupled, 0, settings["weight_decay"]),
        "shrink": np.where(decoupled, 1 - lr * settings["weight_decay"], 1),
        "step": -lr,
        # A step without momentum leaves its buffer alone; and the first is not dampened.
        "kept": np.where(moves, momentum, 1),
        "intake": moves * np.where(number == 1, 1, 1 - settings["dampening"]),
        "of_momentum": np.where(nesterov, momentum, moves),
        "of_gradient": nesterov | ~moves,
        "square_kept": decay,
        "square_intake": np.sqrt(1 - decay),  # applied before squaring, which could overflow
        "eps": settings["eps"],
    }
    if slab.rule.algorithm == Algorithm.ADAM:
        root = np.sqrt(1 - decay**number)
        table["step"] = -lr * root / (1 - momentum**number)
        table["eps"], table["intake"] = table["eps"] * root, 1 - momentum
    return np.stack([table[name] for name in NEUTRAL], 1).astype(np.float64)


def needed(table: NDArray[np.float64]) -> frozenset[str]:
    pairs = zip(NEUTRAL.items(), table.swapaxes(0, 1), strict=True)
    return frozenset(name for (name, neutral), values in pairs if (values != neutral).any())


def _with_momentum(slab: Slab, g: Tensor, by: dict[str, Tensor], uses: Container[str]) -> Tensor:
    buffer = slab.moments.get("momentum")
    if buffer is None:
        return g
    if "intake" in uses:
        buffer.mul_(by["kept"]).addcmul_(g, by["intake"])
    else:
        torch.addcmul(g, buffer, by["kept"], out=buffer)
    if "of_gradient" not in uses:
        return buffer
    return g.mul_(by["of_gradient"]).addcmul_(buffer, by["of_momentum"])


def _add_squares(slab: Slab, scaled: Tensor, by: dict[str, Tensor]) -> Tensor:
    return slab.moments["squares"].mul_(by["square_kept"]).addcmul_(scaled, scaled)


def _adam(slab: Slab, g: Tensor, by: dict[str, Tensor]) -> Tensor:
    mean = slab.moments["momentum"].lerp_(g, by["intake"])
    squares = _add_squares(slab, g.mul_(by["square_intake"]), by)
    if slab.rule.has_extra:
        squares = torch.maximum(slab.moments["extra"], squares, out=slab.moments["extra"])
    return torch.div(mean, torch.sqrt(squares, out=g).add_(by["eps"]), out=g)


def _rmsprop(slab: Slab, g: Tensor, by: dict[str, Tensor]) -> Tensor:
    scaled = torch.mul(g, by["square_intake"], out=slab.scratch)
    variance = _add_squares(slab, scaled, by)
    if slab.rule.has_extra:
        mean = slab.moments["extra"].mul_(by["square_kept"]).addcmul_(scaled, by["square_intake"])
        variance = torch.addcmul(variance, mean, mean, value=-1, out=slab.scratch)
    return g.div_(torch.sqrt(variance, out=slab.scratch).add_(by["eps"]))


def apply(slab: Slab, row: Tensor, uses: Container[str], clipping: Tensor | None) -> None:
    """`row` is [factors, members, 1]. The gradient is overwritten."""
    by = dict(zip(NEUTRAL, row.unbind(), strict=True))
    g = slab.gradient
    if clipping is not None:
        g.mul_(clipping)
    if "sign" in uses:
        g.mul_(by["sign"])
    if "decay" in uses:
        g.addcmul_(slab.values, by["decay"])
    if "shrink" in uses:
        slab.values.mul_(by["shrink"])
    if slab.rule.algorithm == Algorithm.ADAM:
        direction = _adam(slab, g, by)
    else:
        g = g if slab.rule.algorithm == Algorithm.SGD else _rmsprop(slab, g, by)
        direction = _with_momentum(slab, g, by, uses)
    slab.values.addcmul_(direction, by["step"])
