"""What the engine is given, what it keeps of a request, and what it gives back."""

from __future__ import annotations

import enum
from asyncio import TimerHandle
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch

from fp4serve_kernels import PreparedLayer
from fp4serve_kernels.runtime import TensorDesc, WeightSet
from fp4serve_server.engine.lockstep import Pace
from fp4serve_server.engine.plan import BatchPlan
from fp4serve_server.limits import Limits
from fp4serve_server.models.loader import LoadedWeights
from fp4serve_server.status import Status


class Location(enum.Enum):
    PAGEABLE = enum.auto()  # A copy to or from this host memory blocks the thread that queues it.
    PINNED = enum.auto()
    DEVICE = enum.auto()


class Signal(NamedTuple):
    """Says what a GPU may store once the results are there, well before `on_done` could run."""

    answer: int = 0  # This address gets the 64-bit value.
    value: int = 0
    wake: int = 0  # This one then gets a 32-bit 1.
    near_answer: int = 0  # Unless it is 0, this one gets the value too.


class Pipeline(NamedTuple):
    """Lets a GPU read x while its caller writes it, and the caller read the results likewise."""

    request_progress: int = 0  # These two are addresses. This one is 0 if all of x is there.
    reply_progress: int = 0
    wake: int = 0  # This address gets a 32-bit 1 when the results start.
    sequence: int = 0
    lane: int = 0


NO_SIGNAL, NO_PIPELINE = Signal(), Pipeline()


@dataclass(slots=True)
class Buffer:
    """The caller owns this memory, and must not touch it between `submit` and `on_done`."""

    address: int
    location: Location
    signal: Signal = NO_SIGNAL
    pipeline: Pipeline = NO_PIPELINE  # Only an output has one.


@dataclass(slots=True)
class Inputs:
    """A request's payload, and the private copies that validation made of parts of it."""

    payload: Buffer
    topk_ids: bytes | None = None  # int32 [T, k]
    topk_weights: bytes | None = None  # float32 [T, k]
    inline_weights: Mapping[int, WeightSet] | None = None  # by the index of their op


class TensorRef(NamedTuple):
    """Says where a tensor lies in the payload."""

    desc: TensorDesc
    span: slice


class RowFormat(NamedTuple):
    """Describes one row of an op's activations and of its result."""

    k: int
    n: int
    dtype: torch.dtype  # It is uint8 for packed FP4.
    out_dtype: torch.dtype
    value_bytes: int
    scale_bytes: int
    out_bytes: int
    total_bytes: int


@dataclass(slots=True, kw_only=True)
class Op:
    """One GEMM problem or one MoE call, or a slice of its rows."""

    weights: LoadedWeights | None  # Inline weights come with the inputs instead.
    batch_key: Hashable  # Ops with equal keys can be merged, unless the key is None.
    format: RowFormat
    rows: int
    global_scale: float
    values_offset: int  # in the payload
    scales_offset: int  # in the payload
    out_offset: int  # in the output
    first_row: int = 0

    @property
    def metadata_row_bytes(self) -> int:
        """Count an int64 position and a float64 global scale."""
        return 8 + 8

    @property
    def device_row_bytes(self) -> int:
        return self.format.total_bytes + self.metadata_row_bytes

    def cut(self, start: int, stop: int) -> Self:
        return replace(
            self,
            first_row=start,
            rows=stop - start,
            values_offset=self.values_offset + start * self.format.value_bytes,
            scales_offset=self.scales_offset + start * self.format.scale_bytes,
            out_offset=self.out_offset + start * self.format.out_bytes,
        )


@dataclass(slots=True, kw_only=True)
class GemmOp(Op):
    index: int  # among the request's problems
    group_sizes: list[int]
    first_expert: int

    def cut(self, start: int, stop: int) -> Self:
        sizes = np.diff(np.cumsum([0, *self.group_sizes]).clip(start, stop)).tolist()
        return replace(Op.cut(self, start, stop), group_sizes=sizes)


