"""Reading and writing `x[indices]`, where the indices are integers or masks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey._base.libcovey import ScatterKind
from covey._trace.aten.indexing import checked
from covey._trace.aten.reductions import running_sum
from covey._trace.aten.registry import Call, Kind, translates
from covey._trace.aten.scattering import added
from covey._trace.graph import Value


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _repeats_under_mask(x: Tensor, indices: Sequence[Tensor | None], value: Tensor) -> bool:
    """Whether each place that one mask names gets the same, so that their number is no matter."""
    *skipped, mask = indices
    if mask is None or not _is_mask(mask) or any(index is not None for index in skipped):
        return False
    after = x.dim() - len(skipped) - mask.dim()
    return value.dim() <= after or value.shape[-1 - after] == 1


def counted_masks(name: str, args: Sequence[Any]) -> list[Tensor]:
    """The operands whose numbers of true elements an op's rule takes as fixed."""
    name = name.removesuffix("_")
    if name == "index" or (name == "index_put" and not _repeats_under_mask(*args[:3])):
        return list(filter(_is_mask, args[1]))
    return [args[0]] if name == "nonzero" else [args[1]] if name == "masked_select" else []


def _true_positions(mask: Value, count: int) -> Value:
    return mask.equals(0).along(0, 1).argsort(0, count)


def _true_coordinates(mask: Value, count: int) -> list[Value]:
    flat = _true_positions(mask, count)
    if len(mask.shape) == 1:
        return [flat]
    grids = (mask.positions(axis).expand(mask.shape) for axis in range(len(mask.shape)))
    return [grid.along(0, 1).take(0, flat) for grid in grids]


class _Table(NamedTuple):
    """A tensor whose indexed axes are merged into one, and the indices along that."""

    entries: Value
    axis: int
    indices: Value
    order: list[int]  # of the tensor's axes, before the merge


def _from_the_start(index: Value, size: int) -> Value:
    return index.graph.where(index < 0, index + size, index)


def _table(call: Call, x: Value, indices: Sequence[Value | None]) -> _Table:
    by_axis: list[Value | None] = []
    for index, given in zip(indices, call.given[1], strict=True):
        if index and _is_mask(given):
            by_axis += _true_coordinates(index, int(given.count_nonzero()))
        elif index:
            size = x.shape[len(by_axis)]
            by_axis.append(checked(_from_the_start(index, size), size))
        else:
            by_axis.append(None)
    named = {axis: index for axis, index in enumerate(by_axis) if index}
    first, *others = named
    flat = named[first]
    for axis in others:
        flat = flat * x.shape[axis] + named[axis]
    order, entries = list(range(len(x.shape))), math.prod(x.shape[axis] for axis in named)
    if max(named) - first >= len(named):  # as in NumPy, axes that lie apart move to the front
        order, first = [*named, *(axis for axis in order if axis not in named)], 0
        x = x.permute(order)
    x = x.reshape((*x.shape[:first], entries, *x.shape[first + len(named) :]))
    return _Table(x, first, flat, order)


def _counts_rows(index: Value, size: int, rank: int) -> bool:
    """Whether it is `arange(size)`, along the first of so many axes."""
    builder, *arguments = index.source
    literal = index.graph.literals.get(arguments[0]) if builder == "expand" else None
    if not isinstance(literal, Tensor) or index.shape != (size, *[1] * (rank - 1)):
        return False
    return literal.flatten().tolist() == list(range(size))


def _pick_in_rows(call: Call, x: Value, indices: Sequence[Value | None]) -> Value | None:
    """`x[arange(n), y]` and `x[y, arange(n)]` gather within each row. Rows that stay apart need no
    table of all entries, and can be padded."""
    if len(indices) != 2 or not (indices[0] and indices[1]) or any(map(_is_mask, call.given[1])):
        return None
    shape = torch.broadcast_shapes(indices[0].shape, indices[1].shape)
    for axis, rows, picks in ((0, indices[0], indices[1]), (1, indices[1], indices[0])):
        if _counts_rows(rows, x.shape[axis], len(shape)):
            x = x.permute([axis, 1 - axis, *range(2, len(x.shape))])
            each = shape[0], math.prod(shape[1:]), *(1 for _ in x.shape[2:])
            picks = _from_the_start(picks, x.shape[1]).expand(shape).reshape(each)
            return call.graph.call("gather", x, picks, 1).reshape(call.shape)
    return None


@translates("index", Kind.LOOKUP)
def _index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    if picked := _pick_in_rows(call, x, indices):
        return picked
    table = _table(call, x, indices)
    return table.entries.take(table.axis, table.indices).reshape(call.shape)


def _put_under_mask(
    call: Call, x: Value, first: int, mask: Value, value: Value, adds: bool
) -> Value:
    after = len(x.shape) - first - len(mask.shape)
    shape = (1,) * len(x.shape) + value.shape
    before, rest = shape[-1 - after - first : -1 - after], shape[len(shape) - after :]
    value = value.reshape((*before, *[1] * len(mask.shape), *rest))
    value = value + x if adds else value
    value = value > 0 if call.dtype == torch.bool else value
    return call.graph.where(mask.reshape((*mask.shape, *[1] * after)), value, x)


@translates("index_put", Kind.WHOLE)
def _index_put(
    call: Call, x: Value, indices: Sequence[Value | None], value: Value, adds: bool = False
) -> Value:
    if indices[-1] and _repeats_under_mask(*call.given[:3]):
        return _put_under_mask(call, x, len(indices) - 1, indices[-1], value, adds)
    entries, axis, flat, order = _table(call, x, indices)
    before, after = entries.shape[:axis], entries.shape[axis + 1 :]
    value = value.expand((*before, *flat.shape, *after))
    value = value.reshape((*before, math.prod(flat.shape), *after))
    flat = flat.along(axis, len(entries.shape))
    if adds:
        entries = added(call, entries, axis, flat, value)
    else:
        entries = entries.scatter(ScatterKind.SCATTER_SET, axis, flat, value)
    return entries.reshape([x.shape[a] for a in order]).permute(map(order.index, sorted(order)))


@translates("nonzero", Kind.POSITION)
def _nonzero(call: Call, x: Value) -> Value:
    return call.graph.cat([c.along(0, 2) for c in _true_coordinates(x, call.shape[0])], 1)


@translates("masked_select", Kind.LOOKUP)
def _masked_select(call: Call, x: Value, mask: Value) -> Value:
    shape = torch.broadcast_shapes(x.shape, mask.shape)
    return x.expand(shape).along(0, 1).take(0, _true_positions(mask.expand(shape), call.shape[0]))


@translates("masked_scatter", Kind.WHOLE)
def _masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    mask = mask.expand(call.shape).along(0, 1)
    taken = source.along(0, 1).take(0, (running_sum(mask, 0) - 1) * mask)
    return call.graph.where(mask.reshape(call.shape), taken.reshape(call.shape), x)
