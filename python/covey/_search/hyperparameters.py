"""Finds what each key of PBT's space stands for in a member, to read and to set it."""

import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey._base import nested
from covey._base.bytecode import computes_from, is_library, names_in, own_classes
from covey._base.heap import instances_of
from covey._search import lineage
from covey._search.lineage import Values
from covey._search.optimizer_options import Option, Place, is_number, plain
from covey._search.space import Range
from covey._search.states import Parts, is_optimizer, split_path

_DRAWS, _DRAWS_APART = 200, 2**48
_KEYS_LISTED = 40


def _step_into(holder: Any, name: str) -> Any:
    if isinstance(holder, Mapping):
        return holder[name]
    return holder[int(name)] if nested.is_sequence(holder) else getattr(holder, name)


class Attribute:
    def __init__(self, root: Any, path: str) -> None:
        self._root = root
        *self._parents, self._name = path.split(".")

    def holder(self) -> Any:
        return functools.reduce(_step_into, self._parents, self._root)

    def read(self) -> Any:
        return plain(_step_into(self.holder(), self._name))

    def write(self, value: Any) -> None:
        holder = self.holder()
        if isinstance(current := _step_into(holder, self._name), Tensor):
            with torch.no_grad():
                current.fill_(value)
        else:
            nested.put(holder, int(self._name) if nested.is_sequence(holder) else self._name, value)

    def is_in_use(self) -> bool:
        """False if a module of the user's only keeps it, as a note of how it was built."""
        holder = self.holder()
        is_users = isinstance(holder, nn.Module) and not _is_layer(holder)
        return not is_users or self._name in _names_in_use(type(holder))

    def has_derived_values(self) -> bool:
        """True if its holder's `__init__` computed more from it, such as `1 - smoothing`."""
        kind: Any = type(self.holder())
        makers = (vars(base).get("__init__") for base in own_classes(kind))
        codes = (getattr(inspect.unwrap(maker), "__code__", None) for maker in makers if maker)
        return any(code and computes_from(code, self._name) for code in codes)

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
        sizes = {size for tensor in module.parameters() for size in tensor.shape}
        return _is_layer(module) or (
            value in sizes and self._name not in _names_in_use(type(module))
        )


def _is_layer(module: nn.Module) -> bool:
    home = type(module).__module__
    return is_library(home) and home not in (nn.Sequential.__module__, nn.Module.__module__)


def _names_in_use(kind: type) -> set[str]:
    """The names that the class's own methods mention, apart from `__init__`."""
    return {
        name
        for base in own_classes(kind)
        for title, method in vars(base).items()
        if isinstance(method, types.FunctionType) and title != "__init__"
        for name in names_in(method.__code__)
    }


def find_option(key: str, parts: Parts, given: Any = None) -> Option | None:
    first, rest = split_path(key, parts)
    is_path = is_optimizer(parts.get(first)) and bool(rest)
    name, candidates = (rest, [parts[first]]) if is_path else (key, parts.values())
    optimizers = [part for part in candidates if is_optimizer(part) and Option.is_in(name, part)]
    schedulers = [
        part
        for title, part in parts.items()
        if not is_optimizer(part)
        and (str(title).partition(".")[0] == "scheduler" or hasattr(part, "optimizer"))
    ]
    return Option(name, optimizers, schedulers, given) if optimizers else None


def floats_in(config: Any) -> list[float]:
    return [value for _, value in nested.leaves(config) if isinstance(value, float)]


def _holds(optimizer: Any, value: float) -> bool:
    """A quick test, since a config may have hundreds of floats."""
    entries = (held for group in optimizer.param_groups for held in group.values())
    return any(
        each is value for held in entries for each in (held if isinstance(held, tuple) else [held])
    )


