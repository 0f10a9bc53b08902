"""Marks an argument as one value per member."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, eq=False)
class Each(Generic[T_co]):
    values: tuple[T_co, ...]


def each(values: Iterable[T_co]) -> Each[T_co]:
    """One value per member, in place of one for all. A bare list never means that.

    Example:
        >>> fleet = covey.Fleet(models, optimizers, loss, seed=covey.each(range(20)))
        >>> fleet.fit(covey.each(shards), batch_size=covey.each(sizes))
    """
    return Each(tuple(values))


def spread(value: Any, members: int, name: str) -> list[Any]:
    """The value that each member gets."""
    if not isinstance(value, Each):
        return [value] * members
    if len(value.values) != members:
        raise ValueError(
            f"{name}: covey.each has {len(value.values)} values, for {members} members"
        )
    return list(value.values)


def spread_numbers(value: Any, members: int, name: str) -> list[Any]:
    """As `spread`, but `each` may have been given a tensor or an array."""
    return [v.item() if getattr(v, "ndim", None) == 0 else v for v in spread(value, members, name)]


def spread_within(value: Any, members: int, name: str) -> list[Any]:
    """As `spread`, but a tuple may also hold `each` beside shared entries."""
    if isinstance(value, tuple) and any(isinstance(entry, Each) for entry in value):
        return list(zip(*(spread(entry, members, name) for entry in value), strict=True))
    return spread(value, members, name)
