"""All that covey knows of PyTorch's private names and frames. A new PyTorch may change any of it.

The one exception is the names of ATen ops, such as `_softmax`, which stand beside their rules.
Most entries are aliases or attribute getters, so that they add no Python call to a step.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils.hooks
from torch import Tensor, nn, overrides
from torch.utils import _python_dispatch, _pytree

# Pytrees and tensors

tree_leaves, tree_flatten = _pytree.tree_leaves, _pytree.tree_flatten
tree_map, tree_map_only = _pytree.tree_map, _pytree.tree_map_only
tree_unflatten, register_pytree_node = _pytree.tree_unflatten, _pytree.register_pytree_node

TensorBase = torch._C.TensorBase
pad_packed = torch._pad_packed_sequence
foreach_copy = torch._foreach_copy_
is_batched = torch._C._functorch.is_batchedtensor  # under torch.vmap
version_counter: Callable[[Tensor], int] = operator.attrgetter("_version")
is_view_of_another = Tensor._is_view  # to autograd, which `detach` and `.data` are not
storage_id: Callable[[Any], int] = operator.attrgetter("_cdata")


def version_of(tensor: Tensor) -> int:
    """Grows with each write in place. An inference tensor has no counter."""
    return 0 if tensor.is_inference() else tensor._version


# The tables of those that get its gradient, and of those that run once that is in `.grad`.
gradient_hooks: Callable[[Tensor], tuple[Any, Any]] = operator.attrgetter(
    "_backward_hooks", "_post_accumulate_grad_hooks"
)


def is_held_once(tensor: Tensor) -> bool:
    """Whether no view shares its memory. The count includes the object that is asked."""
    return bool(torch._C._storage_Use_Count(storage_id(tensor.untyped_storage())) <= 2)


def memory_holders(tensors: Iterable[Tensor]) -> Iterator[int]:
    """For each, a count that rises with every view of its memory."""
    return map(torch._C._storage_Use_Count, map(storage_id, map(Tensor.untyped_storage, tensors)))


def tensor_holders(tensors: Iterable[Tensor]) -> Iterator[int]:
    """For each, a count that rises with every tensor whose `.grad` it is."""
    return map(Tensor._use_count, tensors)


def uncoalesced_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    return sparse._indices(), sparse._values()


def untyped_storage(storage: Any) -> Any:
    """A TypedStorage's memory, without the warning of its public method. Else the argument."""
    return getattr(storage, "_untyped_storage", storage)


def typed_storage(storage: Any, dtype: torch.dtype) -> Any:
    """As PyTorch's own functions for unpickling expect a storage."""
    return torch.TypedStorage(wrap_storage=untyped_storage(storage), dtype=dtype, _internal=True)


run_backward = torch.autograd.Variable._execution_engine.run_backward


class OwnFunction(torch.autograd.Function):
    """A function of covey's, which a trace takes for one of PyTorch's ops."""


def is_custom(node: Any) -> bool:
    """Whether an autograd node is that of a user's torch.autograd.Function."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    return not issubclass(getattr(node, "_forward_cls", object), OwnFunction)


def gradient_edge(tensor: Tensor) -> tuple[Any, int] | None:
    """Its autograd node, or None for a leaf, and which of that node's results it is."""
    try:
        return tensor.grad_fn, tensor.output_nr
    except RuntimeError:  # a view that was made under no_grad, and then written
        return None


