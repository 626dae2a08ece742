"""What the backends in the native libraries share."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch

from fp4serve_kernels._backends.base import Backend, Launch, Variant, Workload
from fp4serve_kernels._machine import devices
from fp4serve_kernels._machine.stopwatch import Lap
from fp4serve_kernels._native import abi, library, recipes
from fp4serve_kernels._native.gemm import Gemm
from fp4serve_kernels._operands.problem import Outline, Problem
from fp4serve_kernels._operands.weights import Layout


class CudaBackend(Backend):
    recipe = recipes.MAIN

    def variants(self, device: torch.device) -> Sequence[Variant]:
        if not (gpu := devices.gpu_of(device)):
            return []
        return [
            Variant(
                self,
                f"{self.name}-{found.tile_rows}x{found.tile_columns}",
                Layout(found.layout),
                abi.DTYPES[found.operand_type],
                found.tile_rows,
                found.tile_columns,
                found.tile_ctas,
                found.workers,
                gpu.multiprocessors,
                number,
                failure,
                found.gates,
            )
            for number, (found, failure) in enumerate(library.open_device(self.recipe, device))
            if found.backend.decode() == self.name and (found.workers or failure)
        ]

    def cost(self, variant: Variant, work: Workload) -> float:
        """The busiest multiprocessor's time, for groups of one size plus for ragged ones."""
        tiles_down = work.group_rows / variant.tile_rows
        even = math.ceil(tiles_down)
        ragged = max(1.0, tiles_down + 0.5) if work.groups > 1 else even
        columns = work.groups * math.ceil(work.n / variant.tile_columns)
        return sum(
            math.ceil(down * columns * variant.tile_ctas / variant.multiprocessors)
            * self.tile_time(variant, work.group_rows / down)
            for down in (even, ragged)
        )

    @abstractmethod
    def tile_time(self, variant: Variant, rows: float) -> float:
        """How long a tile of this many rows occupies a multiprocessor, in any unit."""

    def launch(self, variant: Variant, problems: Sequence[Problem], lap: Lap | None = None) -> None:
        self.gemm(variant, [problem.desc() for problem in problems]).launch(problems, lap)

    def plan(self, variant: Variant, outline: Outline) -> Launch:
        return self.gemm(variant, [outline]).launch

    def gemm(self, variant: Variant, outlines: Sequence[Outline]) -> Gemm:
        return Gemm(self.recipe, variant.number, variant.workers, outlines)
