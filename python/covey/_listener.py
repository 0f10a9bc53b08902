"""What a rehearsal tells its ops to: the native engine's recorder, or the vmap engine's tape."""

import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from covey._graph import Unsupported

_OURS = str(Path(__file__).parent) + "/"
_PYTORCH = str(Path(torch.__file__).parent) + "/"

# These take no more than a shape from their tensor.
_SHAPED_LIKE = frozenset(
    {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
)


def location() -> str:
    """The user's line, or else the innermost module, that is running."""
    frame: types.FrameType | None = sys._getframe()
    module = ""
    while frame and not frame.f_code.co_filename.endswith("covey/_member.py"):
        if not frame.f_code.co_filename.startswith((_OURS, _PYTORCH)):
            return f"{module} at {frame.f_code.co_filename}:{frame.f_lineno}"
        if not module and isinstance(frame.f_locals.get("self"), nn.Module):
            module = f" in {type(frame.f_locals['self']).__name__}"
        frame = frame.f_back
    return module


def storage_of(tensor: Tensor) -> int:
    """Not its address, which empty and meta tensors lack."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else 0


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def is_random(op: Any) -> bool:
    return op is not None and torch.Tag.nondeterministic_seeded in op.tags


class Listener:
    """After the first refusal it records nothing, and the forward pass runs on undisturbed."""

    keeps_whole: frozenset[str] = frozenset()  # functions to be told of instead of their ops

    def __init__(self, tensors: Sequence[Tensor], trained: set[int], trains: bool) -> None:
        self.refusal: str | None = None
        self._numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self._trained = trained
        self._trains = trains

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def add_input(self, tensor: Tensor) -> None:
        raise NotImplementedError

    def value_of(self, tensor: Tensor) -> Any:
        raise NotImplementedError

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether it was made from Python's values alone, and so is the same in every step."""
        raise NotImplementedError

    def gives_constant(self, name: str, op: Any, args: Any, kwargs: Any) -> bool:
        if is_random(op) or "empty" in name:
            return False
        return name in _SHAPED_LIKE or all(map(self.is_constant, tensors_in(args, kwargs)))

    def expect_write(self, name: str, op: Any, args: Any, kwargs: Any) -> None:
        """Called before PyTorch runs an op that changes a tensor."""

    def record(self, name: str, op: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        """Called once PyTorch has run it. `op` is None for a function that is kept whole."""
        if self.refusal is not None:
            return
        try:
            self._record(name, op, args, kwargs, result)
        except Unsupported as reason:
            detail = f" ({reason})" if reason.args else ""
            self.refuse(f"aten.{name}{detail}{location()} is not supported")

    def _record(self, name: str, op: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        raise NotImplementedError

    def _state_number(self, tensor: Tensor) -> int:
        number = self._numbers.get(id(tensor))
        if number is None:
            raise Unsupported("reading a tensor that no attribute, global or closure holds")
        if tensor.grad_fn is not None:
            raise Unsupported("reading a tensor that was computed from parameters beforehand")
        return number
