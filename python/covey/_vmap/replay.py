"""Runs a tape under torch.vmap."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from covey._cards import Card
from covey._vmap import noise
from covey._vmap.substitutes import is_stacked, substitute_for
from covey._vmap.tape import Number, Op, Slot, Tape


@contextlib.contextmanager
def ignoring_slow_rules() -> Iterator[None]:
    """vmap warns of the ops that it runs member by member. The race measures those."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


def _by_tensor(function: Any, a: Tensor, b: Tensor, *alpha: float, **options: Any) -> Any:
    """An arithmetic op whose number has become a tensor, in which form alpha goes by name."""
    return function(a, b, **options, **dict(zip(["alpha"], alpha, strict=False)))


def _filled(template: Any, values: list[Any], numbers: Sequence[Any]) -> Any:
    kind = type(template)
    if kind is Slot:
        return values[template.index]
    if kind is Number:
        return numbers[template.index]
    return [_filled(part, values, numbers) for part in template] if kind is list else template


class Replay:
    """The forward pass of some members, whose tapes have one key."""

    def __init__(self, tapes: Sequence[Tape], card: Card) -> None:
        tape = self._tape = tapes[0]
        self._literals = tape.literals
        self._numbers: list[Any] = list(tape.numbers)
        self._differing: dict[int, Tensor] = {}
        is_double = any(form.dtype == torch.float64 for form in tape.forms)
        for index, values in enumerate(zip(*(own.numbers for own in tapes), strict=True)):
            if len(set(values)) > 1:
                dtype = torch.float64 if is_double else torch.float32
                self._differing[index] = card.upload(
                    torch.tensor(values, dtype=dtype, device="cpu")
                )
        draws = [op for op in tape.ops if op.name in noise.DRAWS]
        self._tables = {
            id(op): card.upload(noise.table(number, tape.forms[op.results[0] or 0].shape))
            for number, op in enumerate(draws)
        }
        self._functions = [self._function(op) for op in tape.ops]
        self._expiring = self._last_uses()

    def _function(self, op: Op) -> Callable[..., Any]:
        if better := substitute_for(op, self._tape):
            return better
        differs = any(isinstance(a, Number) and a.index in self._differing for a in op.args)
        return functools.partial(_by_tensor, op.func.overloadpacket) if differs else op.func

    def _last_uses(self) -> list[list[int]]:
        last = {
            leaf.index: position
            for position, op in enumerate(self._tape.ops)
            for leaf in pytree.tree_leaves((op.args, op.kwargs))
            if isinstance(leaf, Slot)
        }
        expiring: list[list[int]] = [[] for _ in self._tape.ops]
        for slot in last.keys() - self._tape.outputs:
            expiring[last[slot]].append(slot)
        return expiring

    def _own(self, slot: int, value: Tensor, key: Tensor) -> Tensor:
        """What all members share cannot take one member's writes."""
        if slot not in self._tape.personal or is_stacked(value):
            return value
        return key.new_empty(value.shape, dtype=value.dtype, device=value.device).copy_(value)

    def _draw(self, op: Op, args: list[Any], key: Tensor) -> Any:
        dtype = self._tape.forms[op.results[0] or 0].dtype
        result = noise.draw(op.name, self._tables[id(op)], key, args, dtype)
        return args[0].copy_(result) if op.name.endswith("_") else result

    def _run(
        self, state: list[Tensor], batch: list[Tensor], differing: dict[int, Tensor], key: Tensor
    ) -> list[Tensor]:
        tape = self._tape
        values: list[Any] = [None] * len(tape.forms)
        numbers = [differing.get(i, number) for i, number in enumerate(self._numbers)]
        for slot, tensor in zip(tape.state.values(), state, strict=True):
            values[slot] = tensor
        for slot, tensor in (*zip(tape.inputs, batch, strict=True), *self._literals.items()):
            values[slot] = self._own(slot, tensor.clone(), key) if slot in tape.written else tensor
        for op, function, expiring in zip(tape.ops, self._functions, self._expiring, strict=True):
            args = _filled(op.args, values, numbers)
            kwargs = {name: _filled(value, values, numbers) for name, value in op.kwargs.items()}
            if op.name in noise.DRAWS:
                function, args, kwargs = self._draw, [op, args, key], {}
            result = (function if op.keeps_gradient else torch.no_grad()(function))(*args, **kwargs)
            results = [result] if isinstance(result, Tensor) else result
            for made, value in zip(op.results, results, strict=True):
                if made is not None:
                    dtype = tape.forms[made].dtype  # vmap's norms widen what autocast narrowed
                    is_right = value is None or value.dtype == dtype
                    values[made] = self._own(made, value if is_right else value.to(dtype), key)
            for slot in expiring:
                values[slot] = None
        return [values[slot] for slot in tape.outputs]

    def __call__(
        self,
        state: list[Tensor],
        shared: Sequence[bool],
        batch: list[Tensor],
        shares_batch: bool,
        keys: Tensor,
    ) -> list[Tensor]:
        """What is not shared has a leading axis of members, as have the results."""
        axes = ([None if same else 0 for same in shared], None if shares_batch else 0, 0, 0)
        run = functools.partial(torch.vmap(self._run, in_dims=axes), state, batch)
        outputs: list[Tensor] = run(self._differing, keys)
        return outputs
