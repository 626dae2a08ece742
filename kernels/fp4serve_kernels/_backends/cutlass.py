"""NVIDIA's grouped NVFP4 kernel for Blackwell, if the `cutlass` extra is there: csrc/nvidia/."""

import logging
from collections.abc import Sequence

import torch

from fp4serve_kernels._backends.base import Variant, Workload
from fp4serve_kernels._backends.sm100 import Sm100
from fp4serve_kernels._machine import devices
from fp4serve_kernels._machine.errors import DeviceError
from fp4serve_kernels._native import build, recipes
from fp4serve_kernels._native.gemm import Gemm
from fp4serve_kernels._operands.problem import FP4, Outline
from fp4serve_kernels._operands.weights import Layout

_log = logging.getLogger(__name__)


class Cutlass(Sm100):
    name = "cutlass"
    recipe = recipes.CUTLASS

    def takes(self, work: Workload) -> bool:
        # Anything else goes through float32 scratch memory, which is not what was timed.
        return work.plain and super().takes(work)

    def gemm(self, variant: Variant, outlines: Sequence[Outline]) -> Gemm:
        # CUTLASS's own epilogue rounds differently from ours, and a batch decides which is used.
        # It is never given an output that is not aligned.
        if outlines[0].weights.batch_invariant:
            outlines = [outline._replace(out_is_aligned=False) for outline in outlines]
        return super().gemm(variant, outlines)

    def variants(self, device: torch.device) -> Sequence[Variant]:
        gpu = devices.gpu_of(device)
        if not gpu or gpu.capability != devices.B200 or not build.is_wanted(self.recipe):
            return []
        if not build.library_path(self.recipe).exists():
            _log.warning("compiling CUTLASS, once, which takes minutes")
        try:
            return super().variants(device)
        except DeviceError as error:  # an extra that will not build must not stop the others
            return [Variant(self, self.name, Layout.BLOCKED, FP4, failure=str(error))]
