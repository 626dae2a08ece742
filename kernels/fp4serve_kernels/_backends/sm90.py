"""The TMA and wgmma kernel for Hopper, whose source is in csrc/sm90/."""

import math

from fp4serve_kernels._backends.base import CudaBackend, GemmWorkload, KernelConfig

_COLUMNS_TO_FILL_A_GPU = 128 * 80  # This many 128-column tiles keep memory busy.
_FEW_ROWS = 16
_SHORT_GROUP_ROWS = 20


class Sm90(CudaBackend):
    name = "sm90"
    pdl_allowance_seconds = 4e-6  # PDL hides its long instruction fetch and its scheduling.
    batch_invariant = True

    def is_preferred(self, work: GemmWorkload) -> bool:
        return work.group_rows > _FEW_ROWS or work.groups * work.n >= _COLUMNS_TO_FILL_A_GPU

    def heuristic_cost(self, variant: KernelConfig, work: GemmWorkload) -> float:
        if variant.tile_rows == _best_tile_rows(work, variant.multiprocessors):
            return 0
        # Autotuning may have ruled the best one out. For short groups, the shortest tile is next.
        return variant.tile_rows if work.group_rows <= _SHORT_GROUP_ROWS else 1


class Sm90Split(Sm90):
    """The same kernel with split-K between its warpgroups, for launches with few columns."""

    name = "sm90-split"
    batch_invariant = False

    def is_preferred(self, work: GemmWorkload) -> bool:
        return not super().is_preferred(work)


def _best_tile_rows(work: GemmWorkload, multiprocessors: int) -> int:
    """Pick a kernel by its tile's height. The bounds were fitted to ragged groups on an H100."""
    rows = work.group_rows
    waves = work.groups * math.ceil(work.n / 128) / multiprocessors  # with one tile for each group
    if waves <= 1.25 and waves * rows <= 160:  # Tiles of 256 columns would leave SMs idle.
        return 128
    if rows <= _SHORT_GROUP_ROWS:
        return 32
    if waves <= 2:
        return 128 if rows <= 100 else 144
    taller_saves_tiles = 116 < rows <= 176 or (rows > 2 * 144 and waves > 4)
    return 176 if taller_saves_tiles else 144
