"""The table of translations, and the dtypes for which a float32 engine gets them right."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from covey._graph import Graph, Unsupported, Value
from covey._integers import EXACT_INTEGERS, WIDE

_SMALL = {torch.bool, torch.uint8}
_CASTS = {(torch.bool, torch.uint8), *((torch.float32, to) for to in (*WIDE, torch.bool))}
_CASTS |= {(whole, to) for whole in (*_SMALL, *WIDE) for to in (*WIDE, torch.bool)}


class Kind(enum.Enum):
    ARITHMETIC = enum.auto()  # gives float32
    WHOLE = enum.auto()  # arithmetic that is also right for small integers
    MOVE = enum.auto()  # rearranges values of any dtype
    LOOKUP = enum.auto()  # picks from its first operand's values, or mixes them with a number
    POSITION = enum.auto()  # gives indices
    CAST = enum.auto()
    COMPARISON = enum.auto()
    LOGIC = enum.auto()  # on whether values are zero
    # These take no more than a shape from their first tensor, so they get tensors as they are.
    FILL = enum.auto()
    EMPTY = enum.auto()
    RANDOM = enum.auto()

    @property
    def is_lazy(self) -> bool:
        return self in (Kind.FILL, Kind.EMPTY, Kind.RANDOM)


@dataclass(frozen=True)
class Call:
    """What a translation knows beside its arguments."""

    graph: Graph
    shapes: Sequence[tuple[int, ...]]  # of the results that PyTorch gave
    dtype: torch.dtype  # of the first
    op: Any
    given: Sequence[Any]  # the arguments as PyTorch had them
    value_of: Callable[[torch.Tensor], Value]

    def number(self, number: float) -> float:
        """As the result's dtype holds it."""
        return (
            bool(number)
            if self.dtype == torch.bool
            else int(number)
            if self.dtype in WIDE
            else number
        )

    def operand(self, argument: Any) -> Any:
        return self.value_of(argument) if isinstance(argument, torch.Tensor) else argument

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]


@dataclass(frozen=True)
class Unusable:
    """Stands for a result that the graph does not have, which matters only if it is read."""

    what: str


UNINITIALISED = Unusable("uninitialised memory")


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


def can_cast(source: torch.dtype, result: torch.dtype) -> bool:
    return result in (torch.float32, source) or (source, result) in _CASTS


def check_dtypes(kind: Kind, arguments: Sequence[Any], result: torch.dtype) -> None:
    """Every value is held as float32, which is exact for integers only up to 2 ** 24."""
    dtypes = [a.dtype for a in arguments if isinstance(a, torch.Tensor)]
    if kind is Kind.MOVE:
        fits = all(dtype == result for dtype in dtypes)
    elif kind is Kind.EMPTY:
        fits = True
    elif kind in (Kind.LOOKUP, Kind.FILL):
        fits = result in (torch.float32, torch.bool, *WIDE)
    elif kind is Kind.POSITION:
        fits = dtypes[0] != torch.float64
    elif kind is Kind.CAST:
        fits = can_cast(dtypes[0], result)
    elif kind is Kind.LOGIC:
        fits = result == torch.bool and torch.float64 not in dtypes
    elif kind is Kind.COMPARISON:
        number = 0 if len(dtypes) == len(arguments) else arguments[1]
        is_small = abs(number) < EXACT_INTEGERS or dtypes[0] not in WIDE
        wraps = dtypes[0] == torch.uint8 and isinstance(number, int) and not 0 <= number <= 255
        fits = torch.float64 not in dtypes and is_small and not wraps
    else:
        fits = result == torch.float32 or (kind is Kind.WHOLE and result in (*WIDE, torch.bool))
    if not fits:
        odd = next((d for d in (result, *dtypes) if d not in (torch.float32, torch.bool)), result)
        raise Unsupported(f"in {odd}")
