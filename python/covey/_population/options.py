"""An optimizer's option as one value, over all its groups and through its schedulers."""

import numbers
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from covey._code import is_library
from covey._optimizers import nested_schedulers

# Where schedulers keep what they make an option from: in each group, and in a list of their own.
_RATES = ("initial_lr", "max_lr", "min_lr", "swa_lr"), ("base_lrs", "max_lrs", "base_values")
_MOMENTA = ("base_momentum", "max_momentum"), ("base_momentums", "max_momentums")
_SOURCES = {("lr", None): _RATES, ("momentum", None): _MOMENTA, ("betas", 0): _MOMENTA}

Slot = tuple[Any, Any]  # a dict or a list, and a key


def plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


class Option:
    """Its value is that of one group, the anchor. The other groups keep their ratios to it."""

    def __init__(
        self, name: str, optimizers: Sequence[Any], schedulers: Sequence[Any], given: Any
    ) -> None:
        """`name` may end in a position, as in "betas.0". `given` is its value in a job's item."""
        self._name, _, position = name.partition(".")
        self._position = int(position) if position else None
        self._optimizers = optimizers
        self._schedulers = [inner for outer in schedulers for inner in nested_schedulers(outer)]
        self._in_groups, self._in_lists = _SOURCES.get((self._name, self._position), ((), ()))
        # Kept in the groups while the option is zero, so that it goes wherever their state does.
        self._ratio_key = f"covey_ratio_of_{name}"
        holds_given = [
            given in map(self._get, slots) for slots in self._slots() if is_number(given)
        ]
        self._given_group = holds_given.index(True) if any(holds_given) and given else None

    def _weights(self) -> list[float]:
        """The groups' values, in proportion."""
        groups = list(self._slots())
        values = [
            max(map(self._get, slots)) if len(slots) > 1 else self._get(slots[0])
            for slots in groups
        ]
        values = [value if is_number(value) else 1 for value in values]
        return values if any(values) else [slots[0][0].get(self._ratio_key, 1) for slots in groups]

    @property
    def _anchor(self) -> int:
        if self._given_group is not None:
            return self._given_group
        return next(number for number, weight in enumerate(self._weights()) if weight)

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

    def _slots(self) -> Iterator[list[Slot]]:
        """For each group: the option, and then all that its schedule is made from."""
        for optimizer in self._optimizers:
            held = [vars(s).get(n) for s in self._own_schedulers(optimizer) for n in self._in_lists]
            for number, group in enumerate(optimizer.param_groups):
                yield [
                    (group, self._name),
                    *((group, name) for name in self._in_groups if name in group),
                    *((own, number) for own in held if isinstance(own, list) and number < len(own)),
                ]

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

    def read(self) -> Any:
        return self._get(list(self._slots())[self._anchor][0])

    def unscheduled(self) -> Any:
        """As the optimizer was given it."""
        slots = list(self._slots())[self._anchor]
        return self._get(slots[len(slots) > 1 and slots[1][1] == "initial_lr"])

    def share_of_peak(self) -> float:
        """How far below its highest value a schedule has it now."""
        values = [self._get(slot) for slot in list(self._slots())[self._anchor]]
        return float(values[0] / max(values)) if len(values) > 1 and max(values) > 0 else 1

    def write(self, value: Any) -> None:
        current = self.read()
        if not (is_number(value) and is_number(current)):
            for slots in self._slots():
                self._set(slots[0], value)
        elif value != current:
            self._scale(value, current)

    def _scale(self, value: float, current: float) -> None:
        weights = self._weights()
        ratios = [weight / (weights[self._anchor] or 1) for weight in weights]
        changes = [
            (slot, self._get(slot) / current * value if current else ratio * value)
            for slots, ratio in zip(self._slots(), ratios, strict=True)
            for slot in slots
        ]
        for slots, ratio in zip(self._slots(), ratios, strict=True):
            slots[0][0].pop(self._ratio_key, None)
            if value == 0 and ratio != 1:
                slots[0][0][self._ratio_key] = ratio
        for slot, scaled in changes:
            is_whole = type(value) is int and type(self._get(slot)) is int
            self._set(slot, value if scaled == value else round(scaled) if is_whole else scaled)
        for optimizer in self._optimizers if self._name == "lr" else ():
            for scheduler in self._own_schedulers(optimizer):
                scheduler._last_lr = [group["lr"] for group in optimizer.param_groups]
                if current and is_number(vars(scheduler).get("eta_min")):
                    scheduler.eta_min *= value / current

    def obstacle(self) -> str | None:
        """Why a scheduler would undo a change."""
        for optimizer in self._optimizers if self._name == "lr" else ():
            own = self._own_schedulers(optimizer)
            if "initial_lr" in optimizer.param_groups[0] and not own:
                return "its optimizer has a scheduler, which must be given too"
            for scheduler in own:
                if not is_library(type(scheduler).__module__) and not self._follows(scheduler):
                    return (
                        f"the scheduler {type(scheduler).__name__} makes its rates from neither "
                        "its base_lrs nor the optimizer's lr, and so would undo each change"
                    )
        return None

    def _follows(self, scheduler: Any) -> bool:
        if hasattr(scheduler, "_schedulers") or hasattr(scheduler, "min_lrs"):
            return True  # as SequentialLR and ReduceLROnPlateau do
        current = self.read()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that get_lr is called outside a step
                before = list(map(float, scheduler.get_lr()))
                self.write(current * 2)
                try:
                    return not any(before) or before != list(map(float, scheduler.get_lr()))
                finally:
                    self.write(current)
        except (AttributeError, NotImplementedError, TypeError):
            return any(isinstance(vars(scheduler).get(name), list) for name in self._in_lists)
