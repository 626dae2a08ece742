"""The TMA and wgmma kernel for Hopper: csrc/sm90/."""

import math
import operator
from statistics import fmean

from fp4serve_kernels._backends.base import GemmWorkload, KernelConfig
from fp4serve_kernels._backends.cuda import CudaBackend
from fp4serve_kernels._nvfp4.formats import round_up

_COLUMNS_TO_FILL_A_GPU = 128 * 80  # enough 128-column tiles to keep memory busy
_FEW_ROWS = 16
_ROW_STEP = 8
_RAGGED = (0.5, 0.75, 1, 1.25, 1.5)  # the sizes of groups, over their mean
_RELAY = 45  # what sharing out the last wave adds to tile_time, where K is about 2,048
_TALLER = 4 / 3  # than an even share of rows, that a tile may be so that all fit one wave
_LEAST_ROWS = 32  # that it cuts a group into, to have a tile for each multiprocessor
_SHORT_TILE = 32  # rows: an instance that holds no more is quicker on them, so it wins ties


class Sm90(CudaBackend):
    name = "sm90"
    pdl_allowance_seconds = (
        4e-6  # it has much code to fetch, and plans while the launch before ends
    )
    batch_invariant = True

    def is_preferred(self, work: GemmWorkload) -> bool:
        return work.group_rows > _FEW_ROWS or work.groups * work.n >= _COLUMNS_TO_FILL_A_GPU

    def heuristic_cost(self, variant: KernelConfig, work: GemmWorkload) -> float:
        return self._busy_time(variant, work) + (variant.tile_rows > _SHORT_TILE)

    def _busy_time(self, variant: KernelConfig, work: GemmWorkload) -> float:
        """One tile's time if each has a multiprocessor; otherwise an even share, and a relay."""
        across = math.ceil(work.n / variant.tile_columns) / variant.multiprocessors
        groups = [work.group_rows * size for size in (_RAGGED if work.groups > 2 else [1])]
        for stretch in (_TALLER, 1):
            share = round_up(math.ceil(stretch * work.rows * across), _ROW_STEP)
            height = min(variant.tile_rows, max(_LEAST_ROWS, share))
            down = [math.ceil(rows / height) for rows in groups]
            times = [self.tile_time(variant, r / n) for r, n in zip(groups, down, strict=True)]
            if work.groups * across * fmean(down) <= 1:
                return max(times)
        return work.groups * across * fmean(map(operator.mul, down, times)) + _RELAY

    def tile_time(self, variant: KernelConfig, rows: float) -> float:
        # In cycles for each 16 of K. The wgmmas are after TileCost in csrc/sm90/shares.h.
        wgmma, barriers_and_tokens = max(34 + rows * 5 / 16, rows * 37 / 64), 16 + rows / 8
        return variant.tile_columns / 64 * wgmma + barriers_and_tokens


class Sm90Split(Sm90):
    """The same kernel with its warpgroups taking turns along K, for launches of few columns."""

    name = "sm90-split"
    batch_invariant = False

    def is_preferred(self, work: GemmWorkload) -> bool:
        return not super().is_preferred(work)
