"""Random ops as functions of a member's seed, stream and step.

So a member's draws do not depend on its group, and a captured step needs no generator.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey._member import Member, Purpose


def _mixed(key: Any, counter: Any) -> Any:
    """As hash64 in src/base/hash.h."""
    x = key + (counter + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def keys_for(members: Sequence[Member], purpose: Purpose, steps: int) -> Tensor:
    """[steps, members, 2], for their next steps. The second of a pair is odd."""
    counters = [(member.seed, member.stream, member.next_step(purpose)) for member in members]
    seeds, streams, firsts = np.array(counters, np.uint64).T
    keys = _mixed(_mixed(seeds, streams), firsts + np.arange(steps, dtype=np.uint64)[:, None])
    pairs = np.stack([keys, keys >> np.uint64(32) | np.uint64(1)], -1)
    return torch.from_numpy(pairs.astype(np.uint32).view(np.int32))


def table(number: int, shape: Sequence[int]) -> Tensor:
    """Fixed random bits for one op, which each key scrambles in a way of its own."""
    generator = torch.Generator().manual_seed(number)
    return torch.randint(-(2**31), 2**31, tuple(shape), generator=generator, device="cpu").int()


def _signed(bits: Tensor) -> Tensor:
    """Strictly between -1 and 1."""
    return ((bits >> 9).float() + 0.5) * 2.0**-22


def _bernoulli(bits: Tensor, own: Any, given: Any = None) -> Any:
    probability = own if given is None else given
    if isinstance(probability, Tensor):
        probability = probability.float()
    return (bits >> 8) < (probability - 0.5) * 2.0**24


def _dropout(bits: Tensor, x: Tensor, rate: Any, _training: Any) -> tuple[Tensor, Tensor]:
    kept = _bernoulli(bits, 1 - rate)
    return x * kept * (1 / (1 - rate)), kept


def _uniform(bits: Tensor, _shape: Any, low: Any = 0, high: Any = 1) -> Any:
    return (_signed(bits) + 1) * ((high - low) / 2) + low


def _normal(bits: Tensor, mean: Any = 0, deviation: Any = 1, _shape: Any = None) -> Any:
    return (_signed(bits).erfinv() * (math.sqrt(2) * deviation) + mean).detach()


DRAWS: dict[str, Callable[..., Any]] = {
    "bernoulli": _bernoulli,
    "bernoulli_": _bernoulli,
    "native_dropout": _dropout,
    "rand": _uniform,
    "rand_like": _uniform,
    "uniform_": _uniform,
    "randn": lambda bits, _shape: _normal(bits),
    "randn_like": lambda bits, _like: _normal(bits),
    "normal": _normal,
    "normal_": lambda bits, _own, mean, deviation: _normal(bits, mean, deviation),
    "exponential_": lambda bits, _own, rate: _uniform(bits, None).log() / -rate,
}


def draw(name: str, bits: Tensor, key: Tensor, args: Sequence[Any], dtype: torch.dtype) -> Any:
    """What the op gives. One that works in place leaves the writing to its caller."""
    result = DRAWS[name]((bits ^ key[0]) * key[1], *args)
    if isinstance(result, tuple):
        return result[0].to(dtype), result[1]
    return result.to(dtype)
