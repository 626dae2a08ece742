"""The base class of the backends in the native libraries."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch

from fp4serve_kernels._backends.base import Backend, GemmWorkload, KernelConfig, Launch
from fp4serve_kernels._native import abi, build_config, library
from fp4serve_kernels._native.gemm import NativeGemm
from fp4serve_kernels._native.library import EventPair
from fp4serve_kernels._operands.problem import GemmDesc, Problem
from fp4serve_kernels._operands.weights import Layout
from fp4serve_kernels._utils import devices


class CudaBackend(Backend):
    lib = build_config.MAIN

    def variants(self, device: torch.device) -> Sequence[KernelConfig]:
        gpu = devices.gpu_of(device)
        if not gpu:
            return []
        opened = library.open_device(library.load(self.lib), device)
        return [
            KernelConfig(
                self,
                f"{self.name}-{found.tile_rows}x{found.tile_columns}",
                Layout(found.layout),
                abi.DTYPES[found.operand_type],
                found.tile_rows,
                found.tile_columns,
                found.tile_ctas,
                found.max_resident_ctas,
                gpu.multiprocessors,
                number,
                failure,
                found.fuses_swiglu,
            )
            for number, (found, failure) in enumerate(opened)
            if found.backend.decode() == self.name and (found.max_resident_ctas or failure)
        ]

    def heuristic_cost(self, variant: KernelConfig, work: GemmWorkload) -> float:
        """Add the busiest SM's time for equal groups to its time for ragged ones."""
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
    def tile_time(self, variant: KernelConfig, rows: float) -> float:
        """Estimate how long a tile of this many rows occupies an SM, in any unit."""

    def launch(
        self, variant: KernelConfig, problems: Sequence[Problem], events: EventPair | None = None
    ) -> None:
        self.gemm(variant, [problem.desc() for problem in problems]).launch(problems, events)

    def plan(self, variant: KernelConfig, desc: GemmDesc) -> Launch:
        return self.gemm(variant, [desc]).launch

    def gemm(self, variant: KernelConfig, descs: Sequence[GemmDesc]) -> NativeGemm:
        return NativeGemm(self.lib, variant.index_in_library, variant.max_resident_ctas, descs)
