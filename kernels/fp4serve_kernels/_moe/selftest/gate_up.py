"""Tests a kernel as a layer's first GEMM. No other kernel takes part, so a fault is its own."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from fp4serve_kernels._backends.base import KernelConfig
from fp4serve_kernels._dispatch.resident import repack
from fp4serve_kernels._dispatch.selftest.cases import GuardedOutput, gemm_cases
from fp4serve_kernels._dispatch.selftest.child import Case
from fp4serve_kernels._moe.cpu import apply_activation
from fp4serve_kernels._moe.layer import SWIGLU_OFFSETS, Activation
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor
from fp4serve_kernels._operands.problem import FP4, Problem, Swiglu
from fp4serve_kernels._operands.sample import Reference, WrongResultError, random_nvfp4
from fp4serve_kernels._operands.weights import Layout, WeightSet, check_weights
from fp4serve_kernels._utils import devices

_SIZES = [5, 0, 170, 33]
_HIDDEN, _INNER = 80, 144  # Gate and up together are wider than any tile.
_ACTIVATIONS = (Activation("swiglu"), Activation("swiglu_oai", limit=1.5, alpha=1.702))
_NEGLIGIBLE = 2.0**-24  # This is the spacing of float16's subnormals.


def kernel_cases(device: torch.device, layouts: Collection[Layout]) -> Sequence[Case]:
    """Return every case that a kernel must pass to serve."""
    return [*gemm_cases(device, layouts), GateUpCase(device, layouts)]


class GateUpCase:
    name = "gate and up"

    def __init__(self, device: torch.device, layouts: Collection[Layout]) -> None:
        rows, experts = sum(_SIZES), len(_SIZES)
        a = random_nvfp4(rows, _HIDDEN, device=device)
        self._a = NVFP4Tensor(a.data, a.scales)
        self._values = self._a.dequantize()
        self._row_scales = (torch.rand(rows, device=device).double() + 1) / 64
        on_device = torch.tensor(_SIZES, dtype=torch.int32, device=device)
        self._sizes: list[int] | Tensor = on_device if devices.gpu_of(device) else _SIZES

        halves = [random_nvfp4(experts, _INNER, _HIDDEN, device=device) for _ in range(2)]
        biased = [(w, torch.randn(experts, _INNER, device=device)) for w in halves]
        source = WeightSet(tuple(check_weights(w, bias).parts[0] for w, bias in biased))
        self._weights = {layout: repack(source, device, layout) for layout in layouts}
        scaled = self._values * self._row_scales[:, None]
        self._references = [Reference(scaled, w, _SIZES, bias) for w, bias in biased]

    def run(self, variant: KernelConfig) -> None:
        sums = self._launch(variant, None)
        for reference, half in zip(self._references, sums.chunk(2, dim=1), strict=True):
            reference.check(half, self.name)
        for activation in _ACTIVATIONS if variant.fuses_swiglu else ():
            name, limit, alpha = activation
            out = self._launch(variant, (limit, alpha, SWIGLU_OFFSETS[name]))
            exact = apply_activation(activation, sums.double())
            good = torch.isclose(out.double(), exact, torch.finfo(out.dtype).eps, _NEGLIGIBLE)
            if not good.all():
                wrong = int((~good).sum())
                raise WrongResultError(f"fused {name}: {wrong} of {good.numel()} values are wrong")

    def _launch(self, variant: KernelConfig, swiglu: Swiglu | None) -> Tensor:
        weights, dtype = self._weights[variant.layout], variant.operand_dtype
        columns, out_dtype = (_INNER, dtype) if swiglu else (2 * _INNER, torch.float32)
        output = GuardedOutput(sum(_SIZES), columns, out_dtype, weights.device)
        a = self._a.data if dtype == FP4 else self._values.to(dtype)
        scales = self._a.scales if dtype == FP4 else None
        problem = Problem(a, scales, weights, self._sizes, output.out, row_scales=self._row_scales)
        desc = problem.desc()._replace(skips_uncovered=True, swiglu=swiglu)
        variant.backend.plan(variant, [desc])([problem], None)
        output.check_guard(self.name)
        return output.out
