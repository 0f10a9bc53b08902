"""The declarations of include/covey.h. ctypes releases the GIL around every call."""

import ctypes
import enum
import sys
from collections.abc import Sequence
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int64,
    c_uint,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

MAX_RANK = 8

Status = enum.IntEnum("Status", "OK INVALID NO_MEMORY SYSTEM RUNNING CANCELLED DIVERTED", start=0)
Function = enum.IntEnum(
    "Function",
    "NEG ABS SQRT EXP LOG LOG1P SIN COS RELU GELU GELU_TANH SILU TANH SIGMOID SOFTPLUS TRUNC "
    "ADD SUB MUL DIV POW MAXIMUM MINIMUM LEAKY_RELU LESS LESS_EQUAL EQUAL EXPM1 ERF ATAN ROUND "
    "FMOD REMAINDER FLOOR_DIVIDE BITWISE_AND BITWISE_OR BITWISE_XOR SHIFT_LEFT SHIFT_RIGHT "
    "BFLOAT16",
    start=0,
)
Reduction = enum.IntEnum("Reduction", "SUM MEAN PRODUCT MAX MAX_FIRST LOG_SUM_EXP NORM", start=0)
ScatterKind = enum.IntEnum("ScatterKind", "SCATTER_SET SCATTER_ADD SCATTER_MAX", start=0)
LossKind = enum.IntEnum("LossKind", "CROSS_ENTROPY NLL MSE L1 HUBER BCE BCE_WITH_LOGITS", start=0)
LossReduction = enum.IntEnum("LossReduction", "LOSS_MEAN LOSS_SUM LOSS_EACH", start=0)
Cell = enum.IntEnum("Cell", "RNN_TANH RNN_RELU GRU LSTM", start=0)
Dtype = enum.IntEnum("Dtype", "FLOAT32 FLOAT64 INT64 INT32 UINT8", start=0)
Algorithm = enum.IntEnum("Algorithm", "SGD ADAM RMSPROP", start=0)

_Pair = c_int * 2


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Shape(Structure):
    _fields_ = (("rank", c_int), ("dims", c_int64 * MAX_RANK))

    @classmethod
    def of(cls, dims: Sequence[int]) -> "Shape":
        return cls(len(dims), tuple(dims[:MAX_RANK]))


class Conv(Structure):
    _fields_ = (*_fields(_Pair, "stride padding dilation"), ("groups", c_int))


class Pool(Structure):
    _fields_ = (
        *_fields(_Pair, "size stride padding dilation"),
        ("divisor", c_int),
        *_fields(c_bool, "adaptive ceil_mode exclude_padding"),
    )


class Norm(Structure):
    _fields_ = (
        *_fields(c_int, "weight bias running_mean running_var momentum eps"),
        ("training", c_bool),
    )


class RecurrentOptions(Structure):
    _fields_ = (
        *_fields(c_int, "cell input_weight state_weight input_bias state_bias projection"),
        *_fields(c_int, "first_output first_memory mask"),
        ("reverse", c_bool),
    )


class RecurrentResults(Structure):
    _fields_ = _fields(c_int, "outputs last_output last_memory")


class AttentionOptions(Structure):
    _fields_ = (
        *_fields(c_int, "mask kept"),
        ("scale", c_float),
        *_fields(c_bool, "causal plain_softmax always_tiled"),
    )


class LossOptions(Structure):
    _fields_ = (
        *_fields(c_int, "reduction weight positive_weight smoothing delta"),
        ("ignores", c_bool),
        ("ignore_index", c_int64),
    )


class GradientOptions(Structure):
    _fields_ = (
        *_fields(POINTER(c_int), "of seeds"),
        ("count", c_int),
        ("wrt", POINTER(c_int)),
        ("wrt_count", c_int),
        ("fixed", POINTER(c_int)),
        ("fixed_count", c_int),
    )


