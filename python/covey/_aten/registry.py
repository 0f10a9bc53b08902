"""The table of translations, and the dtypes for which a float32 engine gets them right."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from covey._graph import Graph, Unsupported

EXACT_INTEGERS = 2**24

_SMALL = {torch.bool, torch.uint8}
_WIDENINGS = {(torch.bool, torch.uint8), (torch.int32, torch.int64), (torch.float32, torch.int64)}
_WIDENINGS |= {(small, wide) for small in _SMALL for wide in (torch.int32, torch.int64)}


class Kind(enum.Enum):
    ARITHMETIC = enum.auto()  # gives float32
    MOVE = enum.auto()  # rearranges values of any dtype
    FACTORY = enum.auto()  # reads no more than a shape, and gets its tensors as they are
    EMPTY = enum.auto()  # a factory of any dtype
    CAST = enum.auto()
    COMPARISON = enum.auto()
    LOGIC = enum.auto()  # on booleans
    COUNT = enum.auto()  # arithmetic, or a sum of booleans


@dataclass(frozen=True)
class Call:
    """What a translation knows beside its arguments."""

    graph: Graph
    shapes: Sequence[tuple[int, ...]]  # of the results that PyTorch gave
    dtype: torch.dtype  # of the first

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]


@dataclass(frozen=True)
class Unusable:
    """Stands for a result that the graph does not have, which matters only if it is read."""

    what: str


@dataclass(frozen=True)
class Rule:
    translate: Callable[..., Any]
    kind: Kind


RULES: dict[str, Rule] = {}

Translation = TypeVar("Translation", bound=Callable[..., Any])


def translates(names: str, kind: Kind = Kind.ARITHMETIC) -> Callable[[Translation], Translation]:
    """Registers a function for all overloads of the named ops, and their in-place forms.

    It takes a `Call` and the op's arguments, with a `Value` for each tensor. An argument that its
    signature lacks makes the op unsupported, so nothing is ever silently ignored.
    """

    def register(function: Translation) -> Translation:
        RULES.update(dict.fromkeys(names.split(), Rule(function, kind)))
        return function

    return register


def check_dtypes(kind: Kind, arguments: Sequence[Any], result: torch.dtype) -> None:
    """Every value is held as float32, which is exact for integers only up to 2 ** 24."""
    dtypes = [a.dtype for a in arguments if isinstance(a, torch.Tensor)]
    if kind is Kind.MOVE:
        fits = all(dtype == result for dtype in dtypes)
    elif kind in (Kind.FACTORY, Kind.EMPTY):
        fits = kind is Kind.EMPTY or result in (torch.float32, torch.bool)
    elif kind is Kind.CAST:
        fits = result in (torch.float32, dtypes[0]) or (dtypes[0], result) in _WIDENINGS
    elif kind is Kind.LOGIC:
        fits = {result, *dtypes} == {torch.bool}
    elif kind is Kind.COMPARISON:
        with_small_number = len(dtypes) == 1 and abs(arguments[1]) < EXACT_INTEGERS
        fits = set(dtypes) <= {torch.float32, *_SMALL} or (
            with_small_number and not dtypes[0].is_floating_point
        )
    else:
        fits = result == torch.float32 or (kind is Kind.COUNT and dtypes == [torch.bool])
    if not fits:
        odd = next((d for d in (result, *dtypes) if d not in (torch.float32, torch.bool)), result)
        raise Unsupported(f"in {odd}")
