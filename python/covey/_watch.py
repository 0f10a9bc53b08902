"""The modes through which a rehearsal sees what PyTorch is asked to do."""

import inspect
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from covey._aten.losses import REDUCTIONS
from covey._encoders import ALIGNMENT_PROBE, imitate_shortcut
from covey._library import lib
from covey._listener import Listener, location, storage_of, tensors_in

# Each hands a tensor's values to Python or reaches into autograd, mostly without any op.
_PLACING = frozenset({"to", "cuda", "cpu", "pin_memory"})
_ESCAPES = frozenset(
    """item tolist numpy __array__ __bool__ __int__ __float__ __index__ __complex__ __contains__
    __dlpack__ __repr__ __format__ __reduce_ex__ __deepcopy__ __set__ __delete__ apply_ map_ map2_
    data_ptr storage untyped_storage register_hook register_post_accumulate_grad_hook retain_grad
    backward grad _grad grad_fn requires_grad_ detach_ _version""".split()  # noqa: SIM905
)
_DISTRIBUTION = torch.distributions.Distribution.__module__
_HARMLESS_ON_CONSTANTS = frozenset(
    {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "requires_grad_"}
)
# Each reads lengths from a tensor without any op.
_MEASURING = frozenset({"_pack_padded_sequence", "_pad_packed_sequence", "ctc_loss"})
_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
# Each reads the tensors in a list without any op.
_CONSTRUCTORS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)

# An op whose operands' sizes multiply to less than this cannot have a very large result.
_WORTH_ESTIMATING = 2**28
_WORTH_ASKING = 2**25  # bytes


@dataclass(frozen=True)
class Bound:
    """What an op requires of some elements of each row of one tensor of the batch."""

    column: int
    elements: tuple[int, ...]  # flat positions within a row
    classes: int | None  # None for probabilities
    ignored: int | None
    is_index: bool = False  # into an embedding, and not a label


def outside(values: Tensor, classes: int | None, ignored: int | None) -> Tensor:
    if classes is None:
        return ~((values >= 0) & (values <= 1))
    values = values.long()
    return ((values < 0) | (values >= classes)) & (values != (0 if ignored is None else ignored))


class OutOfRange(ValueError):
    """Raised before an op would fail on a GPU, where that ends all use of the card."""


class OpWatcher(TorchDispatchMode):
    """Passes ops to the recorder, and notes what any engine needs to know of them."""

    def __init__(
        self, recorder: Listener, state: Sequence[Tensor], batch: Sequence[Any], bounds: list[Bound]
    ) -> None:
        TorchDispatchMode.__init__(self)
        self.recorder = recorder
        self.recording = True
        self._bounds = bounds
        self.backups: dict[int, Tensor] = {}  # of the state that was written, by its number
        self._state = state
        self._numbers: dict[int, list[int]] = {}
        for number, tensor in enumerate(state):
            if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.numel():
                self._numbers.setdefault(storage_of(tensor), []).append(number)
        # By storage: the batch's tensors, their casts, and which flat position each element has.
        self._columns: dict[int, tuple[int, Tensor, Any]] = {
            storage_of(leaf): (column, leaf, None)
            for column, leaf in enumerate(batch)
            if isinstance(leaf, Tensor) and leaf.dim()
        }

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            _check_memory(func, args, kwargs)
            written = _written(func, name, args, kwargs)
            if written and self.recording:
                self.recorder.expect_write(name, func, args, kwargs)
            for tensor in written:
                self._columns.pop(storage_of(tensor), None)
                for number in self._numbers.get(storage_of(tensor), ()):
                    if number not in self.backups:
                        self.backups[number] = self._state[number].detach().clone()
            if name in ("nll_loss_forward", "nll_loss2d_forward"):
                self._require(args[1], args[0].shape[min(1, args[0].dim() - 1)], args[4])
            elif name == "binary_cross_entropy":
                self._require(args[1], None, None)
            elif name == "embedding":
                self._require(args[1], len(args[0]), None, is_index=True)
            if name == ALIGNMENT_PROBE:  # `imitate_shortcut` asks again, in every step
                return True
            if name == "as_strided_" and _changes_nothing(*args):
                return func(*args, **kwargs)
            result = func(*args, **kwargs)
            if name in ("_to_copy", "clone"):
                self._follow_copy(args[0], result)
            if func.namespace != "aten":
                self.recorder.refuse(f"{func}{location()} is not supported")
            elif self.recording:
                self.recorder.record(name, func, with_defaults(func, args), kwargs, result)
        return result

    def _origin(self, tensor: Tensor) -> tuple[int, Tensor, Tensor] | None:
        """The column that a tensor views, its batch, and where in that each element comes from."""
        if storage_of(tensor) not in self._columns:
            return None
        column, leaf, copied = self._columns[storage_of(tensor)]
        positions = torch.arange(leaf.numel(), device="cpu") if copied is None else copied[1]
        return (
            column,
            leaf,
            positions.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()),
        )

    def _follow_copy(self, source: Tensor, copy: Tensor) -> None:
        keeps_values = copy.dtype == source.dtype or copy.dtype.itemsize >= 4
        origin = self._origin(source) if copy.is_contiguous() and keeps_values else None
        if origin is not None:
            # The copy is kept alive, so that its address stays its own.
            self._columns[storage_of(copy)] = (*origin[:2], (copy, origin[2].flatten().clone()))

    def _require(
        self, target: Tensor, classes: int | None, ignored: int | None, *, is_index: bool = False
    ) -> None:
        origin = self._origin(target)
        if origin is not None:
            column, leaf, positions = origin
            positions = positions.unique()
            elements = (positions % leaf[0].numel()).unique()
            if len(positions) == len(elements) * len(leaf):  # the same in every row
                bound = Bound(column, tuple(elements.tolist()), classes, ignored, is_index)
                self._bounds.append(bound)
        if target.is_cuda and (bad := target[outside(target, classes, ignored)]).numel():
            raise OutOfRange(f"{bad[0].item()} is out of range{location()}")


