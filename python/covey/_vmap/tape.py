"""Records a forward pass as PyTorch's own ops, so that none of the user's Python runs in a step."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from covey._graph import Unsupported
from covey._listener import Listener, is_plain, is_random, storage_of, tensors_in
from covey._recent import Key
from covey._vmap.noise import DRAWS

_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div"})
_RECURRENT = ("rnn", "lstm", "gru")
_BY_ADDRESS = ("as_strided", "set_", "resize", "_reshape_alias", "record_stream")


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor."""

    index: int


@dataclass(frozen=True)
class Number:
    """Stands for a Python number that members may differ in."""

    index: int


class Op(NamedTuple):
    name: str
    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[int | None]  # slots
    keeps_gradient: bool


class Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    storage: int  # the first slot that has its memory


@contextlib.contextmanager
def portable_ops() -> Iterator[None]:
    """Within it, PyTorch picks the ops that vmap has rules for, and that draw in the open."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _check_replayable(name: str, op: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
    if any(kind in name.split("_") for kind in _RECURRENT):
        raise Unsupported("vmap has no rule for recurrent layers")
    if name.startswith(_BY_ADDRESS) or "out" in kwargs:
        raise Unsupported
    if is_random(op) and (name not in DRAWS or kwargs.get("generator") is not None):
        raise Unsupported("as a random op")
    by_integers = name == "index" and all(t.dtype.itemsize > 1 for t in tensors_in(args[1]))
    if torch.Tag.dynamic_output_shape in op.tags and not (by_integers or name == "one_hot"):
        raise Unsupported("whose shape depends on the data")
    if any(
        leaf is not None and not isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(result)
    ):
        raise Unsupported("which gives a value to Python")
    if not all(map(is_plain, tensors_in(args, result))) or kwargs.get("sparse_grad"):
        raise Unsupported("on other than plain dense tensors")
    if name == "embedding" and any(args[3:]):
        raise Unsupported("with sparse or scaled gradients")


class Tape(Listener):
    keeps_whole = frozenset({"one_hot"})  # which reads its labels to check them

    def __init__(self, tensors: Sequence[Tensor], trained: set[int], trains: bool) -> None:
        super().__init__(tensors, trained, trains)
        self.ops: list[Op] = []
        self.forms: list[Form] = []  # by slot
        self.inputs: list[int] = []
        self.state: dict[int, int] = {}  # slots, by the number of the member's tensor
        self.literals: dict[int, Tensor] = {}  # by slot
        self.numbers: list[float] = []
        self.written: set[int] = set()  # storages
        self.personal: set[int] = set()  # those written with what may differ between members
        self.trained: list[int] = []  # the numbers of the tensors that get gradients
        self.outputs: list[int] = []
        self.bytes = 0  # of all that a step computes
        self._slots: dict[int, int] = {}
        self._storages: dict[int, int] = {}
        self._varying: set[int] = set()  # storages
        self._alive: list[Any] = []  # so that no id is used twice

    def _new_slot(self, tensor: Tensor, *, varies: bool) -> int:
        slot = self._slots[id(tensor)] = len(self.forms)
        storage = self._storages.setdefault(storage_of(tensor), slot)
        self.forms.append(Form(tensor.shape, tensor.dtype, storage))
        self._alive.append(tensor)
        self.bytes += tensor.nbytes if storage == slot else 0
        if varies:
            self._varying.add(storage)
        return slot

    def add_input(self, tensor: Tensor) -> None:
        if not is_plain(tensor):
            raise Unsupported("a tensor of the batch is not a plain dense tensor")
        self.inputs.append(self._new_slot(tensor, varies=True))

    def value_of(self, tensor: Tensor) -> Slot:
        if id(tensor) not in self._slots:
            number = self._state_number(tensor)
            if id(tensor) in self._trained and tensor.dtype not in (torch.float32, torch.float64):
                raise Unsupported(f"a parameter is {tensor.dtype}")
            self.state[number] = self._new_slot(tensor, varies=True)
        return Slot(self._slots[id(tensor)])

    def is_constant(self, tensor: Tensor) -> bool:
        slot = self._slots.get(id(tensor))
        return slot is not None and self.forms[slot].storage not in self._varying

    def _number(self, value: Any) -> Any:
        if type(value) is not float:
            return value
        self.numbers.append(value)
        return Number(len(self.numbers) - 1)

    def _record(self, name: str, op: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        if name == "lift_fresh":
            self.literals[self._new_slot(result, varies=False)] = result.clone()
            return
        if name == "one_hot":
            if [*args, *kwargs.values(), -1][1] < 0:
                raise Unsupported("without num_classes")
            op = torch.ops.aten.one_hot.default
        is_constant = self.gives_constant(name, op, args, kwargs)
        if is_constant and not tensors_in(result):  # Python has read a constant
            return
        _check_replayable(name, op, args, kwargs, result)
        given = args
        args, kwargs = pytree.tree_map_only(Tensor, self.value_of, (list(args), kwargs))
        if name in DRAWS:
            args = [self._number(argument) for argument in args]
        elif name.removesuffix("_") in _ARITHMETIC and not is_constant:
            args[1] = self._number(args[1])
        if op._schema.is_mutable:
            if not name.endswith("_") or not isinstance(given[0], Tensor):
                raise Unsupported
            storage = self.forms[args[0].index].storage
            self.written.add(storage)
            self.personal.update(() if is_constant else [storage])
        results = [
            None if leaf is None else self._new_slot(leaf, varies=not is_constant)
            for leaf in (result if isinstance(result, tuple | list) else [result])
        ]
        keeps_gradient = torch.is_grad_enabled() or not self._trains
        self.ops.append(Op(name, op, args, kwargs, results, keeps_gradient))

    def finish(self, outputs: Sequence[Slot], reached: set[int], changed: Sequence[int]) -> None:
        """`reached` holds the ids of the loss's leaves, and `changed` numbers the written state."""
        self.outputs = [slot.index for slot in outputs]
        self.trained = [
            self._numbers[key] for key in reached & self._trained & self._numbers.keys()
        ]
        self._alive.clear()
        if any(n in self.trained or n not in self.state for n in changed):
            raise Unsupported("writing to a parameter, or to a buffer through another")
        if self._trains and not self.trained:
            raise Unsupported("the loss depends on no parameter of its optimizer")
        self.trained.sort(key=self.state.__getitem__)
        self.written.update(self.state[number] for number in changed)

    @property
    def draws(self) -> bool:
        return any(op.name in DRAWS for op in self.ops)

    @functools.cached_property
    def key(self) -> Key:
        """Equal for tapes that differ only in their numbers."""
        ops = [(op.func, repr((op.args, op.kwargs)), op.keeps_gradient) for op in self.ops]
        literals = [(slot, *t.flatten().tolist()) for slot, t in self.literals.items()]
        trained = [self.state[number] for number in self.trained]
        return Key(*ops, *literals, *self.forms, tuple(self.outputs), tuple(trained))
