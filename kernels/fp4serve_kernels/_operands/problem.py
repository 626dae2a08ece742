"""Defines the GEMM problem that backends receive, and checks a call's arguments."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels._nvfp4.tensor import MAX_EXTENT, NVFP4Tensor, describe
from fp4serve_kernels._operands.weights import PreparedWeights, WeightDesc, WeightSpec
from fp4serve_kernels._utils.memory import COPY_ALIGNMENT

FP4 = torch.float4_e2m1fn_x2
OPERAND_DTYPES = (torch.float16, torch.bfloat16)
OUT_DTYPES = (*OPERAND_DTYPES, torch.float32)

Swiglu = tuple[float, float, float]  # (limit, alpha, offset added to up), as in Fp4Swiglu
PACKED = "NVFP4Tensor"


class GemmDesc(NamedTuple):
    """Describes a problem without its addresses and values. Launches are planned from this."""

    weights: WeightDesc
    rows: int
    dtype: torch.dtype | None  # It is None for packed activations.
    out_dtype: torch.dtype
    groups: int
    empty_groups: int | None  # It is None if the sizes are on the device.
    has_row_scales: bool
    out_is_aligned: bool = True
    a_scales_blocked: bool = False
    skips_uncovered: bool = False  # If set, rows beyond the last group are not zeroed.
    swiglu: Swiglu | None = None  # Only a kernel that `fuses_swiglu` is given one.

    @property
    def packed(self) -> bool:
        return self.dtype is None

    @property
    def operand_dtype(self) -> torch.dtype:
        """16-bit tensor cores multiply this type. Either type holds packed values exactly."""
        return self.dtype or torch.bfloat16

    @property
    def is_plain(self) -> bool:
        """A plain epilogue applies one scale per group, and writes aligned 16-bit rows."""
        spec = self.weights.spec
        narrow = self.out_dtype != torch.float32 and spec.n % 8 == 0 and self.out_is_aligned
        return narrow and not self.has_row_scales and not spec.has_bias and spec.split >= spec.n


@dataclass(slots=True)
class Problem:
    """One grouped GEMM: out[r] = (a[r] @ weights[first_expert + group of r].T) x scales + bias.

    Every tensor is checked, contiguous and on the weights' device, and `a` is aligned to 16 bytes.
    """

    a: Tensor  # [rows, K] 16-bit, or [rows, K/2] codes
    a_scales: Tensor | None  # [rows, K/16] for codes
    weights: PreparedWeights
    group_sizes: list[int] | Tensor  # A tensor is int32 on the GPU, and its values are unchecked.
    out: Tensor  # [rows, N]
    first_expert: int = 0
    a_global_scale: float = 1.0
    row_scales: Tensor | None = None  # float64 [rows], multiplied by a_global_scale
    a_scales_blocked: bool = False  # 128x4 scales need a GPU, one group and K % 64 == 0.

    def desc(self) -> GemmDesc:
        a, sizes, out = self.a, self.group_sizes, self.out
        return GemmDesc(
            self.weights.desc,
            a.shape[0],
            a.dtype if self.a_scales is None else None,
            out.dtype,
            len(sizes) if isinstance(sizes, list) else sizes.numel(),
            sizes.count(0) if isinstance(sizes, list) else None,
            self.row_scales is not None,
            not out.data_ptr() % COPY_ALIGNMENT,
            self.a_scales_blocked,
        )


class TensorDesc(NamedTuple):
    """Most checks need only this, which a server knows before it builds a tensor."""

    dtype: torch.dtype | str  # Anything but a tensor has its class name here.
    shape: Sequence[int]


def desc_of(value: object) -> TensorDesc:
    if isinstance(value, NVFP4Tensor):
        return TensorDesc(PACKED, value.shape)
    if isinstance(value, Tensor):
        return TensorDesc(value.dtype, value.shape)
    return TensorDesc(describe(value), ())


def check_call(
    spec: WeightSpec, a: TensorDesc, out_dtype: torch.dtype | None, out: Tensor | TensorDesc | None
) -> torch.dtype:
    """Check all but the group sizes, and return the result's dtype."""
    check_activations(a, spec.k)
    if out is None:
        return result_dtype(a, out_dtype)
    shape = [a.shape[0], spec.n]
    dtype = result_dtype(a, out.dtype if out_dtype is None else out_dtype)
    if out.dtype != dtype or list(out.shape) != shape:
        raise ValueError(f"out is {out.dtype} {list(out.shape)}, but the result is {dtype} {shape}")
    return dtype


def check_activations(a: TensorDesc, k: int, name: str = "a") -> None:
    dtype, shape = a
    if dtype not in OPERAND_DTYPES and dtype != PACKED:
        raise TypeError(f"{name} must be an NVFP4Tensor, float16 or bfloat16, not {dtype}")
    if len(shape) != 2 or shape[0] > MAX_EXTENT:
        raise ValueError(f"{name} must be [rows, K], with under 2**31 rows, not {list(shape)}")
    if shape[1] != k:
        raise ValueError(f"{name} has K = {shape[1]}, but the weights have K = {k}")


def check_expert(expert: int, experts: int) -> None:
    if not 0 <= expert < experts:
        raise ValueError(f"expert is {expert}, but the weights hold experts 0 to {experts - 1}")


def check_group_sizes(group_sizes: Iterable[int], rows: int, experts: int) -> list[int]:
    try:
        sizes = list(map(operator.index, group_sizes))
    except TypeError as error:
        raise TypeError(f"group_sizes must be a sequence of integers: {error}") from None
    check_group_count(len(sizes), experts)
    smallest = min(sizes)
    if smallest < 0:
        raise ValueError(f"group_sizes[{sizes.index(smallest)}] is {smallest}, which is negative")
    if sum(sizes) != rows:
        raise ValueError(f"group_sizes add up to {sum(sizes)}, but a has {rows} rows")
    return sizes


def check_group_count(groups: int, experts: int) -> None:
    if groups != experts:
        hint = ": to use one expert alone, give its number" if groups == 1 else ""
        raise ValueError(f"group_sizes has {groups} entries, for {experts} experts{hint}")


def result_dtype(a: Tensor | NVFP4Tensor | TensorDesc, out_dtype: object) -> torch.dtype:
    if out_dtype is None:
        dtype = PACKED if isinstance(a, NVFP4Tensor) else a.dtype
        return torch.bfloat16 if isinstance(dtype, str) else dtype
    if not isinstance(out_dtype, torch.dtype) or out_dtype not in OUT_DTYPES:
        raise TypeError(f"out_dtype must be float16, bfloat16 or float32, not {out_dtype!r}")
    return out_dtype
