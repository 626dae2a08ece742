"""What every backend offers the chooser."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp4serve_kernels.problem import Problem
from fp4serve_kernels.stopwatch import Lap
from fp4serve_kernels.weights import Layout


class Variant(NamedTuple):
    """One compiled instance of a kernel. A 16-bit kernel has two, which share its name."""

    backend: Backend
    name: str  # the backend's, then the tile's rows and columns
    layout: Layout
    operand_dtype: torch.dtype  # what the tensor cores multiply
    tile_rows: int = 0
    tile_columns: int = 0
    tile_ctas: int = 1
    workers: int = 0  # how many tiles the device works on at once
    multiprocessors: int = 0
    number: int = 0  # in the native library
    failure: str = ""  # why it could not be loaded

    def launch(self, problems: Sequence[Problem], lap: Lap | None = None) -> None:
        self.backend.launch(self, problems, lap)


def names_of(variants: Sequence[Variant]) -> list[str]:
    return list(dict.fromkeys(variant.name for variant in variants))


class Workload(NamedTuple):
    """A launch in round figures: all that is known of it when group sizes stay on the device."""

    rows: int
    groups: int  # that may have rows
    n: int  # the mean over those groups
    plain: bool = True  # see Problem.is_plain

    @classmethod
    def of(cls, problems: Sequence[Problem]) -> Workload:
        rows = groups = columns = 0
        for problem in problems:
            sizes = problem.group_sizes
            empty = sizes.count(0) if isinstance(sizes, list) else 0
            active = min(len(sizes) - empty, problem.rows)
            rows += problem.rows
            groups += active
            columns += active * problem.weights.spec.n
        return cls(rows, groups, columns // groups, all(each.is_plain for each in problems))

    @property
    def group_rows(self) -> float:
        return self.rows / self.groups


class Backend(ABC):
    name: str
    has_met_hardware = True  # if not, it serves only once it has passed on the user's GPU

    @abstractmethod
    def variants(self, device: torch.device) -> Sequence[Variant]:
        """Empty if it cannot run on the device."""

    def takes(self, work: Workload) -> bool:
        """Whether it competes for this call. A kernel that is forced takes every call it can."""
        return True

    def expects_to_win(self, work: Workload) -> bool:
        """Against the backends after it, where they have not been timed."""
        return True

    def cost(self, variant: Variant, work: Workload) -> float:
        """An estimate of time, comparable only among this backend's variants."""
        return 0.0

    @abstractmethod
    def launch(self, variant: Variant, problems: Sequence[Problem], lap: Lap | None = None) -> None:
        """Fill each problem's `out`. There are rows in each, and 1,024 groups at most in all."""
