"""What is known of some members' Python state, for as long as none of it changes."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from covey import _optimizers as optimizers
from covey._library import Optimizer
from covey._listener import is_plain
from covey._member import Member, Purpose
from covey._recent import Key
from covey._sharing import check_ownership
from covey._trace import snapshot_of
from covey._vigil import Vigil

_OPTIMIZER_PARTS = ("param_groups", "state", "step", "zero_grad")


def has_global_hooks() -> bool:
    hooks = vars(sys.modules["torch.nn.modules.module"])
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return any(hooks[f"_global_{kind}_hooks"] for kind in kinds)


def _torch_settings() -> tuple[Any, ...]:
    casts = [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
    return (torch.get_default_dtype(), has_global_hooks(), *casts)


class Survey:
    def __init__(
        self, members: Sequence[Member], fleet: Sequence[Member], purpose: Purpose
    ) -> None:
        trains = purpose is Purpose.TRAIN
        if trains:
            check_ownership(fleet)
            optimizers.separate_state(fleet)
        self._torch_settings = _torch_settings()
        self.snapshots = {member: snapshot_of(member, purpose) for member in members}
        self.descriptions: dict[Member, Key] = {}  # equal for members that one trace serves
        known: dict[Key, Key] = {}  # one object for each, so that they compare at once
        for member, snapshot in self.snapshots.items():
            trained = set(map(id, member.optimized())) if trains else ()
            flags = tuple(id(tensor) in trained for tensor in snapshot.tensors)
            key = Key(snapshot.key, snapshot.hazard, flags, self._torch_settings)
            self.descriptions[member] = known.setdefault(key, key)
        self._vigil = self._keep_vigil(fleet if trains else ())
        self._hooks = RemovableHandle.next_id  # every hook that is added, on anything, moves it
        self._settings: dict[Member, list[Optimizer]] = {}
        self._groups: Vigil | None = None

    def _keep_vigil(self, trained: Sequence[Member]) -> Vigil | None:
        snapshots = self.snapshots.values()
        containers = [container for snapshot in snapshots for container in snapshot.containers]
        entries = [entry for snapshot in snapshots for entry in snapshot.named_entries]
        tensors = [tensor for snapshot in snapshots for tensor in snapshot.tensors]
        memory = [
            p for member in trained if member not in self.snapshots for p in member.optimized()
        ]
        for member in trained:
            optimizer: Any = member.optimizer
            if not optimizers.is_known(optimizer) or optimizers.has_step_hooks(optimizer):
                return None
            groups, states = optimizer.param_groups, optimizer.state.values()
            containers += (groups, optimizer.state, *states)
            entries += [(vars(optimizer), name) for name in _OPTIMIZER_PARTS]
            containers += [group["params"] for group in groups]
            entries += [(group, name) for group in groups for name in ("params", "differentiable")]
            memory += [v for state in states for v in state.values() if isinstance(v, Tensor)]
        if any(s.is_volatile for s in snapshots) or not all(
            is_plain(t) and not t.is_meta for t in (*tensors, *memory)
        ):
            return None
        return Vigil(containers, entries, tensors, memory, [d for s in snapshots for d in s.sized])

    def holds(self) -> bool:
        if self._vigil is None or self._torch_settings != _torch_settings():
            return False
        return self._hooks == RemovableHandle.next_id and self._vigil.holds()

    def settings(self) -> dict[Member, list[Optimizer]]:
        """Those of the members' optimizers: the same dict until one changes."""
        if self._groups is None or not self._groups.holds():
            known: Any = {
                m: m.optimizer for m in self.snapshots if optimizers.is_known(m.optimizer)
            }
            self._settings = {member: optimizers.settings_of(own) for member, own in known.items()}
            groups = [group for own in known.values() for group in own.param_groups]
            self._groups = Vigil(groups) if all(map(optimizers.is_immutable, groups)) else None
        return self._settings
