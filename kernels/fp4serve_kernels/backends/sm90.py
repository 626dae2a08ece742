"""The TMA and wgmma kernel for Hopper: csrc/kernels/sm90.cu."""

from fp4serve_kernels.backends.base import Variant, Workload
from fp4serve_kernels.backends.cuda import CudaBackend, count_tiles


class Sm90(CudaBackend):
    name = "sm90"

    def takes(self, work: Workload) -> bool:
        return work.group_rows > 16

    def cost(self, variant: Variant, work: Workload) -> float:
        return count_tiles(variant, work)
