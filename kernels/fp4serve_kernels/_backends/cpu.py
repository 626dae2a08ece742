"""The CPU backend runs a float32 matmul on one slice of decoded weights at a time."""

import ctypes
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp4serve_kernels._backends.base import Backend, KernelConfig, Launch
from fp4serve_kernels._native.library import EventPair
from fp4serve_kernels._nvfp4 import formats
from fp4serve_kernels._operands.problem import OPERAND_DTYPES, GemmDesc, Problem
from fp4serve_kernels._operands.weights import Layout, PreparedWeights
from fp4serve_kernels._utils import devices

_SLICE_VALUES = 1 << 20


class Cpu(Backend):
    name = "cpu"

    def variants(self, device: torch.device) -> Sequence[KernelConfig]:
        if devices.gpu_of(device):
            return []
        return [KernelConfig(self, self.name, Layout.BLOCKED, dtype) for dtype in OPERAND_DTYPES]

    def plan(self, variant: KernelConfig, descs: Sequence[GemmDesc]) -> Launch:
        return self.launch

    def launch(self, problems: Sequence[Problem], events: EventPair | None) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for problem in problems:
                grouped_gemm(problem)


def grouped_gemm(problem: Problem) -> None:
    """Fill `problem.out`. The caller must have disabled gradients and autocast."""
    assert isinstance(problem.group_sizes, list)
    start = 0
    for expert, size in enumerate(problem.group_sizes, problem.first_expert):
        if size:
            _multiply_group(problem, expert, slice(start, start + size))
        start += size


def _multiply_group(problem: Problem, expert: int, rows: slice) -> None:
    spec, sections = problem.weights.spec, problem.weights.sections
    if problem.a_scales is None:
        a = problem.a[rows].float()
    else:
        a = formats.decode_nvfp4(problem.a[rows], problem.a_scales[rows].float())
    # The scales are applied in float64, whose range holds any product of them and a sum.
    row_scales: Tensor | float = ctypes.c_float(problem.a_global_scale).value
    if problem.row_scales is not None:
        row_scales = problem.row_scales[rows, None] * row_scales
    halves = sections.global_scales.view(torch.float32).view(-1, 2)[expert].double()
    column_scales = halves[(torch.arange(spec.n, device="cpu") >= spec.split).int()]

    for columns, w in _decoded_slices(problem.weights, expert):
        if problem.weights.batch_invariant:
            # A BLAS orders sums by its operands' shapes and alignment, so keep those the same.
            sums = torch.stack([torch.mv(w, row.clone()) for row in a])
        else:
            sums = a @ w.T
        result = sums.double().mul_(row_scales).mul_(column_scales[columns])
        if spec.has_bias:
            result += sections.bias.view(torch.float32).view(-1, spec.n)[expert, columns]
        problem.out[rows, columns] = result


def _decoded_slices(weights: PreparedWeights, expert: int) -> Iterator[tuple[slice, Tensor]]:
    experts, n, k = weights.spec[:3]
    codes = weights.sections.codes.view(experts, n, -1)[expert, :, : k // 2]
    blocked = weights.sections.scales.view(experts, -1)[expert]
    scales = formats.from_blocked(blocked, n, k // formats.BLOCK).view(torch.float8_e4m3fn)
    step = max(1, _SLICE_VALUES // k)
    for start in range(0, n, step):
        columns = slice(start, start + step)
        yield columns, formats.decode_nvfp4(codes[columns], scales[columns].float())
