"""Checked work, with its rows still in host memory. Any run of its rows is a task too."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from fp4serve_kernels import PreparedLayer, PreparedWeights
from fp4serve_kernels.formats import BLOCK
from fp4serve_kernels.resident import WeightSet


@dataclass(slots=True)
class Rows:
    """A matrix of activations, by its addresses."""

    count: int
    k: int
    dtype: torch.dtype  # uint8 if it is packed
    values: int
    scales: int
    global_scale: float

    @property
    def packed(self) -> bool:
        return self.dtype is torch.uint8

    @property
    def widths(self) -> tuple[int, int]:
        """The bytes of a row's values, and of its scales."""
        return (self.k // 2, self.k // BLOCK) if self.dtype is torch.uint8 else (2 * self.k, 0)


@dataclass(slots=True)
class Task:
    rows: Rows
    n: int
    out_dtype: torch.dtype
    out: int  # the address of the result, once it has one
    version: str
    key: Hashable  # tasks with equal keys can be merged, unless it is None

    @property
    def out_bytes(self) -> int:
        return self.rows.count * self.n * self.out_dtype.itemsize

    def cut(self, start: int, stop: int) -> Self:
        whole, (value_bytes, scale_bytes) = self.rows, self.rows.widths
        values, scales = whole.values + start * value_bytes, whole.scales + start * scale_bytes
        rows = replace(whole, count=stop - start, values=values, scales=scales)
        return replace(self, rows=rows, out=self.out + start * self.n * self.out_dtype.itemsize)


@dataclass(slots=True)
class GemmTask(Task):
    weights: PreparedWeights | WeightSet
    group_sizes: list[int]
    first_expert: int

    def cut(self, start: int, stop: int) -> Self:
        piece = Task.cut(self, start, stop)
        piece.group_sizes = np.diff(np.cumsum([0, *self.group_sizes]).clip(start, stop)).tolist()
        return piece


@dataclass(slots=True)
class LayerTask(Task):
    name: str
    layer: PreparedLayer
    ids: NDArray[np.int32]  # [T, k], in memory of our own
    weights: NDArray[np.float32]

    def cut(self, start: int, stop: int) -> Self:
        piece = Task.cut(self, start, stop)
        piece.ids, piece.weights = self.ids[start:stop], self.weights[start:stop]
        return piece
