"""The unit of work that backends receive."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels._operands.weights import PreparedWeights, WeightDesc
from fp4serve_kernels._utils.memory import COPY_ALIGNMENT

FP4 = torch.float4_e2m1fn_x2
OPERAND_DTYPES = (torch.float16, torch.bfloat16)
OUT_DTYPES = (*OPERAND_DTYPES, torch.float32)

Swiglu = tuple[float, float, float]  # (limit, alpha, offset added to up), as in Fp4Swiglu


class GemmDesc(NamedTuple):
    """This describes a problem without its addresses and values, and decides its launch."""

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
    row_scales: Tensor | None = None  # float32 [rows], multiplied by a_global_scale
    a_scales_blocked: bool = False  # 128x4 scales need a GPU, one group and K in whole chunks.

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
