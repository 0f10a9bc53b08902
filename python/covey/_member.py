"""One model of a fleet, with all that is its own."""

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Any, Any], tuple[Any, Any]]
Loss = Callable[[Any, Any], Tensor]

# Inference counts its steps apart, so that validating does not change training's dropout.
_INFERENCE_STEPS = 2**63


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

    # For each purpose, how it last ran: the engine, and the rest in words.
    ran: dict[Purpose, tuple[str, str]] = field(default_factory=dict)
    fallback_reported: bool = False
    divergence_reported: bool = False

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
        loss = None if self.loss is None else self.loss(output, target)
        if self.loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
            what = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"the loss must be a tensor of one number, not {what}")
        return loss if purpose is Purpose.TRAIN else (loss, output, target)

    def optimized(self) -> Iterator[Tensor]:
        for group in self.optimizer.param_groups if self.optimizer else ():
            yield from group["params"]

    def is_scheduled_each(self, period: str) -> bool:
        return self.scheduler is not None and self.schedule == period

    def device(self) -> torch.device | None:
        first = next(self.model.parameters(), None)
        return None if first is None else first.device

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
