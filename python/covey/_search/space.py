"""Grids and random samples of settings."""

import copy
import enum
import itertools
import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from covey._base import labels, libprivate, nested
from covey._base.text import escaping_errors

_Scale = enum.IntEnum("_Scale", "UNIFORM LOG_UNIFORM INTEGER CHOICE LOG_INTEGER", start=0)
_WHOLE = (_Scale.INTEGER, _Scale.LOG_INTEGER)


@dataclass(frozen=True, repr=False)
class Range:
    """What `sample` draws a value from, and PBT keeps one within."""

    # The digests of saved runs cover these fields, so a new one belongs in a subclass.
    _name: str
    _scale: _Scale
    _low: float
    _high: float
    _values: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        if libprivate.lib.covey_range_check(self._scale, self._low, self._high):
            raise ValueError(f"{self!r}: {libprivate.last_error()}")

    def __repr__(self) -> str:
        ends = ", ".join([repr(self._low), repr(self._high), *self._options()])
        return f"{self._name}({list(self._values) if self._values else ends})"

    def _options(self) -> list[str]:
        return ["log=True"] if self._scale == _Scale.LOG_INTEGER else []

    def _draw(self, seed: int, name: str, index: int) -> Any:
        value = libprivate.lib.covey_range_draw(
            self._scale, self._low, self._high, seed, name.encode(), index
        )
        if self._values:
            return self._values[int(value)]
        return int(value) if self._scale in _WHOLE else value

    def _explore(self, value: Any, share: float, seed: int, name: str, index: int) -> Any:
        """A value near `value`. A schedule has `value` at this `share` of its peak, and the peak
        must stay in range too. If no value allows that, `value` stays."""
        explore, stream = libprivate.lib.covey_range_explore, (seed, name.encode(), index)
        if self._values:
            allowed = self._values
            if share < 1 and all(isinstance(each, numbers.Real) for each in allowed):
                allowed = tuple(each for each in allowed if each <= max(self._values) * share)
            if not allowed:
                return value
            position = _position(value, allowed)
            start = math.nan if position is None else position
            return allowed[int(explore(_Scale.CHOICE, 0, len(allowed) - 1, start, *stream))]
        is_whole = self._scale in _WHOLE
        high = math.floor(self._high * share) if is_whole else self._high * share
        if high < self._low:
            return value
        result = explore(self._scale, self._low, high, value, *stream)
        return int(result) if is_whole else result

    def _encode(self, value: Any) -> Any:
        """The value for JSON. A choice that is more than a number or text is stored by position."""
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or type(value) in (bool, int, float, str):
            return value
        return {"choice": _position(value, self._values), "shown": labels.plain(value)}

    def _decode(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return value["shown"] if value["choice"] is None else self._values[value["choice"]]

    def _outline(self) -> list[Any]:
        return [
            self._name,
            self._low,
            self._high,
            *self._options(),
            *map(labels.plain, self._values),
        ]

    def _holds_ranges(self) -> bool:
        return _holds_range(self._values)

    def _gives_sizes(self) -> bool:
        return self._scale in _WHOLE and all(type(v) in (int, tuple) for v in self._values)


@dataclass(frozen=True, repr=False)
class SteppedRange(Range):
    """Its low end, and each whole number of steps above that."""

    _step: float = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self._step < math.inf:
            raise ValueError(f"{self!r}: the step must be above zero, and finite")
        if self._steps_to(self._high) >= 2**52:
            raise ValueError(f"{self!r}: the step is too small for a float to tell")
        if self._low < self._high and self._steps_to(self._high) < 1:
            raise ValueError(f"{self!r}: the step is longer than the range")

    def _options(self) -> list[str]:
        return [f"step={self._step!r}"]

    def _steps_to(self, value: float) -> Fraction:
        """Whole where only rounding keeps it from that, as with a step of 1 / 3."""
        steps = (_as_written(value) - _as_written(self._low)) / _as_written(self._step)
        return Fraction(round(steps)) if abs(steps - round(steps)) < 1e-9 else steps

    def _value_at(self, position: float) -> float:
        if position == self._steps_to(self._high):
            return self._high
        return float(_as_written(self._low) + int(position) * _as_written(self._step))

    def _draw(self, seed: int, name: str, index: int) -> float:
        last = math.floor(self._steps_to(self._high))
        draw = libprivate.lib.covey_range_draw
        return self._value_at(draw(_Scale.INTEGER, 0, last, seed, name.encode(), index))

    def _explore(self, value: Any, share: float, seed: int, name: str, index: int) -> Any:
        last = math.floor(self._steps_to(self._high * share))
        if last < 0:
            return value
        zero, position = -self._low / self._step, (value - self._low) / self._step
        explore = libprivate.lib.covey_range_explore_steps
        return self._value_at(explore(zero, last, position, seed, name.encode(), index))


def _as_written(number: float) -> Fraction:
    """0.1 as a tenth, so that three of them make 0.3."""
    return Fraction(str(number))


def _position(value: Any, values: tuple[Any, ...]) -> int | None:
    def is_alike(other: Any) -> bool:
        if isinstance(value, float) and isinstance(other, float):  # one may have been a float32
            return math.isclose(value, other, rel_tol=1e-7)
        if isinstance(other, (np.ndarray, torch.Tensor)):
            return False
        return isinstance(same := other == value, (bool, np.bool_)) and bool(same)

    matches = (i for i, other in enumerate(values) if other is value)
    return next(itertools.chain(matches, (i for i, v in enumerate(values) if is_alike(v))), None)


def _real_range(name: str, scale: _Scale, a: float, b: float) -> Range:
    if not isinstance(a, numbers.Real) or not isinstance(b, numbers.Real):
        raise TypeError(f"{name}({a!r}, {b!r}): both ends must be numbers")
    return Range(name, scale, float(a), float(b))


def uniform(a: float, b: float, *, step: float | None = None) -> Range:
    """Any number from a to b. With `step`, one of a, a + step and so on, up to and with b."""
    smooth = _real_range("uniform", _Scale.UNIFORM, a, b)
    if step is None:
        return smooth
    if not isinstance(step, numbers.Real):
        raise TypeError(f"uniform's step must be a number, not {step!r}")
    a, b, step = (float(str(x) if isinstance(x, np.floating) else x) for x in (a, b, step))
    return SteppedRange("uniform", _Scale.UNIFORM, a, b, _step=step)


def loguniform(a: float, b: float) -> Range:
    """A number from a to b, with every order of magnitude as likely."""
    return _real_range("loguniform", _Scale.LOG_UNIFORM, a, b)


def integer(a: int, b: int, *, log: bool = False) -> Range:
    """A whole number from a to b, both included. `log` makes every order of magnitude as likely."""
    if not isinstance(a, numbers.Integral) or not isinstance(b, numbers.Integral):
        raise TypeError(f"integer({a!r}, {b!r}): both ends must be whole numbers")
    return Range("integer", _Scale.LOG_INTEGER if log else _Scale.INTEGER, int(a), int(b))


def choice(values: Iterable[Any]) -> Range:
    """One of the values."""
    listed = _listed(values, "choice's values")
    return Range("choice", _Scale.INTEGER, 0, len(listed) - 1, tuple(listed))


@escaping_errors
def _listed(values: Any, what: str, most: int | None = None) -> list[Any]:
    if isinstance(values, Range):
        raise TypeError(f"{what} must be a list, not {values!r}; ranges are for covey.sample")
    if isinstance(values, (set, frozenset)):
        raise TypeError(f"{what} must have an order that repeats, which a set lacks; use sorted()")
    if isinstance(values, (np.ndarray, torch.Tensor)) and values.ndim <= 1:
        values = values.tolist()
    if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list; for one value, write [{values!r}]")
    listed = list(itertools.islice(values, most))
    if not listed:
        raise ValueError(f"{what} must not be empty")
    return listed


def _holds_range(value: Any, depth: int = 0) -> bool:
    if isinstance(value, Range | int | float | str) or depth > nested.DEEPEST:
        return isinstance(value, Range)
    is_list = type(value) in (list, tuple)
    inner = value if is_list else nested.fields_of(value).values()
    return any(
        _holds_range(each, depth + (type(value) not in (dict, list, tuple))) for each in inner
    )


def _axes_in(lists: Mapping[Any, Any], path: str, axes: list[list[Any]]) -> dict[Any, Any]:
    """Adds each list to `axes`, and gives the nested dicts with its position there in its place."""
    layout: dict[Any, Any] = {}
    for name, values in lists.items():
        if isinstance(values, Mapping):
            layout[name] = _axes_in(values, f"{path}{name}.", axes)
        else:
            layout[name] = len(axes)
            axes.append(_listed(values, f"grid's {path}{name}", libprivate.JOB_LIMIT + 1))
    return layout


def _filled(layout: dict[Any, Any], point: tuple[Any, ...]) -> dict[Any, Any]:
    return {k: point[v] if type(v) is int else _filled(v, point) for k, v in layout.items()}


def grid(**lists: Iterable[Any] | Mapping[Any, Any]) -> list[dict[str, Any]]:
    """A dict for every combination of the values. The last name changes fastest.

    A dict of lists, as in `model={"width": [32, 64]}`, gives each item a dict of its values.
    """
    axes: list[list[Any]] = []
    layout = _axes_in(lists, "", axes)
    libprivate.check_job_count(math.prod(len(axis) for axis in axes))
    if any(map(_holds_range, axes)):
        raise TypeError("grid takes values, and ranges are for covey.sample")
    return [_filled(layout, point) for point in itertools.product(*axes)]


def sample(n: int, space: Mapping[str, Any], *, seed: int = 0) -> list[dict[str, Any]]:
    """n dicts with a draw from each range in `space`. Its other values are copied to all.

    A name's draws depend only on the seed, so a larger n or one more name leaves them as they are.
    """
    if not isinstance(n, numbers.Integral) or n < 0:
        raise ValueError(f"sample's n must be a whole number from 0, not {n!r}")
    if not isinstance(space, Mapping) or not all(isinstance(name, str) for name in space):
        raise TypeError("sample's space must map names to ranges, as in {'lr': uniform(0, 1)}")
    libprivate.check_job_count(n)
    stream = operator.index(seed) % 2**64
    constants: set[int] = set()  # each is searched for ranges once, since it may hold data

    def draw(value: Any, path: str, index: int) -> Any:
        if isinstance(value, Range):
            return draw(value._draw(stream, path, index), f"{path}|", index)
        if type(value) is dict:
            return {key: draw(inner, f"{path}.{key}", index) for key, inner in value.items()}
        if type(value) in (list, tuple):
            return type(value)(draw(inner, f"{path}.{i}", index) for i, inner in enumerate(value))
        if id(value) in constants or not _holds_range(value):
            constants.add(id(value))
            return value
        fields = nested.fields_of(value).items()
        drawn = {key: draw(inner, f"{path}.{key}", index) for key, inner in fields}
        own = copy.copy(value)
        for key, inner in drawn.items():
            nested.put(own, key, inner)
        return own

    return [{name: draw(value, name, i) for name, value in space.items()} for i in range(n)]