class PlanOptions(Structure):
    _fields_ = (
        ("loss", c_int),
        ("outputs", POINTER(c_int)),
        ("output_count", c_int),
        *_fields(c_bool, "checks_only for_gpu sgd_only"),
        ("summed", c_int),
        ("has_host_outputs", c_bool),
        *_fields(c_int, "gpu_architecture allows_tf32 padded_rows"),
    )


class PlanInfo(Structure):
    _fields_ = (
        ("kernels", c_char_p),
        ("bytes", c_int64),
        ("passes", c_int),
        *_fields(c_int64, "flops moved_bytes"),
        ("source", c_char_p),
        ("uses_tf32", c_bool),
    )


class GpuInfo(Structure):
    _fields_ = (
        ("name", ctypes.c_char * 96),
        ("multiprocessors", c_int),
        ("memory", c_int64),
        ("is_verified", c_bool),
        ("architecture", c_int),
        ("fault", ctypes.c_char * 320),
    )


class Column(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int),
        ("shape", Shape),
        ("strides", POINTER(c_int64)),
        ("version", c_uint64),
    )


class Feed(Structure):
    _fields_ = (
        ("columns", POINTER(Column)),
        ("column_count", c_int),
        ("rows", c_void_p),
        *_fields(c_int64, "row_count first"),
        ("shuffle", c_bool),
        *_fields(c_uint64, "seed epoch"),
    )


class Optimizer(Structure):
    _fields_ = (
        ("algorithm", c_int),
        *_fields(c_bool, "maximize nesterov amsgrad centered decoupled"),
        *_fields(c_double, "lr weight_decay eps momentum decay dampening"),
    )


class State(Structure):
    _fields_ = (
        *_fields(c_void_p, "data momentum squares extra updates gradient"),
        ("group", c_int),
    )


class ProfileEntry(Structure):
    _fields_ = (("name", ctypes.c_char * 128), ("flops", c_int64), ("seconds", c_double))


class Task(Structure):
    _fields_ = (
        ("plan", c_void_p),
        ("feed", POINTER(Feed)),
        ("steps", c_int64),
        ("states", POINTER(State)),
        *_fields(c_int, "state_count group_count"),
        ("optimizers", POINTER(Optimizer)),
        ("scheduled", c_bool),
        ("clip_norm", c_double),
        *_fields(c_uint64, "seed stream first_step"),
        ("outputs", POINTER(c_void_p)),
        ("status", c_int),
        ("steps_done", c_int64),
        ("loss_sum", c_double),
        ("gpu", c_int),
        ("cuda_stream", c_void_p),
        ("profile", POINTER(ProfileEntry)),
        ("settings", POINTER(c_float)),
        ("shared_fraction", c_double),
    )


# The arguments after the graph. Each returns a value.
_BUILDERS: dict[str, tuple[Any, ...]] = {
    "input": (Shape,),
    "parameter": (Shape,),
    "buffer": (Shape,),
    "constant": (c_float,),
    "typed_input": (Shape, c_int),
    "typed_buffer": (Shape, c_int),
    "float64_constant": (c_double,),
    "int64_constant": (c_int64,),
    "cast": (c_int, c_int),
    "setting": (),
    "unary": (c_int, c_int),
    "binary": (c_int, c_int, c_int),
    "where": (c_int, c_int, c_int),
    "reduce": (c_int, c_int, c_uint),
    "softmax": (c_int, c_int),
    "log_softmax": (c_int, c_int),
    "standardize": (c_int, c_uint, c_int),
    "layer_norm": (c_int, c_int, c_int, c_int, c_int),
    "rms_norm": (c_int, c_int, c_int, c_int),
    "reshape": (c_int, Shape),
    "expand": (c_int, Shape),
    "permute": (c_int, POINTER(c_int)),
    "slice": (c_int, c_int, c_int64, c_int64, c_int64),
    "cat": (POINTER(c_int), c_int, c_int),
    "gather": (c_int, c_int, c_int),
    "scatter": (c_int, c_int, c_int, c_int, c_int),
    "argsort": (c_int, c_int, c_int64, c_bool),
    "identity": (c_int,),
    "detach": (c_int,),
    "expect": (c_int,),
    "matmul": (c_int, c_int, c_int),
    "attention": (c_int, c_int, c_int, AttentionOptions),
    "conv2d": (c_int, c_int, c_int, Conv),
    "conv_transpose2d": (c_int, c_int, c_int, Conv, c_int64, c_int64),
    "max_pool2d": (c_int, Pool),
    "avg_pool2d": (c_int, Pool),
    "batch_norm": (c_int, Norm),
    "random": (Shape,),
    "bernoulli": (Shape, c_int),
    "loss": (c_int, c_int, c_int, LossOptions),
    "assign": (c_int, c_int),
    "update": (c_int, c_int),
}

