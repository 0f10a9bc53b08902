"""Ops that make, rearrange or convert values."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from covey._aten.registry import Call, Kind, Unusable, translates
from covey._graph import Unsupported, Value
from covey._library import Function


@translates("view _unsafe_view squeeze unsqueeze clone alias", Kind.MOVE)
def _reshape(call: Call, x: Value, _sizes: Any = None, *, memory_format: Any = None) -> Value:
    return x.reshape(call.shape)


@translates("detach", Kind.MOVE)
def _detach(call: Call, x: Value) -> Value:
    return x.detach()


@translates("expand", Kind.MOVE)
def _expand(call: Call, x: Value, _sizes: Any, *, implicit: bool = False) -> Value:
    return x.expand(call.shape)


@translates("permute", Kind.MOVE)
def _permute(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return x.permute(dims)


@translates("t transpose", Kind.MOVE)
def _transpose(call: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.permute(swapped.get(axis, axis) for axis in range(len(x.shape)))


@translates("slice", Kind.MOVE)
def _slice(
    call: Call,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    kept = range(x.shape[dim])[start:end:step]
    return x.slice(dim, kept.start, len(kept), step)


@translates("select", Kind.MOVE)
def _select(call: Call, x: Value, dim: int, index: int) -> Value:
    return x.slice(dim, index % x.shape[dim], 1).reshape(call.shape)


@translates("split split_with_sizes unsafe_split", Kind.MOVE)
def _split(call: Call, x: Value, _sizes: Any, dim: int = 0) -> list[Value]:
    sizes = [shape[dim] for shape in call.shapes]
    starts = itertools.accumulate(sizes, initial=0)
    return [x.slice(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@translates("unbind", Kind.MOVE)
def _unbind(call: Call, x: Value, dim: int = 0) -> list[Value]:
    return [_select(call, x, dim, index) for index in range(x.shape[dim])]


@translates("flip", Kind.MOVE)
def _flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = x.slice(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@translates("cat", Kind.MOVE)
def _cat(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    return call.graph.cat(parts, parts[0].axis(dim))


@translates("stack", Kind.MOVE)
def _stack(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    shape = list(call.shape)
    shape[dim] = 1
    return _cat(call, [part.reshape(shape) for part in parts], dim)


@translates("repeat", Kind.MOVE)
def _repeat(call: Call, x: Value, repeats: Sequence[int]) -> Value:
    x = x.reshape((1,) * (len(repeats) - len(x.shape)) + x.shape)
    for axis, times in enumerate(repeats):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if times > 1:
            x = x.reshape((*before, 1, size, *after)).expand((*before, times, size, *after))
            x = x.reshape((*before, times * size, *after))
    return x


@translates("constant_pad_nd")
def _pad(call: Call, x: Value, pads: Sequence[int], value: float = 0) -> Value:
    for axis, before, after in zip(
        reversed(range(len(x.shape))), pads[::2], pads[1::2], strict=False
    ):
        x = x.slice(axis, max(0, -before), x.shape[axis] + min(0, before) + min(0, after))
        sides = [
            [call.graph.value(value).expand((*x.shape[:axis], width, *x.shape[axis + 1 :]))]
            if width > 0
            else []
            for width in (before, after)
        ]
        if any(sides):
            x = call.graph.cat([*sides[0], x, *sides[1]], axis)
    return x


@translates("_to_copy", Kind.CAST)
def _cast(call: Call, x: Value, **_placement: Any) -> Value:
    return x if call.dtype.is_floating_point else x.map(Function.TRUNC).detach()


@translates("empty empty_like new_empty", Kind.EMPTY)
def _empty(call: Call, *_sizes: Any, **_placement: Any) -> Unusable:
    return Unusable("uninitialised memory")


def _filled(call: Call, value: float) -> Value:
    return call.graph.value(bool(value) if call.dtype == torch.bool else value).expand(call.shape)


@translates("zeros zeros_like new_zeros zero", Kind.FACTORY)
def _zeros(call: Call, *_sizes: Any, **_placement: Any) -> Value:
    return _filled(call, 0)


@translates("ones ones_like new_ones", Kind.FACTORY)
def _ones(call: Call, *_sizes: Any, **_placement: Any) -> Value:
    return _filled(call, 1)


@translates("full full_like new_full fill scalar_tensor", Kind.FACTORY)
def _full(call: Call, *sizes_and_value: Any, **_placement: Any) -> Value:
    if isinstance(sizes_and_value[-1], torch.Tensor):
        raise Unsupported("from a tensor")
    return _filled(call, sizes_and_value[-1])


@translates("bernoulli", Kind.FACTORY)
def _bernoulli(call: Call, _like: Any, p: Any = None, *, generator: Any = None) -> Value:
    if generator is not None or not isinstance(p, int | float):
        raise Unsupported("with a generator, or a tensor of probabilities")
    return call.graph.bernoulli(call.shape, p)
