"""Random ops. Each notes its result, which the self-check then gives to PyTorch."""

import math
from collections.abc import Callable
from typing import Any

from covey._aten.registry import Call, Kind, translates
from covey._graph import Unsupported, Value
from covey._library import Function

Draw = Callable[..., Value]


def _draws(names: str) -> Callable[[Draw], Draw]:
    def register(draw: Draw) -> Draw:
        @translates(names, Kind.RANDOM)
        def rule(call: Call, *args: Any, generator: Any = None, **_placement: Any) -> Value:
            if generator is not None:
                raise Unsupported("with a generator")
            call.graph.draws.append(draw(call, *args).detach())
            return call.graph.draws[-1]

        return draw

    return register


def dropped(x: Value, rate: float) -> Value:
    if rate == 1:
        return x * 0
    x.graph.draws.append(x.graph.bernoulli(x.shape, 1 - rate))
    return x * x.graph.draws[-1] * (1 / (1 - rate))


@_draws("bernoulli")
def _bernoulli(call: Call, own: Any, given: Any = None) -> Value:
    return call.graph.bernoulli(call.shape, call.operand(own if given is None else given))


@_draws("rand rand_like uniform")
def _uniform(call: Call, _shape: Any, low: float = 0, high: float = 1) -> Value:
    return call.graph.random(call.shape) * (high - low) + low


@_draws("exponential")
def _exponential(call: Call, _shape: Any, rate: float = 1) -> Value:
    # Half a step up, since its logarithm is often taken.
    return (call.graph.random(call.shape) * -(1 - 2**-24) - 2**-25).map(Function.LOG1P) / -rate


@_draws("randn randn_like")
def _standard_normal(call: Call, _shape: Any) -> Value:
    """By Box and Muller's transform."""
    radius = _exponential(call, None, 0.5).map(Function.SQRT)
    return radius * _uniform(call, None, 0, 2 * math.pi).map(Function.COS)


@_draws("normal")
def _normal(call: Call, *args: Any) -> Value:
    mean, deviation = args[1:] if call.op.overloadpacket.__name__ == "normal_" else args[:2]
    drawn: Value = _standard_normal(call, None) * call.operand(deviation) + call.operand(mean)
    return drawn
