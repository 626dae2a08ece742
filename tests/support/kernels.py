"""Runs a call on every compiled variant of a kernel, and not just the selected one."""

import contextlib
import dataclasses
from functools import partial
from unittest import mock

import pytest
import torch

from fp4serve_kernels._backends import BACKENDS, FALLBACK
from fp4serve_kernels._backends.base import names_of
from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._dispatch.resident import repack
from fp4serve_kernels._gemm import gemm
from fp4serve_kernels._moe import run
from fp4serve_kernels._moe.layer import check_layer
from fp4serve_kernels._moe.selftest.layers import repack_layer
from fp4serve_kernels._operands.weights import check_weights
from fp4serve_kernels._utils.devices import resolve_device
from tests.support.inputs import FP4
from tests.support.interpreted import B200, H100
from tests.support.layers import LayerOutput
from tests.support.plans import forget_plans
from tests.support.reference import Product


@dataclasses.dataclass(frozen=True)
class Kernel:
    backend: str
    interpreted: bool = False
    only: str | None = None  # This limits the test to one of the backend's kernels.

    @property
    def device(self):
        return resolve_device("cpu" if self.backend == "cpu" or self.interpreted else "cuda")

    @property
    def fp4_only(self):
        return self.backend in ("sm100", "cutlass")

    @property
    def kind(self):
        """The kernel takes this kind of activations."""
        return FP4 if self.fp4_only else torch.bfloat16

    @property
    def variants(self):
        (backend,) = (each for each in BACKENDS if each.name == self.backend)
        return [each for each in backend.variants(self.device) if self.only in (None, each.name)]

    @property
    def layout(self):
        return self.variants[0].layout

    def require(self, monkeypatch, **options):
        if self.interpreted:
            model = H100 if self.backend.startswith("sm90") else B200
            model(with_cutlass=self.backend == "cutlass", **options).install(monkeypatch.setattr)
        elif not self.variants:
            pytest.skip("needs a B200" if self.fp4_only else "needs a Hopper GPU")
        return self

    def prepare(self, w, bias=None):
        return repack(check_weights(w, bias), self.device, self.layout)

    def launches(self, problems):
        """Poison the outputs, launch, and yield the variant, once for each variant."""
        dtype = problems[0].desc().operand_dtype
        variants = [v for v in self.variants if self.fp4_only or v.operand_dtype == dtype]
        assert variants
        for variant in variants:
            for problem in problems:
                problem.out.fill_(torch.nan)
            variant.launch(problems)
            yield variant

    def results(self, a, weights, sizes, dtype):
        problem = gemm.GemmCall(a, weights, sizes, dtype).problem
        for variant in self.launches([problem]):
            yield variant, problem.out

    def check(self, a, w, sizes, dtype=torch.float32, bias=None):
        product = Product(a, w, sizes, bias)
        for variant, out in self.results(a, self.prepare(w, bias), sizes, dtype):
            product.check(out, variant)

    def prepare_layer(self, layer, activations="auto"):
        """Here "auto" is FP4 for any layer with input scales, whatever the device."""
        return repack_layer(check_layer(layer, activations), self.device, self.layout)

    def layer_call(self, layer, x, ids, weights, dtype=torch.float32):
        call = run.place(self.prepare_layer(layer), x, ids, weights, dtype)
        call.clipped = torch.zeros(2, dtype=torch.int64, device=self.device)
        return call

    def layer_runs(self, call):
        """Poison the output, run, and yield the name, once for each kernel that takes part."""
        idle = self.fp4_only and call.layer.activations == "16bit" and call.x_scales is None
        for name in names_of(self.variants)[: 1 if idle else None]:
            call.out.fill_(torch.nan)
            call.clipped.zero_()
            with self.choosing(name):
                run.run_moe(call)
            yield name

    def layer_results(self, *arguments):
        call = self.layer_call(*arguments)
        for name in self.layer_runs(call):
            yield name, call.out.cpu()

    def check_layer(self, layer, x, ids, weights, dtype=torch.float32):
        expected = LayerOutput(layer, x, ids, weights)
        for name, out in self.layer_results(layer, x, ids, weights, dtype):
            expected.check(out, name)

    @contextlib.contextmanager
    def choosing(self, name):
        forget_plans()
        try:
            with mock.patch.object(selector, "select_kernel", partial(self._select_kernel, name)):
                yield
        finally:
            forget_plans()

    def _select_kernel(self, name, desc, may_fuse=False):
        named = [variant for variant in self.variants if variant.name == name]
        if self.fp4_only and desc.packed:
            return named[0]
        able = FALLBACK.variants(self.device) if self.fp4_only else named
        return next(each for each in able if each.operand_dtype == desc.operand_dtype)


# These are in the order of instances.h, where each has a float16 and then a bfloat16 instance.
SM90 = ("sm90-144x256", "sm90-176x256", "sm90-128x128", "sm90-32x256", "sm90-split-16x64")

CPU_KERNEL = pytest.param(Kernel("cpu"), id="cpu")
GPU_KERNELS = [
    pytest.param(Kernel(name), id=name, marks=pytest.mark.gpu)
    for name in ("portable", "portable-hopper", "sm90", "sm90-split", "sm100", "cutlass")
]
INTERPRETED_KERNELS = [
    pytest.param(Kernel("sm100", True), id="interpreted-sm100", marks=pytest.mark.nvcc),
    pytest.param(Kernel("sm90", True), id="interpreted-sm90", marks=pytest.mark.slow),
    pytest.param(Kernel("sm90-split", True), id="interpreted-sm90-split", marks=pytest.mark.slow),
    pytest.param(Kernel("cutlass", True), id="interpreted-cutlass", marks=pytest.mark.slow),
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
