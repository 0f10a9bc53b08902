"""Short forms of a job's item, for people and for the run's record."""

import dataclasses
import functools
import itertools
import json
import math
import reprlib
import zlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from covey._base import nested
from covey._base.tensors import is_plain

_LONGEST_TEXT = 200
_MOST_NAMES = 100
# A longer list or array is data, which may well differ with the fold.
_LONGEST_LIST, _LONGEST_ARRAY = 64, 16


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def plain(value: Any, depth: int = 0) -> Any:
    """Saved runs hold digests of what this gives for a policy's choices, so it must not change."""
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)):
        if not isinstance(value, np.generic):
            return f"{type(value).__name__}{list(value.shape)}"
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if value.bit_length() < 1000 else "int"
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else repr(value)
    if isinstance(value, str):
        return value[:_LONGEST_TEXT]
    if isinstance(value, (list, tuple)):
        is_short = len(value) <= 16 and depth < 2
        return [plain(x, depth + 1) for x in value] if is_short else f"{len(value)} values"
    if isinstance(value, Mapping):
        is_short = len(value) <= _MOST_NAMES and depth < 3
        if is_short:
            return {str(name): plain(inner, depth + 1) for name, inner in value.items()}
        return f"{len(value)} names"
    if callable(value) or not any("__repr__" in vars(kind) for kind in type(value).__mro__[:-1]):
        return name_of(value)
    return _REPR.repr(value)


_REPR = reprlib.Repr()
_REPR.maxother = _LONGEST_TEXT


def _text(text: str) -> str:
    """Long texts, such as prompts, may differ only at their ends."""
    if len(text) <= _LONGEST_TEXT:
        return text
    ending = f"... #{zlib.crc32(text.encode(errors='surrogatepass')):08x}"
    return text[: _LONGEST_TEXT - len(ending)] + ending


def _is_short_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return is_plain(value) and not value.is_meta and value.numel() <= _LONGEST_ARRAY
    return isinstance(value, np.ndarray) and value.size <= _LONGEST_ARRAY


def _call_of(partial: functools.partial[Any], depth: int) -> str:
    given = [repr(_settings(each, depth)) for each in partial.args]
    given += [f"{name}={_settings(each, depth)!r}" for name, each in partial.keywords.items()]
    return f"{name_of(partial)}({', '.join(given)})"


def _settings(value: Any, depth: int, longest: int = _LONGEST_LIST) -> Any:
    value = nested.as_dicts(value.tolist() if _is_short_array(value) else value, depth)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, str | PurePath):
        return _text(value if isinstance(value, str) else str(value))
    if isinstance(value, Mapping):
        if depth >= nested.DEEPEST or len(value) > nested.MOST_NAMES:
            return f"{len(value)} names"
        return {str(name): _settings(inner, depth + 1, longest) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        if depth > nested.DEEPEST or len(value) > longest:
            return f"{len(value)} values"
        return [_settings(each, depth + 1, longest // 4) for each in value]
    if isinstance(value, functools.partial) and depth <= nested.DEEPEST:
        return _text(_call_of(value, depth + 1))
    if isinstance(value, torch.nn.Module) and next(value.children(), None) is None:
        return _text(repr(value))
    return plain(value)


def settings(config: Any) -> Any:
    """The config as JSON's values. A report would average over any setting that this left out."""
    return _settings(config, 0)


def describe(item: Any) -> tuple[str, str]:
    """The item as a one-line label, and as a JSON object."""
    shown = settings(item)
    if isinstance(shown, dict):
        label = " ".join(f"{name}={value}" for name, value in shown.items())
    else:
        label, shown = str(shown), {"item": shown}
    return label[:_LONGEST_TEXT], json.dumps(shown)


def _single_value(value: Any) -> bool | int | float | str | None:
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)):
        try:
            value = value.item()
        except Exception:  # it has many elements, or is of a kind that holds none
            return None
    if isinstance(value, int) and value.bit_length() >= 1000:
        return None
    if isinstance(value, str):
        return value[:_LONGEST_TEXT]
    return value if isinstance(value, (int, float)) else None


def _single_values(value: Any, depth: int) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        value = dict(zip(value._fields, value, strict=True))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if not isinstance(value, dict) or not depth:
        return _single_value(value)
    named = itertools.islice(value.items(), _MOST_NAMES)
    values = {k: _single_values(v, depth - 1) for k, v in named if isinstance(k, str)}
    return {k: v for k, v in values.items() if v is not None} or None


def summarize(result: Any) -> str:
    """For a leaderboard: the result as a JSON object, if it is a single value or names some."""
    try:
        kept = _single_values(result, depth=2)
        named = kept if isinstance(kept, dict) else {"result": kept}
        return "" if kept is None else json.dumps(named)
    except Exception:  # raised by the user's own class; the result is saved all the same
        return ""
