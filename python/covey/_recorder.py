"""Turns the ops of one forward pass into a graph, or finds the reason not to."""

import sys
import types
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from covey._aten import RULES, Call, Kind, Unusable, check_dtypes
from covey._graph import Graph, Unsupported, Value
from covey._library import Shape

_OURS = str(Path(__file__).parent) + "/"
_PYTORCH = str(Path(torch.__file__).parent) + "/"
_READABLE = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)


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
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def check_readable(tensor: Tensor, what: str) -> None:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        raise Unsupported(f"{what} is not a plain dense tensor")
    if not tensor.is_cpu:
        raise Unsupported(f"{what} is on {tensor.device}, and the native engine runs on the CPU")
    if tensor.dtype not in _READABLE:
        raise Unsupported(f"{what} is {tensor.dtype}")


@dataclass
class _Known:
    tensor: "weakref.ref[Tensor]"
    value: Value | Unusable
    writes: int  # to its storage, when it got this value


class Recorder:
    """After the first refusal it records nothing, and the forward pass runs on undisturbed."""

    def __init__(self, tensors: Sequence[Tensor], trained: set[int], trains: bool) -> None:
        self.graph = Graph()
        self.refusal: str | None = None
        self.counters: dict[int, int] = {}  # what a step adds to an integer tensor, by its number
        self._numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self._state_storages = {
            storage_of(t) for t in tensors if type(t) in (Tensor, nn.Parameter) and t.numel()
        }
        self._trained = trained
        self._trains = trains
        self._known: dict[int, _Known] = {}
        self._writes: dict[int, int] = {}
        self._moved: set[int] = set()
        self._read: set[int] = set()

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def add_input(self, tensor: Tensor) -> None:
        check_readable(tensor, "a tensor of the batch")
        value = self.graph.call("input", Shape.of(tensor.shape or (1,)))
        self._bind(tensor, value.reshape(tensor.shape))

    def _latest(self, tensor: Tensor) -> Value | Unusable | None:
        known = self._known.get(id(tensor))
        if known is None or id(known.tensor()) != id(tensor):
            return None
        if known.writes != self._writes.get(storage_of(tensor), 0):
            return Unusable("a tensor that was changed in place through another view")
        return known.value

    def value_of(self, tensor: Tensor) -> Value:
        value = self._latest(tensor)
        if isinstance(value, Unusable):
            raise Unsupported(f"reading {value.what}")
        return value or self._add_state(tensor)

    def _add_state(self, tensor: Tensor) -> Value:
        number = self._numbers.get(id(tensor))
        if number is None:
            raise Unsupported("reading a tensor that no attribute, global or closure holds")
        check_readable(tensor, "a tensor of the model")
        trained = id(tensor) in self._trained
        if tensor.grad_fn is not None:
            raise Unsupported("reading a tensor that was computed from parameters beforehand")
        if trained and tensor.dtype != torch.float32:
            raise Unsupported(f"a parameter is {tensor.dtype}")
        value = self.graph.state(number, tensor.shape, trained=trained)
        self._bind(tensor, value)
        return value

    def _bind(self, tensor: Tensor, value: Value | Unusable) -> None:
        writes = self._writes.get(storage_of(tensor), 0)
        self._known[id(tensor)] = _Known(weakref.ref(tensor), value, writes)

    def _overwrite(self, tensor: Tensor, value: Value | Unusable) -> None:
        """Its other views now hold what the graph does not know."""
        storage = storage_of(tensor)
        self._writes[storage] = self._writes.get(storage, 0) + 1
        self._bind(tensor, value)

    def record(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Called once PyTorch has run the op of that name."""
        if self.refusal is not None:
            return
        try:
            self._translate(name, args, kwargs, result)
        except Unsupported as reason:
            detail = f" ({reason})" if reason.args else ""
            self.refuse(f"aten.{name}{detail}{location()} is not supported")

    def _translate(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        if name == "lift_fresh":
            check_readable(result, "the tensor")
            self._bind(result, self.graph.state(result.clone(), result.shape))
            return
        in_place = name.endswith("_")
        if in_place and storage_of(args[0]) in self._state_storages:
            self._count(name, args, kwargs)
            return
        rule = RULES.get(name.removesuffix("_"))
        if rule is None or "out" in kwargs:
            raise Unsupported
        results = list(result) if isinstance(result, tuple | list) else [result]
        check_readable(results[0], "its result")
        arguments = pytree.tree_leaves(args)
        check_dtypes(rule.kind, arguments, results[0].dtype)
        stops_gradient = self._trains and not torch.is_grad_enabled()
        if in_place and stops_gradient and args[0].requires_grad:
            raise Unsupported("in place, under no_grad")

        if rule.kind is Kind.MOVE and isinstance(unusable := self._latest(args[0]), Unusable):
            for tensor in results:
                self._bind(tensor, unusable)
            return
        self._watch_statistics(name, args, arguments)
        operands = (args, kwargs)
        if rule.kind not in (Kind.FACTORY, Kind.EMPTY):
            operands = pytree.tree_map_only(Tensor, self.value_of, operands)
        call = Call(self.graph, [tuple(r.shape) for r in results], results[0].dtype)
        try:
            values = rule.translate(call, *operands[0], **operands[1])
        except TypeError as error:
            raise Unsupported("with these arguments") from error
        for tensor, value in zip(
            results, values if isinstance(values, list) else [values], strict=True
        ):
            if isinstance(value, Value) and value.shape != tensor.shape:
                raise Unsupported(f"giving the shape {list(tensor.shape)}")
            if isinstance(value, Value) and stops_gradient:
                value = value.detach()
            changes_elements = in_place and rule.kind is not Kind.MOVE
            (self._overwrite if changes_elements else self._bind)(tensor, value)

    def _watch_statistics(self, name: str, args: Sequence[Any], arguments: list[Any]) -> None:
        moved = args[3:5] if name == "native_batch_norm" and args[5] else ()
        self._moved.update(id(statistic) for statistic in moved if statistic is not None)
        self._read.update(set(map(id, arguments)).intersection(self._numbers) - set(map(id, moved)))
        if self._moved - self._numbers.keys():
            raise Unsupported("with running statistics that are not buffers")
        if self._moved & self._read:  # PyTorch's backward pass may see either value
            raise Unsupported("with running statistics that are also read elsewhere")

    def _count(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Batch norm's step counter is the one tensor that a forward pass may write itself."""
        tensor, number = args[0], self._numbers.get(id(args[0]))
        is_count = name == "add_" and not kwargs and len(args) == 2 and type(args[1]) is int
        if not is_count or tensor.dtype != torch.int64 or number is None:
            raise Unsupported("writing to a parameter or buffer")
        if any(slot == number for slot in self.graph.slots if isinstance(slot, int)):
            raise Unsupported("on a counter that is also read")
        self.counters[number] = self.counters.get(number, 0) + args[1]
        self._overwrite(tensor, Unusable("a step counter"))