# The result, then the arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "available_cores": (c_int,),
    "available_memory": (c_int64,),
    "peak_flops": (c_double, c_double),
    "gpu_count": (c_int, POINTER(c_int)),
    "gpu_describe": (c_int, POINTER(GpuInfo), c_int),
    "gpu_free_memory": (c_int, POINTER(c_int64), c_int),
    "gpu_allowance": (c_int64, c_int),
    "gpu_declare_use": (None, c_int, c_int64),
    "graph_create": (c_int, POINTER(c_void_p)),
    "graph_destroy": (None, c_void_p),
    "graph_status": (c_int, c_void_p),
    "shape_of": (Shape, c_void_p, c_int),
    "dtype_of": (c_int, c_void_p, c_int),
    "recurrent": (RecurrentResults, c_void_p, c_int, RecurrentOptions),
    "gradients": (c_int, c_void_p, POINTER(c_int), GradientOptions),
    "plan_create": (c_int, POINTER(c_void_p), c_void_p, PlanOptions),
    "plan_destroy": (None, c_void_p),
    "plan_describe": (PlanInfo, c_void_p),
    "plan_trains": (c_bool, c_void_p, c_int),
    "shuffle": (c_int, c_void_p, c_int64, c_int64, c_int64, c_uint64, c_uint64),
    "tasks_finite": (None, POINTER(Task), c_int, c_void_p),
    "fleet_create": (c_int, POINTER(c_void_p), c_int),
    "fleet_destroy": (None, c_void_p),
    "fleet_start": (c_int, c_void_p, POINTER(Task), c_int),
    "fleet_wait": (c_int, c_void_p, c_double),
    "fleet_cancel": (None, c_void_p),
    "fleet_trim": (None, c_void_p),
    "fleet_trim_to": (None, c_void_p, c_int64),
    **{name: (c_int, c_void_p, *arguments) for name, arguments in _BUILDERS.items()},
}


def built_file(name: str) -> Path:
    # An editable install keeps what is built in a second folder of the package.
    paths = [Path(folder, name) for folder in sys.modules["covey"].__path__]
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        raise ImportError(f"{paths[0]} is missing: install covey with pip, which builds it")
    return path


def load(name: str, signatures: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    library = ctypes.CDLL(str(built_file(name)))
    for suffix, (result, *arguments) in signatures.items():
        function = getattr(library, f"covey_{suffix}")
        function.restype, function.argtypes = result, arguments
    return library


lib = load("libcovey.so", _SIGNATURES)


def last_error() -> str:
    return str(lib.covey_last_error().decode(errors="replace"))


class SystemFault(RuntimeError):
    """Of the operating system or a GPU's driver, and so no member's."""


def error_for(status: int, message: str) -> Exception:
    kinds: dict[int, type[Exception]] = {Status.INVALID: ValueError, Status.NO_MEMORY: MemoryError}
    kinds[Status.SYSTEM] = SystemFault
    return kinds.get(status, RuntimeError)(message)


def check(status: int) -> None:
    if status != Status.OK:
        raise error_for(status, last_error())


def array(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)
