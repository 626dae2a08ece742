"""The entry point of GPU MODE's `nvfp4_group_gemm` and `nvfp4_gemv` tasks.

Their tensors put the batch index L last, though it is the slowest in memory. Scales come
row-major as [rows, K/16, L], perhaps on the CPU, or as a view [32, 4, row tiles, 4, column
tiles, L] of the 128x4 layout.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fp4serve_kernels import gemm
from fp4serve_kernels.ops import grouped_gemm
from fp4serve_kernels.problem import result_dtype
from fp4serve_kernels.tensor import NVFP4Tensor
from fp4serve_kernels.untraced import untraced

__all__ = ["custom_kernel"]

_BLOCKED_RANK = 6


@untraced
def custom_kernel(data: Sequence[Any]) -> Tensor | list[Tensor]:
    """Write each product into its `c`, and return that `c`, or the list of them.

    Grouped: (abc, scales, sizes), or (abc, row-major scales, blocked scales, sizes).
    GEMV: (a, b, sfa, sfb, c), or (a, b, sfa, sfb, blocked sfa, blocked sfb, c).
    """
    if len(data) == 0:
        return []
    if len(data) in (3, 4):
        return _grouped(data[0], data[-2], data[-1])
    if len(data) in (5, 7):
        return _gemv(data[0], data[1], *data[-3:])
    raise ValueError(f"data has {len(data)} entries: a grouped GEMM has 3 or 4, and a GEMV 5 or 7")


def _grouped(
    operands: Sequence[Sequence[Tensor]],
    scales: Sequence[Sequence[Tensor]],
    sizes: Sequence[Sequence[int]],
) -> list[Tensor]:
    if not len(operands) == len(scales) == len(sizes):
        raise ValueError(
            f"data has {len(operands)} groups, {len(scales)} pairs of scales and {len(sizes)} sizes"
        )
    calls = []
    for group, ((a, b, c), (sfa, sfb), size) in enumerate(
        zip(operands, scales, sizes, strict=True)
    ):
        m, n, k, batches = size
        left, right = _batch_first(a, sfa), _batch_first(b, sfb)
        shapes = [list(left.shape), list(right.shape), list(c.shape)]
        if shapes != [[batches, m, k], [batches, n, k], [m, n, batches]]:
            raise ValueError(
                f"group {group} has (M, N, K, L) = {tuple(size)}, but a, b and c have shapes "
                f"{list(a.shape)}, {list(b.shape)} and {list(c.shape)}"
            )
        if c.numel():
            weights, dtype = gemm.as_prepared(right, left), result_dtype(left, c.dtype)
            calls += [
                gemm.Call(left[i], weights, [m], dtype, expert=i, out=c[..., i])
                for i in range(batches)
            ]
    gemm.run(calls)
    return [c for _, _, c in operands]


def _gemv(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, c: Tensor) -> Tensor:
    matrices, vectors = _batch_first(a, sfa), _batch_first(b, sfb, rows=1)
    batches, m, _ = matrices.shape
    if c.shape != (m, 1, batches):
        raise ValueError(f"c has shape {list(c.shape)}, but the result is {[m, 1, batches]}")
    rows = NVFP4Tensor(vectors.data[:, 0], vectors.scales[:, 0])
    grouped_gemm(rows, matrices, [1] * batches, out=c[:, 0].T)
    return c


def _batch_first(codes: Tensor, scales: Tensor, rows: int | None = None) -> NVFP4Tensor:
    """[L, rows, K]. Rows from `rows` on are dropped, unread."""
    if codes.ndim != 3 or scales.ndim not in (3, _BLOCKED_RANK):
        raise ValueError(
            "an operand needs codes [rows, K/2, L] with scales of 3 or 6 dimensions, "
            f"not {list(codes.shape)} with {list(scales.shape)}"
        )
    data, scales = codes.permute(2, 0, 1)[:, :rows], scales.to(codes.device)
    if scales.ndim == _BLOCKED_RANK:
        row_tiles = None if rows is None else 1
        return NVFP4Tensor.from_blocked(data, scales.permute(5, 2, 4, 0, 1, 3)[:, :row_tiles])
    return NVFP4Tensor(data, scales.permute(2, 0, 1)[:, :rows])
