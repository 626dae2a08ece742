"""Calls into the compiled libraries. All work goes to torch's current stream, and none waits."""

import ctypes
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from fp4serve_kernels._native import abi
from fp4serve_kernels._native.build import build_library
from fp4serve_kernels._native.build_config import MAIN, Library
from fp4serve_kernels._operands.weights import PreparedWeights
from fp4serve_kernels._utils.errors import DeviceError

# Takes a device's index, a stream and scratch memory. Returns an error message, or None.
Native = Callable[[int, int, int], bytes | None]


@functools.cache
def load(lib: Library) -> ctypes.CDLL:
    path = build_library(lib)
    try:
        return abi.declare(ctypes.CDLL(str(path)))
    except OSError as error:
        raise DeviceError(f"cannot load the kernels ({error}): delete {path} to rebuild") from None


@functools.cache
def open_device(lib: Library, device: torch.device) -> Sequence[tuple[abi.KernelInfo, str]]:
    """Each variant, with the reason if it could not be loaded."""
    library, opened = load(lib), []
    for number in range(library.fp4_variant_count()):
        variant, failure = abi.KernelInfo(), ""
        try:
            call(device, lambda index, *_: library.fp4_open(number, index, variant))  # noqa: B023
        except DeviceError as error:
            failure = str(error)
        opened.append((variant, failure))
    return opened


def repack_fragments(
    weights: PreparedWeights, first_expert: int, codes: Tensor, scales: Tensor
) -> None:
    given = (_weights(weights), address(codes), address(scales), first_expert, len(codes))
    call(weights.device, lambda index, stream, _: load(MAIN).fp4_pack(*given, index, stream))


def write_descriptors(weights: Sequence[PreparedWeights], descriptors: Tensor) -> None:
    table = (abi.Weights * len(weights))(*map(_weights, weights))
    given, function = (table, len(weights), address(descriptors)), load(MAIN).fp4_describe
    call(descriptors.device, lambda index, stream, _: function(*given, index, stream))


def call(device: torch.device, function: Native, scratch_bytes: int = 0) -> None:
    """The scratch memory is freed at once: torch reuses it only for later work on the stream."""
    # The public forms of these, which torch's own compiler also skips, take over 10 µs.
    cuda, index, scratch = torch._C, device.index, 0
    previous = cuda._cuda_exchangeDevice(index)
    try:
        stream = cuda._cuda_getCurrentRawStream(index)
        if scratch_bytes:
            scratch = cuda._cuda_cudaCachingAllocator_raw_alloc(scratch_bytes, stream)
        message = function(index, stream, scratch)
    finally:
        if scratch:
            cuda._cuda_cudaCachingAllocator_raw_delete(scratch)
        if previous != index:
            cuda._cuda_maybeExchangeDevice(previous)
    if message is not None:
        raise DeviceError(message.decode())


def empty_matrix(
    device: torch.device, shape: tuple[int, int], strides: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """`torch.empty`. On the current GPU it skips the dispatcher, as torch's own compiler does."""
    if torch._C._cuda_getDevice() != device.index:
        return torch.empty(shape, dtype=dtype, device=device)
    matrix: Tensor = _empty_strided_cuda(shape, strides, dtype)
    return matrix


def address(tensor: Tensor | None) -> int:
    return tensor.data_ptr() if tensor is not None and tensor.numel() else 0


def _weights(weights: PreparedWeights) -> abi.Weights:
    parts, spec = weights.sections, weights.spec
    addresses = map(address, (parts.codes, parts.scales, parts.global_scales, parts.bias))
    return abi.Weights(*addresses, spec.experts, spec.n, spec.k, spec.split, spec.layout)
