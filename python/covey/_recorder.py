"""Turns the ops of one forward pass into a graph, or finds the reason not to."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from covey import _integers as integers
from covey._aten import RULES, UNINITIALISED, WRITERS, Call, Kind, Unusable, check_dtypes
from covey._graph import Graph, Unsupported, Value
from covey._integers import UNBOUNDED, WIDE, Magnitude, Source
from covey._library import Shape
from covey._listener import Listener, is_plain, storage_of, tensors_in

_READABLE = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)


def check_readable(tensor: Tensor, what: str) -> None:
    if not is_plain(tensor):
        raise Unsupported(f"{what} is not a plain dense tensor")
    if not tensor.is_cpu:
        raise Unsupported(f"{what} is on {tensor.device}, and the native engine traces on the CPU")
    if tensor.dtype not in _READABLE:
        raise Unsupported(f"{what} is {tensor.dtype}")


class _Origin(NamedTuple):
    """What a view was taken of, and how a write to the view changes that."""

    parent: Tensor
    layout: Any  # the parent's, at the time
    write: Callable[[Value, Value], Value]


def _layout(tensor: Tensor) -> Any:
    return tensor.shape, tensor.stride()


@dataclass
class _Known:
    tensor: "weakref.ref[Tensor]"
    value: Value | Unusable | None  # None for a constant, which the tensor itself holds
    writes: int  # to its storage, when it got this value
    magnitude: Magnitude = UNBOUNDED
    origin: _Origin | None = None


class Recorder(Listener):
    keeps_whole = frozenset(
        {"cross_entropy", "one_hot", "lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"}
    )

    def __init__(self, tensors: Sequence[Tensor], trained: set[int], trains: bool) -> None:
        super().__init__(tensors, trained, trains)
        self.graph = Graph()
        self.counters: dict[int, int] = {}  # what a step adds to an integer tensor, by its number
        self.integer_limits: dict[Source, float] = {}
        self._inputs = 0
        self._state_storages = {storage_of(t) for t in tensors if is_plain(t)}
        self._known: dict[int, _Known] = {}
        self._writes: dict[int, int] = {}
        self._moved: set[int] = set()
        self._read: set[int] = set()

    def add_input(self, tensor: Tensor) -> None:
        check_readable(tensor, "a tensor of the batch")
        value = self.graph.call("input", Shape.of(tensor.shape or (1,)))
        self._bind(tensor, value.reshape(tensor.shape), Magnitude.of(Source(True, self._inputs)))
        self._inputs += 1

    def _latest(self, tensor: Tensor) -> _Known | None:
        known = self._known.get(id(tensor))
        if known is None or id(known.tensor()) != id(tensor):
            return None
        if known.writes != self._writes.get(storage_of(tensor), 0):
            known.value = Unusable("a tensor that was changed in place through another view")
        return known

    def is_constant(self, tensor: Tensor) -> bool:
        known = self._latest(tensor)
        return known is not None and known.value is None

    def value_of(self, tensor: Tensor) -> Value:
        known = self._latest(tensor)
        if known is None:
            return self._add_state(tensor)
        if isinstance(known.value, Unusable):
            raise Unsupported(f"reading {known.value.what}")
        if known.value is None:
            check_readable(tensor, "a constant")
        return known.value or self.graph.constant(tensor)

    def _magnitude(self, operand: Any) -> Magnitude:
        if not isinstance(operand, Tensor):
            return Magnitude(float(abs(operand)))
        if operand.dtype in (torch.bool, torch.uint8):
            return Magnitude(1 if operand.dtype == torch.bool else 255)
        known = self._known[id(operand)]
        return Magnitude(integers.largest(operand)) if known.value is None else known.magnitude

    def _add_state(self, tensor: Tensor) -> Value:
        number, trained = self._state_number(tensor), id(tensor) in self._trained
        check_readable(tensor, "a tensor of the model")
        if trained and tensor.dtype != torch.float32:
            raise Unsupported(f"a parameter is {tensor.dtype}")
        value = self.graph.state(number, tensor.shape, trained=trained)
        self._bind(
            tensor,
            value,
            Magnitude.of(Source(False, number)) if tensor.dtype in WIDE else UNBOUNDED,
        )
        return value

    def _bind(
        self,
        tensor: Tensor,
        value: Value | Unusable | None,
        magnitude: Magnitude = UNBOUNDED,
        origin: _Origin | None = None,
    ) -> None:
        writes = self._writes.get(storage_of(tensor), 0)
        self._known[id(tensor)] = _Known(weakref.ref(tensor), value, writes, magnitude, origin)

    def _ancestors(self, tensor: Tensor) -> Iterator[_Origin]:
        while (known := self._latest(tensor)) and (origin := known.origin):
            if origin.layout != _layout(origin.parent):
                return
            yield origin
            tensor = origin.parent

    def _overwrite(self, tensor: Tensor, value: Value | Unusable, magnitude: Magnitude) -> None:
        """What it is a view of changes with it. Other views now hold what the graph lacks."""
        changes = [(tensor, value, magnitude)]
        for origin in self._ancestors(tensor):
            known, part = self._latest(origin.parent), changes[-1][1]
            whole = known.value if known else None
            if whole is UNINITIALISED:
                whole = self.graph.value(0).expand(origin.parent.shape)
            if not (known and isinstance(whole, Value) and isinstance(part, Value)):
                break
            magnitude = integers.magnitude_of("copy", [magnitude, known.magnitude])
            changes.append((origin.parent, origin.write(whole, part), magnitude))
        storage = storage_of(tensor)
        self._writes[storage] = self._writes.get(storage, 0) + 1
        for changed, new, bound in changes:
            known = self._latest(changed)
            self._bind(changed, new, bound, known.origin if known else None)

    def expect_write(self, name: str, op: Any, args: Any, kwargs: Any) -> None:
        """Takes the values of constants while they still hold them."""
        if self.refusal is not None or self.gives_constant(name, op, args, kwargs):
            return
        operands = tensors_in(args)
        parents = [origin.parent for tensor in operands[:1] for origin in self._ancestors(tensor)]
        written = {storage_of(tensor) for tensor in operands[:1]}
        try:
            for tensor in (*parents, *operands):
                if self.is_constant(tensor) and storage_of(tensor) in written:
                    known = self._known[id(tensor)]
                    known.magnitude, known.value = self._magnitude(tensor), self.value_of(tensor)
        except Unsupported as reason:
            self.refuse(str(reason))

    def _record(self, name: str, op: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        in_place, results = name.endswith("_"), tensors_in(result)
        if in_place and storage_of(tensors_in(args)[0]) in self._state_storages:
            self._count(name, args, kwargs)
            return
        origin = None
        if name in WRITERS:
            write = WRITERS[name]
            origin = _Origin(args[0], _layout(args[0]), lambda *pair: write(*pair, *args[1:]))
        if name == "lift_fresh" or self.gives_constant(name, op, args, kwargs):
            for tensor in results:
                if not self.is_constant(tensor) or (in_place and _moves(name)):
                    self._bind(tensor, None, origin=origin)
            return
        rule = RULES.get(name.removesuffix("_"))
        if rule is None or "out" in kwargs:
            raise Unsupported
        check_readable(results[0], "its result")
        stops_gradient = self._trains and not torch.is_grad_enabled()
        # A change under no_grad leaves the tensor its old gradient.
        hidden = in_place and stops_gradient and args[0].requires_grad
        if hidden and _moves(name):
            raise Unsupported("in place, under no_grad")
        if not any(map(Tensor.numel, results)):
            for tensor in results:
                self._bind(tensor, Unusable("an empty tensor"))
            return
        if name == "cat":
            args = [[part for part in args[0] if part.numel()], *args[1:]]
        if _moves(name) and isinstance(args[0], Tensor):
            known = self._latest(args[0])
            if known and isinstance(known.value, Unusable):
                for tensor in results:
                    self._bind(tensor, known.value, known.magnitude, origin)
                return

        values = self._translate(name, op, args, kwargs, results)
        magnitudes = self._bound_integers(name.removesuffix("_"), args, kwargs, results)
        for tensor, value, magnitude in zip(results, values, magnitudes, strict=True):
            if isinstance(value, Value) and value.shape != tensor.shape:
                raise Unsupported(f"giving the shape {list(tensor.shape)}")
            if isinstance(value, Value) and stops_gradient:
                value = value.detach()
                if hidden:
                    value += self.value_of(tensor) - self.value_of(tensor).detach()
            if in_place and not _moves(name):
                self._overwrite(tensor, value, magnitude)
            else:
                self._bind(tensor, value, magnitude, origin)

    def _translate(
        self, name: str, op: Any, args: Sequence[Any], kwargs: Any, results: list[Tensor]
    ) -> list[Value | Unusable]:
        rule, arguments = RULES[name.removesuffix("_")], pytree.tree_leaves(args)
        check_dtypes(rule.kind, arguments, results[0].dtype)
        self._watch_statistics(name, args, arguments)
        operands = (args, kwargs)
        if not rule.kind.is_lazy:
            operands = pytree.tree_map_only(Tensor, self.value_of, operands)
        shapes = [tuple(r.shape) for r in results]
        call = Call(self.graph, shapes, results[0].dtype, op, args, self.value_of)
        try:
            values = rule.translate(call, *operands[0], **operands[1])
        except TypeError as error:
            raise Unsupported("with these arguments") from error
        return values if isinstance(values, list) else [values]

    def _bound_integers(
        self, name: str, args: Sequence[Any], kwargs: Any, results: list[Tensor]
    ) -> list[Magnitude]:
        """The results' magnitudes. Demands that integers which are computed with be exact."""
        kind, tensors, dtype = RULES[name].kind, tensors_in(args), results[0].dtype
        size = tensors[0].numel() if tensors else 0
        compares = kind is Kind.POSITION or (kind is Kind.COMPARISON and len(tensors) == 2)
        if compares and not any(t.is_floating_point() for t in tensors):
            integers.demand(self.integer_limits, map(self._magnitude, tensors))
        # Results after the first are positions, if they are integers.
        others = [UNBOUNDED if r.is_floating_point() else Magnitude(size) for r in results]
        if kind is Kind.POSITION or not (dtype in WIDE or kind in (Kind.MOVE, Kind.CAST)):
            return others
        used = tensors[1:] if kind.is_lazy else tensors[:1] if kind is Kind.LOOKUP else tensors
        given = [*args, kwargs.get("alpha")] if kind is not Kind.MOVE else []
        numbers = [number for number in given if isinstance(number, int | float)]
        if name == "clamp" and len(numbers) == 2:
            used = []
        terms = {"sum": size // results[0].numel(), "cumsum": max([1, *results[0].shape])}
        operands = [self._magnitude(operand) for operand in (*used, *numbers)]
        magnitude = integers.magnitude_of(name, operands, terms.get(name, 1))
        if kind is Kind.WHOLE or (kind is Kind.CAST and dtype == torch.int32):
            integers.demand(self.integer_limits, [magnitude])
        return [magnitude] * len(results) if kind is Kind.MOVE else [magnitude, *others[1:]]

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
        if not is_count or number is None or tensor.dtype != torch.int64:
            raise Unsupported("writing to a parameter or buffer")
        if any(slot == number for slot in self.graph.slots if isinstance(slot, int)):
            raise Unsupported("on a counter that is also read")
        self.counters[number] = self.counters.get(number, 0) + args[1]
        self._overwrite(tensor, Unusable("a step counter"), UNBOUNDED)


def _moves(name: str) -> bool:
    rule = RULES.get(name.removesuffix("_"))
    return rule is not None and rule.kind is Kind.MOVE
