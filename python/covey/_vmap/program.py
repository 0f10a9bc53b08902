"""One step of a stack. On a GPU it is captured after a few runs, then replayed as one launch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey._member import without_autocast
from covey._messages import first_line
from covey._vmap import update
from covey._vmap.replay import Replay
from covey._vmap.stack import Stack
from covey._vmap.tape import Tape

WARM_UPS = 2  # real steps, in which libraries set themselves up


class Program:
    def __init__(
        self,
        stack: Stack,
        tapes: Sequence[Tape],
        shares_batch: bool,
        uses: Sequence[frozenset[str]],
    ) -> None:
        """`uses` names the factors that each slab's update needs."""
        self._stack, self._shares_batch, self._uses = stack, shares_batch, uses
        self._replay = Replay(tapes, stack.card)
        self._limits = None
        limits = [member.clip_norm or torch.inf for member in stack.members]
        if stack.slabs and min(limits) < torch.inf:
            self._limits = stack.card.upload(
                torch.tensor(limits, dtype=torch.float64, device="cpu")[:, None]
            )
        self._runs = 0
        self._captured: tuple[Callable[[], None], list[Tensor], list[Tensor]] | None = None
        self.capture: str | None = None  # how it went, in words

    def _clipping(self) -> Tensor | None:
        if self._limits is None:
            return None
        norms = [
            torch.linalg.vector_norm(s.gradient, dim=1, keepdim=True) for s in self._stack.slabs
        ]
        norm = torch.linalg.vector_norm(torch.cat(norms, 1), dim=1, keepdim=True)
        factor: Tensor = (self._limits.to(norm.dtype) / (norm + 1e-6)).clamp(max=1)
        return factor.masked_fill(self._limits.isinf(), 1)

    def _step(self, keys: Tensor, *inputs: Tensor) -> list[Tensor]:
        stack, slabs = self._stack, self._stack.slabs
        tables, batch = inputs[: len(slabs)], list(inputs[len(slabs) :])
        state = list(stack.state)
        for position in stack.gradients:
            state[position] = state[position].detach().requires_grad_()
        outputs = self._replay(state, stack.shared, batch, self._shares_batch, keys)
        if not slabs:
            return outputs
        gradients = torch.autograd.grad(outputs[0].sum(), [state[p] for p in stack.gradients])
        with torch.no_grad():
            torch._foreach_copy_(list(stack.gradients.values()), gradients)
            clipping, losses = self._clipping(), outputs[0].detach()
            for slab, table, uses in zip(slabs, tables, self._uses, strict=True):
                update.apply(slab, table, uses, clipping)
        return [losses]

    def _whole_step(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """If it fails, which it can only before the update, the stack is as it was."""
        stack = self._stack
        buffers = [stack.state[position] for position in stack.written]
        if not buffers:
            return self._step(*inputs)
        torch._foreach_copy_(stack.backups, buffers)
        try:
            return self._step(*inputs)
        except Exception:
            with torch.no_grad():
                torch._foreach_copy_(buffers, stack.backups)
            raise

    def _try_capture(self, inputs: Sequence[Tensor]) -> None:
        try:
            fixed = [tensor.clone() for tensor in inputs]
            replay, outputs = self._stack.card.capture(lambda: self._step(*fixed))
        except RuntimeError as error:
            self.capture = f"without a CUDA graph ({first_line(error)})"
        else:
            self._captured, self.capture = (replay, fixed, outputs), "as a CUDA graph"

    def __call__(self, inputs: Any) -> list[Tensor]:
        """Takes keys, each slab's factors, and the batch. The next call overwrites its results."""
        card = self._stack.card
        with card.current(), without_autocast():  # the tape holds its casts
            if self._runs == WARM_UPS and card.is_asynchronous:
                self._try_capture(inputs)
            self._runs += 1
            if self._captured is None:
                return self._whole_step(inputs)
            replay, fixed, outputs = self._captured
            torch._foreach_copy_(fixed, inputs)
            replay()
            return outputs
