"""The memory that each function of the C interface may touch, decoded from its arguments.

The interpreter reports any access outside these ranges. They follow csrc/api.h and
csrc/moe/moe_api.h, so they hold however Python made the call.
"""

import ctypes
from collections.abc import Callable, Sequence
from struct import Struct
from typing import Any, NamedTuple

from fp4serve_kernels._native import abi
from fp4serve_kernels._nvfp4.formats import BLOCK, blocked_shape
from fp4serve_kernels._operands.weights import DESCRIPTOR_BYTES, WeightSpec, section_bytes

_TENSOR_MAPS_BYTES = 256  # In a weight descriptor, the Fp4Weights follows two tensor maps.


class Range(NamedTuple):
    start: int  # A null start stands for an absent tensor.
    nbytes: int
    writable: bool = False


class _Problem(NamedTuple):
    descriptor: int
    a: Range
    a_scales: Range
    row_scales: Range
    out: Range
    groups: int
    k: int


class _Call(NamedTuple):
    problems: list[_Problem]
    device_sizes: int
    scratch: int


def repack_weights(
    weights: abi.Weights, codes: int, scales: int, first_expert: int, count: int, *_: int
) -> list[Range]:
    values = count * weights.n * weights.k
    target = _sections(weights)[-1]._replace(writable=True)
    return [Range(codes, values // 2), Range(scales, values // BLOCK), target]


def write_descriptors(weights: object, count: int, descriptors: int, *_: int) -> list[Range]:
    return [Range(descriptors, count * DESCRIPTOR_BYTES, writable=True)]


def gemm(call: int, scratch_bytes: int) -> list[Range]:
    return _gemm_ranges(_read_call(call), scratch_bytes)


def gemm_with(base: int, operands: bytes, scratch_bytes: int) -> list[Range]:
    descriptor, a, a_scales, out, sizes, scratch, *_ = abi.OPERANDS.unpack_from(operands)
    (problem,) = _read_call(base).problems
    problem = problem._replace(
        descriptor=descriptor,
        a=problem.a._replace(start=a),
        a_scales=problem.a_scales._replace(start=a_scales),
        out=problem.out._replace(start=out),
    )
    return _gemm_ranges(_Call([problem], sizes, scratch), scratch_bytes)


def moe(
    arguments: bytes, scratch_bytes_of: Callable[[int, int], int]
) -> tuple[list[Range], list[Range]]:
    """Return the ranges of the layer's own tensors, and those of its workspace.

    `scratch_bytes_of` takes the two fields of an Fp4Gemm.
    """
    fields = abi.MOE.unpack(arguments)
    x, x_scales, x_global_scale, down_input_scales, ids, weights, out = fields[4:11]
    slot_rows, clipped = fields[13:15]
    tokens, top_k = fields[17:19]
    weights_type, _, out_type = fields[22:25]
    wide_ids, scale_per_token = fields[28:30]

    slots, tensors = tokens * top_k, []
    workspace = [Range(slot_rows, 4 * (slots + 1))]
    for run, address in (fields[0:2], fields[2:4]):
        call = _read_call(address)
        (problem,) = call.problems
        tensors += _weights(problem.descriptor)
        workspace += [problem.a, problem.a_scales, problem.row_scales, problem.out]
        workspace.append(Range(call.device_sizes, 4 * problem.groups))
        workspace.append(Range(call.scratch, scratch_bytes_of(run, address)))

    (gate_up,) = _read_call(fields[1]).problems
    values = tokens * gate_up.k
    tensors += [
        Range(x, values // 2 if x_scales else 2 * values),
        Range(x_scales, values // BLOCK),
        Range(x_global_scale, 4 * tokens if scale_per_token else 4),
        Range(down_input_scales, 4 * gate_up.groups),
        Range(ids, slots * (8 if wide_ids else 4)),
        Range(weights, slots * abi.DTYPES[weights_type].itemsize),
        Range(out, values * abi.DTYPES[out_type].itemsize, writable=True),
        Range(clipped, 16, writable=True),
    ]
    return tensors, [part._replace(writable=True) for part in workspace]


def _gemm_ranges(call: _Call, scratch_bytes: int) -> list[Range]:
    ranges = [
        Range(call.scratch, scratch_bytes, writable=True),
        Range(call.device_sizes, 4 * call.problems[0].groups),
    ]
    for problem in call.problems:
        ranges += [problem.a, problem.a_scales, problem.row_scales, problem.out]
        ranges += _weights(problem.descriptor)
    return ranges


def _read_call(address: int) -> _Call:
    problems, _, device_sizes, scratch, *_, counts, _ = _read(abi.CALL, address)
    count, *_ = abi.CALL_COUNTS.unpack(counts)
    table = [_read_problem(problems + i * abi.PROBLEM.size) for i in range(count)]
    return _Call(table, device_sizes, scratch)


def _read_problem(address: int) -> _Problem:
    descriptor, a, a_scales, row_scales, out, _, shape, _, traits = _read(abi.PROBLEM, address)
    rows, n, k = abi.PROBLEM_SHAPE.unpack(shape)
    groups, out_type, blocked, _, _, fuse_swiglu, *_ = abi.PROBLEM_TRAITS.unpack(traits)
    scale_rows, scale_columns = blocked_shape(rows, k // BLOCK) if blocked else (rows, k // BLOCK)
    out_columns = n // 2 if fuse_swiglu else n
    return _Problem(
        descriptor,
        Range(a, rows * k // 2 if a_scales else 2 * rows * k),
        Range(a_scales, scale_rows * scale_columns),
        Range(row_scales, 8 * rows),
        Range(out, rows * out_columns * abi.DTYPES[out_type].itemsize, writable=True),
        groups,
        k,
    )


def _weights(descriptor: int) -> list[Range]:
    weights = abi.Weights.from_address(descriptor + _TENSOR_MAPS_BYTES)
    return [Range(descriptor, DESCRIPTOR_BYTES), *_sections(weights)]


def _sections(w: abi.Weights) -> list[Range]:
    """The sizes are those that Python allocates, so the kernels are checked against them."""
    _, *sizes = section_bytes(WeightSpec(w.experts, w.n, w.k, w.split, bool(w.bias), w.layout))
    starts = w.global_scales, w.bias, w.scales, w.codes
    return [Range(start or 0, nbytes) for start, nbytes in zip(starts, sizes, strict=True)]


def _read(layout: Struct, address: int) -> Sequence[Any]:
    return layout.unpack(ctypes.string_at(address, layout.size))