def _changes_nothing(tensor: Tensor, shape: Any, strides: Any, offset: Any = None) -> bool:
    """Global pooling gives its axes of size 1 other strides, to call the result channels-last."""
    return (
        tensor.shape == tuple(shape)
        and offset is None
        and all(n == 1 or a == b for n, a, b in zip(shape, strides, tensor.stride(), strict=True))
    )


def with_defaults(func: Any, args: Sequence[Any]) -> list[Any]:
    """The dispatcher leaves out trailing arguments that equal their defaults."""
    omitted = func._schema.arguments[len(args) :]
    return [*args, *(argument.default_value for argument in omitted if not argument.kwarg_only)]


def _written(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    written: list[Any] = []
    if name.endswith("batch_norm") and args[5]:  # whose schema does not admit it
        written += args[3:5]
    if func._schema.is_mutable:
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                written.append(
                    args[position] if position < len(args) else kwargs.get(argument.name)
                )
    return tensors_in(written)


def _check_memory(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Refuses a result that the kernel would grant and then kill the process for."""
    tensors = [a for a in args if isinstance(a, Tensor)]
    if not tensors or not tensors[0].is_cpu or func.is_view:
        return
    if max(math.prod(t.numel() for t in tensors), 32 * tensors[0].numel()) < _WORTH_ESTIMATING:
        return
    try:
        meta_args, meta_kwargs = pytree.tree_map_only(
            Tensor, lambda t: torch.empty_like(t, device="meta"), (args, kwargs)
        )
        results = pytree.tree_leaves(func(*meta_args, **meta_kwargs))
    except Exception:  # the real op will say what is wrong, if anything is
        return
    needed = sum(r.nbytes for r in results if isinstance(r, Tensor))
    # Twice, for its gradient or the next op's result.
    if needed > _WORTH_ASKING and 2 * needed > (free := lib.covey_available_memory()):
        raise MemoryError(
            f"{func.overloadpacket}{location()} gives {needed / 1e9:.3g} GB, which a step needs "
            f"twice, and {free / 1e9:.3g} GB of memory is free; try a smaller batch_size"
        )


def _holds_tensors(arguments: Sequence[Any]) -> bool:
    return bool(tensors_in([a for a in arguments if not isinstance(a, Tensor)]))


def _reads_lengths(name: str, args: Sequence[Any]) -> bool:
    if name in _RECURRENT:
        return len(args) < 4 or not isinstance(args[3], bool)  # of a packed sequence
    return name in _MEASURING or (name == "tensor_split" and len(tensors_in(args)) > 1)


def _fills_mask(x: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == x.shape
    return is_mask and type(value) in (int, float) and x.is_floating_point()


class LossCall(NamedTuple):
    """A call of one of torch.nn.functional's losses, which pass on all their options by name."""

    result: Any
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]


class FunctionWatcher(TorchFunctionMode):
    """Sees the calls that emit no op, and keeps some functions in one piece."""

    def __init__(self, ops: OpWatcher) -> None:
        super().__init__()
        self._ops = ops
        self.losses: list[LossCall] = []
        self.calls: list[Any] = []  # what was computed, in words that no device changes
        self.autocasts_on_gpus = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = shown = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            shown = getattr(func.__self__, "__name__", name)
        recorder, caller = self._ops.recorder, sys._getframe(1)
        if caller.f_code.co_name == "_get_seq_len" and caller.f_back:
            imitate_shortcut(caller.f_back)
        is_harmless = name in _HARMLESS_ON_CONSTANTS and recorder.is_constant(args[0])
        if (
            name == "__bool__"
            and not is_harmless
            and caller.f_code.co_name == "_detect_is_causal_mask"
        ):
            return False  # so the mask is applied as it is, which gives the same
        # Older PyTorch checks a distribution's arguments with a plain branch.
        is_check = name == "_is_all_true" or (
            name == "__bool__" and caller.f_globals.get("__name__") == _DISTRIBUTION
        )
        if is_check and not recorder.is_constant(args[0]):
            recorder.refuse(
                f"a distribution without validate_args=False{location()} cannot be traced"
            )
        if (name in _ESCAPES or shown in _ESCAPES) and not is_harmless:
            what = "a branch on a tensor" if name == "__bool__" else f"Tensor.{shown}"
            recorder.refuse(f"{what}{location()} cannot be traced")
        if name in _CONSTRUCTORS and _holds_tensors([*args, *kwargs.values()]):
            recorder.refuse(f"{name} of a list of tensors{location()} cannot be traced")
        if _reads_lengths(name, args):
            recorder.refuse(f"{name} with a tensor of lengths{location()} cannot be traced")
        if name == "__setitem__" and _fills_mask(*args):
            args[0].masked_fill_(*args[1:])  # which older PyTorch makes an index_put_
            result = None
        elif name not in recorder.keeps_whole:
            result = func(*args, **kwargs)
        elif func is F.cross_entropy:
            result = self._cross_entropy(args, kwargs)
        else:
            result = self._unrecorded(func, args, kwargs)
            self._record(name, args, kwargs, result)
        self._note_call(name, args, kwargs, result)
        if "reduction" in kwargs:
            self.losses.append(LossCall(result, func, args, kwargs))
        return result

    def _note_call(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        results = result if isinstance(result, tuple | list) else [result]
        forms = [(t.dtype, t.shape) for t in results if isinstance(t, Tensor)]
        if name in _PLACING:
            if result.dtype != args[0].dtype:
                self.calls.append((name, *forms))
        elif forms:
            given = [*args, *(value for key, value in kwargs.items() if key != "device")]
            options = [repr(x) for x in given if isinstance(x, int | float | str)]
            self.calls.append((name, *options, *forms))
            self.autocasts_on_gpus |= torch.is_autocast_enabled("cuda")

    def _unrecorded(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._ops.recording = False
        try:
            return func(*args, **kwargs)
        finally:
            self._ops.recording = True

    def _record(self, name: str, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        with _disable_current_modes():  # or the rule's own ops would be recorded
            self._ops.recorder.record(name, None, args, kwargs, result)

    def _cross_entropy(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        bound = _CROSS_ENTROPY.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if given["size_average"] is not None or given["reduce"] is not None:
            return F.cross_entropy(*args, **kwargs)
        result = self._unrecorded(F.cross_entropy, args, kwargs)
        given["reduction"] = REDUCTIONS.get(given["reduction"], REDUCTIONS["mean"])
        names = ("input", "target", "weight", "reduction", "ignore_index", "label_smoothing")
        self._record("cross_entropy_loss", [given[n] for n in names], {}, result)
        return result
