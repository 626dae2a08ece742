"""What the backends in the native library share."""

import math
from collections.abc import Sequence

import torch

from fp4serve_kernels.backends.base import Backend, Variant, Workload
from fp4serve_kernels.native import abi, library
from fp4serve_kernels.problem import Problem
from fp4serve_kernels.weights import Layout


class CudaBackend(Backend):
    def variants(self, device: torch.device) -> Sequence[Variant]:
        if device.type != "cuda":
            return []
        return [
            Variant(
                Layout(found.layout),
                abi.DTYPES[found.operand_type],
                found.tile_rows,
                found.tile_columns,
                found.ctas,
                number,
            )
            for number, found in enumerate(library.open_device(device.index))
            if found.kernel.decode() == self.name and found.ctas
        ]

    def launch(self, variant: Variant, problems: Sequence[Problem]) -> None:
        library.gemm(variant.number, variant.ctas, problems)


def count_tiles(variant: Variant, work: Workload) -> int:
    """As if every group had the mean size."""
    down = math.ceil(work.group_rows / variant.tile_rows)
    return work.groups * down * math.ceil(work.n / variant.tile_columns)
