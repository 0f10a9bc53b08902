"""Reads `param_grid`, and gives each setting to the function that takes it."""

import difflib
import functools
import inspect
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import ParameterGrid
from torch import nn

from covey._base.checks import whole_number
from covey._search.space import Range

Settings = dict[str, Any]

# The estimator's own parameters that may differ between configurations.
VARIED = ("build", "optimizer", "criterion", "lr", "batch_size", "max_epochs", "patience")
_RECEIVERS = VARIED[:3]
_PREFIXES = {"module": "build", "model": "build"} | {name: name for name in _RECEIVERS}

_SIZE = r"((n|num|d|dim)_?)?({})(_?(features|dims?|size|channels|units))?"
_INPUTS = re.compile(_SIZE.format("in|inputs?") + r"|(n|num)_?features")
_OUTPUTS = re.compile(_SIZE.format("out|outputs?") + r"|(n|num)_?(classes|labels|targets)")


def _parameters(receiver: Any) -> dict[str, inspect.Parameter]:
    """Those that can be given by name, with "**" for any other. A module is already built."""
    if isinstance(receiver, nn.Module):
        return {}
    return {
        "**" if own.kind is own.VAR_KEYWORD else name: own
        for name, own in inspect.signature(receiver).parameters.items()
        if own.kind is not own.VAR_POSITIONAL
    }


def _options(role: str, receiver: Any) -> dict[str, inspect.Parameter]:
    """An optimizer's first parameter is the weights. A loss function's are not settings at all."""
    if role == "criterion" and not is_class(receiver):
        return {}
    return dict(list(_parameters(receiver).items())[role == "optimizer" :])


def is_class(value: Any) -> bool:
    return isinstance(value.func if isinstance(value, functools.partial) else value, type)


def _name(value: Any) -> str:
    value = value.func if isinstance(value, functools.partial) else value
    return getattr(value, "__name__", f"an instance of {type(value).__name__}")


def _flattened(settings: Settings) -> Settings:
    """`covey.grid(model={"width": ...})` gives nested dicts."""
    flat: Settings = {}
    for name, value in settings.items():
        if name in _PREFIXES and isinstance(value, Mapping):
            flat |= {f"{name}__{inner}": own for inner, own in value.items()}
        else:
            flat["build" if name == "module" else name] = value
    return flat


class Recipe(NamedTuple):
    """How to make and train one configuration's members."""

    build: Any
    build_settings: Settings
    optimizer: Callable[..., Any]
    criterion: Any
    criterion_settings: Settings
    batch_size: int | None
    max_epochs: int
    patience: int | None