def autograd_nodes(*tensors: Tensor) -> set[Any]:
    """All nodes of their backward graphs."""
    seen, pending = set(), [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return seen


def leaves_of(nodes: set[Any]) -> list[Tensor]:
    """The tensors whose gradients these autograd nodes accumulate."""
    return [node.variable for node in nodes if hasattr(node, "variable")]


# Ops and modes

schema_of: Callable[[Any], Any] = operator.attrgetter("_schema")
DisableTorchFunction = torch._C.DisableTorchFunction
FOREACH = "_foreach_"  # begins the name of each function that maps an op over lists
TorchDispatchMode = _python_dispatch.TorchDispatchMode
disable_dispatch_modes = _python_dispatch._disable_current_modes
has_function_mode = torch._C._is_torch_function_mode_enabled
current_function_mode: Callable[[], Any] = overrides._get_current_function_mode
pop_function_mode: Callable[[], Any] = overrides._pop_mode_temporarily


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Its wrapper would import the compiler, and be observed as if it were the step's code."""
        return False


# Within torch.vmap

_functorch: Any = torch._C._functorch


def unbatched(tensor: Tensor) -> tuple[Tensor, int | None]:
    """The plain tensor behind it, and which of its axes vmap runs over, if any."""
    plain, axis = _functorch._unwrap_batched(tensor, _functorch.current_level())
    return plain, axis


def batched(plain: Tensor, axis: int) -> Tensor:
    tensor: Tensor = _functorch._add_batch_dim(plain, axis, _functorch.current_level())
    return tensor


class OutsideVmap:
    """For work on plain tensors that vmap forbids, such as making a leaf."""

    def __enter__(self) -> None:
        self._layer = _functorch.pop_dynamic_layer_stack()

    def __exit__(self, *exception: object) -> None:
        _functorch.push_dynamic_layer_stack(self._layer)


# Modules

SUBMODULES = "_modules"
MODULE_TABLES = ("_parameters", "_buffers", SUBMODULES)  # in a module's `__dict__`
MODULE_FIELDS = frozenset(vars(nn.Module()))
HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "_hooks" in name)
# They read only the module's tables, or the name that their caller gave.
MODULE_ACCESSORS = [vars(nn.Module)[name].__code__ for name in ("__getattr__", "__setattr__")]
own_buffers: Callable[[Any], dict[str, Tensor | None]] = operator.attrgetter("_buffers")
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
unsaved_buffers: Callable[[Any], set[str]] = operator.attrgetter(UNSAVED_BUFFERS)


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


# Optimizers and schedulers

_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(len).__code__  # around every `step`


def takes_step_hooks(optimizer: Any) -> bool:
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def step_hooks(optimizer: Any) -> tuple[Any, Any, Any, Any]:
    """The tables of the hooks before its step and of those after it, two each, in their order."""
    everyone: Any = sys.modules["torch.optim.optimizer"]
    return (
        everyone._global_optimizer_pre_hooks,
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        everyone._global_optimizer_post_hooks,
    )


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(step_hooks(optimizer))


def bare_step(optimizer: Any) -> Any:
    """The `step` of its class, without the wrapper that calls hooks; None if it has no wrapper."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "__code__", None) is _STEP_WRAPPER else None


def take_step(optimizer: Any) -> None:
    """Without the wrapper that calls hooks and the profiler, if it has none to call. That pays
    for what the loop engine adds to a small model's step."""
    step = None if "step" in vars(optimizer) else bare_step(optimizer)
    if step and not (has_step_hooks(optimizer) or torch._C._autograd._profiler_enabled()):
        step(optimizer)
    else:
        optimizer.step()


def is_wrapped_by_scheduler(step: Any) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def mark_wrapped_by_scheduler(step: Any) -> None:
    """Or a scheduler would warn that its optimizer's step has been replaced."""
    step._wrapped_by_lr_sched = True


def mark_stepped(optimizer: Any) -> None:
    """Or its scheduler would warn that it has taken no step, where an engine takes them."""
    optimizer._opt_called = True


def set_last_rates(scheduler: Any, rates: list[Any]) -> None:
    scheduler._last_lr = rates


def is_composite(scheduler: Any) -> bool:
    return hasattr(scheduler, "_schedulers")


def nested_schedulers(scheduler: Any) -> list[Any]:
    """The scheduler, and all that it chains."""
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(s for child in inner for s in nested_schedulers(child))]


# Updates and loss scaling on a GPU

foreach_add, foreach_mul = torch._foreach_add_, torch._foreach_mul
foreach_norm, foreach_scale = torch._foreach_norm, torch._foreach_mul_
fused_adam, fused_adamw, fused_sgd = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_
unscale, update_scale = torch._amp_foreach_non_finite_check_and_unscale_, torch._amp_update_scale_
# The arguments of `update_scale`, less the third.
SCALER_FIELDS = (
    *("_scale", "_growth_tracker"),
    *("_growth_factor", "_backoff_factor", "_growth_interval"),
)


