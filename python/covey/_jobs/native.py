"""The declarations of src/jobs/private.h."""

from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_uint64,
    c_void_p,
)

from covey._library import Status, error_for, load

JOB_LIMIT = 1_000_000


class Load(Structure):
    _fields_ = (("cost", c_double), ("bytes", c_double))


class Card(Structure):
    _fields_ = (("speed", c_double), ("room", c_double), ("cost", c_double))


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
        "words_read": (None, c_void_p, c_void_p, c_int64),
        "words_hold": (c_bool, c_void_p, c_void_p, c_int64),
        "spread": (c_int, POINTER(c_int), POINTER(Load), c_int, POINTER(Card), c_int),
        "server_next": (c_int, c_int, c_int, c_bool),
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
