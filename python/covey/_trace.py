"""Rehearses a member on one batch: finds bad input, and records its ops if they can be trusted."""

import contextlib
import functools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from covey._data import Block, copy_batch
from covey._graph import Graph, Unsupported
from covey._integers import Source
from covey._interrupt import Interrupts
from covey._listener import Listener
from covey._member import Member, Purpose
from covey._messages import first_line
from covey._recent import Key
from covey._recorder import Recorder
from covey._snapshot import Snapshot
from covey._vmap.tape import Tape, portable_ops
from covey._watch import Bound, FunctionWatcher, LossCall, OpWatcher, OutOfRange


@dataclass(frozen=True)
class Output:
    """A leaf of what inference returns: a recorded value, a column of the batch, or None."""

    value: Any = None
    column: int | None = None
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Averaging:
    """How the losses of batches make that of the whole set. By default, weighted by their rows."""

    summed: bool = False
    by_label: bool = False  # weighted by their labels that count
    class_weights: int | None = None  # the number of the member's tensor
    ignored: int | None = None


@dataclass(eq=False)
class Trace:
    refusal: str | None  # why what was recorded must not be used
    bounds: list[Bound]
    written: list[int]  # the member's tensors that the forward pass changes
    result_bytes: int
    is_pure: bool = False  # whether the forward pass was seen to leave Python's state alone
    averaging: Averaging = field(default_factory=Averaging)
    loss: Any = None
    outputs: list[Output] = field(default_factory=list)
    structure: Any = None  # of the outputs
    calls: list[Any] = field(default_factory=list)  # of PyTorch's functions
    autocasts_on_gpus: bool = False

    # For the native engine.
    graph: Graph = field(default_factory=Graph)
    counters: dict[int, int] = field(default_factory=dict)
    integer_limits: dict[Source, float] = field(default_factory=dict)

    tape: Tape | None = None  # for the vmap engine

    @functools.cached_property
    def needs(self) -> Key:
        """Equal for native traces that take the same state in the same order."""
        slots = [
            slot if isinstance(slot, int) else None if isinstance(slot, Tensor) else bytes(slot)
            for slot in self.graph.slots
        ]
        return Key(self.graph.constants, *slots, tuple(self.written), tuple(self.counters.items()))

    def results(self, block: Block, computed: Iterable[Tensor]) -> Any:
        """What inference gives for a block, with a leading axis of steps."""
        values = iter(computed)
        leaves = [
            next(values)
            if output.value
            else None
            if output.column is None
            else block.leaves(output.column, 0, block.steps).cpu()
            for output in self.outputs
        ]
        return pytree.tree_unflatten(leaves, self.structure)


def snapshot_of(member: Member, purpose: Purpose, *, undoable: bool = False) -> Snapshot:
    others = () if purpose is Purpose.PREDICT else (member.loss, member.forward)
    return Snapshot(member.model, *others, undoable=undoable)


@contextlib.contextmanager
def leaving_no_mark(member: Member, purpose: Purpose, changes: list[str]) -> Iterator[Snapshot]:
    """Puts back Python and random state, and lists in `changes` what Python state had changed."""
    snapshot = snapshot_of(member, purpose, undoable=True)
    dice = Snapshot(random.random.__self__, np.random.mtrand._rand, undoable=True)  # type: ignore[attr-defined]
    generators = [(g, g.get_state()) for g in member.generators()]
    identities = [
        (t, t.data, t.requires_grad)
        for t in snapshot.tensors
        if type(t) in (Tensor, torch.nn.Parameter) and t.is_leaf
    ]
    try:
        with member.cards()[0].current():
            yield snapshot
    finally:
        with Interrupts():
            for tensor, data, requires_grad in identities:
                tensor.data = data
                tensor.requires_grad = requires_grad
            for generator, state in generators:
                generator.set_state(state)
            if changed := snapshot.restore():
                changes.append(f"the forward pass changes {changed}")
            if dice.restore():
                changes.append("the forward pass draws from Python's or NumPy's random generator")


def _autograd_nodes(loss: Tensor) -> set[Any]:
    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return seen


def _custom_function(nodes: set[Any]) -> str | None:
    """Its forward is recorded as ordinary ops, whose gradient is not the one it asks for."""
    kinds = [type(n) for n in nodes if isinstance(n, torch.autograd.function.BackwardCFunction)]
    names = sorted(kind.__name__.removesuffix("Backward") for kind in kinds)
    return f"it uses the custom autograd.Function {names[0]}" if names else None


def _output(recorder: Listener, leaf: Any, columns: list[Any], versions: list[int]) -> Output:
    if leaf is None:
        return Output()
    if not isinstance(leaf, Tensor):
        raise Unsupported(f"it returns a {type(leaf).__name__}")
    for number, column in enumerate(columns):
        if leaf is column and leaf._version == versions[number]:
            return Output(column=number)
    if leaf.dtype == torch.float64 and isinstance(recorder, Recorder):
        raise Unsupported("it returns torch.float64")
    return Output(recorder.value_of(leaf), dtype=leaf.dtype)


