"""Launches every batch's kernels, and owns the CUDA graphs of the small batches that recur.

A plan lays a batch out by its shape alone, and the kernels read routing and group sizes on the
device, so one graph serves every batch of a shape. MoE batches are padded to a few shapes.
"""

import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch

from fp4serve_server.engine.buffers import BatchBuffer, CudaBatchBuffer
from fp4serve_server.engine.plan import BatchPlan, CapturedBatch
from fp4serve_server.engine.request import Batch
from fp4serve_server.models.loader import LoadedWeights

_HITS_TO_CAPTURE = 3
_HITS_TO_EVICT = 100  # With fewer, more shapes than fit would keep being captured in turn.
_MAX_COUNTED_SHAPES = 256  # for one layer or weight set
_MAX_GRAPHS = 64  # for one layer or weight set
_MAX_WORKSPACE_BYTES = 64 << 20  # Graphs keep theirs, and beyond this a launch's cost is slight.
# A batch that runs in place has no copies that dwarf its launch, so the pool grows for it. Its
# blocks never merge, so it does that in few steps.
_POOL_STEPS = 256 << 20, 1 << 30

_Plan = TypeVar("_Plan", bound=BatchPlan)
_Planner = Callable[[Batch, BatchBuffer], _Plan]

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _GraphCache:
    graphs: dict[Hashable, CapturedBatch] = field(default_factory=dict)
    hit_counts: dict[Hashable, int] = field(default_factory=dict)


class GraphRunner:
    """Graphs run one at a time, so they share a memory pool."""

    def __init__(self, workspace_bytes: int, captures: bool) -> None:
        self._max_workspace_bytes = min(workspace_bytes, _MAX_WORKSPACE_BYTES)
        self._max_in_place_bytes = min(workspace_bytes, _POOL_STEPS[-1])
        self._workspace_bytes = workspace_bytes
        self._pool_bytes = self._max_workspace_bytes  # The pool may hold a workspace of this size.
        self._captures = captures
        self._caches: dict[weakref.ref[LoadedWeights], _GraphCache] = {}
        self._first_graph: torch.cuda.CUDAGraph | None = None  # It keeps the pool alive.

    def padded_tokens(self, tokens: int, token_workspace_bytes: int, in_place: bool = False) -> int:
        """Round a batch that is small enough for a graph up to 1, 2, 3, 4, 6, 8, 12, 16, 24...

        It is padded whether or not it has a graph, so that it always gets the same kernels.
        """
        step = 1 << (tokens >> 2).bit_length()
        bucket = tokens + -tokens % step
        limit = self._max_in_place_bytes if in_place else self._max_workspace_bytes
        return bucket if bucket * token_workspace_bytes <= limit else tokens

    def find(
        self, weights: LoadedWeights | None, buffer: BatchBuffer, shape: Hashable, workspace: int
    ) -> CapturedBatch | None:
        """Return the graph to replay or to capture for a batch, or None to run it eagerly."""
        if not self._captures or weights is None or buffer.uses_overflow_buffer:
            return None
        cache = self._caches.get(weakref.ref(weights)) or self._add_cache(weights)
        key = buffer, shape
        if captured := cache.graphs.get(key):
            return None if captured.has_failed else captured
        if len(cache.hit_counts) >= _MAX_COUNTED_SHAPES:
            cache.hit_counts.clear()
        hits = cache.hit_counts[key] = cache.hit_counts.get(key, 0) + 1
        is_full = len(cache.graphs) >= _MAX_GRAPHS
        hits_needed = _HITS_TO_EVICT if is_full else _HITS_TO_CAPTURE
        if hits < hits_needed or not self._has_room_for(workspace, buffer):
            return None
        if is_full:
            evicted = cache.graphs.pop(next(iter(cache.graphs)))
            evicted.graph, evicted.handle = None, 0  # A plan may still refer to it.
        del cache.hit_counts[key]
        captured = cache.graphs[key] = CapturedBatch()
        return captured

    def plan(self, batch: Batch, buffer: BatchBuffer, make_plan: _Planner[_Plan]) -> _Plan:
        """Plan a batch. A chunk that runs alone keeps its plan, which saves a tenth of a call."""
        chunk = batch[0][1]
        plan = chunk.plan
        is_alone = len(batch) == 1
        has_lost_graph = plan and plan.captured and not plan.captured.handle
        if is_alone and plan and plan.start == buffer.start and not has_lost_graph:
            return plan  # type: ignore[return-value]
        plan = make_plan(batch, buffer)
        # A batch that may yet get a graph is planned afresh, so that its shape is counted again.
        if is_alone and (plan.captured or not (self._captures and plan.is_capturable)):
            chunk.plan = plan
        return plan

    def run(self, plan: BatchPlan, batch: Batch, buffer: BatchBuffer) -> tuple[str, ...]:
        """Copy a staged batch in, and queue its kernels, by their graph if it has one."""
        captured = plan.captured
        if captured and not captured.handle:
            self.capture(captured, partial(plan.launch, batch, None))
        if captured and captured.handle:
            assert isinstance(buffer, CudaBatchBuffer)
            buffer.replay(captured.handle)
            return captured.kernels
        buffer.copy_in()
        return tuple(plan.launch(batch, buffer.timer))

    def capture(self, captured: CapturedBatch, launch: Callable[[], Sequence[str]]) -> None:
        # `torch.cuda.graph` would synchronise the device and empty the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        pool = self._first_graph.pool() if self._first_graph else None
        try:
            graph.capture_begin(pool, "thread_local")
            try:
                captured.kernels = tuple(launch())
            finally:
                graph.capture_end()
        except RuntimeError as error:  # The pool may be out of memory, since it cannot borrow any.
            _log.warning("a shape of batch will be launched without a graph: %s", error)
            captured.has_failed = True
            return
        self._first_graph = self._first_graph or graph
        captured.graph = graph
        captured.handle = graph.raw_cuda_graph_exec()

    def _has_room_for(self, workspace: int, buffer: BatchBuffer) -> bool:
        if workspace <= self._max_workspace_bytes:
            return True
        if workspace > self._max_in_place_bytes or not buffer.runs_in_place:
            return False
        size = min(self._max_in_place_bytes, *(it for it in _POOL_STEPS if it >= workspace))
        # It grows only if that leaves the memory that other batches may need.
        if size > self._pool_bytes and torch.cuda.mem_get_info()[0] > size + self._workspace_bytes:
            self._pool_bytes = size
            self.capture(CapturedBatch(), partial(_touch_memory, size))
        return workspace <= self._pool_bytes

    def _add_cache(self, weights: LoadedWeights) -> _GraphCache:
        # Deleted weights' graphs are freed here, because torch cannot do that during a capture.
        self._caches = {key: cache for key, cache in self._caches.items() if key()}
        return self._caches.setdefault(weakref.ref(weights), _GraphCache())


def _touch_memory(size: int) -> list[str]:
    torch.empty(size, dtype=torch.uint8, device="cuda")[:1].zero_()  # A graph may not be empty.
    return []
