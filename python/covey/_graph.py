"""Builds a graph in the C library, with operators for formulas."""

import ctypes
import functools
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, Union

import torch
from torch import Tensor

from covey._library import Function, Reduction, Shape, Status, array, check, last_error, lib
from covey._recent import Key

# What fills a state of the graph: the member's tensor of that number, a tensor that the forward
# pass made from Python data, or a Python number.
Slot: TypeAlias = int | Tensor | ctypes.c_float
Operand: TypeAlias = Union["Value", float]


class Unsupported(Exception):
    """Why an engine cannot run something."""


class Graph:
    def __init__(self) -> None:
        self.handle = ctypes.c_void_p()
        check(lib.covey_graph_create(ctypes.byref(self.handle)))
        weakref.finalize(self, lib.covey_graph_destroy, self.handle)
        # Graphs with equal calls are equal, whatever fills their slots.
        self.calls: list[tuple[Any, ...]] = []
        self.slots: list[Slot] = []
        self.draws: list[Value] = []  # the results of its random ops, in order

    def call(self, builder: str, *arguments: Any) -> "Value":
        plain = [a.id if isinstance(a, Value) else 0 if a is None else a for a in arguments]
        value = getattr(lib, f"covey_{builder}")(self.handle, *plain)
        status = lib.covey_graph_status(self.handle)
        if status == Status.INVALID:
            raise Unsupported(last_error())
        check(status)
        self.calls.append(
            (builder, *(a if isinstance(a, int | float) else bytes(a) for a in plain))
        )
        shape = lib.covey_shape_of(self.handle, value)
        return Value(self, value, tuple(shape.dims[: shape.rank]))

    def state(self, slot: Slot, shape: Sequence[int], *, trained: bool = False) -> "Value":
        self.slots.append(slot)
        return self.call("parameter" if trained else "buffer", Shape.of(shape))

    @functools.cached_property
    def constants(self) -> Key:
        """Its constant tensors, such as indices, once it is complete."""
        return Key(*(slot.numpy().tobytes() for slot in self.slots if isinstance(slot, Tensor)))

    def value(self, x: Operand) -> "Value":
        """A number becomes state, so that members who differ only in it share a plan."""
        return x if isinstance(x, Value) else self.state(ctypes.c_float(x), ())

    def constant(self, tensor: Tensor) -> "Value":
        """What the tensor holds now."""
        values = tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]
        if values.numel() and (values == (first := values.flatten()[0])).all():
            return self.value(float(first)).expand(tensor.shape)
        values = values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return self.state(values, values.shape).expand(tensor.shape)

    def binary(self, function: Function, a: Operand, b: Operand) -> "Value":
        return self.call("binary", function, self.value(a), self.value(b))

    def where(self, condition: "Value", yes: Operand, no: Operand) -> "Value":
        return self.call("where", condition, self.value(yes), self.value(no))

    def cat(self, parts: Sequence["Value"], axis: int) -> "Value":
        return self.call("cat", array(ctypes.c_int, [p.id for p in parts]), len(parts), axis)

    def random(self, shape: Sequence[int]) -> "Value":
        return self.call("random", Shape.of(shape))

    def bernoulli(self, shape: Sequence[int], probability: Operand) -> "Value":
        return self.call("bernoulli", Shape.of(shape), self.value(probability))


@dataclass(frozen=True, eq=False)
class Value:
    graph: Graph
    id: int
    shape: tuple[int, ...]

    def axis(self, dim: int) -> int:
        return dim % max(1, len(self.shape))

    def map(self, function: Function) -> "Value":
        return self.graph.call("unary", function, self)

    def detach(self) -> "Value":
        return self.graph.call("detach", self)

    def reshape(self, shape: Sequence[int]) -> "Value":
        return self.graph.call("reshape", self, Shape.of(shape))

    def expand(self, shape: Sequence[int]) -> "Value":
        return self.graph.call("expand", self, Shape.of(shape))

    def permute(self, dims: Iterable[int]) -> "Value":
        return self.graph.call("permute", self, array(ctypes.c_int, [self.axis(d) for d in dims]))

    def slice(self, dim: int, start: int, count: int, step: int = 1) -> "Value":
        return self.graph.call("slice", self, self.axis(dim), start, count, step)

    def along(self, axis: int, rank: int) -> "Value":
        """Its elements in a line, for broadcasting."""
        return self.reshape([math.prod(self.shape) if a == axis else 1 for a in range(rank)])

    def positions(self, axis: int) -> "Value":
        """0, 1, 2, ... along that axis."""
        return self.graph.constant(torch.arange(self.shape[axis], device="cpu")).along(
            axis, len(self.shape)
        )

    def take(self, axis: int, indices: "Value") -> "Value":
        """Whole entries along an axis, which gets the size of `indices`."""
        return self.graph.call("gather", self, indices.along(axis, len(self.shape)), axis)

    def reduce(self, reduction: Reduction, dims: int | Sequence[int] | None = None) -> "Value":
        """Over all axes if none is named, as in PyTorch. They stay, with size 1."""
        named = [dims] if isinstance(dims, int) else dims or range(len(self.shape))
        axes = sum(1 << self.axis(dim) for dim in named) if self.shape else 0
        return self.graph.call("reduce", reduction, self, axes)

    def __neg__(self) -> "Value":
        return self.map(Function.NEG)

    def __add__(self, other: Operand) -> "Value":
        return self.graph.binary(Function.ADD, self, other)

    def __sub__(self, other: Operand) -> "Value":
        return self.graph.binary(Function.SUB, self, other)

    def __rsub__(self, other: float) -> "Value":
        return self.graph.binary(Function.SUB, other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self.graph.binary(Function.MUL, self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return self.graph.binary(Function.DIV, self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.graph.binary(Function.DIV, other, self)

    def __lt__(self, other: Operand) -> "Value":
        return self.graph.binary(Function.LESS, self, other)

    def __le__(self, other: Operand) -> "Value":
        return self.graph.binary(Function.LESS_EQUAL, self, other)

    def __gt__(self, other: Operand) -> "Value":
        return self.graph.binary(Function.LESS, other, self)

    def __ge__(self, other: Operand) -> "Value":
        return self.graph.binary(Function.LESS_EQUAL, other, self)

    def equals(self, other: Operand) -> "Value":
        return self.graph.binary(Function.EQUAL, self, other)
