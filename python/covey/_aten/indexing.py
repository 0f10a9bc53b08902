"""Ops that read through indices: embeddings, indexing, and padding and upsampling too."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from covey._aten.registry import Call, Kind, translates
from covey._graph import Unsupported, Value
from covey._integers import EXACT_INTEGERS, WIDE


@translates("embedding", Kind.LOOKUP)
def _embedding(
    call: Call,
    weight: Value,
    indices: Value,
    padding: int = -1,
    scales_by_frequency: bool = False,
    sparse: bool = False,
) -> Value:
    if scales_by_frequency or sparse:
        raise Unsupported("with sparse or scaled gradients")
    indices = indices.reshape((*(indices.shape or (1,)), 1))
    entries, width = weight.shape
    table = weight.reshape((entries, *(1 for _ in indices.shape[2:]), width))
    rows = call.graph.call("gather", table, indices, 0)
    if padding >= 0:
        rows = call.graph.where(indices.equals(padding), rows.detach(), rows)
    return rows.reshape(call.shape)


@translates("gather", Kind.LOOKUP)
def _gather(call: Call, x: Value, dim: int, indices: Value) -> Value:
    x, indices = (v.reshape(v.shape or (1,)) for v in (x, indices))
    for axis, size in enumerate(indices.shape):
        x = x if axis == x.axis(dim) else x.slice(axis, 0, size)
    return call.graph.call("gather", x, indices, x.axis(dim)).reshape(call.shape)


@translates("index_select", Kind.LOOKUP)
def _index_select(call: Call, x: Value, dim: int, indices: Value) -> Value:
    return x.take(x.axis(dim), indices).reshape(call.shape)


def _checked(indices: Value, size: int) -> Value:
    """Themselves, in a step that fails if one is out of range."""
    return (
        indices.graph.constant(torch.arange(size, device="cpu"))
        .take(0, indices)
        .reshape(indices.shape)
    )


@translates("one_hot", Kind.POSITION)
def _one_hot(call: Call, labels: Value, num_classes: int = -1) -> Value:
    if num_classes < 0:
        raise Unsupported("without num_classes")
    labels = _checked(labels, num_classes).reshape((*labels.shape, 1))
    return labels.equals(call.graph.constant(torch.arange(num_classes, device="cpu")))


@translates("index", Kind.LOOKUP)
def _index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    if any(given is not None and given.dtype not in WIDE for given in call.given[1]):
        raise Unsupported("by a mask")
    named = {axis: index for axis, index in enumerate(indices) if index}
    entries = math.prod(x.shape[axis] for axis in named)
    if entries > EXACT_INTEGERS:
        raise Unsupported("over so many entries")
    flat = call.graph.value(0)
    for axis, index in named.items():
        size = x.shape[axis]
        flat = flat * size + _checked(call.graph.where(index < 0, index + size, index), size)
    first = min(named)
    if max(named) - first >= len(named):  # as in NumPy, axes that lie apart move to the front
        x, first = x.permute([*named, *(a for a in range(len(x.shape)) if a not in named)]), 0
    x = x.reshape((*x.shape[:first], entries, *x.shape[first + len(named) :]))
    return x.take(first, flat).reshape(call.shape)


@translates("tril triu", Kind.LOOKUP)
def _triangle(call: Call, x: Value, diagonal: int = 0) -> Value:
    return call.graph.where(
        call.graph.constant(call.op(torch.ones(x.shape[-2:], device="cpu"), diagonal)), x, 0
    )


@translates("diagonal", Kind.MOVE)
def _diagonal(call: Call, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    pair = [x.axis(first), x.axis(second)]
    x = x.permute([*(axis for axis in range(len(x.shape)) if axis not in pair), *pair])
    rows, columns = x.shape[-2:]
    x = x.reshape((*x.shape[:-2], rows * columns))
    return x.slice(-1, max(offset, -offset * columns), call.shape[-1], columns + 1)


@translates("unfold", Kind.MOVE)
def _unfold(call: Call, x: Value, dim: int, size: int, step: int) -> Value:
    axis = x.axis(dim)
    windows = torch.arange(x.shape[axis], device="cpu").unfold(0, size, step)
    x = x.take(axis, call.graph.constant(windows))
    x = x.reshape((*x.shape[:axis], *windows.shape, *x.shape[axis + 1 :]))
    return x.permute([*(a for a in range(len(x.shape)) if a != axis + 1), axis + 1])


def _resample(axes: int, call: Call, x: Value, *options: Any) -> Value:
    """Each result lies at or between two neighbours. Resampling a ramp tells which."""
    for axis in range(-axes, 0):
        size = x.shape[axis]
        ramp = torch.arange(size, dtype=torch.float32, device="cpu").reshape(
            size, *[1] * (-1 - axis)
        )
        ramp = call.op(ramp.expand(1, 1, *call.given[0].shape[-axes:]), *options)
        places = ramp.movedim(axis, 0).flatten(1)[:, 0].clamp(0, size - 1)
        low, axis = places.floor(), x.axis(axis)
        below = x.take(axis, call.graph.constant(low))
        if not torch.equal(low, places):
            above = x.take(axis, call.graph.constant(places.ceil()))
            below += (above - below) * call.graph.constant(places - low).along(axis, len(x.shape))
        x = below
    return x


for _axes, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _families = ("reflection_pad", "replication_pad", "upsample_nearest", "_upsample_nearest_exact")
    for _name in (*_families, f"upsample_{_linear}"):
        translates(f"{_name}{_axes}d")(functools.partial(_resample, _axes))
