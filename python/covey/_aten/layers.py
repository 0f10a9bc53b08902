"""Matrix products, convolution, pooling and normalisation."""

import functools
from collections.abc import Sequence
from typing import Any

from covey._aten.registry import Call, Unusable, translates
from covey._graph import Unsupported, Value
from covey._library import Conv, Norm, Pool

Ints = Sequence[int]

_STATISTICS = Unusable("the statistics that a normalisation saves")


@translates("mm bmm mv dot")
def _matmul(call: Call, a: Value, b: Value) -> Value:
    a = a.reshape((1, *a.shape)) if len(a.shape) == 1 else a
    b = b.reshape((*b.shape, 1)) if len(b.shape) == 1 else b
    return call.graph.call("matmul", a, b, None).reshape(call.shape)


@translates("addmm addmv baddbmm")
def _addmm(call: Call, bias: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    if beta == alpha == 1 and len(b.shape) > 1 and bias.shape == call.shape[-1:]:
        return call.graph.call("matmul", a, b, bias)
    if beta == 0:
        raise Unsupported("with beta=0")
    total: Value = _matmul(call, a, b) * alpha + bias * beta
    return total


def _pair(values: Ints) -> tuple[int, int]:
    return (values[0], values[-1]) if values else (0, 0)


@translates("convolution")
def _convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    _output_padding: Ints,
    groups: int,
) -> Value:
    if len(x.shape) > 4:
        raise Unsupported("in three dimensions")
    if len(x.shape) == 3:
        x, weight = (v.reshape((*v.shape[:2], 1, v.shape[2])) for v in (x, weight))
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    options = Conv(_pair(stride), _pair(padding), _pair(dilation), groups)
    if transposed:
        size = (1, *call.shape[2:])[-2:]
        y = call.graph.call("conv_transpose2d", x, weight, bias, options, *size)
    else:
        y = call.graph.call("conv2d", x, weight, bias, options)
    return y.reshape(call.shape)


def _pool(builder: str, call: Call, x: Value, options: Pool) -> Value:
    images = x.reshape((1, *x.shape)) if len(x.shape) == 3 else x
    return call.graph.call(builder, images, options).reshape(call.shape)


def _with_indices(values: Value) -> list[Value | Unusable]:
    return [values, Unusable("the indices of a max pool")]


@translates("max_pool2d_with_indices")
def _max_pool(
    call: Call,
    x: Value,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (),
    dilation: Ints = (),
    ceil_mode: bool = False,
) -> list[Value | Unusable]:
    options = Pool(*map(_pair, (size, stride, padding, dilation)), ceil_mode=ceil_mode)
    return _with_indices(_pool("max_pool2d", call, x, options))


@translates("avg_pool2d")
def _avg_pool(
    call: Call,
    x: Value,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Value:
    options = Pool(
        *map(_pair, (size, stride, padding)),
        divisor=divisor or 0,
        ceil_mode=ceil_mode,
        exclude_padding=not count_include_pad,
    )
    return _pool("avg_pool2d", call, x, options)


def _adaptive_pool(builder: str, call: Call, x: Value, size: Ints) -> Value:
    return _pool(builder, call, x, Pool(_pair(size), adaptive=True))


translates("_adaptive_avg_pool2d")(functools.partial(_adaptive_pool, "avg_pool2d"))


@translates("adaptive_max_pool2d")
def _adaptive_max_pool(call: Call, x: Value, size: Ints) -> list[Value | Unusable]:
    return _with_indices(_adaptive_pool("max_pool2d", call, x, size))


@translates("native_batch_norm")
def _batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value | Unusable]:
    operands = (weight, bias, mean, variance, call.graph.value(momentum), call.graph.value(eps))
    options = Norm(*(value.id if value else 0 for value in operands), training)
    return [call.graph.call("batch_norm", x, options), _STATISTICS, _STATISTICS]


def _standardized(x: Value, first_axis: int, eps: float) -> Value:
    axes = (1 << len(x.shape)) - (1 << first_axis)
    return x.graph.call("standardize", x, axes, x.graph.value(eps))


def _affine(x: Value, weight: Value | None, bias: Value | None) -> list[Value | Unusable]:
    x = x * weight if weight else x
    return [x + bias if bias else x, _STATISTICS, _STATISTICS]


@translates("native_layer_norm")
def _layer_norm(
    call: Call, x: Value, shape: Ints, weight: Value | None, bias: Value | None, eps: float
) -> list[Value | Unusable]:
    return _affine(_standardized(x, len(x.shape) - len(shape), eps), weight, bias)


@translates("native_group_norm")
def _group_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    rows: int,
    channels: int,
    _pixels: int,
    groups: int,
    eps: float,
) -> list[Value | Unusable]:
    x = _standardized(x.reshape((rows, groups, channels // groups, *x.shape[2:])), 2, eps)
    weight, bias = (v and v.along(1, len(call.shape)) for v in (weight, bias))
    return _affine(x.reshape(call.shape), weight, bias)