def _averaging(
    member: Member, calls: list[LossCall], loss: Any, target: Any, tensors: list[Tensor]
) -> Averaging:
    """Known exactly where the loss is just what one of PyTorch's functions returned."""
    for call in reversed(calls):
        by_label = call.function in (F.cross_entropy, F.nll_loss) and (
            isinstance(target, Tensor)
            and not call.args[1].is_floating_point()
            and torch.equal(call.args[1].flatten(), target.flatten().to(call.args[1].dtype))
        )
        ignored = call.kwargs["ignore_index"] if by_label else None
        if call.result is loss:
            weights = call.kwargs.get("weight")
            if member.has_stock_loss():  # which may have been given a copy on the member's card
                weights = getattr(member.loss, "weight", None)
            number = next((n for n, tensor in enumerate(tensors) if tensor is weights), None)
            by_label &= weights is None or number is not None
            return Averaging(call.kwargs["reduction"] == "sum", by_label, number, ignored)
        if by_label:
            return Averaging(ignored=ignored)
    return Averaging()


def _checked_size(purpose: Purpose, result: Any) -> int:
    """The bytes of a result that can serve its purpose."""
    if purpose is Purpose.TRAIN and not result.requires_grad:
        raise ValueError("the loss depends on no parameter that requires a gradient")
    return sum(t.nbytes for t in pytree.tree_leaves(result) if isinstance(t, Tensor))


def _watched(
    member: Member,
    purpose: Purpose,
    batch: Any,
    snapshot: Snapshot,
    bounds: list[Bound],
    listener: type[Listener],
) -> Trace:
    trains = purpose is Purpose.TRAIN
    trained = {id(p) for p in member.optimized() if p.requires_grad} if trains else set()
    recorder = listener(snapshot.tensors, trained, trains)
    columns = pytree.tree_leaves(batch)
    try:
        if snapshot.hazard:
            raise Unsupported(snapshot.hazard)
        for column in columns:
            if not isinstance(column, Tensor):
                raise Unsupported(f"the batch holds a {type(column).__name__}")
            recorder.add_input(column)
    except Unsupported as reason:
        recorder.refuse(str(reason))
    versions = [getattr(column, "_version", 0) for column in columns]

    ops = OpWatcher(recorder, snapshot.tensors, columns, bounds)
    functions = FunctionWatcher(ops)
    # Saving nothing spares memory, and hides autograd's own detach, which looks like the user's.
    nothing_saved = torch.autograd.graph.saved_tensors_hooks(lambda t: None, lambda t: t)
    try:
        with (
            contextlib.nullcontext() if recorder.refusal else nothing_saved,
            portable_ops() if listener is Tape else contextlib.nullcontext(),
            functions,
            ops,
        ):
            result = member.compute(purpose, batch)
    finally:
        with Interrupts():
            for number, backup in ops.backups.items():
                snapshot.tensors[number].data.copy_(backup)

    size = _checked_size(purpose, result)
    leaves, structure = pytree.tree_flatten(result)
    trace = Trace(None, bounds, list(ops.backups), size)
    trace.calls, trace.autocasts_on_gpus = functions.calls, functions.autocasts_on_gpus
    if purpose is Purpose.EVALUATE:
        trace.averaging = _averaging(
            member, functions.losses, result[0], result[2], snapshot.tensors
        )
    nodes = _autograd_nodes(result) if trains else set()
    trace.refusal = snapshot.hazard or _custom_function(nodes) or recorder.refusal
    if trace.refusal is not None:
        return trace
    try:
        if trains:
            trace.loss = recorder.value_of(result)
        else:
            trace.outputs = [_output(recorder, leaf, columns, versions) for leaf in leaves]
            trace.structure = structure
        if isinstance(recorder, Recorder):
            trace.graph, trace.counters = recorder.graph, recorder.counters
            trace.integer_limits = recorder.integer_limits
        elif isinstance(recorder, Tape):
            outputs = [trace.loss] if trains else [o.value for o in trace.outputs if o.value]
            reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
            recorder.finish(outputs, reached, trace.written)
            trace.tape = recorder
    except Unsupported as reason:
        trace.refusal = str(reason)
    return trace


def _unwatched(member: Member, purpose: Purpose, batch: Any, snapshot: Snapshot) -> int:
    """Returns the size of the result."""
    backups = [(t, t.detach().clone()) for t in snapshot.tensors]
    try:
        result = member.compute(purpose, batch)
    finally:
        with Interrupts():
            for tensor, backup in backups:
                if not torch.equal(tensor, backup):
                    tensor.data.copy_(backup)
    return _checked_size(purpose, result)


def rehearse(
    member: Member, purpose: Purpose, batch: Any, bounds: list[Bound], listener: type[Listener]
) -> Trace:
    """Raises what the member's own code raises on this batch. Changes nothing but `bounds`."""
    changes: list[str] = []
    try:
        with leaving_no_mark(member, purpose, changes) as snapshot:
            if not snapshot.is_restorable:  # a rehearsal would take what the first step needs
                return Trace(snapshot.hazard, bounds, [], 0)
            own = copy_batch(batch, member.device())
            trace = _watched(member, purpose, own, snapshot, bounds, listener)
    except (MemoryError, OutOfRange):
        raise
    except Exception as error:
        failure = f"it fails when traced ({first_line(error)})"
    else:
        trace.refusal = trace.refusal or next(iter(changes), None)
        trace.is_pure = not changes
        return trace
    # Watching may be what it failed on, so only a failure without that is the user's.
    with leaving_no_mark(member, purpose, changes) as snapshot:
        size = _unwatched(member, purpose, copy_batch(batch, member.device()), snapshot)
    return Trace(failure, bounds, [], size)