@dataclass(slots=True, kw_only=True)
class MoeOp(Op):
    weights: LoadedWeights
    name: str
    layer: PreparedLayer
    top_k: int
    token_workspace_bytes: int
    topk_ids: TensorRef
    topk_weights: TensorRef
    # The host has not read the payload. Its routing is int32 and float32, and an id that the layer
    # does not hold adds nothing. A GPU reads such a payload where it lies.
    is_unchecked: bool = False

    @property
    def metadata_row_bytes(self) -> int:
        """Count a token's routing and a global scale."""
        return 8 * self.top_k + 4

    @property
    def lockstep_key(self) -> Hashable:
        """Callers that are in step have equal keys. Unlike `batch_key`, it holds no weights."""
        return self.name, self.format, self.top_k


@dataclass(slots=True)
class Chunk:
    """As much of a request as one batch can hold. Most requests are a single chunk."""

    ops: list[Op] = field(default_factory=list)
    batch_keys: set[Hashable] = field(default_factory=set)
    rows: int = 0
    nbytes: int = 0
    slots: int = 0  # It counts the (token, expert) pairs of MoE ops.
    plan: BatchPlan | None = None  # The graph runner keeps it here.


@dataclass(slots=True)
class RequestSpec:
    """Says what to compute. Requests of the same shape share one."""

    operation: str  # "grouped_gemm" or "moe"
    ops: Sequence[Op]
    limits: Limits
    chunks: Sequence[Chunk] = ()

    def split(self) -> Sequence[Chunk]:
        """Set `chunks` by the limits alone, so that an unmerged request always gets the same bits.

        Call it only once the payload has arrived, since a few bytes can claim millions of rows.
        """
        chunks: list[Chunk] = []
        for op in self._sliced_ops():
            nbytes = op.rows * op.device_row_bytes
            if not chunks or not self.limits.batch_holds(
                chunks[-1].rows + op.rows, chunks[-1].nbytes + nbytes
            ):
                chunks.append(Chunk())
            chunk = chunks[-1]
            chunk.ops.append(op)
            chunk.rows += op.rows
            chunk.nbytes += nbytes
            chunk.slots += op.rows * op.top_k if isinstance(op, MoeOp) else 0
            if op.batch_key is not None:
                chunk.batch_keys.add(op.batch_key)
        self.chunks = chunks
        return chunks

    def _sliced_ops(self) -> Iterator[Op]:
        for op in self.ops:
            max_rows = min(self.limits.batch_rows, self.limits.batch_bytes // op.device_row_bytes)
            slices = -(-op.rows // max(1, max_rows))
            if slices == 1:
                yield op
            elif slices:
                for start, stop in pairwise(op.rows * i // slices for i in range(slices + 1)):
                    yield op.cut(start, stop)


class Outcome:
    """Says how a request ended. Its times are in seconds, as in the protocol's Timings."""

    failure: Status | None = None
    kernels: tuple[str, ...] = ()
    was_signalled = False
    batch_requests: int = 0  # in the largest batch that it joined
    queue: float = 0.0
    copy_in: float = 0.0
    kernel: float = 0.0
    copy_out: float = 0.0


@dataclass(slots=True, eq=False)
class Request:
    """Only the engine touches a submitted request. To its caller, it is a handle for `cancel`."""

    spec: RequestSpec
    inputs: Inputs
    output: Buffer
    on_done: Callable[[Outcome], None] | None  # It is None once it has been called.
    deadline: float  # by perf_counter
    submitted: float
    outcome: Outcome
    runs_in_place: bool = False  # So does every request that shares a batch with it.
    is_pageable: bool = False  # Its payload or its output is.
    pace: Pace | None = None  # It is that of its caller, who is to be kept in step with others.
    held_until: float = 0.0  # Before then it may join a batch, but not start one.
    running_chunks: int = 0
    runs_unbatched: bool = False  # It was in a batch that failed, or it is still arriving.
    timer: TimerHandle | None = None


Batch = Sequence[tuple[Request, Chunk]]


@dataclass(slots=True)
class LaunchInfo:
    """What is known of a batch as soon as its kernels have been queued."""

    kernels: tuple[str, ...]
    # This adds the batch's work to the metrics, and returns its shape. The event loop calls it.
    # Launches of one shape should take about as long as each other. It takes what the device wrote
    # in the first `counter_bytes` of the buffer's counters.
    count_work: Callable[[bytes], Hashable]
    counter_bytes: int = 0