def awaits_update(scaler: Any) -> bool:
    return bool(scaler._per_optimizer_states)


def abandon_pool(gpu: int, pool: Any) -> None:
    """After a failed capture, an older PyTorch goes on allocating for it, and frees no memory."""
    names = ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool")
    end = next(getattr(torch._C, name) for name in names if hasattr(torch._C, name))
    try:
        end(gpu, pool)
    except RuntimeError:  # it has been ended
        return
    torch._C._cuda_releasePool(gpu, pool)


# How modules and optimizers save and load their state

_STATE_METHODS = (
    *("state_dict", "load_state_dict", "get_extra_state", "set_extra_state"),
    *("_save_to_state_dict", "_load_from_state_dict"),
)
# In an object's `__dict__`: its own methods, and the tables of its hooks.
STATE_OVERRIDES = (
    *_STATE_METHODS,
    *(name for name in HOOK_TABLES if "state_dict" in name),
    *(
        f"_optimizer_{of}state_dict_{when}_hooks"
        for of in ("", "load_")
        for when in ("pre", "post")
    ),
)
module_state_methods = operator.attrgetter(*_STATE_METHODS)
optimizer_state_methods = operator.attrgetter(*_STATE_METHODS[:2])
# Those of the norms only adapt states from older versions.
STOCK_STATE_METHODS = (
    *map(module_state_methods, (nn.Module, nn.BatchNorm1d, nn.InstanceNorm1d)),
    optimizer_state_methods(torch.optim.Optimizer),
)


# Precision

# Each reads a switch on which TF32 depends, several times as fast as torch.backends does.
TF32_SETTINGS: tuple[Callable[[], Any], ...] = (
    tuple(
        functools.partial(torch._C._get_fp32_precision_getter, "cuda", op)
        for op in ("matmul", "conv", "rnn")
    )
    if hasattr(torch._C, "_get_fp32_precision_getter")
    else (torch._C._get_cublas_allow_tf32, torch._C._get_cudnn_allow_tf32)
) + (torch._C._get_cudnn_enabled,)


# What jobs need

COMPILER = "torch._dynamo"
# `is_available` and `device_count` ask one of these, and keep no answer until CUDA has started.
GPU_COUNTERS = [
    (holder, name)
    for holder, name in ((torch._C, "_cuda_getDeviceCount"), (torch.cuda, "_device_count_nvml"))
    if hasattr(holder, name)
]
OPERATOR_REGISTRIES = ("torch.library", "torch._library")
AUTOCAST_SETTINGS = ("device", "fast_dtype", "_enabled")
when_cuda_starts: Callable[[Any], None] = torch.cuda._lazy_call


def operator_count() -> int:
    """Of the definitions and kernels that Python code has registered."""
    return len(torch.library._defs) + len(torch.library._impls)


def is_compiled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


# What guards need, to judge the code of PyTorch that a step reaches

OP_NAMESPACE = torch._C._VariableFunctions
OP_PREFIX = "_VariableFunctionsClass."  # of the qualified name of each function in it
OP_MODULES = "torch._C._nn torch._C._linalg torch._C._fft torch._C._special torch._C._sparse"
# Patterns for the pure functions of these modules, other than ops.
CORE_MODULES = "torch torch._C torch._C._functorch"
QUERIES = r"_{0,2}(cuda_)?(get|is|has|are|len)_?[A-Za-z]\w*"
SCOPED_SETTERS = (  # for `with` blocks
    r"_set_grad_enabled|_?set_autocast_\w+|autocast_\w+_nesting|clear_autocast_cache"
    r"|_(push_on|pop)_torch_function_stack"
)
HELPERS = (
    r"_disabled_torch_\w+_impl|_infer_size|_log_api_usage_once|_parse_to|_add_docstr|unwrap_if_dead"
    r"|_group_tensors_by_device_and_dtype"
)
# Python code that only looks at its arguments, and caches what it finds.
CACHING_MODULES = frozenset(
    {"torch._ops", "torch._library.simple_registry"}
    | {"torch.nn.attention", "torch.autograd.profiler"}
)
# Once anything has been compiled, this function enters each new nn.Module in a table, whose class
# is in this module.
MODULE_TAGGER = ("torch._dynamo.mutation_guard", "tag")
HOOK_NUMBERER = ("torch.utils.hooks", "__init__")  # which counts all hooks that were ever added
MODULE_TAGS_HOME = "torch._dynamo.utils"


