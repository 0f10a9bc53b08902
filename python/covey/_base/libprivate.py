"""The declarations of src/jobs/private.h and src/population/population.h."""

import enum
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)

from covey._base.libcovey import Status, error_for, load

JOB_LIMIT = 1_000_000


class Load(Structure):
    _fields_ = (("cost", c_double), ("bytes", c_double))


class Capacity(Structure):
    _fields_ = (("speed", c_double), ("room", c_double), ("cost", c_double))


PolicyKind = enum.IntEnum("PolicyKind", "NO_POLICY PBT ASHA EARLY_STOPPING", start=0)
Action = enum.IntEnum("Action", "GO_ON KEEP_AS_BEST STOP COPY", start=0)


class PolicySpec(Structure):
    _fields_ = (
        ("kind", c_int),
        ("maximizes", c_bool),
        ("fraction", c_double),
        *((name, c_int64) for name in ("every", "grace", "reduction", "patience")),
        ("is_synchronous", c_bool),
    )


lib = load(
    "libcovey_jobs.so",
    {
        "jobs_error": (c_char_p,),
        "segment_create": (c_int, POINTER(c_int)),
        "segment_append": (c_int, POINTER(c_int64), c_int, c_void_p, c_int64, c_bool),
        "segment_discard": (None, c_int, c_int64, c_int64),
        "segment_map": (c_int, POINTER(c_void_p), c_int, c_int64, c_int64),
        "segment_attach": (c_int, POINTER(c_void_p), c_int, c_int, c_uint64, c_int64, c_int64),
        "segment_unmap": (None, c_void_p, c_int64),
        "segment_holds": (c_bool, c_int, c_int64, c_void_p, c_int64),
        "range_check": (c_int, c_int, c_double, c_double),
        "range_draw": (c_double, c_int, c_double, c_double, c_uint64, c_char_p, c_int64),
        "range_explore": (c_double, c_int, *[c_double] * 3, c_uint64, c_char_p, c_int64),
        "range_explore_steps": (c_double, *[c_double] * 3, c_uint64, c_char_p, c_int64),
        "policy_check": (c_int, POINTER(PolicySpec)),
        "board_create": (c_int, POINTER(c_void_p), POINTER(PolicySpec), c_int, c_uint64),
        "board_destroy": (None, c_void_p),
        "board_rank": (c_int, c_void_p, c_void_p, c_void_p, c_void_p),
        "copy_spans": (None, c_void_p, c_void_p, c_void_p, c_int64),
        "list_cores": (c_int, POINTER(c_int), c_int),
        "cache_folder": (c_bool, c_char_p, c_size_t),
        "shortage_in": (c_int, c_char_p, c_size_t),
        "spread": (c_int, POINTER(c_int), POINTER(Load), c_int, POINTER(Capacity), c_int),
        "server_next": (c_int64, POINTER(c_int), c_char_p, c_int64, c_int, c_int, c_int, c_bool),
        "server_follow": (None,),
        "server_compact": (None,),
        "server_forked": (None, c_int),
        "keeper_open": (c_void_p, c_int, c_bool),
        "keeper_next": (c_bool, c_void_p),
        "keeper_enter": (c_void_p, c_void_p, POINTER(c_int64)),
        "keeper_watch": (None, c_void_p, c_int),
    },
)


def last_error() -> str:
    return str(lib.covey_jobs_error().decode(errors="replace"))


def check(status: int) -> None:
    if status != Status.OK:
        raise error_for(status, last_error())


def check_job_count(count: int) -> None:
    if count > JOB_LIMIT:
        raise ValueError(f"that is over the limit of {JOB_LIMIT:,} jobs in a run")