class RecipeMaker:
    """Makes recipes from the estimator's settings and a configuration, which overrides them."""

    def __init__(self, settings: Settings, own_names: Iterable[str], defaults: Settings) -> None:
        """`own_names` are the estimator's parameters. `defaults` stand for those that are None."""
        self._fixed, self._defaults = set(own_names) - set(VARIED), defaults
        self._base = _flattened(settings)

    def _receivers(self, settings: Settings) -> Settings:
        receivers = {
            role: self._defaults.get(role) if settings[role] is None else settings[role]
            for role in _RECEIVERS
        }
        for role, receiver in receivers.items():
            if not callable(receiver):
                raise TypeError(f"{role} must be a class or a function, not {receiver!r}")
        return receivers

    def _address(self, name: str, receivers: Settings, options: Settings) -> tuple[str, str]:
        """Who takes the setting, and under which name."""
        prefix, _, rest = name.partition("__")
        if rest and prefix in _PREFIXES:
            role = _PREFIXES[prefix]
            takers, key = [role] if {rest, "**"} & options[role].keys() else [], rest
        else:
            takers, key = [role for role in _RECEIVERS if name in options[role]], name
            takers = takers or [role for role in _RECEIVERS if "**" in options[role]][:1]
        if len(takers) > 1:
            choices = " or ".join(
                f"{role}__{name}".replace("build", "module", 1) for role in takers
            )
            raise ValueError(f"{' and '.join(takers)} both take {name!r}; write {choices}")
        if not takers:
            known = {*VARIED, *self._fixed, *(own for role in options for own in options[role])}
            hint = "".join(
                f"; did you mean {n!r}?" for n in difflib.get_close_matches(key, known, 1, 0.7)
            )
            asked = ", ".join(f"{role} ({_name(receivers[role])})" for role in _RECEIVERS)
            raise ValueError(f"nothing takes the setting {name!r}, of {asked}{hint}")
        return takers[0], key

    def recipe(self, configuration: Settings) -> Recipe:
        if fixed := sorted(self._fixed & configuration.keys()):
            raise ValueError(f"param_grid cannot vary {fixed[0]!r}; give it to the estimator")
        layers = self._base, _flattened(configuration)
        settings = layers[0] | layers[1]
        receivers = self._receivers(settings)
        options = {role: _options(role, receivers[role]) for role in _RECEIVERS}
        given: dict[str, Settings] = {role: {} for role in _RECEIVERS}
        for layer in layers:
            seen: dict[tuple[str, str], str] = {}
            for name, value in layer.items():
                if name == "lr" and value is not None:
                    role, key = self._address("optimizer__lr", receivers, options)
                elif name in VARIED:
                    continue
                else:
                    role, key = self._address(name, receivers, options)
                if (other := seen.setdefault((role, key), name)) != name:
                    raise ValueError(f"{other!r} and {name!r} are one setting; give only one")
                given[role][key] = value.item() if isinstance(value, np.generic) else value
        for name in options["build"].keys() & VARIED[3:]:  # as a LightningModule names lr
            if settings[name] is not None:
                given["build"].setdefault(name, settings[name])
        size, patience = settings["batch_size"], settings["patience"]
        return Recipe(
            receivers["build"],
            given["build"],
            functools.partial(receivers["optimizer"], **given["optimizer"]),
            receivers["criterion"],
            given["criterion"],
            None if size is None else size if size == -1 else whole_number(size, "batch_size", 1),
            whole_number(settings["max_epochs"], "max_epochs", 1),
            None if patience is None else whole_number(patience, "patience", 1),
        )

    def _is_never_a_list(self, name: str) -> bool:
        receivers, key = self._receivers(self._base), name.rpartition("__")[2]
        found = (_options(role, receivers[role]).get(key) for role in _RECEIVERS)
        return key in VARIED or any(
            own and isinstance(own.default, numbers.Number | str) for own in found
        )

    def configurations(self, param_grid: Any) -> list[Settings]:
        """A list holds grids if all its values are lists, and else single configurations."""
        if isinstance(param_grid, Mapping) and any(
            isinstance(v, Range) for v in param_grid.values()
        ):
            raise TypeError("param_grid takes lists; for ranges, pass covey.sample(n, param_grid)")
        if param_grid is None or isinstance(param_grid, Mapping):
            return list(ParameterGrid(param_grid or {}))
        listed = list(param_grid) if isinstance(param_grid, Iterable) else []
        if not (listed and all(isinstance(own, Mapping) for own in listed)):
            raise TypeError(f"param_grid must be a dict or a list of dicts, not {param_grid!r}")
        values = [value for own in listed for value in own.values()]
        if not (isinstance(param_grid, Sequence) and all(map(_is_list, values))):
            return [dict(own) for own in listed]
        if (
            len(listed) > 1
            and all(own and own.keys() == listed[0].keys() for own in listed)
            and not any(_is_list(item) for value in values for item in value)
            and not any(map(self._is_never_a_list, listed[0]))
        ):
            name, value = next(iter(listed[0].items()))
            raise ValueError(
                f"param_grid is ambiguous: {value!r} may be one value of {name!r}, or several. "
                f"For one, pass a dict, as in {{{name!r}: [{value!r}, ...]}}; for several, pass "
                "ParameterGrid(param_grid)"
            )
        return list(ParameterGrid(listed))


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)


def sizes_for(recipe: Recipe, inputs: int, outputs: int) -> Settings:
    """The arguments by which `build` takes the two numbers: known names, or else its first two."""
    parameters = _parameters(recipe.build)
    free = [name for name in parameters if name not in recipe.build_settings and name != "**"]
    required = [name for name in free if parameters[name].default is inspect.Parameter.empty]
    kinds = {_INPUTS: inputs, _OUTPUTS: outputs}
    sizes = {name: kinds[kind] for kind in kinds for name in free if kind.fullmatch(name)}
    first = list(parameters)[:2]
    if len(first) == 2 and all(name in sizes or name in required for name in first):
        left = [kinds[kind] for kind in kinds if not any(map(kind.fullmatch, parameters))]
        sizes |= zip((name for name in first if name not in sizes), left, strict=False)
    if missing := [name for name in required if name not in sizes]:
        raise ValueError(
            f"build needs {missing[0]!r}, which no setting gives; if that is a number of inputs "
            "or outputs, name it n_inputs or n_outputs"
        )
    return sizes
