"""The FP4 by FP4 kernels for Blackwell are in csrc/sm100/."""

from fp4serve_kernels._backends.base import DataParallelBackend, GemmWorkload, KernelConfig

# A CTA pair's barriers and epilogue transpose add this to a launch. It is set so that a single
# wave of tiles goes to single CTAs, as in the fastest published kernels.
_PAIR_OVERHEAD = 200


class Sm100(DataParallelBackend):
    name = "sm100"
    validated_on_hardware = False

    def accepts(self, work: GemmWorkload) -> bool:
        return work.group_rows > 1  # A GEMV would fill only one row of each tile.

    def heuristic_cost(self, variant: KernelConfig, work: GemmWorkload) -> float:
        overhead = _PAIR_OVERHEAD if variant.tile_ctas == 2 else 0
        return super().heuristic_cost(variant, work) + overhead

    def tile_time(self, variant: KernelConfig, rows: float) -> float:
        # This is not fitted to hardware. It counts a CTA's row loads, which outlast its MMAs.
        return (variant.tile_rows + variant.tile_columns) / variant.tile_ctas
