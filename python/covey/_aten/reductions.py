"""Reductions, softmax and running sums."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from covey._aten.registry import Call, Kind, translates
from covey._graph import Unsupported, Value
from covey._library import Function, Reduction

Dims = int | Sequence[int] | None


@translates("_softmax")
def _softmax(call: Call, x: Value, dim: int, _half_to_float: bool) -> Value:
    return call.graph.call("softmax", x, x.axis(dim))


@translates("_safe_softmax")
def _safe_softmax(call: Call, x: Value, dim: int, _dtype: Any = None) -> Value:
    """A row that is all masked gives zeros."""
    is_open = x.reduce(Reduction.MAX, dim).equals(-math.inf).equals(0)
    return _softmax(call, call.graph.where(is_open, x, 0), dim, False) * is_open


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


def _check_summed(call: Call) -> None:
    if call.dtype == torch.bool:
        raise Unsupported("in torch.bool")


@translates("sum", Kind.WHOLE)
def _sum(
    call: Call, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    _check_summed(call)
    return _reduce(Reduction.SUM, call, x, dim)


translates("mean")(functools.partial(_reduce, Reduction.MEAN))
translates("prod")(functools.partial(_reduce, Reduction.PRODUCT))
translates("amax", Kind.WHOLE)(functools.partial(_reduce, Reduction.MAX))
translates("logsumexp")(functools.partial(_reduce, Reduction.LOG_SUM_EXP))


@translates("amin", Kind.WHOLE)
def _amin(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return -_reduce(Reduction.MAX, call, -x, dim)


@translates("argmax", Kind.POSITION)
def _argmax(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x = x.detach() if x.shape and dim is not None else x.detach().along(0, 1)
    axis = x.axis(dim or 0)
    wins = x.equals(x.reduce(Reduction.MAX, axis)) + (1 - x.equals(x))  # a NaN beats all
    earliness = call.graph.where(wins, -x.positions(axis), -math.inf)
    return -_reduce(Reduction.MAX, call, earliness, axis)


@translates("argmin", Kind.POSITION)
def _argmin(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _argmax(call, -x, dim)


@translates("any", Kind.LOGIC)
def _any(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return 1 - _all(call, x.equals(0), dim)


@translates("all", Kind.LOGIC)
def _all(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    falses = x.equals(0)
    return 1 - (falses if dim == [] else _reduce(Reduction.MAX, call, falses, dim))


@translates("cumsum", Kind.WHOLE)
def _cumsum(call: Call, x: Value, dim: int, *, dtype: Any = None) -> Value:
    _check_summed(call)
    size, reach = x.shape[dim] if x.shape else 1, 1
    while reach < size:
        later = x.slice(dim, reach, size - reach) + x.slice(dim, 0, size - reach)
        x, reach = call.graph.cat([x.slice(dim, 0, reach), later], x.axis(dim)), 2 * reach
    return x


@translates("max", Kind.WHOLE)
def _max(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Any]:
    if dim is None:
        return [_reduce(Reduction.MAX, call, x)]
    return [_reduce(Reduction.MAX_FIRST, call, x, dim), _argmax(call, x, dim)]


@translates("min", Kind.WHOLE)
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


@translates("var_mean")
def _var_mean(call: Call, x: Value, dim: Dims = None, **options: Any) -> list[Value]:
    return [_var(call, x, dim, **options), _reduce(Reduction.MEAN, call, x, dim)]


@translates("std_mean")
def _std_mean(call: Call, x: Value, dim: Dims = None, **options: Any) -> list[Value]:
    return [_std(call, x, dim, **options), _reduce(Reduction.MEAN, call, x, dim)]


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
