"""What every backend offers the selector."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fp4serve_kernels._operands.problem import GemmDesc, Problem
from fp4serve_kernels._operands.weights import Layout
from fp4serve_kernels._utils.timer import EventPair

Launch = Callable[[Sequence[Problem], EventPair | None], None]

_ROWS_BITS = 5  # significant ones, which hold every tile's height and every class of rows


class KernelConfig(NamedTuple):
    """One compiled instance of a kernel. A 16-bit kernel has two, which share its name."""

    backend: Backend
    name: str  # the backend's, then the tile's rows and columns
    layout: Layout
    operand_dtype: torch.dtype  # what the tensor cores multiply
    tile_rows: int = 0
    tile_columns: int = 0
    tile_ctas: int = 1
    max_resident_ctas: int = 0  # how many tiles the device works on at once
    multiprocessors: int = 0
    number: int = 0  # in the native library
    failure: str = ""  # why it could not be loaded
    fuses_swiglu: bool = False  # it can apply a layer's SwiGLU as it writes its results

    def launch(self, problems: Sequence[Problem], events: EventPair | None = None) -> None:
        self.backend.launch(self, problems, events)


def names_of(variants: Sequence[KernelConfig]) -> list[str]:
    return list(dict.fromkeys(variant.name for variant in variants))


class GemmWorkload(NamedTuple):
    """A launch in round figures: all that is known of it when group sizes stay on the device."""

    rows: int
    groups: int  # that may have rows
    n: int  # the mean over those groups
    plain: bool = True  # see GemmDesc.is_plain

    @classmethod
    def of(cls, descs: Sequence[GemmDesc]) -> GemmWorkload:
        """A group's mean rows are rounded up, so that most new row counts are old workloads."""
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
    validated_on_hardware = True  # if not, it serves only once it has passed on the user's GPU
    pdl_allowance_seconds = 0.0  # of a lone, cold launch, that one among others may not have to pay
    batch_invariant = False  # in all of its variants, so that a row's bits are the same in each

    @abstractmethod
    def variants(self, device: torch.device) -> Sequence[KernelConfig]:
        """Empty if it cannot run on the device."""

    def accepts(self, work: GemmWorkload) -> bool:
        """Whether it competes for this call. A kernel that is forced takes every call it can."""
        return True

    def is_preferred(self, work: GemmWorkload) -> bool:
        """Against the backends after it, where they have not been timed."""
        return True

    def heuristic_cost(self, variant: KernelConfig, work: GemmWorkload) -> float:
        """An estimate of time, comparable only among this backend's variants."""
        return 0.0

    @abstractmethod
    def launch(
        self, variant: KernelConfig, problems: Sequence[Problem], events: EventPair | None = None
    ) -> None:
        """Fill each problem's `out`. There are rows in each, and 1,024 groups at most in all."""

    def plan(self, variant: KernelConfig, desc: GemmDesc) -> Launch:
        """`launch` for any one problem of this desc, with what they all have in common done."""
        return variant.launch
