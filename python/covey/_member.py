"""One model of a fleet, with all that is its own."""

import contextlib
import enum
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from covey import _cards

Forward = Callable[[Any, Any], tuple[Any, Any]]
Loss = Callable[[Any, Any], Tensor]

# Inference counts its steps apart, so that validating does not change training's dropout.
_INFERENCE_STEPS = 2**63


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Only a forward pass belongs under it."""
    enabled = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    try:
        for device in enabled:
            torch.set_autocast_enabled(device, False)
        yield
    finally:
        for device in enabled:
            torch.set_autocast_enabled(device, True)


class Purpose(enum.Enum):
    TRAIN = "training"
    EVALUATE = "evaluation"
    PREDICT = "prediction"


@dataclass(eq=False)
class Member:
    index: int  # in the whole fleet, also when reached through a view
    model: nn.Module
    optimizer: torch.optim.Optimizer | None
    loss: Loss | None
    forward: Forward | None
    scheduler: Any
    schedule: str | None
    clip_norm: float | None

    # The batch order is a function of (seed, epochs), and dropout of (seed, stream, steps).
    seed: int
    stream: int
    epochs: int = 0
    steps: int = 0
    inference_steps: int = 0

    assigned_gpu: int | None = None  # for a model that stays on the CPU, since PyTorch has no CUDA

    # For each purpose, how it last ran: the engine, and the rest in words.
    ran: dict[Purpose, tuple[str, str]] = field(default_factory=dict)
    fallback_reported: bool = False
    divergence_reported: bool = False
    standing: Any = None  # in the population of its latest `fit`
    # The attributes that PBT has set, encoded; and those of them that `load` could not set.
    varied: dict[str, Any] = field(default_factory=dict)
    unrestored: set[str] = field(default_factory=set)

    def compute(self, purpose: Purpose, batch: Any) -> Any:
        """The loss for training; (loss, output, target) for evaluation; else the output."""
        if purpose is Purpose.PREDICT:
            return self.model(*batch)
        if self.forward is not None:
            pair = self.forward(self.model, batch)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"forward must return (output, target), not {type(pair).__name__}")
            output, target = pair
        elif isinstance(batch, tuple | list) and len(batch) > 1:
            output, target = self.model(*batch[:-1]), batch[-1]
        else:
            raise TypeError("a batch must be (inputs..., target), unless the fleet has forward=")
        loss = None if self.loss is None else self._loss(output, target)
        if self.loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
            what = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"the loss must be a tensor of one number, not {what}")
        return loss if purpose is Purpose.TRAIN else (loss, output, target)

    def has_stock_loss(self) -> bool:
        return type(self.loss).__module__ == nn.CrossEntropyLoss.__module__

    def _loss(self, output: Any, target: Any) -> Any:
        """A loss that members on several cards share has its class weights on only one."""
        loss: Any = self.loss
        if self.has_stock_loss() and loss._buffers and isinstance(output, Tensor):
            away = {name: b for name, b in loss.named_buffers() if b.device != output.device}
            if away:
                moved = {name: buffer.to(output.device) for name, buffer in away.items()}
                return torch.func.functional_call(loss, moved, (output, target))
        return loss(output, target)

    def optimized(self) -> Iterator[Tensor]:
        for group in self.optimizer.param_groups if self.optimizer else ():
            yield from group["params"]

    def parts(self) -> dict[str, Any]:
        """Those of its objects that have state."""
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        for name, helper in (("loss", self.loss), ("forward", self.forward)):
            if isinstance(helper, nn.Module) and helper.state_dict():
                parts[name] = helper
        parts = {name: part for name, part in parts.items() if part is not None}
        held = {
            id(p)
            for part in parts.values()
            if isinstance(part, nn.Module)
            for p in part.parameters()
        }
        if others := [p for p in self.optimized() if id(p) not in held]:
            parts["others"] = nn.Module()
            for number, parameter in enumerate(others):
                parts["others"].register_buffer(str(number), parameter.data)
        for name, part in parts.items():
            if not hasattr(part, "state_dict"):
                raise TypeError(f"member {self.index}: its {name} has no state_dict")
        return parts

    def is_scheduled_each(self, period: str) -> bool:
        return self.scheduler is not None and self.schedule == period

    def device(self) -> torch.device | None:
        first = next(self.model.parameters(), None)
        return None if first is None else first.device

    def gpu(self) -> int | None:
        """Where the native engine would run it; None for the CPU."""
        device = self.device()
        return device.index if device is not None and device.type == "cuda" else self.assigned_gpu

    def parallel_devices(self) -> list[torch.device]:
        """Those that a DataParallel in it scatters over."""
        wrappers = [m for m in self.model.modules() if isinstance(m, nn.DataParallel)]
        return [torch.device("cuda", index) for wrapper in wrappers for index in wrapper.device_ids]

    def cards(self) -> list[_cards.Card]:
        """All that it computes on, beginning with the one that takes its batches."""
        held = (parameter.device for parameter in self.model.parameters())
        devices = dict.fromkeys(itertools.chain(held, self.parallel_devices()))
        return [_cards.card_of(device) for device in devices or [torch.device("cpu")]]

    def generators(self) -> list[torch.Generator]:
        return [torch.default_generator, *(g for card in self.cards() for g in card.generators())]

    def next_step(self, purpose: Purpose) -> int:
        return self.steps if purpose is Purpose.TRAIN else _INFERENCE_STEPS + self.inference_steps

    def count_steps(self, purpose: Purpose, steps: int) -> None:
        if purpose is Purpose.TRAIN:
            self.steps += steps
        else:
            self.inference_steps += steps


def name_members(members: Iterable[Member]) -> str:
    """Such as "member 3" or "members 0-4, 7"."""
    indices = sorted({member.index for member in members})
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    listed = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
    return f"member {listed}" if len(indices) == 1 else f"members {listed}"
