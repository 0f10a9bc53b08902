"""The user's module, between a fold's scaling and the outputs that the estimators expect."""

import enum
import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from covey.sklearn._folds import Moments

# Every batch of a prediction has this shape, so no row's rounding depends on how many there are.
_PREDICTED_ROWS = 256
_TINY = 1e-7
_RESHAPES = re.compile("Alias|Clone|Reshape|Select|Squeeze|ToCopy|Unsqueeze|View")
_BOUNDED = re.compile("Exp(?=B)|Relu|Sigmoid|Softmax|Softplus|Tanh")


class Targets(enum.Enum):
    NUMBERS = enum.auto()
    CLASSES = enum.auto()  # one for each row
    LABELS = enum.auto()  # any number for each row


def scaling_of(moments: Moments, standardizes: bool, dtype: Any) -> Tensor:
    """For each column, what fills a gap, what is subtracted, and then the factor.

    A flag is not scaled, since that would make a rare one huge. A column that does not vary is
    zeroed, since the weights that read it never learn.
    """
    mean, deviation, is_flag = moments
    shift, factor = np.zeros_like(mean), np.ones_like(mean)
    if standardizes:
        shift[~is_flag] = mean[~is_flag]
        np.divide(1, deviation, out=factor, where=~is_flag & (deviation > 0))
        factor[deviation == 0] = 0
    return torch.from_numpy(np.stack([mean, shift, factor]).astype(dtype))


class Network(nn.Module):
    """Takes rows of the table, and gives logits or scaled targets, as `[rows, outputs]`."""

    fill: Tensor
    shift: Tensor
    factor: Tensor

    def __init__(self, module: nn.Module, scaling: Tensor, outputs: int) -> None:
        super().__init__()
        self.module, self.outputs = module, outputs
        for name, values in zip(("fill", "shift", "factor"), scaling, strict=True):
            self.register_buffer(name, values.clone())
        floats = (p.dtype for p in module.parameters() if p.is_floating_point())
        self.dtype = next(floats, torch.float32)
        # The module's last op, if that bounds its outputs, by whether it is in training mode.
        self.endings = {False: "", True: ""}

    def _raw(self, x: Tensor) -> Any:
        x = (torch.where(x.isnan(), self.fill, x) - self.shift) * self.factor
        output = self.module(x.to(self.dtype))
        return output[0] if isinstance(output, tuple) else output

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self._raw(x).float()
        if output.dim() == 1:
            output = output[:, None]
        if self.endings[self.training] == "Softmax":
            output = output.clamp_min(torch.finfo(torch.float32).tiny).log()
        elif self.endings[self.training] == "Sigmoid":
            output = output.clamp(_TINY, 1 - _TINY)
            output = output.log() - (1 - output).log()
        if output.shape[1] < self.outputs:  # one logit for two classes
            output = torch.cat([torch.zeros_like(output), output], 1)
        return output

    def _ending(self, x: Tensor, kind: Targets) -> str:
        output, allowed = self._raw(x), [[len(x), self.outputs]]
        if self.outputs == (2 if kind is Targets.CLASSES else 1):
            allowed += [[len(x)], [len(x), 1]]
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if found not in allowed:
            raise ValueError(f"for {len(x)} rows the module gives {found}, not {allowed[0]}")
        is_shares = output.min() >= 0 and (output.sum(-1) - 1).abs().max() < 1e-5
        if kind is Targets.CLASSES and found == allowed[0] and is_shares:
            return "Softmax"
        step = output.grad_fn
        while step is not None and _RESHAPES.match(step.name()):
            step = step.next_functions[0][0]
        ending = _BOUNDED.match(step.name()) if step is not None else None
        return ending[0] if ending else ""

    def probe(self, x: Tensor, kind: Targets) -> dict[bool, str]:
        """Checks the module's output on these rows, and gives its `endings`."""
        modes, endings = {module: module.training for module in self.modules()}, {}
        try:
            for trains in (False, True):
                for module, mode in modes.items():  # a stock batch norm must not learn from it
                    is_stock = type(module).__module__.startswith("torch.nn.")
                    module.training = trains and mode and not is_stock
                endings[trains] = self._ending(x, kind)
        finally:
            for module, mode in modes.items():
                module.training = mode
        return endings

    @torch.no_grad()
    def outputs_for(self, table: NDArray[Any]) -> Tensor:
        parts = []
        for rows in torch.from_numpy(table).split(_PREDICTED_ROWS):
            padding = rows[-1:].expand(_PREDICTED_ROWS - len(rows), -1)
            parts.append(self(torch.cat([rows, padding]).to(self.fill.device))[: len(rows)])
        outputs = torch.cat(parts).to("cpu", torch.float64)
        if not outputs.isfinite().all():
            raise ValueError("the module's outputs are NaN or infinite")
        return outputs
