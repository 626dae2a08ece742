"""The TMA and wgmma kernel for Hopper: csrc/kernels/sm90.cu."""

from fp4serve_kernels.backends.base import Variant, Workload
from fp4serve_kernels.backends.cuda import CudaBackend


class Sm90(CudaBackend):
    name = "sm90"

    def takes(self, work: Workload) -> bool:
        return work.group_rows > 16

    def tile_time(self, variant: Variant, rows: float) -> float:
        # Fitted on an H100, in nanoseconds for each 64 of K.
        return 50 + 1.2 * rows + variant.tile_columns * (1.33 + rows / 128)
