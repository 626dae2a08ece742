"""Defines the backend interface, and the base class of the CUDA backends."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fp4serve_kernels._native import abi, build_config, library
from fp4serve_kernels._native.gemm import NativeGemm
from fp4serve_kernels._operands.problem import GemmDesc, Problem
from fp4serve_kernels._operands.weights import Layout
from fp4serve_kernels._utils import devices

Launch = Callable[[Sequence[Problem], library.EventPair | None], None]  # It fills each `out`.

_ROWS_BITS = 5  # Rounding to this many significant bits crosses no tile height or bucket.


class KernelConfig(NamedTuple):
    """One compiled instance of a kernel. A 16-bit kernel has two, which share its name."""

    backend: Backend
    name: str  # "<backend>-<tile rows>x<tile columns>"
    layout: Layout
    operand_dtype: torch.dtype  # The tensor cores multiply this type.
    tile_rows: int = 0
    tile_columns: int = 0
    tile_ctas: int = 1
    max_resident_ctas: int = 0  # The device works on this many tiles at once.
    multiprocessors: int = 0
    index_in_library: int = 0
    failure: str = ""  # This says why it could not be loaded.
    fuses_swiglu: bool = False

    def launch(self, problems: Sequence[Problem], events: library.EventPair | None = None) -> None:
        self.backend.plan(self, [problem.desc() for problem in problems])(problems, events)


def names_of(variants: Sequence[KernelConfig]) -> list[str]:
    return list(dict.fromkeys(variant.name for variant in variants))


class GemmWorkload(NamedTuple):
    """The host knows this much of a launch even if the group sizes are on the device."""

    rows: int
    groups: int  # Groups known to be empty do not count.
    n: int  # mean over those groups
    plain: bool = True  # See GemmDesc.is_plain.

    @classmethod
    def of(cls, descs: Sequence[GemmDesc]) -> GemmWorkload:
        """Round up the mean rows per group, so that most row counts share a cached selection."""
        rows = groups = columns = 0
        plain = True
        for each in descs:
            active = min(each.groups - (each.empty_groups or 0), each.rows)
            rows += each.rows
            groups += active
            columns += active * each.weights.spec.n
            plain = plain and each.is_plain
        step = 2.0 ** ((rows // groups).bit_length() - _ROWS_BITS)
        rounded = int(groups * step * math.ceil(rows / (groups * step)))
        return cls(rounded, groups, columns // groups, plain)

    @property
    def group_rows(self) -> float:
        return self.rows / self.groups


class Backend(ABC):
    name: str
    validated_on_hardware = True  # If not, it serves only after passing the self-test.
    pdl_allowance_seconds = 0.0  # PDL may hide this much of a launch that was timed in isolation.
    batch_invariant = False  # If set, all its variants sum in one order, and give the same bits.

    @abstractmethod
    def variants(self, device: torch.device) -> Sequence[KernelConfig]:
        """List the kernels that run on the device, if any."""

    def accepts(self, work: GemmWorkload) -> bool:
        """Say whether it competes for this call. A forced kernel is not asked."""
        return True

    def is_preferred(self, work: GemmWorkload) -> bool:
        """Say whether the heuristic ranks it above the backends after it."""
        return True

    def heuristic_cost(self, variant: KernelConfig, work: GemmWorkload) -> float:
        """Rank a variant among those of this backend. The one with the lowest cost is best."""
        return 0.0

    @abstractmethod
    def plan(self, variant: KernelConfig, descs: Sequence[GemmDesc]) -> Launch:
        """Plan one launch of such problems. Each has rows, and they have at most 1,024 groups."""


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

    def plan(self, variant: KernelConfig, descs: Sequence[GemmDesc]) -> NativeGemm:
        return NativeGemm(self.lib, variant.index_in_library, variant.max_resident_ctas, descs)


class DataParallelBackend(CudaBackend):
    """Its CTAs compute whole tiles, so a launch takes a whole number of waves."""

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