def untraceable_call(frame: FrameType) -> tuple[Any, Any] | None:
    """The function and its first argument, if this frame of PyTorch's is about to ask for the
    compiler or the accelerator on its behalf."""
    module, name = dict.get(frame.f_globals, "__name__"), frame.f_code.co_name
    if (module, name) == ("torch._compile", "inner"):
        return frame.f_locals["fn"], next(iter(frame.f_locals["args"]), None)
    if module == "torch.optim.optimizer" and name.endswith("graph_capture_health_check"):
        return type(frame.f_locals["self"]).step, frame.f_locals["self"]
    return None


# What tracing tells by the frames that called a function

ALIGNMENT_PROBE = "_nested_tensor_from_mask_left_aligned"


def _past_modes(frame: FrameType) -> FrameType:
    while frame.f_code.co_name in ("call_user", "__torch_function__") and frame.f_back:
        frame = frame.f_back
    return frame


def is_guessing_causality(caller: FrameType) -> bool:
    """Transformer layers compare their mask with the causal one, only to give a kernel a hint."""
    return _past_modes(caller).f_code.co_name == "_detect_is_causal_mask"


def is_adding_hook(caller: FrameType) -> bool:
    return _past_modes(caller).f_globals.get("__name__") == nn.Module.__module__


def is_adding_full_hook(caller: FrameType) -> bool:
    return _past_modes(caller).f_globals.get("__name__") == torch.utils.hooks.__name__


def is_dropping_gradients(caller: FrameType) -> bool:
    """Module.zero_grad looks at each gradient, but only to see whether it must drop one."""
    frame = _past_modes(caller)
    return frame.f_code is nn.Module.zero_grad.__code__ and bool(frame.f_locals["set_to_none"])


def batches_averaged(caller: FrameType) -> Tensor | None:
    """Their count, if the caller is a batch norm that averages its statistics over all batches."""
    frame = _past_modes(caller)
    while frame.f_code.co_name in ("handle_torch_function", "batch_norm") and frame.f_back:
        frame = _past_modes(frame.f_back)
    if frame.f_code is not nn.BatchNorm1d.forward.__code__:
        return None
    layer = frame.f_locals["self"]
    averages = layer.momentum is None and layer.training and layer.track_running_stats
    return layer.num_batches_tracked if averages else None


def pads_to_a_given_length(caller: FrameType) -> bool:
    """Then pad_packed_sequence asks for the longest length only to see that it fits."""
    frame = _past_modes(caller)
    is_padding = frame.f_code is nn.utils.rnn.pad_packed_sequence.__code__
    return is_padding and frame.f_locals["total_length"] is not None


def imitate_shortcut(caller: FrameType) -> None:
    """In inference TransformerEncoder drops a batch's padding, and puts zeros in its place at the
    end, unless a mode is watching. This makes its last layer give those zeros."""
    frame = _past_modes(caller)
    if frame.f_code.co_name != "_get_seq_len" or frame.f_back is None:
        return
    names = frame.f_back.f_locals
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


def register_pytree_as(subclass: type, sequence: type) -> None:
    """Has PyTorch take the subclass apart as it does the sequence, and rebuild the sequence."""
    node = _pytree.SUPPORTED_NODES[sequence]
    register_pytree_node(
        subclass,
        lambda items: (list(items), None),
        node.unflatten_fn,
        flatten_with_keys_fn=node.flatten_with_keys_fn,
    )
