"""The unit of work that backends receive, and the checks that a caller's arguments pass first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels.checks import MAX_EXTENT
from fp4serve_kernels.tensor import NVFP4Tensor, describe
from fp4serve_kernels.weights import PreparedWeights, Profile

FP4 = torch.float4_e2m1fn_x2
PACKED = "NVFP4Tensor"
OPERAND_DTYPES = (torch.float16, torch.bfloat16)
OUT_DTYPES = (*OPERAND_DTYPES, torch.float32)
COPY_ALIGNMENT = 16  # of cp.async and TMA

Swiglu = tuple[float, float, float]  # as Fp4Swiglu in csrc/api.h


class Outline(NamedTuple):
    """A problem without its addresses and values: all that decides how it is launched."""

    weights: Profile
    rows: int
    dtype: torch.dtype | None  # of the activations, unless they are packed
    out_dtype: torch.dtype
    groups: int
    empty_groups: int | None  # None if the sizes are on the device
    has_row_scales: bool
    out_is_aligned: bool = True
    a_scales_blocked: bool = False
    skips_uncovered: bool = False  # rows beyond the last group are not zeroed: nothing reads them
    swiglu: Swiglu | None = None  # applied to gate and up, by a variant that `gates`

    @property
    def packed(self) -> bool:
        return self.dtype is None

    @property
    def operand_dtype(self) -> torch.dtype:
        """What 16-bit tensor cores multiply. Either type would hold packed values exactly."""
        return self.dtype or torch.bfloat16

    @property
    def is_plain(self) -> bool:
        """One scale a group finishes it, and its results are 16-bit rows of whole 16 bytes."""
        spec = self.weights.spec
        narrow = self.out_dtype != torch.float32 and spec.n % 8 == 0 and self.out_is_aligned
        return narrow and not self.has_row_scales and not spec.has_bias and spec.split >= spec.n


@dataclass(slots=True)
class Problem:
    """out[r] = (a[r] @ weights[first_expert + group of r].T) x scales + bias.

    Every tensor is checked, contiguous and on the weights' device, and `a` is aligned to 16 bytes.
    """

    a: Tensor  # [rows, K] 16-bit, or [rows, K/2] codes
    a_scales: Tensor | None  # [rows, K/16] beside codes
    weights: PreparedWeights
    group_sizes: list[int] | Tensor  # a tensor is int32 on the GPU, and the one thing unchecked
    out: Tensor  # [rows, N]
    first_expert: int = 0
    a_global_scale: float = 1.0
    row_scales: Tensor | None = None  # float32 [rows], on top of a_global_scale
    a_scales_blocked: bool = False  # 128x4 scales: on a GPU, for one group and K in whole chunks

    @property
    def rows(self) -> int:
        return self.a.shape[0]

    def outline(self) -> Outline:
        a, sizes, out = self.a, self.group_sizes, self.out
        groups, empty = (
            (len(sizes), sizes.count(0)) if isinstance(sizes, list) else (sizes.numel(), None)
        )
        return Outline(
            self.weights.profile,
            a.shape[0],
            a.dtype if self.a_scales is None else None,
            out.dtype,
            groups,
            empty,
            self.row_scales is not None,
            not out.data_ptr() % COPY_ALIGNMENT,
            self.a_scales_blocked,
        )


class Form(NamedTuple):
    """All that most checks need of a tensor. A server knows it without making one."""

    dtype: torch.dtype | str  # for anything but a plain tensor, the name of its class
    shape: Sequence[int]


def form_of(value: object) -> Form:
    if isinstance(value, NVFP4Tensor):
        return Form(PACKED, value.shape)
    return (
        Form(value.dtype, value.shape) if isinstance(value, Tensor) else Form(describe(value), ())
    )


def check_activations(a: Tensor | NVFP4Tensor, k: int, name: str = "a") -> None:
    check_rows(form_of(a), k, name)


def check_rows(a: Form, k: int, name: str = "a") -> None:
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


def result_dtype(a: Tensor | NVFP4Tensor | Form, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is None:
        dtype = PACKED if isinstance(a, NVFP4Tensor) else a.dtype
        return torch.bfloat16 if isinstance(dtype, str) else dtype
    if out_dtype not in OUT_DTYPES:
        raise TypeError(f"out_dtype must be float16, bfloat16 or float32, not {out_dtype!r}")
    return out_dtype
