"""The values within a config, by dotted keys.

A config is made of dicts, lists, tuples, OmegaConf's containers, and objects with attributes such
as dataclasses and Namespaces.
"""

import argparse
import contextlib
import copy
import dataclasses
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

Path = list[tuple[Any, Any]]  # each holder on the way to a value, with the name of the next

DEEPEST, MOST_NAMES = 6, 256  # of a walk, since a config may hold data, or itself


def is_omegaconf(value: Any) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and isinstance(value, omegaconf.Container)


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (is_omegaconf(value) and not is_mapping(value))


def is_mapping(value: Any) -> bool:
    return isinstance(value, dict) or (is_omegaconf(value) and isinstance(value, Mapping))


def has_attributes(value: Any) -> bool:
    if isinstance(value, type | Mapping | list | tuple | torch.Tensor | torch.nn.Module):
        return False
    return dataclasses.is_dataclass(value) or (
        bool(getattr(value, "__dict__", None)) and not callable(value) and not is_omegaconf(value)
    )


def _is_record(value: Any) -> bool:
    """Whether all its attributes are meant as settings."""
    is_namespace = isinstance(value, argparse.Namespace | types.SimpleNamespace)
    return is_namespace or (dataclasses.is_dataclass(value) and has_attributes(value))


def _names(holder: Any) -> list[Any]:
    if is_mapping(holder):
        return list(holder)
    if not has_attributes(holder):
        return []
    fields = dataclasses.fields(holder) if dataclasses.is_dataclass(holder) else ()
    return list(dict.fromkeys([*(f.name for f in fields), *getattr(holder, "__dict__", ())]))


def _entry(holder: Any, name: Any) -> Any:
    return holder[name] if is_mapping(holder) or is_sequence(holder) else getattr(holder, name)


def fields_of(value: Any) -> dict[Any, Any]:
    """The entries of a dict, a dataclass or a Namespace. Any other value has none."""
    names = _names(value) if isinstance(value, dict) or _is_record(value) else ()
    return {n: _entry(value, n) for n in names if isinstance(value, dict) or hasattr(value, n)}


def path_to(config: Any, key: str) -> Path:
    """Empty if the config has no such value. A name that has dots itself comes first."""
    names: Mapping[str, Any]
    if is_sequence(config):
        first = key.partition(".")[0]
        names = {name: i for i, name in enumerate(getattr(config, "_fields", ()))}
        names |= {first: int(first)} if first.isdecimal() and int(first) < len(config) else {}
    else:
        names = {str(name): name for name in _names(config)}
    if key in names:
        return [(config, names[key])]
    for text, name in names.items():
        if key.startswith(f"{text}.") and (
            rest := path_to(_entry(config, name), key[len(text) + 1 :])
        ):
            return [(config, name), *rest]
    return []


def read(config: Any, key: str) -> Any:
    """None if the config has no such value."""
    path = path_to(config, key)
    return _entry(*path[-1]) if path else None


def put(holder: Any, name: Any, value: Any) -> None:
    """Sets one entry or attribute, also of a holder that is frozen."""
    if is_omegaconf(holder):
        with sys.modules["omegaconf"].read_write(holder):
            holder[name] = value
    elif isinstance(holder, Mapping | list):
        holder[name] = value  # type: ignore[index]
    elif dataclasses.is_dataclass(holder) and not isinstance(holder, torch.nn.Module):
        object.__setattr__(holder, name, value)
    else:
        setattr(holder, name, value)


def _with_entry(sequence: Any, position: int, value: Any) -> Any:
    entries = [*sequence[:position], value, *sequence[position + 1 :]]
    return getattr(sequence, "_make", type(sequence))(entries)


def _write(path: Path, value: Any) -> None:
    for holder, name in reversed(path):
        if not isinstance(holder, list | tuple):
            put(holder, name, value)
            return
        value = _with_entry(holder, name, value)


def update(config: Any, values: Mapping[str, Any]) -> None:
    """Changes the config in place. Only a dict gains the keys that it lacks."""
    for key, value in values.items():
        if path := path_to(config, key):
            _write(path, value)
        elif isinstance(config, dict):
            config[key] = value


def _copy_along(holder: Any, names: list[Any]) -> Any:
    if is_omegaconf(holder):
        return copy.deepcopy(holder)
    if len(names) < 2:
        return copy.copy(holder)
    inner = _copy_along(_entry(holder, names[0]), names[1:])
    if isinstance(holder, list | tuple):
        return _with_entry(holder, names[0], inner)
    put(own := copy.copy(holder), names[0], inner)
    return own


def copy_for(config: Any, keys: Iterable[str]) -> Any:
    """A copy in which these keys can change, and nothing else with them. It shares the rest."""
    config = _copy_along(config, [])
    for key in () if is_omegaconf(config) else keys:
        config = _copy_along(config, [name for _, name in path_to(config, key)])
    return config


def _entries(holder: Any) -> dict[Any, Any]:
    """An interpolation that cannot be resolved, or a missing value, is given as it is written."""
    if not is_omegaconf(holder):
        return {name: _entry(holder, name) for name in _names(holder) if _is_shown(holder, name)}
    omegaconf = sys.modules["omegaconf"]
    written = omegaconf.OmegaConf.to_container(holder)
    entries = dict(written if is_mapping(holder) else enumerate(written))
    for name in entries:
        with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
            entries[name] = holder[name]
    return entries


def _is_shown(holder: Any, name: Any) -> bool:
    """A dataclass may keep a field out of its repr, such as one for a password."""
    if not dataclasses.is_dataclass(holder):
        return True
    return hasattr(holder, name) and any(
        field.name == name and field.repr for field in dataclasses.fields(holder)
    )


def _has_settings(value: Any, depth: int) -> bool:
    if depth >= DEEPEST:
        return False
    return len(value) <= MOST_NAMES if is_mapping(value) else _is_record(value)


def leaves(config: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The config's values with their dotted keys."""
    for name, value in _entries(config).items():
        if _has_settings(value, depth + 1):
            yield from ((f"{name}.{key}", leaf) for key, leaf in leaves(value, depth + 1))
        else:
            yield str(name), value


def as_dicts(config: Any, depth: int = 0) -> Any:
    """The config in plain containers, for people to read."""
    if type(config) in (bool, int, float, str):
        return config
    if is_omegaconf(config) and is_sequence(config) and depth < DEEPEST:
        return [as_dicts(value, depth + 1) for value in _entries(config).values()]
    if not _has_settings(config, depth):
        return config
    # Two classes may have the same fields.
    kind = {"class": type(config).__name__} if dataclasses.is_dataclass(config) else {}
    return kind | {name: as_dicts(value, depth + 1) for name, value in _entries(config).items()}
