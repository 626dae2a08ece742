"""A short cut for the call that an engine makes: 16-bit rows, and int32 sizes on the GPU.

A small GEMM costs the host more than the GPU, and each Python function entered or attribute of a
tensor read adds a percent or two. So this copies and converts nothing, reads each attribute once,
and remembers all that follows from dtypes, shapes and devices. Any other call is for gemm.py.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels import chooser
from fp4serve_kernels.backends.cuda import CudaBackend
from fp4serve_kernels.devices import CPU
from fp4serve_kernels.gemm import KNOWN_DTYPES, check_call
from fp4serve_kernels.problem import COPY_ALIGNMENT, Outline
from fp4serve_kernels.weights import PreparedWeights, Profile

_Look = tuple[torch.dtype, Sequence[int], torch.device]  # of a tensor


class _Plan(NamedTuple):
    launch: Callable[[int, int, int, int], None]  # Gemm.launch_at
    rows: int
    n: int
    other_dtype: torch.dtype | None  # the result's, unless it is that of `a`
    a_bytes: int
    out_bytes: int


def multiply(
    a: object,
    weights: PreparedWeights,
    sizes: object,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
) -> Tensor | None:
    """What `gemm.multiply` would return. Or None, with nothing done, if it is not such a call."""
    if type(a) is not Tensor or type(sizes) is not Tensor or out_dtype not in KNOWN_DTYPES:
        return None
    if out is not None and (type(out) is not Tensor or not out.is_contiguous() or out.is_neg()):
        return None
    plan = _plan(
        chooser.edition(),
        weights.profile,
        (a.dtype, a.shape, a.device),
        (sizes.dtype, sizes.shape, sizes.device),
        None if out is None else (out.dtype, out.shape, out.device),
        out_dtype,
    )
    if not (plan and a.is_contiguous() and sizes.is_contiguous()) or a.is_neg() or sizes.is_neg():
        return None
    launch, rows, n, other_dtype, a_bytes, out_bytes = plan
    a_at, sizes_at = a.data_ptr(), sizes.data_ptr()
    if a_at % COPY_ALIGNMENT or sizes_at % COPY_ALIGNMENT:
        return None

    if out is None:
        # torch takes half a microsecond to parse a keyword.
        out = a.new_empty(rows, n, dtype=other_dtype) if other_dtype else a.new_empty(rows, n)
        out_at = out.data_ptr()
    elif (out_at := out.data_ptr()) % COPY_ALIGNMENT or -out_bytes < out_at - a_at < a_bytes:
        return None
    launch(weights.storage.data_ptr(), a_at, sizes_at, out_at)
    return out


@functools.lru_cache(maxsize=chooser.MOST_PLANS)
def _plan(
    edition: int,
    weights: Profile,
    a: _Look,
    sizes: _Look,
    out: _Look | None,
    out_dtype: torch.dtype | None,
) -> _Plan | None:
    (a_dtype, a_shape, a_device), device, spec = a, weights.device, weights.spec
    rows, dtype = check_call(spec, a_dtype, a_shape, out_dtype, out[:2] if out else None)
    if device == CPU or a_device != device or (out and out[2] != device):
        return None
    if not rows or sizes != (torch.int32, (spec.experts,), device):
        return None
    outline = Outline(weights, rows, a_dtype, dtype, spec.experts, None, has_row_scales=False)
    variant = chooser.variant_for(outline)
    if not isinstance(variant.backend, CudaBackend):
        return None
    return _Plan(
        variant.backend.gemm(variant, [outline]).launch_at,
        rows,
        spec.n,
        other_dtype=None if dtype == a_dtype else dtype,
        a_bytes=rows * spec.k * a_dtype.itemsize,
        out_bytes=rows * spec.n * dtype.itemsize,
    )
