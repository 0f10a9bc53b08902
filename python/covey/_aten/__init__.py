"""Translations of PyTorch's dispatcher ops into the graph's. Importing a file registers its own."""

from covey._aten import layers, losses, maths, views
from covey._aten.registry import EXACT_INTEGERS, RULES, Call, Kind, Unusable, check_dtypes

__all__ = [
    "EXACT_INTEGERS",
    "RULES",
    "Call",
    "Kind",
    "Unusable",
    "check_dtypes",
    "layers",
    "losses",
    "maths",
    "views",
]