def options_holding(value: float, parts: Parts, floats: Sequence[float]) -> Iterator[Option]:
    """The options that were given this very object. Some groups may have been given another of the
    config's `floats`, as a backbone's rate is. One that the job computed could depend on it."""
    others = [each for each in floats if each is not value]
    for title, optimizer in parts.items():
        if not (is_optimizer(optimizer) and _holds(optimizer, value)):
            continue
        for name, held in getattr(optimizer, "defaults", {}).items():
            for place in [f".{i}" for i in range(len(held))] if isinstance(held, tuple) else [""]:
                option = find_option(f"{title}.{name}{place}", parts, value)
                option = option and option.without(option.places_made_from(others))
                if not (option and option.is_made_from(value)):
                    continue
                own = option.without({*option.places()} - {*option.places_made_from([value])})
                if own and not own.obstacle():
                    yield own


def _attributes_holding(value: float, modules: Iterable[nn.Module]) -> Iterator[Attribute]:
    """The modules' attributes that hold this very object, and that a forward pass reads."""
    for module in modules:
        for name in [name for name, held in vars(module).items() if held is value]:
            code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
            if _is_layer(module) or (code and name in names_in(code)):
                yield Attribute(module, name)


def _modules_in_training(parts: Parts) -> Iterable[nn.Module]:
    """A job's loss has no state, and so is seldom among its parts. Only PyTorch's own are taken,
    since another may also hold what it computed from the value, such as `1 - smoothing`."""
    models = (part for part in parts.values() if isinstance(part, nn.Module))
    losses = (each for each in instances_of(nn.Module) if type(each).__name__.endswith("Loss"))
    modules = itertools.chain(*(model.modules() for model in models), filter(_is_layer, losses))
    return {id(module): module for module in modules}.values()


def _overlap(key: str, other: str) -> ValueError:
    return ValueError(f"PBT cannot vary {key!r}: {other!r} names the same option")


class Batching(dict[str, Any]):
    """The config of a fleet's member."""


