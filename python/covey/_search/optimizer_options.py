"""An optimizer's option as one value, over all its groups and through its schedulers."""

import numbers
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from covey._base.bytecode import is_library
from covey._base.torch_internals import is_composite, nested_schedulers, set_last_rates

# Where schedulers keep the values that they compute an option from: in each group, and in lists of
# their own.
_RATES = ("initial_lr", "max_lr", "min_lr", "swa_lr"), ("base_lrs", "max_lrs", "base_values")
_MOMENTA = ("base_momentum", "max_momentum"), ("base_momentums", "max_momentums")
_SOURCES = {("lr", None): _RATES, ("momentum", None): _MOMENTA, ("betas", 0): _MOMENTA}
# A schedule's floor and warm-up, as PyTorch and timm name them.
_ALSO_SCALED = {"eta_min", "lr_min", "warmup_lr_init", "warmup_steps"}

Slot = tuple[Any, Any]  # a dict or a list, and a key
# An option in one group: the optimizer's id, the group's number, and the option's name.
Place = tuple[int, int, str]


def plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def is_number(value: Any) -> bool:
    is_float = type(value) is float  # which is quicker to ask than an abstract class
    return is_float or (isinstance(value, numbers.Real) and not isinstance(value, bool))


def _scaled(rates: Any, factor: float, groups: Sequence[int]) -> Any:
    """A rate that all groups share goes with the first."""
    if isinstance(rates, list):
        return [rate * factor if number in groups else rate for number, rate in enumerate(rates)]
    return rates * factor if isinstance(rates, float) and 0 in groups else rates


