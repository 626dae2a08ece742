"""What the backends in the native library share."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch

from fp4serve_kernels.backends.base import Backend, Variant, Workload
from fp4serve_kernels.native import abi, library
from fp4serve_kernels.problem import Problem
from fp4serve_kernels.stopwatch import Lap
from fp4serve_kernels.weights import Layout


class CudaBackend(Backend):
    def variants(self, device: torch.device) -> Sequence[Variant]:
        if device.type != "cuda":
            return []
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        return [
            Variant(
                Layout(found.layout),
                abi.DTYPES[found.operand_type],
                found.tile_rows,
                found.tile_columns,
                found.ctas,
                multiprocessors,
                number,
            )
            for number, found in enumerate(library.open_device(device.index))
            if found.kernel.decode() == self.name and found.ctas
        ]

    def cost(self, variant: Variant, work: Workload) -> float:
        """The busiest multiprocessor's time, for groups of one size plus for ragged ones."""
        tiles_down = work.group_rows / variant.tile_rows
        even = math.ceil(tiles_down)
        ragged = max(1.0, tiles_down + 0.5) if work.groups > 1 else even
        columns = work.groups * math.ceil(work.n / variant.tile_columns)
        return sum(
            math.ceil(down * columns / variant.multiprocessors)
            * self.tile_time(variant, work.group_rows / down)
            for down in (even, ragged)
        )

    @abstractmethod
    def tile_time(self, variant: Variant, rows: float) -> float:
        """How long a tile of this many rows occupies a multiprocessor, in any unit."""

    def launch(self, variant: Variant, problems: Sequence[Problem], lap: Lap | None = None) -> None:
        library.gemm(variant.number, variant.ctas, problems, lap)
