"""The fast path serves GPU calls whose tensors the kernels can use in place.

A small GEMM costs the host more than the GPU, and each Python call or tensor attribute adds a
percent or two. So this copies nothing, reads each attribute once, and caches all that follows from
dtypes, shapes and devices. Other calls go to gemm.py.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._native import library
from fp4serve_kernels._native.gemm import NativeGemm
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor
from fp4serve_kernels._operands.problem import (
    OUT_DTYPES,
    PACKED,
    GemmDesc,
    TensorDesc,
    check_call,
    check_group_sizes,
)
from fp4serve_kernels._operands.weights import PreparedWeights, WeightDesc
from fp4serve_kernels._utils.devices import CPU
from fp4serve_kernels._utils.memory import COPY_ALIGNMENT

_KNOWN_DTYPES = (None, *OUT_DTYPES)  # Anything else may not even be hashable.

_TensorKey = tuple[torch.dtype, Sequence[int], torch.device]


class _FastPlan(NamedTuple):
    launch: Callable[..., None]
    allocate: Callable[[], Tensor]
    a_bytes: int
    out_bytes: int


def grouped_gemm(
    a: object,
    weights: PreparedWeights,
    sizes: object,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
) -> Tensor | None:
    """Do nothing and return None if the call needs the general path."""
    scales_ptr = 0
    scale = 1.0
    if type(a) is NVFP4Tensor:
        scales, given, a = a.scales, a.global_scale, a.data
        if type(given) is not float or type(scales) is not Tensor:
            return None
        if not scales.is_contiguous() or scales.is_neg() or scales.device != weights.device:
            return None
        scales_ptr = scales.data_ptr()
        scale = given
    if type(a) is not Tensor or not a.is_contiguous() or a.is_neg():
        return None
    if out is not None and (type(out) is not Tensor or not out.is_contiguous() or out.is_neg()):
        return None
    shape = a.shape
    a_ptr = a.data_ptr()
    if (a_ptr | scales_ptr) % COPY_ALIGNMENT or out_dtype not in _KNOWN_DTYPES:
        return None

    sizes_key: _TensorKey | int
    if type(sizes) is Tensor and sizes.is_contiguous() and not sizes.is_neg():
        sizes_key = (sizes.dtype, sizes.shape, sizes.device)
        sizes = sizes.data_ptr()
        if sizes % COPY_ALIGNMENT:
            return None
    elif type(sizes) is list and len(shape) == 2:
        sizes = check_group_sizes(sizes, shape[0], weights.spec.experts)
        sizes_key = sizes.count(0)
    else:
        return None

    plan = _plan(
        selector.autotune_version,
        weights.desc,
        (a.dtype, shape, a.device),
        scales_ptr != 0,
        sizes_key,
        None if out is None else (out.dtype, out.shape, out.device),
        out_dtype,
    )
    if plan is None:
        return None
    launch, allocate, a_bytes, out_bytes = plan
    if out is None:
        out = allocate()
        out_ptr = out.data_ptr()
    elif (out_ptr := out.data_ptr()) % COPY_ALIGNMENT or -out_bytes < out_ptr - a_ptr < a_bytes:
        return None
    else:
        increment_version(out)
    launch(weights.storage.data_ptr(), a_ptr, scales_ptr, scale, sizes, out_ptr)
    return out


@functools.lru_cache(maxsize=selector.MAX_PLANS)
def _plan(
    autotune_version: int,
    weights: WeightDesc,
    a: _TensorKey,
    packed: bool,
    sizes: _TensorKey | int,
    out: _TensorKey | None,
    out_dtype: torch.dtype | None,
) -> _FastPlan | None:
    """For group sizes on the host, `sizes` is the number of empty groups."""
    a_dtype, a_shape, a_device = a
    device, spec = weights.device, weights.spec
    if device == CPU or a_device != device or (out and out[2] != device) or 0 in a_shape:
        return None
    if not isinstance(sizes, int) and sizes != (torch.int32, (spec.experts,), device):
        return None
    values = TensorDesc(PACKED, (*a_shape[:-1], 2 * a_shape[-1])) if packed else TensorDesc(*a[:2])
    dtype = check_call(spec, values, out_dtype, TensorDesc(*out[:2]) if out else None)
    rows = a_shape[0]
    empty = sizes if isinstance(sizes, int) else None
    desc = GemmDesc(weights, rows, None if packed else a_dtype, dtype, spec.experts, empty, False)
    variant = selector.select_kernel(desc)
    gemm = variant.backend.plan(variant, [desc])
    if not isinstance(gemm, NativeGemm):
        return None
    return _FastPlan(
        gemm.launch_at,
        functools.partial(library.empty_matrix, device, (rows, spec.n), dtype),
        a_bytes=rows * a_shape[1] * a_dtype.itemsize,
        out_bytes=rows * spec.n * dtype.itemsize,
    )
