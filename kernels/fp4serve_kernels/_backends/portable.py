"""The mma.sync kernel is in csrc/sm80/."""

from fp4serve_kernels._backends.base import DataParallelBackend, KernelConfig


class Portable(DataParallelBackend):
    def __init__(self, name: str) -> None:
        self.name = name

    def tile_time(self, variant: KernelConfig, rows: float) -> float:
        # This was fitted on an H100, in units of decoding one column.
        multiplying = variant.tile_columns * max(rows, 8) / 40
        return variant.tile_columns + multiplying + variant.tile_rows + 8
