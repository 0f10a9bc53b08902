"""PBT, ASHA and EarlyStopping: their arguments. src/population/ has what they decide."""

import json
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

from covey._base import libprivate
from covey._base.checks import whole_number
from covey._search.space import Range, _holds_range

Mode = Literal["min", "max"]

# Each with its smallest allowed value.
_COUNTS = {"every": 1, "grace": 1, "reduction": 2, "patience": 1}


class Policy:
    _kind: ClassVar[libprivate.PolicyKind]
    metric: str
    mode: Mode

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric or "\0" in self.metric:
            raise TypeError(f"metric must be a name, such as 'accuracy', not {self.metric!r}")
        if self.mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", not {self.mode!r}')
        for name in _COUNTS.keys() & vars(self).keys():
            vars(self)[name] = whole_number(vars(self)[name], name, _COUNTS[name])
        libprivate.check(libprivate.lib.covey_policy_check(self._declared()))

    def _numbers(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in (*_COUNTS, "fraction") if name in vars(self)}

    def _declared(self) -> libprivate.PolicySpec:
        within_int64 = {name: min(value, 2**62) for name, value in self._numbers().items()}
        return libprivate.PolicySpec(self._kind, self.mode == "max", **within_int64)

    def _options(self) -> dict[str, Any]:
        """The policy as options of the supervisor."""
        name = self._kind.name.lower().replace("_", "-")
        return {"policy": name, f"{self.mode}imize": self.metric, **self._numbers()}

    def _description(self) -> str:
        """Text that is the same for equal policies, in every process. Saved fleets and runs hold
        it."""
        return json.dumps([type(self).__name__, vars(self)], default=Range._outline, sort_keys=True)


def _ranges_in(space: Any, prefix: str = "") -> Iterator[tuple[str, Range]]:
    """Each with its dotted key."""
    if not isinstance(space, Mapping) or not all(isinstance(name, str) for name in space):
        raise TypeError("PBT's space must map names to ranges, as in {'lr': uniform(0, 1)}")
    for name, bounds in space.items():
        key, is_list = prefix + name, isinstance(bounds, list | tuple)
        if isinstance(bounds, Range) and not bounds._holds_ranges():
            yield key, bounds
        elif isinstance(bounds, Mapping) and bounds:
            yield from _ranges_in(bounds, f"{key}.")
        elif is_list and _holds_range(bounds):
            varied = {str(i): each for i, each in enumerate(bounds) if _holds_range(each)}
            yield from _ranges_in(varied, f"{key}.")
        else:
            raise TypeError(
                f"PBT's space has {bounds!r} for {key!r}, and needs one range, such as "
                f"covey.loguniform(1e-4, 1){'; for a list, use covey.choice' * is_list}"
            )


@dataclass(frozen=True)
class PBT(Policy):
    """Population based training: the worst members copy the best, and vary their settings.

    Args:
        space: the settings to vary, as in `{"lr": covey.loguniform(1e-4, 1)}`. A key names an
            optimizer's option, or an attribute such as "model.drop.p". In a fleet it may be
            "batch_size". In a job it may be any key of the config, such as "agent.gamma", which
            the job then applies itself. A nested dict stands for dotted keys.
        metric, mode: what ranks the members, and whether "min" or "max" is best.
        every: epochs of a fleet, or reports of a job, between rankings.
        fraction: the share of members that is replaced, and that is copied from.
        synchronous: whether jobs wait for each other at each ranking. Where not all fit at once
            they then take turns, for which each must call `job.resume`. A fleet always is.
    """

    _kind = libprivate.PolicyKind.PBT
    space: Mapping[str, Any]
    _: KW_ONLY
    metric: str
    mode: Mode
    every: int = 1
    fraction: float = 0.25
    synchronous: bool = False

    def __post_init__(self) -> None:
        space: dict[str, Range] = {}
        for key, bounds in _ranges_in(self.space):
            if key in space:
                raise ValueError(f"PBT's space has {key!r} twice")
            space[key] = bounds
        if not isinstance(self.fraction, numbers.Real):
            raise TypeError(f"fraction must be a number, not {self.fraction!r}")
        if self.synchronous not in (True, False):
            raise TypeError(f"synchronous must be True or False, not {self.synchronous!r}")
        vars(self).update(space=space, fraction=float(self.fraction))
        # False is left to the class, since saved fleets and runs know a policy by its variables.
        if vars(self).pop("synchronous"):
            vars(self)["synchronous"] = True
        super().__post_init__()

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"synchronous": int(self.synchronous)}


@dataclass(frozen=True, kw_only=True)
class ASHA(Policy):
    """Asynchronous successive halving: only the best members get to train for long.

    Args:
        metric, mode: what ranks the members, and whether "min" or "max" is best.
        grace: epochs of a fleet, or reports of a job, before the first ranking.
        reduction: one in this many goes on from each ranking, to one this many times later.
    """

    _kind = libprivate.PolicyKind.ASHA
    metric: str
    mode: Mode
    grace: int = 1
    reduction: int = 4


@dataclass(frozen=True, kw_only=True)
class EarlyStopping(Policy):
    """Stops each member once it no longer improves.

    Args:
        patience: epochs of a fleet, or reports of a job, without a new best score.
        metric, mode: the score, and whether "min" or "max" is best.
        restore_best: whether a member ends with the state that had its best score.
    """

    _kind = libprivate.PolicyKind.EARLY_STOPPING
    patience: int
    metric: str = "loss"
    mode: Mode = "min"
    restore_best: bool = True

    def __post_init__(self) -> None:
        if self.restore_best not in (True, False):
            raise TypeError(f"restore_best must be True or False, not {self.restore_best!r}")
        vars(self)["restore_best"] = bool(self.restore_best)
        super().__post_init__()


def check_policy(policy: Any) -> None:
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError(
            f"policy must be covey.PBT(...), ASHA(...) or EarlyStopping(...), not {policy!r}"
        )


def space_of(policy: Policy | None) -> Mapping[str, Range]:
    return policy.space if isinstance(policy, PBT) else {}
