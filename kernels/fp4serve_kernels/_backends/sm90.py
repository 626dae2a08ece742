"""The TMA and wgmma kernel for Hopper, whose source is in csrc/sm90/."""

import math
import operator
from statistics import fmean

from fp4serve_kernels._backends.base import CudaBackend, GemmWorkload, KernelConfig
from fp4serve_kernels._native import build_config
from fp4serve_kernels._nvfp4.formats import round_up

_COLUMNS_TO_FILL_A_GPU = 128 * 80  # This many 128-column tiles keep memory busy.
_FEW_ROWS = 16
_ROW_STEP = 8
_RAGGED = (0.5, 0.75, 1, 1.25, 1.5)  # group size / mean size
_FIX_UP = 45  # Stream-K adds this to tile_time when K is about 2,048.
_SHORT_TILE = 32  # A kernel with at most this many rows is faster on them, so it wins ties.


class Sm90(CudaBackend):
    name = "sm90"
    pdl_allowance_seconds = 4e-6  # PDL hides its long instruction fetch and its scheduling.
    batch_invariant = True

    def is_preferred(self, work: GemmWorkload) -> bool:
        return work.group_rows > _FEW_ROWS or work.groups * work.n >= _COLUMNS_TO_FILL_A_GPU

    def heuristic_cost(self, variant: KernelConfig, work: GemmWorkload) -> float:
        return self._busy_time(variant, work) + (variant.tile_rows > _SHORT_TILE)

    def _busy_time(self, variant: KernelConfig, work: GemmWorkload) -> float:
        """Estimate one tile's time for a single wave, and otherwise an even stream-K split."""
        across = math.ceil(work.n / variant.tile_columns) / variant.multiprocessors
        groups = [work.group_rows * size for size in (_RAGGED if work.groups > 2 else [1])]
        for stretch in (float(build_config.SM90_MAX_TILE_STRETCH), 1):
            even = round_up(math.ceil(stretch * work.rows * across), _ROW_STEP)
            height = min(variant.tile_rows, max(build_config.SM90_MIN_TILE_ROWS, even))
            down = [math.ceil(rows / height) for rows in groups]
            times = [self.tile_time(variant, r / n) for r, n in zip(groups, down, strict=True)]
            if work.groups * across * fmean(down) <= 1:
                return max(times)
        return work.groups * across * fmean(map(operator.mul, down, times)) + _FIX_UP

    def tile_time(self, variant: KernelConfig, rows: float) -> float:
        """Return cycles for each 16 of K."""
        bounds = build_config.SM90_DECODE_BOUND, build_config.SM90_MMA_BOUND
        wgmma = max(base + rows * float(slope) for base, slope in bounds)
        barriers_and_tokens = 16 + rows / 8
        return variant.tile_columns / 64 * wgmma + barriers_and_tokens


class Sm90Split(Sm90):
    """The same kernel with split-K between its warpgroups, for launches with few columns."""

    name = "sm90-split"
    batch_invariant = False

    def is_preferred(self, work: GemmWorkload) -> bool:
        return not super().is_preferred(work)
