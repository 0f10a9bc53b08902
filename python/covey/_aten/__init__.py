"""Translations of PyTorch's dispatcher ops into the graph's. Importing a file registers its own."""

from covey._aten import (  # noqa: F401
    attention,
    indexing,
    layers,
    losses,
    maths,
    noise,
    recurrent,
    reductions,
)
from covey._aten.registry import RULES, UNINITIALISED, Call, Kind, Unusable, check_dtypes
from covey._aten.views import WRITERS

__all__ = ["RULES", "UNINITIALISED", "WRITERS", "Call", "Kind", "Unusable", "check_dtypes"]
