"""Mirrors csrc/api.h, and each *_api.h beneath it, for ctypes."""

import ctypes
import enum
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int32, c_int64, c_void_p
from struct import Struct

import torch

# These are in the order of Fp4Type.
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float4_e2m1fn_x2)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class KernelInfo(ctypes.Structure):
    _fields_ = (
        ("backend", c_char_p),
        *_fields(c_int32, "layout operand_type tile_rows tile_columns tile_ctas max_resident_ctas"),
        ("fuses_swiglu", c_bool),
    )


class Weights(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "codes scales global_scales bias"),
        *_fields(c_int32, "experts n k split layout"),
    )


# Every call fills these in, which `struct` does many times faster than ctypes.

CALL = Struct(
    "7P"  # problems, host_sizes, device_sizes, scratch, stream, start_event, end_event
    "12s"  # CALL_COUNTS
    "i"  # device
)
CALL_COUNTS = Struct("3i")  # num_problems, kernel, max_resident_ctas

PROBLEM = Struct(
    "5P"  # descriptor, a, a_scales, row_scales, out
    "f"  # a_global_scale
    "12s"  # PROBLEM_SHAPE
    "i"  # first_expert
    "36s"  # PROBLEM_TRAITS
)
PROBLEM_SHAPE = Struct("3i")  # rows, n, k
PROBLEM_TRAITS = Struct(
    "=2i"  # groups, out_type
    "4?"  # a_scales_blocked, simple_epilogue, skips_uncovered, fuse_swiglu
    "3f"  # swiglu
    "4xq"  # codes_offset
)

OPERANDS = Struct(
    "7P"  # descriptor, a, a_scales, out, device_sizes, scratch, stream
    "f"  # a_global_scale
    "i"  # device
)

MOE = Struct(
    "4P"  # run and call of gate_up, and of down
    "7P"  # x, x_scales, x_global_scale, down_input_scales, ids, weights, out
    "6P"  # token_rows, pipeline, slot_rows, clipped, start_event, end_event
    "5i"  # tokens, top_k, first_expert, activation, router_weight_mode
    "3i"  # weights_type, value_type, out_type
    "3f"  # swiglu
    "2?"  # wide_ids, scale_per_token
    "0P"  # padding
)

IN_PLACE = Struct(
    "9P"  # sources, report, ids, weights, token_scales, token_rows, signals, tally, pipeline
    "5i"  # num_sources, tokens, top_k, first_expert, experts
    "3i"  # x_bytes, scale_bytes, out_bytes
)
SOURCE = Struct(
    "5P"  # x, x_scales, ids, weights, out
    "PQPP"  # signal
    "2i"  # first_token, tokens
    "f"  # x_global_scale
    "3PQ2i8x"  # pipeline, whose has_stalled is 0
)
REPORT = Struct(
    "3Q"  # nanoseconds, clipped
    "4i"  # has_stalled, routed_tokens, rows, experts, after which come expert_tokens
)
ORDER = Struct("P3Q")  # header, shape, caller, kind, after which comes the source
GRAPH = Struct("P4Q")  # graph, kind, calls, min_tokens, max_tokens
LAUNCHED = Struct("3Qd")  # order, sequence, clipped, held_seconds
MAX_EXPRESS_CALLERS = 64

WORK = Struct(
    "5P"  # stream, after_event, start_event, graph, end_event
    "2i"  # device, num_copies
)


class Progress(enum.IntEnum):
    COMPUTING = 0
    COMPUTED = 1
    DONE = 2


class BatchEvents(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "start_event end_event computed_event done_event"),
        *_fields(c_int32, "device progress"),
        *_fields(c_double, "kernel_seconds copy_out_seconds"),
    )


class Express(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "watched orders graphs callers sources"),
        *_fields(c_void_p, "report last_report launched stream"),
        ("max_hold_seconds", c_double),
        *_fields(c_int32, "device num_watched num_orders num_graphs num_callers sequence_shift"),
        *_fields(c_int32, "report_bytes is_running"),
        ("graph", ctypes.c_uint64),
        ("launch_seconds", c_double),
    )


class Found(enum.IntEnum):
    LAUNCH_FAILED = -3
    CALL_WITHOUT_ORDER = -2
    NOTHING = -1


# Each entry has the result type and the argument types. A c_char_p is an error message or None.
FUNCTIONS: dict[str, tuple[type, tuple[type, ...]]] = {
    "fp4_kernel_count": (c_int32, ()),
    "fp4_load_kernel": (c_char_p, (c_int32, c_int32, POINTER(KernelInfo))),
    "fp4_repack_weights": (
        c_char_p,
        (POINTER(Weights), c_void_p, c_void_p, c_int32, c_int32, c_int32, c_void_p),
    ),
    "fp4_write_descriptors": (c_char_p, (POINTER(Weights), c_int32, c_void_p, c_int32, c_void_p)),
    "fp4_scratch_bytes": (c_int64, (c_void_p,)),
    "fp4_gemm": (c_char_p, (c_void_p,)),
    "fp4_gemm_with": (c_char_p, (c_void_p, c_char_p)),
    "fp4_moe": (c_char_p, (c_void_p,)),
    "fp4_collect": (c_char_p, (c_char_p, c_int32, c_void_p)),
    "fp4_announce": (c_char_p, (c_char_p, c_int32, c_void_p)),
    "fp4_enqueue": (c_char_p, (c_char_p,)),
    "fp4_watch": (c_int32, (POINTER(Express), c_bool)),
    "fp4_poll": (c_char_p, (POINTER(BatchEvents),)),
}


def declare(library: ctypes.CDLL) -> ctypes.CDLL:
    for name, (result, arguments) in FUNCTIONS.items():
        if function := getattr(library, name, None):  # The CUTLASS library has only some.
            function.restype, function.argtypes = result, arguments
    return library
