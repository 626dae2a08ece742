"""Running a call on every compiled variant of a kernel, not just the one that would be chosen."""

import dataclasses

import pytest
import torch

from fp4serve_kernels import gemm
from fp4serve_kernels.backends import BACKENDS
from fp4serve_kernels.devices import resolve_device
from fp4serve_kernels.resident import check_weights, lay_out
from tests.support.b200 import B200
from tests.support.inputs import FP4
from tests.support.reference import Product


@dataclasses.dataclass(frozen=True)
class Kernel:
    backend: str
    interpreted: bool = False
    only: str | None = None  # the name of one of the backend's kernels

    @property
    def device(self):
        return resolve_device("cpu" if self.backend == "cpu" or self.interpreted else "cuda")

    @property
    def fp4_only(self):
        return self.backend in ("sm100", "cutlass")

    @property
    def kind(self):
        """Activations that it takes."""
        return FP4 if self.fp4_only else torch.bfloat16

    @property
    def variants(self):
        (backend,) = (each for each in BACKENDS if each.name == self.backend)
        return [each for each in backend.variants(self.device) if self.only in (None, each.name)]

    @property
    def layout(self):
        return self.variants[0].layout

    def require(self, monkeypatch, **b200):
        if self.interpreted:
            B200(with_cutlass=self.backend == "cutlass", **b200).install(monkeypatch.setattr)
        elif not self.variants:
            pytest.skip("needs a B200" if self.fp4_only else "needs a Hopper GPU")
        return self

    def prepare(self, w, bias=None):
        return lay_out(check_weights(w, bias), self.device, self.layout)

    def launches(self, problems):
        """Poison the outputs, launch, and yield the variant; once for each variant."""
        dtype = problems[0].operand_dtype
        variants = [v for v in self.variants if self.fp4_only or v.operand_dtype == dtype]
        assert variants
        for variant in variants:
            for problem in problems:
                problem.out.fill_(torch.nan)
            variant.launch(problems)
            yield variant

    def results(self, a, weights, sizes, dtype):
        problem = gemm.Call(a, weights, sizes, dtype).problem
        for variant in self.launches([problem]):
            yield variant, problem.out

    def check(self, a, w, sizes, dtype=torch.float32, bias=None):
        product = Product(a, w, sizes, bias)
        for variant, out in self.results(a, self.prepare(w, bias), sizes, dtype):
            product.check(out, variant)


CPU_KERNEL = pytest.param(Kernel("cpu"), id="cpu")
GPU_KERNELS = [
    pytest.param(Kernel(name), id=name, marks=pytest.mark.gpu)
    for name in ("portable", "portable-hopper", "sm90", "sm100", "cutlass")
]
INTERPRETED_KERNELS = [
    pytest.param(Kernel("sm100", True), id="interpreted-sm100", marks=pytest.mark.nvcc),
    pytest.param(Kernel("cutlass", True), id="interpreted-cutlass", marks=pytest.mark.slow),
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