class Hyperparameters:
    """The hyperparameters of one member, by their keys in PBT's space.

    `config` holds the keys that name nothing in the parts: it is a job's item, or a
    `Batching`. `earlier` has the hyperparameters of the parts that the job gave
    before. `known` keeps what each key names, for as long as the parts stay the same.
    """

    def __init__(
        self,
        space: Mapping[str, Range],
        parts: Parts,
        config: Any = None,
        earlier: "Hyperparameters | None" = None,
        known: dict[str, Option | Attribute | None] | None = None,
    ) -> None:
        self._space, self._config = space, config
        self._targets: dict[str, Option | Attribute | None] = {}
        self._options: dict[str, Option] = {}
        self.attributes: dict[str, Attribute] = {}
        for key in space:
            self._add(key, (known and known.get(key)) or self._find(key, parts), parts)
        if known is not None:
            known.update(self._targets)
        for key, value in self.read().items():
            if not space[key]._values and not is_number(value):
                raise ValueError(f"PBT cannot vary {key!r}: its value is {value!r}, not a number")
        self._passed_to = {
            key: self._find_holders(key, parts, earlier)
            for key, target in self._targets.items()
            if not target or (key in self.attributes and self._is_nested(key))
        }
        if len(space) > 1:
            self._part_options()

    def _part_options(self) -> None:
        """Gives each group to the key that names it most closely, since two keys would each scale
        what the other has set."""
        taken: dict[Place, str] = {}
        for key, holders in self._passed_to.items():
            for place in (p for each in holders if isinstance(each, Option) for p in each.places()):
                if taken.setdefault(place, key) != key:
                    raise _overlap(key, taken[place])
        for key, option in sorted(self._options.items(), key=lambda each: len(each[1].optimizers)):
            if not (rest := option.without(taken)):
                raise _overlap(key, taken[option.places()[0]])
            self._options[key] = self._targets[key] = rest
            taken |= dict.fromkeys(rest.places(), key)

    def _is_nested(self, key: str) -> bool:
        return self._config is not None and len(nested.path_to(self._config, key)) > 1

    def _given(self, key: str) -> Any:
        return None if self._config is None else nested.read(self._config, key)

    def _find_holders(
        self, key: str, parts: Parts, earlier: "Hyperparameters | None"
    ) -> list[Option | Attribute]:
        """The options and attributes to which the job has passed the item's value. Each float of an
        item is an object of its own, so an equal number from elsewhere is not mistaken for it."""
        value = self._given(key)
        if not isinstance(value, float):
            return []
        known = [  # an optimizer that has loaded a state holds other objects
            holder
            for holder in (earlier._passed_to.get(key, []) if earlier else [])
            if isinstance(holder, Option) and any(holder.optimizers[0] is p for p in parts.values())
        ]
        options = known or options_holding(value, parts, floats_in(self._config))
        attributes = list(_attributes_holding(value, _modules_in_training(parts)))
        # Setting only those would make half of the change, so the job must make all of it.
        return [] if any(a.has_derived_values() for a in attributes) else [*options, *attributes]

    def holders(self, key: str) -> list[Option | Attribute]:
        """The options and attributes that apply the key's value. With none, the job applies it."""
        target = self._targets[key]
        return [target] if target else self._passed_to[key]

    def _find(self, key: str, parts: Parts) -> Option | Attribute | None:
        if option := find_option(key, parts, self._given(key)):
            return option
        first, path = split_path(key, parts)
        attribute = Attribute(parts[first], path) if first in parts and path else None
        # "model.dropout" may be the item's own, and only by chance the path of an attribute too.
        if attribute and self._is_nested(key):
            is_usable = not attribute.obstacle(self._space[key]) and attribute.is_in_use()
            return attribute if is_usable and attribute.read() == self._given(key) else None
        return attribute

    def _add(self, key: str, target: Option | Attribute | None, parts: Parts) -> None:
        self._targets[key] = target
        if isinstance(target, Option):
            self._options[key], obstacle = target, target.obstacle()
        elif target:
            self.attributes[key], obstacle = target, target.obstacle(self._space[key])
        else:
            obstacle = None if nested.path_to(self._config, key) else self._what_there_is(parts)
        if obstacle:
            raise ValueError(f"PBT cannot vary {key!r}: {obstacle}")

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
            keys = [key for key, _ in itertools.islice(nested.leaves(self._config), _KEYS_LISTED)]
            is_job = not isinstance(self._config, Batching)
            kinds.append(f"a key of the job's item ({', '.join(keys)})" if is_job else keys[0])
        return f"it is not {', nor '.join(kinds)}"

    def read(self) -> Values:
        return {key: k.read() if k else plain(self._given(key)) for key, k in self._targets.items()}

    def write(self, values: Values, before: Values) -> None:
        """`before` has the values that belong to the state which the parts hold."""
        for key, holders in self._passed_to.items():
            for holder in holders:
                now, old = holder.read(), before[key]
                is_scheduled = isinstance(holder, Option) and is_number(old) and old not in (0, now)
                holder.write(now * (values[key] / old) if is_scheduled else values[key])
        for key, target in self._targets.items():
            if target:
                target.write(values[key])
        if self._config is not None:
            nested.update(self._config, values)

    def explore(
        self, donors: Values, seed: int, index: int, taken: Sequence[Values] = ()
    ) -> Values:
        """Sets values near the donor's, whose state the member must have taken. Values that are
        `taken`, in encoded form, would duplicate another member, so they are a last resort."""
        shares = {key: option.share_of_peak() for key, option in self._options.items()}
        for draw in range(index, index + _DRAWS * _DRAWS_APART, _DRAWS_APART):
            values = {
                key: self._space[key]._explore(donors[key], shares.get(key, 1), seed, key, draw)
                for key in self._targets
            }
            if not taken or lineage.encode(values, self._space) not in taken:
                break
        self.write(values, donors)
        return values
