"""A short cut for the call that an engine makes, whose tensors the kernels can use as they lie.

A small GEMM costs the host more than the GPU, and each Python function entered or attribute of a
tensor read adds a percent or two. So this copies and converts nothing, reads each attribute once,
and remembers all that follows from dtypes, shapes and devices. Any other call is for gemm.py.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels._backends.cuda import CudaBackend
from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._native import library
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor
from fp4serve_kernels._operands.arguments import PACKED, TensorDesc, check_call, check_group_sizes
from fp4serve_kernels._operands.problem import OUT_DTYPES, GemmDesc
from fp4serve_kernels._operands.weights import PreparedWeights, WeightDesc
from fp4serve_kernels._utils.devices import CPU
from fp4serve_kernels._utils.memory import COPY_ALIGNMENT

_KNOWN_DTYPES = (None, *OUT_DTYPES)  # another may not even hash

_Look = tuple[torch.dtype, Sequence[int], torch.device]  # of a tensor


class _FastPlan(NamedTuple):
    launch: Callable[..., None]  # NativeGemm.launch_at
    allocate: Callable[[], Tensor]  # the result
    a_bytes: int
    out_bytes: int


def grouped_gemm(
    a: object,
    weights: PreparedWeights,
    sizes: object,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
) -> Tensor | None:
    """What `gemm.grouped_gemm` would return, or None, with nothing done, for any other call."""
    scales_at, scale = 0, 1.0
    if type(a) is NVFP4Tensor:
        scales, given, a = a.scales, a.global_scale, a.data
        if type(given) is not float or type(scales) is not Tensor:
            return None
        if not scales.is_contiguous() or scales.is_neg() or scales.device != weights.device:
            return None
        scales_at, scale = scales.data_ptr(), given
    if type(a) is not Tensor or not a.is_contiguous() or a.is_neg():
        return None
    if out is not None and (type(out) is not Tensor or not out.is_contiguous() or out.is_neg()):
        return None
    shape, a_at = a.shape, a.data_ptr()
    if (a_at | scales_at) % COPY_ALIGNMENT or out_dtype not in _KNOWN_DTYPES:
        return None

    known: _Look | int
    if type(sizes) is Tensor and sizes.is_contiguous() and not sizes.is_neg():
        known, sizes = (sizes.dtype, sizes.shape, sizes.device), sizes.data_ptr()
        if sizes % COPY_ALIGNMENT:
            return None
    elif type(sizes) is list and len(shape) == 2:
        sizes = check_group_sizes(sizes, shape[0], weights.spec.experts)
        known = sizes.count(0)
    else:
        return None

    plan = _plan(
        selector.autotune_version(),
        weights.desc,
        (a.dtype, shape, a.device),
        scales_at != 0,
        known,
        None if out is None else (out.dtype, out.shape, out.device),
        out_dtype,
    )
    if plan is None:
        return None
    launch, allocate, a_bytes, out_bytes = plan
    if out is None:
        out_at = (out := allocate()).data_ptr()
    elif (out_at := out.data_ptr()) % COPY_ALIGNMENT or -out_bytes < out_at - a_at < a_bytes:
        return None
    launch(weights.storage.data_ptr(), a_at, scales_at, scale, sizes, out_at)
    return out


@functools.lru_cache(maxsize=selector.MOST_PLANS)
def _plan(
    autotune_version: int,
    weights: WeightDesc,
    a: _Look,
    packed: bool,
    sizes: _Look | int,
    out: _Look | None,
    out_dtype: torch.dtype | None,
) -> _FastPlan | None:
    """Of sizes that the host has, it takes how many are 0."""
    (a_dtype, a_shape, a_device), device, spec = a, weights.device, weights.spec
    if device == CPU or a_device != device or (out and out[2] != device) or 0 in a_shape:
        return None
    if not isinstance(sizes, int) and sizes != (torch.int32, (spec.experts,), device):
        return None
    form = (
        TensorDesc(PACKED, (*a_shape[:-1], 2 * a_shape[-1]))
        if packed
        else TensorDesc(a_dtype, a_shape)
    )
    rows, dtype = check_call(spec, *form, out_dtype, out[:2] if out else None)
    empty = sizes if isinstance(sizes, int) else None
    desc = GemmDesc(weights, rows, None if packed else a_dtype, dtype, spec.experts, empty, False)
    variant = selector.select_kernel(desc)
    if not isinstance(variant.backend, CudaBackend):
        return None
    return _FastPlan(
        variant.backend.gemm(variant, [desc]).launch_at,
        functools.partial(library.empty_matrix, device, (rows, spec.n), (spec.n, 1), dtype),
        a_bytes=rows * a_shape[1] * a_dtype.itemsize,
        out_bytes=rows * spec.n * dtype.itemsize,
    )
