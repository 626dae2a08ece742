"""The entry point of GPU MODE's `nvfp4_group_gemm` and `nvfp4_gemv` tasks.

Their tensors put the batch index L last, though it is the slowest in memory. Scales come
row-major as [rows, K/16, L], perhaps on the CPU, or as a view [32, 4, row tiles, 4, column
tiles, L] of the 128x4 layout.

That is the resident layout of every GPU but Hopper. There, operands that are contiguous and
aligned are read in place, with no copy, no check of their values and no synchronisation.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fp4serve_kernels._api import grouped_gemm
from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._dispatch.resident import borrow
from fp4serve_kernels._gemm import gemm
from fp4serve_kernels._nvfp4 import formats
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor
from fp4serve_kernels._operands.problem import FP4, OUT_DTYPES, Problem, result_dtype
from fp4serve_kernels._operands.weights import CHUNK_DEPTH, Layout
from fp4serve_kernels._utils import devices
from fp4serve_kernels._utils.dynamo import disable_dynamo
from fp4serve_kernels._utils.memory import is_dense, is_placed

__all__ = ["custom_kernel"]

_BLOCKED_RANK = 6


@disable_dynamo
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


class _Operand(NamedTuple):
    """The batch index L comes first here."""

    codes: Tensor
    scales: Tensor

    @property
    def shape(self) -> list[int]:
        return [*self.codes.shape[:2], 2 * self.codes.shape[2]]

    def as_nvfp4(self, rows: int | None = None) -> NVFP4Tensor:
        data = self.codes[:, :rows]
        scales = self.scales.to(self.codes.device)
        if scales.ndim == _BLOCKED_RANK:
            return NVFP4Tensor.from_blocked(data, scales[:, : None if rows is None else 1])
        return NVFP4Tensor(data, scales[:, :rows])

    def is_placed_on(self, device: torch.device) -> bool:
        batches, rows, k = self.shape
        height, width = formats.blocked_shape(rows, k // formats.BLOCK)
        return (
            self.scales.ndim == _BLOCKED_RANK
            and self.scales.numel() == batches * height * width > 0
            and k % CHUNK_DEPTH == 0
            and self.codes.dtype in (FP4, torch.uint8)
            and self.scales.dtype in (torch.float8_e4m3fn, torch.uint8)
            and all(is_placed(part, device) for part in self)
            and devices.gpu_of(device) is not None
            and available_kernels(device, None).layout == Layout.BLOCKED
        )


class _Group(NamedTuple):
    a: _Operand
    b: _Operand
    c: Tensor  # [L, M, N]

    def is_in_place(self) -> bool:
        operands = self.a.is_placed_on(self.c.device) and self.b.is_placed_on(self.c.device)
        return operands and is_dense(self.c) and self.c.dtype in OUT_DTYPES


def _grouped(
    operands: Sequence[Sequence[Tensor]],
    scales: Sequence[Sequence[Tensor]],
    sizes: Sequence[Sequence[int]],
) -> list[Tensor]:
    if not len(operands) == len(scales) == len(sizes):
        raise ValueError(
            f"data has {len(operands)} groups, {len(scales)} pairs of scales and {len(sizes)} sizes"
        )
    groups = []
    for index, (a, b, c) in enumerate(operands):
        sfa, sfb = scales[index]
        m, n, k, batches = sizes[index]
        left, right = _batch_first(a, sfa), _batch_first(b, sfb)
        shapes = [left.shape, right.shape, list(c.shape)]
        if shapes != [[batches, m, k], [batches, n, k], [m, n, batches]]:
            raise ValueError(
                f"group {index} has (M, N, K, L) = {m, n, k, batches}, but a, b and c have shapes "
                f"{list(a.shape)}, {list(b.shape)} and {list(c.shape)}"
            )
        if c.numel():
            groups.append(_Group(left, right, c.permute(2, 0, 1)))
    if len({group.c.device for group in groups}) == 1 and all(map(_Group.is_in_place, groups)):
        _multiply_in_place(groups)
    else:
        _multiply_copies(groups)
    return [c for _, _, c in operands]


def _multiply_in_place(groups: Sequence[_Group]) -> None:
    problems = [
        Problem(a.codes[i], a.scales[i], weights, [len(out)], out, i, a_scales_blocked=True)
        for (a, _, c), weights in zip(groups, borrow([group.b for group in groups]), strict=True)
        for i, out in enumerate(c)
    ]
    increment_version([group.c for group in groups])  # Autograd cannot see a kernel's writes.
    selector.run_gemms(problems)


def _multiply_copies(groups: Sequence[_Group]) -> None:
    calls = []
    for a, b, c in groups:
        rows = a.as_nvfp4()
        weights = gemm.as_prepared(b.as_nvfp4(), rows)
        dtype = result_dtype(rows, c.dtype)
        calls += [
            gemm.GemmCall(rows[i], weights, [len(out)], dtype, expert=i, out=out)
            for i, out in enumerate(c)
        ]
    gemm.run(calls)


def _gemv(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, c: Tensor) -> Tensor:
    matrices = _batch_first(a, sfa)
    vectors = _batch_first(b, sfb).as_nvfp4(rows=1)
    batches, m, _ = matrices.shape
    if c.shape != (m, 1, batches):
        raise ValueError(f"c has shape {list(c.shape)}, but the result is {[m, 1, batches]}")
    weights = borrow([matrices])[0] if matrices.is_placed_on(a.device) else matrices.as_nvfp4()
    rows = NVFP4Tensor(vectors.data[:, 0], vectors.scales[:, 0])
    grouped_gemm(rows, weights, [1] * batches, out=c[:, 0].T)
    return c


def _batch_first(codes: Tensor, scales: Tensor) -> _Operand:
    if codes.ndim != 3 or scales.ndim not in (3, _BLOCKED_RANK):
        raise ValueError(
            "an operand needs codes [rows, K/2, L] with scales of 3 or 6 dimensions, "
            f"not {list(codes.shape)} with {list(scales.shape)}"
        )
    order = (5, 2, 4, 0, 1, 3) if scales.ndim == _BLOCKED_RANK else (2, 0, 1)
    return _Operand(codes.permute(2, 0, 1), scales.permute(order))
