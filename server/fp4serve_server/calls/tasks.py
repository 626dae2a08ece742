"""Checked work. No call changes it, so calls of the same form share it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from fp4serve_kernels import PreparedLayer
from fp4serve_kernels.runtime import TensorDesc
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.limits import Limits
from fp4serve_server.models.loader import LoadedWeights

_CALL_BYTES, _TASK_BYTES, _GROUP_BYTES = 4096, 2048, 64  # about what their objects take


class Located(NamedTuple):
    """A tensor in the payload."""

    header: pb.Tensor
    form: TensorDesc
    span: slice


@dataclass(slots=True, kw_only=True)
class Task:
    """A problem or a call of a layer, or a run of its rows."""

    path: str  # of its activations, for messages
    index: int  # among the call's problems
    resident: LoadedWeights | None  # None for inline weights
    key: Hashable  # tasks with equal keys can be merged, unless it is None
    first_row: int = 0
    rows: int
    k: int
    n: int
    dtype: torch.dtype  # uint8 if the rows are packed
    out_dtype: torch.dtype
    global_scale: float
    # Offsets in the payload and in the results, each with the bytes of a row.
    values: int
    value_width: int
    scales: int
    scale_width: int
    out: int
    out_width: int

    @property
    def widths(self) -> int:
        return self.value_width + self.scale_width + self.out_width

    @property
    def row_bytes(self) -> int:
        """On the device, with what a batch may note of it: an int64 place, and a scale."""
        return self.widths + 8 + 4

    def cut(self, start: int, stop: int) -> Self:
        return replace(
            self,
            first_row=start,
            rows=stop - start,
            values=self.values + start * self.value_width,
            scales=self.scales + start * self.scale_width,
            out=self.out + start * self.out_width,
        )


@dataclass(slots=True, kw_only=True)
class GemmTask(Task):
    group_sizes: list[int]
    first_expert: int
    inline: dict[str, Located]  # "matrices", and perhaps "bias"

    def cut(self, start: int, stop: int) -> Self:
        sizes = np.diff(np.cumsum([0, *self.group_sizes]).clip(start, stop)).tolist()
        return replace(Task.cut(self, start, stop), group_sizes=sizes)


@dataclass(slots=True, kw_only=True)
class LayerTask(Task):
    name: str
    layer: PreparedLayer
    top_k: int
    token_workspace: int  # bytes
    ids: Located
    weights: Located

    @property
    def row_bytes(self) -> int:
        """With its ids, its weights and its scale."""
        return self.widths + 4 * (2 * self.top_k + 1)


@dataclass(slots=True)
class Part:
    """As much of a call as a batch can hold. Most calls are one part."""

    tasks: list[Task]
    keys: set[Hashable]
    rows: int = 0
    nbytes: int = 0


@dataclass
class Form:
    """All that follows from a request without a look at its payload."""

    operation: str
    tasks: Sequence[Task]
    limits: Limits
    payload_bytes: int
    results_bytes: int
    answer: bytes  # a ComputeResponse, but for what is known only once the call has run
    is_quick: bool  # to launch: it has few problems, and no weights to make resident
    routines: dict[Hashable, Any] = field(default_factory=dict)  # by lane: see batches/layer.py

    @cached_property
    def nbytes(self) -> int:
        """The host memory that a call of this form holds."""
        groups = sum(len(task.group_sizes) for task in self.tasks if isinstance(task, GemmTask))
        objects = _CALL_BYTES + _TASK_BYTES * len(self.tasks) + _GROUP_BYTES * groups
        return self.payload_bytes + self.results_bytes + objects

    @cached_property
    def parts(self) -> Sequence[Part]:
        """Not until the payload has come, since a few bytes can claim millions of rows."""
        return parts_of(self.tasks, self.limits)


def parts_of(tasks: Sequence[Task], limits: Limits) -> list[Part]:
    """They depend on nothing but the call, so that alone it always gets the same bits."""
    parts: list[Part] = []
    for piece in (piece for task in tasks for piece in _pieces(task, limits)):
        nbytes = piece.rows * piece.row_bytes
        if not parts or not limits.batch_holds(
            parts[-1].rows + piece.rows, parts[-1].nbytes + nbytes
        ):
            parts.append(Part([], set()))
        part = parts[-1]
        part.tasks.append(piece)
        part.rows += piece.rows
        part.nbytes += nbytes
        if piece.key is not None:
            part.keys.add(piece.key)
    return parts


def _pieces(task: Task, limits: Limits) -> Iterator[Task]:
    slices = -(-task.rows // max(1, min(limits.batch_rows, limits.batch_bytes // task.row_bytes)))
    if slices == 1:
        yield task
    elif slices:
        for start, stop in pairwise(task.rows * i // slices for i in range(slices + 1)):
            yield task.cut(start, stop)
