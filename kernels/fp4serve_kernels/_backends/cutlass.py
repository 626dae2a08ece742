"""NVIDIA's Blackwell kernel is in csrc/cutlass/, and needs the `cutlass` extra."""

import logging
from collections.abc import Sequence

import torch

from fp4serve_kernels._backends.base import GemmWorkload, KernelConfig
from fp4serve_kernels._backends.sm100 import Sm100
from fp4serve_kernels._native import build, build_config
from fp4serve_kernels._native.gemm import NativeGemm
from fp4serve_kernels._operands.problem import FP4, GemmDesc
from fp4serve_kernels._operands.weights import Layout
from fp4serve_kernels._utils import devices

_log = logging.getLogger(__name__)


class Cutlass(Sm100):
    name = "cutlass"
    lib = build_config.CUTLASS

    def accepts(self, work: GemmWorkload) -> bool:
        # Anything else goes through float32 scratch memory, which is not what was timed.
        return work.plain and super().accepts(work)

    def plan(self, variant: KernelConfig, descs: Sequence[GemmDesc]) -> NativeGemm:
        # A plain launch uses CUTLASS's epilogue, whose bits need not be those of ours. To keep them
        # independent of the batch, mark the output unaligned, so that no launch is plain.
        if descs[0].weights.batch_invariant:
            descs = [desc._replace(out_is_aligned=False) for desc in descs]
        return super().plan(variant, descs)

    def variants(self, device: torch.device) -> Sequence[KernelConfig]:
        gpu = devices.gpu_of(device)
        if not gpu or gpu.capability != devices.B200 or not build.is_wanted(self.lib):
            return []
        if not build.library_path(self.lib).exists():
            _log.warning("compiling CUTLASS, once, which takes minutes")
        try:
            return super().variants(device)
        except devices.DeviceError as error:  # A failed build must not stop the other backends.
            return [KernelConfig(self, self.name, Layout.BLOCKED, FP4, failure=str(error))]
