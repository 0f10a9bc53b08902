"""TransformerEncoder's shortcut for padded batches in inference, as ops that can be recorded.

PyTorch drops the padding, unless it is being watched, and puts zeros in its place at the end.
"""

from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

ALIGNMENT_PROBE = "_nested_tensor_from_mask_left_aligned"


def imitate_shortcut(frame: FrameType) -> None:
    """If this is an encoder that only the watching keeps from it, makes its last layer do so."""
    names = frame.f_locals
    encoder = names.get("self")
    if not isinstance(encoder, nn.TransformerEncoder) or torch.is_grad_enabled():
        return
    last = encoder.layers[-1]
    if "has_torch_function" not in names.get("why_not_sparsity_fast_path", "") or "forward" in vars(
        last
    ):
        return

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        del last.forward
        output: Tensor = last.forward(*args, **kwargs)
        padded = names["src_key_padding_mask"] != 0
        if getattr(encoder, "mask_check", True) and padded.shape[1] > 1:  # only if it all trails
            padded = padded & (padded[:, 1:] | ~padded[:, :-1]).all()
        return output.masked_fill(padded[..., None], 0)

    last.forward = forward
