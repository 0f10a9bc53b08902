"""How large a trace's integers may be for the native engine's float32 to hold them exactly."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covey._graph import Unsupported

EXACT_INTEGERS = 2**24
WIDE = (torch.int32, torch.int64)

# A bound on a value's magnitude, for each of these bounds on the integers that are given.
Magnitude = NDArray[Any] | float
GIVEN = 2.0 ** np.arange(23)

_SAFE = EXACT_INTEGERS / 2  # the margin keeps a quotient from rounding up to a whole number
_SUMS = frozenset({"add", "sub", "rsub"})
_TOTALS = frozenset({"sum", "cumsum"})


def largest(tensor: Tensor) -> float:
    low, high = torch.aminmax(tensor)
    return max(-float(low), float(high))


def exceeds(values: Iterable[Any], limit: float) -> bool:
    return any(isinstance(v, Tensor) and v.dtype in WIDE and largest(v) > limit for v in values)


def magnitude_of(name: str, operands: Sequence[Magnitude], size: int, alpha: float) -> Magnitude:
    """Of an op's result. `size` counts the elements of its first operand."""
    columns = np.stack([np.broadcast_to(m, GIVEN.shape) for m in (*operands, 1.0)])
    if name in _SUMS:  # a third operand is alpha
        return np.asarray(columns.sum(0) * max(1, abs(alpha)) * columns[2:].prod(0))
    if name == "mul":
        return np.asarray(np.maximum(columns, 1).prod(0))
    return np.asarray(columns.max(0) * (size if name in _TOTALS else 1))


class Exactness:
    """The largest given integer under which all that was demanded stays exact."""

    def __init__(self) -> None:
        self.limit: float | None = None

    def demand(self, magnitudes: Iterable[Magnitude]) -> None:
        for magnitude in magnitudes:
            fitting = GIVEN[np.broadcast_to(magnitude, GIVEN.shape) < _SAFE]
            if not len(fitting):
                raise Unsupported("on integers that may be too large for float32")
            if np.ptp(magnitude) > 0:
                self.limit = min(self.limit or _SAFE, float(fitting[-1]))
