"""The mma.sync kernel: csrc/kernels/portable.cuh."""

from fp4serve_kernels.backends.base import Variant, Workload
from fp4serve_kernels.backends.cuda import CudaBackend, count_tiles


class Portable(CudaBackend):
    name = "portable"

    def cost(self, variant: Variant, work: Workload) -> float:
        rows = min(work.group_rows, variant.tile_rows)
        tile = variant.tile_columns * (1 + variant.tile_rows / 64) + 1.5 * rows
        return tile * (count_tiles(variant, work) + variant.ctas)
