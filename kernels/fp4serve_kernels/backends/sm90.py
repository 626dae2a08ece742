"""The TMA and wgmma kernel for Hopper: csrc/kernels/sm90.cu."""

from fp4serve_kernels.backends.base import Variant, Workload
from fp4serve_kernels.backends.cuda import CudaBackend

_COLUMNS_TO_FILL_A_GPU = 128 * 128  # a narrow tile for about every multiprocessor


class Sm90(CudaBackend):
    name = "sm90"

    def expects_to_win(self, work: Workload) -> bool:
        # Past 8 rows mma.sync needs a second instruction, and wins only by its narrower tiles.
        fills = work.groups * work.n >= _COLUMNS_TO_FILL_A_GPU
        return work.group_rows > (8 if fills else 16)

    def tile_time(self, variant: Variant, rows: float) -> float:
        # Fitted on an H100, in nanoseconds for each 64 of K.
        return 50 + 1.2 * rows + variant.tile_columns * (1.33 + rows / 128)
