"""Element-wise arithmetic, activations and reductions."""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from covey._aten.registry import Call, Kind, Unusable, translates
from covey._graph import Operand, Unsupported, Value
from covey._library import Function, Reduction

Dims = int | Sequence[int] | None


def _unary(function: Function, call: Call, x: Value) -> Value:
    return x.map(function)


def _binary(function: Function, call: Call, a: Operand, b: Operand) -> Value:
    return call.graph.binary(function, a, b)


_UNARY = "neg abs sqrt exp log log1p sin cos relu silu tanh sigmoid trunc"
for _name in _UNARY.split():
    translates(_name)(functools.partial(_unary, Function[_name.upper()]))
for _name in ("mul", "maximum", "minimum"):
    translates(_name)(functools.partial(_binary, Function[_name.upper()]))

_COMPARISONS: dict[str, Callable[[Call, Value, Operand], Value]] = {
    "lt": lambda call, a, b: a < b,
    "le": lambda call, a, b: a <= b,
    "gt": lambda call, a, b: a > b,
    "ge": lambda call, a, b: a >= b,
    "eq": lambda call, a, b: a.equals(b),
    "ne": lambda call, a, b: 1 - a.equals(b),
}
for _name, _comparison in _COMPARISONS.items():
    translates(_name, Kind.COMPARISON)(_comparison)
translates("logical_not bitwise_not", Kind.LOGIC)(lambda call, a: 1 - a)
translates("logical_and bitwise_and", Kind.LOGIC)(functools.partial(_binary, Function.MUL))
translates("logical_or bitwise_or", Kind.LOGIC)(functools.partial(_binary, Function.MAXIMUM))


