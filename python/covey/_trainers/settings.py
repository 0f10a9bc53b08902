"""Passes PBT's new values on to the copies of them that a trainer and its model keep."""

import inspect
import re
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from covey._base import nested
from covey._base.bytecode import names_in, own_classes, strings_in
from covey._jobs.job import Job
from covey._search.hyperparameters import find_option
from covey._search.policies import space_of
from covey._search.states import Parts

# What settings call an optimizer's options, which all come with a donor's optimizer.
_OPTION_NAMES = {
    "lr": ("lr", "learning_rate"),
    "weight_decay": ("weight_decay",),
    "betas.0": ("adam_beta1",),
    "betas.1": ("adam_beta2",),
    "eps": ("adam_epsilon",),
}
_TRAINERS = re.compile(r"(pytorch_)?lightning\b|transformers\.trainer|covey\b")
_RUN_IN_TRAINING = re.compile(
    r"forward|__call__|backward|compute_loss|configure_gradient_clipping|\w+_step"
    r"|on_(before|after|step|epoch|train_batch|train_epoch|validation)\w*"
)


def _methods(kind: type) -> Iterator[tuple[str, types.CodeType]]:
    for base in own_classes(kind):
        for name, method in () if _TRAINERS.match(base.__module__) else vars(base).items():
            function = method.fget if isinstance(method, property) else method
            if isinstance(function, types.FunctionType):
                yield name, getattr(inspect.unwrap(function), "__code__", function.__code__)


def names_in_training(objects: Iterable[Any], more: Collection[str]) -> set[str]:
    """The names that these objects' code mentions as it trains, going on from those in `more`."""
    methods = [each for kind in set(map(type, objects)) for each in _methods(kind)]
    names = {*more, *(name for name, _ in methods if _RUN_IN_TRAINING.fullmatch(name))}
    while reached := [code for name, code in methods if name in names]:
        methods = [(name, code) for name, code in methods if name not in names]
        names.update(*map(names_in, reached), *map(strings_in, reached))
    return names - {"__init__"}


class _Place(NamedTuple):
    attributes: dict[str, Any]
    path: str
    value: Any

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


def _places_in(holders: Iterable[Any]) -> list[_Place]:
    places = []
    for attributes in (holder.__dict__ for holder in holders):
        shown = {k: v for k, v in attributes.items() if k[0] != "_" or k == "_hparams"}
        places += [_Place(attributes, *leaf) for leaf in nested.leaves(shown)]
    return places


def _is_same(held: Any, value: Any) -> bool:
    is_plain = isinstance(value, int | float | str) and type(held) is type(value)
    return value is not None and (held is value or (is_plain and held == value))


class Settings:
    """A copy is the very float of the job's item, wherever it is. In one of the `records`, such as
    the TrainingArguments, it may also be an equal value of the same name."""

    def __init__(
        self,
        job: Job,
        parts: Parts,
        records: Iterable[Any],
        others: Iterable[Any],
        names_in_use: Collection[str],
    ) -> None:
        self._job, self._space, self._in_use = job, space_of(job._policy), names_in_use
        keys = {*self._space, *_OPTION_NAMES}
        self._options = {
            key: option
            for key in keys
            if (option := find_option(key, parts, nested.read(job.config, key)))
        }
        named, unnamed = _places_in(records), _places_in(others)
        self._places: Mapping[str, list[_Place]] = {
            key: self._find(key, named, unnamed)
            # Where both name one place, a key of the space has the last word.
            for key in (*self._options.keys() - self._space.keys(), *self._space)
        }

    def _find(self, key: str, named: list[_Place], unnamed: list[_Place]) -> list[_Place]:
        value, given = self._value(key), nested.read(self._job.config, key)
        last = key.rpartition(".")[2]
        names = _OPTION_NAMES.get(key) or _OPTION_NAMES.get(last) or (last,)
        found = [place for place in named if place.name in names and _is_same(place.value, value)]
        if isinstance(given, float):
            found += [place for place in (*named, *unnamed) if place.value is given]
        # PBT writes to the item itself, and sees who reads that.
        item = {id(holder) for holder, _ in nested.path_to(self._job.config, key)}
        return [
            place
            for place in found
            if item.isdisjoint(id(each) for each, _ in nested.path_to(place.attributes, place.path))
        ]

    def _value(self, key: str) -> Any:
        """A setting holds an option as it was before any schedule."""
        option = self._options.get(key)
        return option.unscheduled() if option else nested.read(self._job.config, key)

    def update(self) -> None:
        job = self._job
        with job._member.with_config(job.config):
            for key, places in self._places.items():
                for place in places:
                    nested.update(place.attributes, {place.path: self._value(key)})
        # PBT fails a job that reads no new value. This read stands for the one that the code makes.
        for key in self._space:
            if any(place.name in self._in_use for place in self._places[key]):
                nested.read(job.config, key)
