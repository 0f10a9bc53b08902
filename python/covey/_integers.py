"""How large a trace's integers may be for the native engine's float32 to hold them exactly."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from covey._graph import Unsupported

EXACT_INTEGERS = 2**24
WIDE = (torch.int32, torch.int64)

_GIVEN = 2.0 ** np.arange(23)
_SAFE = EXACT_INTEGERS / 2  # the margin keeps a quotient from rounding up to a whole number


class Source(NamedTuple):
    is_column: bool  # of the batch, or else a tensor of the member
    number: int


class Magnitude(NamedTuple):
    """A bound on a value, or one for each of the bounds in `_GIVEN` on its sources."""

    bounds: Any
    sources: frozenset[Source] = frozenset()

    @classmethod
    def of(cls, source: Source) -> "Magnitude":
        return cls(_GIVEN, frozenset([source]))


UNBOUNDED = Magnitude(math.inf)


def largest(tensor: Tensor) -> float:
    low, high = map(float, torch.aminmax(tensor))
    return math.inf if math.isnan(low) else max(-low, high)


def magnitude_of(name: str, operands: Sequence[Magnitude], terms: int = 1) -> Magnitude:
    """Of an op's result, each element of which sums so many terms."""
    columns = np.stack([np.broadcast_to(m.bounds, _GIVEN.shape) for m in (*operands, Magnitude(1))])
    if name in ("add", "sub", "rsub"):  # a third operand is alpha
        bounds = columns[:2].sum(0) * np.maximum(columns[2:], 1).prod(0)
    else:
        bounds = np.maximum(columns, 1).prod(0) if name == "mul" else columns.max(0) * terms
    return Magnitude(bounds, frozenset().union(*(m.sources for m in operands)))


def demand(limits: dict[Source, float], magnitudes: Iterable[Magnitude]) -> None:
    """Lowers the limits on the sources until values of these magnitudes are exact."""
    for magnitude in magnitudes:
        fitting = _GIVEN[np.broadcast_to(magnitude.bounds, _GIVEN.shape) < _SAFE]
        if not len(fitting):
            raise Unsupported("on integers that may be too large for float32")
        for source in magnitude.sources:
            limits[source] = min(limits.get(source, _SAFE), float(fitting[-1]))