class Option:
    """The option's value is that of one group, the anchor. Other groups keep their ratios to it."""

    def __init__(
        self,
        name: str,
        optimizers: Sequence[Any],
        schedulers: Sequence[Any],
        given: Any,
        left_out: Collection[Place] = (),
    ) -> None:
        """`name` may end in a position, as in "betas.0". `given` is its value in a job's item."""
        self._full_name, self._given, self._left_out = name, given, left_out
        self._outer_schedulers = schedulers
        self._name, _, position = name.partition(".")
        self._position = int(position) if position else None
        self.optimizers = optimizers
        self._schedulers = [inner for outer in schedulers for inner in nested_schedulers(outer)]
        self._in_groups, self._in_lists = _SOURCES.get((self._name, self._position), ((), ()))
        # While the option is zero, each group holds its ratio, so that the ratio is saved with it.
        self._ratio_key = f"covey_ratio_of_{name}"
        self._given_group = None
        if given is not None and is_number(given) and given:
            holds_given = [given in values for values in self._values(self._slots())]
            self._given_group = holds_given.index(True) if any(holds_given) else None

    def _numbers(self, optimizer: Any) -> Sequence[int]:
        """Those of the optimizer's groups that the option covers."""
        every = range(len(optimizer.param_groups))
        if not self._left_out:
            return every
        return [n for n in every if (id(optimizer), n, self._full_name) not in self._left_out]

    def places(self) -> list[Place]:
        return [(id(o), n, self._full_name) for o in self.optimizers for n in self._numbers(o)]

    def without(self, places: Collection[Place]) -> "Option | None":
        """The option in its other groups, if it has any."""
        kept = [place for place in self.places() if place not in places]
        if len(kept) == len(self.places()):
            return self
        if not kept:
            return None
        optimizers = [each for each in self.optimizers if any(p[0] == id(each) for p in kept)]
        left_out = {*self._left_out, *places}
        return Option(self._full_name, optimizers, self._outer_schedulers, self._given, left_out)

    def _weights(self, slots: list[list[Slot]], values: list[list[Any]]) -> list[float]:
        """Numbers in the proportions of the groups' values."""
        peaks = [peak if is_number(peak) else 1 for peak in map(max, values)]
        return peaks if any(peaks) else [own[0][0].get(self._ratio_key, 1) for own in slots]

    def _anchor(self, slots: list[list[Slot]], values: list[list[Any]]) -> int:
        if self._given_group is not None or len(slots) == 1:
            return self._given_group or 0
        return next(number for number, weight in enumerate(self._weights(slots, values)) if weight)

    @staticmethod
    def is_in(name: str, optimizer: Any) -> bool:
        option, dot, position = name.partition(".")
        value = optimizer.param_groups[0].get(option)
        if option not in getattr(optimizer, "defaults", optimizer.param_groups[0]):
            return False
        return not dot or (
            isinstance(value, tuple | list) and position in map(str, range(len(value)))
        )

    def _own_schedulers(self, optimizer: Any) -> list[Any]:
        return [s for s in self._schedulers if getattr(s, "optimizer", optimizer) is optimizer]

    def _slots(self) -> list[list[Slot]]:
        """For each group: the option, and then all that its schedule is made from."""
        slots = []
        for optimizer in self.optimizers:
            lists = self._lists(optimizer) if self._schedulers else ()
            for number in self._numbers(optimizer):
                group = optimizer.param_groups[number]
                own: list[Slot] = [(group, self._name)]
                if not group.keys().isdisjoint(self._in_groups):
                    own += [(group, name) for name in self._in_groups if name in group]
                if lists:
                    own += [(held, number) for held in lists if number < len(held)]
                slots.append(own)
        return slots

    def _lists(self, optimizer: Any) -> list[list[Any]]:
        held = [vars(s).get(n) for s in self._own_schedulers(optimizer) for n in self._in_lists]
        return [own for own in held if isinstance(own, list)]

    def _values(self, slots: list[list[Slot]]) -> list[list[Any]]:
        return [list(map(self._get, own)) for own in slots]

    def _anchors_values(self) -> list[Any]:
        values = self._values(slots := self._slots())
        return values[self._anchor(slots, values)]

    def _get(self, slot: Slot) -> Any:
        holder, key = slot
        is_inside = key == self._name and self._position is not None
        return plain(holder[key][self._position] if is_inside else holder[key])

    def _set(self, slot: Slot, value: Any) -> None:
        holder, key = slot
        if key == self._name and self._position is not None:
            whole = list(holder[key])
            self._set((whole, self._position), value)
            holder[key] = tuple(whole)
        elif isinstance(holder[key], Tensor):
            holder[key] = holder[key].new_full(holder[key].shape, value)
        else:
            holder[key] = value

    def _lone_group(self) -> dict[str, Any] | None:
        """The group, if the option is just one float in one group, as it most often is."""
        groups = self.optimizers[0].param_groups
        if self._schedulers or len(groups) > 1 or len(self.optimizers) > 1:
            return None
        group: dict[str, Any] = groups[0]
        is_lone = type(group[self._name]) is float and group.keys().isdisjoint(self._in_groups)
        return group if is_lone else None

    def read(self) -> Any:
        if group := self._lone_group():
            return group[self._name]
        return self._anchors_values()[0]

    def _unscheduled(self) -> list[Any]:
        return [self._get(s[len(s) > 1 and s[1][1] == "initial_lr"]) for s in self._slots()]

    def unscheduled(self) -> Any:
        """The value that the optimizer was given, before any schedule."""
        slots = self._slots()
        return self._unscheduled()[self._anchor(slots, self._values(slots))]

    def is_made_from(self, value: float) -> bool:
        """Whether every group was given this very object, apart from groups that have zero."""
        given = self._unscheduled()
        return any(v is value for v in given) and all(v is value or v == 0 for v in given)

    def places_made_from(self, values: Sequence[float]) -> list[Place]:
        """The groups that were given one of these very objects."""
        given = zip(self.places(), self._unscheduled(), strict=True)
        return [place for place, own in given if any(own is value for value in values)]

    def has_scheduler(self) -> bool:
        return bool(self._in_groups) and any(map(self._own_schedulers, self.optimizers))

    def share_of_peak(self) -> float:
        """The present value as a fraction of the schedule's highest."""
        values = () if self._lone_group() else self._anchors_values()
        return float(values[0] / max(values)) if len(values) > 1 and max(values) > 0 else 1

    def write(self, value: Any) -> None:
        if type(value) is float and (group := self._lone_group()):
            group[self._name] = value
            return
        values = self._values(slots := self._slots())
        anchor = self._anchor(slots, values)
        current = values[anchor][0]
        if not (is_number(value) and is_number(current)):
            for own in slots:
                self._set(own[0], value)
        elif value != current:
            self._scale(slots, values, anchor, value)
            if self._schedulers and self._name == "lr":
                self._scale_schedulers(value, current)

    def _scale(
        self, slots: list[list[Slot]], values: list[list[Any]], anchor: int, value: float
    ) -> None:
        current, weights = values[anchor][0], self._weights(slots, values)
        for own, olds, weight in zip(slots, values, weights, strict=True):
            group, ratio = own[0][0], weight / (weights[anchor] or 1)
            group.pop(self._ratio_key, None)
            if value == 0 and ratio != 1:
                group[self._ratio_key] = ratio
            for slot, old in zip(own, olds, strict=True):
                scaled = old / current * value if current else ratio * value
                is_whole = type(value) is int and type(old) is int
                self._set(slot, value if scaled == value else round(scaled) if is_whole else scaled)

    def _scale_schedulers(self, value: float, current: float) -> None:
        for optimizer in self.optimizers:
            for scheduler in self._own_schedulers(optimizer):
                set_last_rates(scheduler, [group["lr"] for group in optimizer.param_groups])
                for name in _ALSO_SCALED & vars(scheduler).keys() if current else ():
                    rates, groups = vars(scheduler)[name], self._numbers(optimizer)
                    vars(scheduler)[name] = _scaled(rates, value / current, groups)

    def obstacle(self) -> str | None:
        """Why a scheduler would undo a change, or None if none would."""
        for optimizer in self.optimizers if self._name == "lr" else ():
            own = self._own_schedulers(optimizer)
            if "initial_lr" in optimizer.param_groups[0] and not own:
                return "its optimizer has a scheduler, which must be given too"
            for scheduler in own:
                if (
                    hasattr(scheduler, "base_values")
                    and "base_values" not in scheduler.state_dict()
                ):
                    return f"the state_dict of {type(scheduler).__name__} leaves out its rates"
                if not is_library(type(scheduler).__module__) and not self._follows(scheduler):
                    return (
                        f"the scheduler {type(scheduler).__name__} makes its rates from neither "
                        "its base_lrs nor the optimizer's lr, and so would undo each change"
                    )
        return None

    def _follows(self, scheduler: Any) -> bool:
        if is_composite(scheduler) or hasattr(scheduler, "min_lrs"):
            return True  # as SequentialLR and ReduceLROnPlateau do
        current = self.read()
        try:
            with warnings.catch_warnings():
                # PyTorch warns when get_lr is called outside a step.
                warnings.simplefilter("ignore")
                before = list(map(float, scheduler.get_lr()))
                self.write(current * 2)
                try:
                    return not any(before) or before != list(map(float, scheduler.get_lr()))
                finally:
                    self.write(current)
        except (AttributeError, NotImplementedError, TypeError):
            return any(isinstance(vars(scheduler).get(name), list) for name in self._in_lists)
