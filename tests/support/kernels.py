"""Running a call on every compiled variant of a kernel, not just the one that would be chosen."""

import dataclasses

import pytest
import torch

from fp4serve_kernels import chooser, gemm, prepare
from fp4serve_kernels.devices import resolve_device
from fp4serve_kernels.weights import Layout
from tests.support.reference import Product


@dataclasses.dataclass
class Kernel:
    name: str
    layout: Layout

    @property
    def device(self):
        return resolve_device("cpu" if self.name == "cpu" else "cuda")

    @property
    def pin(self):
        """The `kernel` argument that gives weights in this layout."""
        return "sm90" if self.layout == Layout.FRAGMENTS else self.name

    def require(self):
        if self.pin not in [backend.name for backend in chooser.usable_backends(self.device)]:
            pytest.skip("needs a Hopper GPU")
        return self

    def prepare(self, w, bias=None):
        return prepare(w, self.device, bias=bias, kernel=self.pin)

    def launches(self, problems):
        """Poison the outputs, launch, and yield the variant; once for each variant."""
        (backend,) = chooser.usable_backends(self.device, self.name)
        wanted = (self.layout, problems[0].operand_dtype)
        variants = [v for v in backend.variants(self.device) if v[:2] == wanted]
        assert variants
        for variant in variants:
            for problem in problems:
                problem.out.fill_(torch.nan)
            backend.launch(variant, problems)
            yield variant

    def results(self, a, weights, sizes, dtype):
        problem = gemm.Call(a, weights, sizes, dtype).problem
        for variant in self.launches([problem]):
            yield variant, problem.out

    def check(self, a, w, sizes, dtype=torch.float32, bias=None):
        product = Product(a, w, sizes, bias)
        for variant, out in self.results(a, self.prepare(w, bias), sizes, dtype):
            product.check(out, variant)


def _on_gpu(name, layout):
    label = f"{name}-{layout.name.lower()}"
    return pytest.param(Kernel(name, layout), id=label, marks=pytest.mark.gpu)


GPU_KERNELS = [
    _on_gpu("portable", Layout.BLOCKED),
    _on_gpu("portable", Layout.FRAGMENTS),
    _on_gpu("sm90", Layout.FRAGMENTS),
]
KERNELS = [pytest.param(Kernel("cpu", Layout.BLOCKED), id="cpu"), *GPU_KERNELS]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