def _scaled(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else x * factor


@translates("add")
def _add(call: Call, a: Operand, b: Operand, alpha: float = 1) -> Value:
    return call.graph.value(a) + _scaled(b, alpha)


@translates("sub")
def _sub(call: Call, a: Operand, b: Operand, alpha: float = 1) -> Value:
    return call.graph.value(a) - _scaled(b, alpha)


@translates("rsub")
def _rsub(call: Call, a: Operand, b: Operand, alpha: float = 1) -> Value:
    return _sub(call, b, a, alpha)


@translates("div")
def _div(call: Call, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise Unsupported("with rounding")
    return call.graph.value(a) / b


@translates("reciprocal")
def _reciprocal(call: Call, x: Value) -> Value:
    return 1 / x


@translates("rsqrt")
def _rsqrt(call: Call, x: Value) -> Value:
    return 1 / x.map(Function.SQRT)


@translates("pow")
def _pow(call: Call, base: Operand, exponent: Operand) -> Value:
    if isinstance(base, Value) and exponent in (2, 3):
        return base * base if exponent == 2 else base * base * base
    if isinstance(base, Value) and exponent == 0.5:
        return base.map(Function.SQRT)
    return call.graph.binary(Function.POW, base, exponent)


@translates("where")
def _where(call: Call, condition: Value, yes: Operand, no: Operand) -> Value:
    return call.graph.where(condition, yes, no)


@translates("masked_fill")
def _masked_fill(call: Call, x: Value, mask: Value, value: Operand) -> Value:
    return call.graph.where(mask, value, x)


@functools.cache
def _passes_gradient_at_bound(clamp: str) -> bool:
    """PyTorch's releases differ on this, and a ReLU's zeros often lie just there."""

    def probe() -> bool:
        x = torch.zeros((), requires_grad=True)
        return bool(torch.autograd.grad(getattr(torch, clamp)(x, 0.0), x)[0])

    # On another thread, because autograd is switched off inside a dispatch mode.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(probe).result()


def _bounded(x: Value, low: Operand | None, high: Operand | None, *, inclusive: bool) -> Value:
    if isinstance(low, Value) or isinstance(high, Value):
        raise Unsupported("with tensors as bounds")
    if low is not None:
        x = x.graph.where(x < low if inclusive else x <= low, low, x)
    if high is not None:
        x = x.graph.where(x > high if inclusive else x >= high, high, x)
    return x


@translates("clamp")
def _clamp(call: Call, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    return _bounded(x, low, high, inclusive=_passes_gradient_at_bound("clamp"))


@translates("clamp_min")
def _clamp_min(call: Call, x: Value, low: Operand) -> Value:
    return _bounded(x, low, None, inclusive=_passes_gradient_at_bound("clamp_min"))


@translates("clamp_max")
def _clamp_max(call: Call, x: Value, high: Operand) -> Value:
    return _bounded(x, None, high, inclusive=_passes_gradient_at_bound("clamp_max"))


@translates("hardtanh")
def _hardtanh(call: Call, x: Value, low: float = -1, high: float = 1) -> Value:
    return _bounded(x, low, high, inclusive=False)


@translates("leaky_relu _prelu_kernel")
def _leaky_relu(call: Call, x: Value, slope: Operand = 0.01) -> Value:
    return call.graph.binary(Function.LEAKY_RELU, x, slope)


@translates("gelu")
def _gelu(call: Call, x: Value, *, approximate: str = "none") -> Value:
    return x.map(Function.GELU_TANH if approximate == "tanh" else Function.GELU)


@translates("softplus")
def _softplus(call: Call, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = x * beta
    return call.graph.where(scaled > threshold, x, scaled.map(Function.SOFTPLUS) / beta)


@translates("log_sigmoid_forward")
def _log_sigmoid(call: Call, x: Value) -> list[Value | Unusable]:
    return [-(-x).map(Function.SOFTPLUS), Unusable("a scratch tensor")]


@translates("_softmax")
def _softmax(call: Call, x: Value, dim: int, _half_to_float: bool) -> Value:
    return call.graph.call("softmax", x, x.axis(dim))


@translates("_log_softmax")
def _log_softmax(call: Call, x: Value, dim: int, _half_to_float: bool) -> Value:
    return call.graph.call("log_softmax", x, x.axis(dim))


def _reduce(
    reduction: Reduction,
    call: Call,
    x: Value,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Value:
    return x.reduce(reduction, dim).reshape(call.shape)


translates("sum", Kind.COUNT)(functools.partial(_reduce, Reduction.SUM))
translates("mean")(functools.partial(_reduce, Reduction.MEAN))
translates("prod")(functools.partial(_reduce, Reduction.PRODUCT))
translates("amax")(functools.partial(_reduce, Reduction.MAX))
translates("logsumexp")(functools.partial(_reduce, Reduction.LOG_SUM_EXP))


@translates("amin")
def _amin(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return -_reduce(Reduction.MAX, call, -x, dim)


@translates("max")
def _max(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Any]:
    if dim is None:
        return [_reduce(Reduction.MAX, call, x)]
    return [_reduce(Reduction.MAX_FIRST, call, x, dim), Unusable("the indices of max or min")]


@translates("min")
def _min(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Any]:
    values, *indices = _max(call, -x, dim)
    return [-values, *indices]


def _deviations(call: Call, x: Value, dim: Dims, correction: float | None) -> tuple[Value, float]:
    count = math.prod(x.shape) // math.prod(call.shape) - (1 if correction is None else correction)
    return x - x.reduce(Reduction.MEAN, dim), max(0, count)


@translates("var")
def _var(
    call: Call, x: Value, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Value:
    deviations, count = _deviations(call, x, dim, correction)
    return _reduce(Reduction.SUM, call, deviations * deviations, dim) / count


@translates("std")
def _std(
    call: Call, x: Value, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Value:
    deviations, count = _deviations(call, x, dim, correction)
    return _reduce(Reduction.NORM, call, deviations, dim) / math.sqrt(count)


@translates("linalg_vector_norm")
def _norm(
    call: Call,
    x: Value,
    order: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Value:
    if order == 2:
        return _reduce(Reduction.NORM, call, x, dim)
    if order not in (1, math.inf):
        raise Unsupported(f"of order {order}")
    return _reduce(Reduction.SUM if order == 1 else Reduction.MAX, call, x.map(Function.ABS), dim)
