"""Calls into the compiled library. All work goes to torch's current stream, and none waits."""

import array
import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fp4serve_kernels.errors import DeviceError
from fp4serve_kernels.native import abi
from fp4serve_kernels.native.build import build
from fp4serve_kernels.problem import Problem
from fp4serve_kernels.stopwatch import Lap
from fp4serve_kernels.weights import PreparedWeights


@functools.cache
def load() -> ctypes.CDLL:
    path = build()
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(f"cannot load the kernels ({error}): delete {path} to rebuild") from None
    for name, (result, arguments) in abi.FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def open_device(index: int) -> Sequence[abi.Variant]:
    variants = (abi.Variant * load().fp4_variant_count())()
    with torch.cuda.device(index):
        _check(load().fp4_open(index, variants))
    return list(variants)


def pack(weights: PreparedWeights, first_expert: int, codes: Tensor, scales: Tensor) -> None:
    source = (codes.data_ptr(), scales.data_ptr(), first_expert, len(codes))
    index = weights.device.index
    with torch.cuda.device(index):
        _check(load().fp4_pack(_weights(weights), *source, index, _stream(index)))


def describe(weights: PreparedWeights) -> None:
    index, descriptor = weights.device.index, weights.sections.descriptor.data_ptr()
    with torch.cuda.device(index):
        _check(load().fp4_describe(_weights(weights), descriptor, index, _stream(index)))


def gemm(variant: int, ctas: int, problems: Sequence[Problem], lap: Lap | None) -> None:
    device = problems[0].out.device
    table = (abi.Problem * len(problems))(*map(_problem, problems))
    call = abi.Call(
        table, num_problems=len(problems), variant=variant, ctas=ctas, device=device.index
    )
    if lap:
        call.start_event, call.end_event = (event.cuda_event for event in lap)
    sizes = array.array("i")
    for problem in problems:
        if isinstance(problem.group_sizes, list):
            sizes.fromlist(problem.group_sizes)
            call.host_sizes = sizes.buffer_info()[0]
        else:
            call.device_sizes = problem.group_sizes.data_ptr()

    with torch.cuda.device(device.index):
        call.stream = _stream(device.index)
        if needed := load().fp4_scratch_bytes(call):
            # Freed on return, which is safe: torch reuses it only for later work on this stream.
            scratch = torch.empty(needed, dtype=torch.uint8, device=device)
            call.scratch = scratch.data_ptr()
        _check(load().fp4_gemm(call))


def _check(message: bytes | None) -> None:
    if message is not None:
        raise DeviceError(message.decode())


def _stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


def _address(tensor: Tensor | None) -> int | None:
    return tensor.data_ptr() if tensor is not None and tensor.numel() else None


def _weights(weights: PreparedWeights) -> abi.Weights:
    parts, spec = weights.sections, weights.spec
    addresses = map(_address, (parts.codes, parts.scales, parts.global_scales, parts.bias))
    return abi.Weights(*addresses, spec.experts, spec.n, spec.k, spec.split, spec.layout)


def _problem(problem: Problem) -> abi.Problem:
    spec = problem.weights.spec
    return abi.Problem(
        problem.weights.storage.data_ptr(),  # the descriptor is the first section
        problem.a.data_ptr(),
        _address(problem.a_scales),
        _address(problem.row_scales),
        problem.out.data_ptr(),
        problem.a_global_scale,
        problem.rows,
        spec.n,
        spec.k,
        problem.first_expert,
        len(problem.group_sizes),
        abi.DTYPES.index(problem.out.dtype),
    )
