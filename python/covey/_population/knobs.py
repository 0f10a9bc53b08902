"""Finds what each key of PBT's space stands for in a member, to read and to set it."""

import types
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from covey._code import is_library, names_in, own_classes
from covey._population.lineage import Values
from covey._population.options import Option, is_number, plain
from covey._population.states import Parts, is_optimizer
from covey._space import Range


def _step_into(holder: Any, name: str) -> Any:
    if isinstance(holder, Mapping):
        return holder[name]
    return holder[int(name)] if isinstance(holder, list | tuple) else getattr(holder, name)


class Attribute:
    def __init__(self, root: Any, path: str) -> None:
        self._root = root
        *self._way, self._name = path.split(".")

    def holder(self) -> Any:
        holder = self._root
        for name in self._way:
            holder = _step_into(holder, name)
        return holder

    def read(self) -> Any:
        return plain(_step_into(self.holder(), self._name))

    def write(self, value: Any) -> None:
        holder = self.holder()
        if isinstance(current := _step_into(holder, self._name), Tensor):
            with torch.no_grad():
                current.fill_(value)
        elif isinstance(holder, MutableMapping):
            holder[self._name] = value
        elif isinstance(holder, list):
            holder[int(self._name)] = value
        else:
            setattr(holder, self._name, value)

    def obstacle(self, bounds: Range) -> str | None:
        try:
            holder, value = self.holder(), self.read()
        except (AttributeError, LookupError, ValueError) as error:
            return f"there is no such attribute: {error}"
        if isinstance(value, Tensor):
            return f"it is a tensor of shape {list(value.shape)}, and not one value"
        if isinstance(holder, tuple):
            return "it is in a tuple, which cannot be changed"
        if isinstance(value, nn.Module):
            return "it is a module, which all members would come to share"
        if isinstance(holder, nn.Module) and bounds._gives_sizes() and self._is_size(holder, value):
            return "it would change a shape, and a member must fit the weights that it copies"
        return None

    def _is_size(self, module: nn.Module, value: Any) -> bool:
        if type(value) not in (int, tuple):
            return False
        kind: type = type(module)
        is_a_layer = is_library(kind.__module__) and kind.__module__ != nn.Sequential.__module__
        sizes = {size for tensor in module.parameters() for size in tensor.shape}
        return (is_a_layer and kind is not nn.Module) or (
            value in sizes and self._name not in _names_in_use(kind)
        )


def _names_in_use(kind: type) -> set[str]:
    """Those that its own code mentions after it is built."""
    return {
        name
        for base in own_classes(kind)
        for title, method in vars(base).items()
        if isinstance(method, types.FunctionType) and title != "__init__"
        for name in names_in(method.__code__).attributes
    }


def find_option(key: str, parts: Parts, given: Any = None) -> Option | None:
    first, _, rest = key.partition(".")
    is_path = is_optimizer(parts.get(first)) and bool(rest)
    name, candidates = (rest, [parts[first]]) if is_path else (key, parts.values())
    optimizers = [part for part in candidates if is_optimizer(part) and Option.is_in(name, part)]
    schedulers = [
        part
        for title, part in parts.items()
        if not is_optimizer(part) and (title == "scheduler" or hasattr(part, "optimizer"))
    ]
    return Option(name, optimizers, schedulers, given) if optimizers else None


class Knobs:
    """`config` is a job's, and holds the keys that name nothing in its parts."""

    def __init__(
        self, space: Mapping[str, Range], parts: Parts, config: Values | None = None
    ) -> None:
        self._space, self._config = space, config
        self._knobs = {key: self._find(key, parts) for key in space}
        for key, value in self.read().items():
            if not space[key]._values and not is_number(value):
                raise ValueError(f"PBT cannot vary {key!r}: its value is {value!r}, not a number")

    def _find(self, key: str, parts: Parts) -> Option | Attribute | None:
        first, _, path = key.partition(".")
        knob: Option | Attribute | None = find_option(key, parts, (self._config or {}).get(key))
        if isinstance(knob, Option):
            obstacle = knob.obstacle()
        elif first in parts and path:
            knob = Attribute(parts[first], path)
            obstacle = knob.obstacle(self._space[key])
        else:
            obstacle = None if key in (self._config or ()) else self._what_there_is(parts)
        if obstacle:
            raise ValueError(f"PBT cannot vary {key!r}: {obstacle}")
        return knob

    def _what_there_is(self, parts: Parts) -> str:
        options = {
            name: None
            for part in filter(is_optimizer, parts.values())
            for name, value in getattr(part, "defaults", {}).items()
            if is_number(plain(value)) or isinstance(value, tuple)
        }
        kinds = [
            f"an optimizer's option ({', '.join(options) or 'there is no optimizer'})",
            f"the path of an attribute ({', '.join(f'{name}.…' for name in parts) or 'no state'})",
        ]
        if self._config is not None:
            kinds.append(f"a key of the job's item ({', '.join(map(str, self._config))})")
        return f"it is not {', nor '.join(kinds)}"

    def attributes(self) -> dict[str, Attribute]:
        return {key: k for key, k in self._knobs.items() if isinstance(k, Attribute)}

    def read(self) -> Values:
        config = self._config or {}
        return {key: k.read() if k else plain(config[key]) for key, k in self._knobs.items()}

    def write(self, values: Values) -> None:
        for key, knob in self._knobs.items():
            if knob:
                knob.write(values[key])
        if self._config is not None:
            self._config.update(values)

    def explore(self, donors: Values, seed: int, index: int) -> Values:
        """Sets values near the donor's, whose state the member must have taken."""
        values = {}
        for key, knob in self._knobs.items():
            share = knob.share_of_peak() if isinstance(knob, Option) else 1
            values[key] = self._space[key]._explore(donors[key], share, seed, key, index)
        self.write(values)
        return values
