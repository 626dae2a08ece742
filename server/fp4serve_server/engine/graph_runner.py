"""CUDA graphs of the small batches that keep coming.

A lane lays out a batch by its shape alone, and routing and group sizes are read on the device, so
one graph serves every batch of that shape.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from fp4serve_server.engine.buffers import GpuLane, Lane
from fp4serve_server.models.loader import LoadedWeights

_SIGHTINGS = 3  # of a shape, before it is worth the capture
_SIGHTINGS_TO_DISPLACE = 100  # or more shapes than fit would keep being captured in turn
_MOST_SIGHTED, _MOST_GRAPHS = 256, 64  # shapes, for one layer or weight set
_LARGEST_WORKSPACE = 64 << 20  # graphs keep theirs, and by then launching is little of the time

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Replay:
    lane: GpuLane
    graph: torch.cuda.CUDAGraph | None = None
    handle: int = 0
    kernels: tuple[str, ...] = ()
    failed: bool = False


class Graphs:
    """They run one at a time, so they share a workspace. Each goes when its weights do."""

    def __init__(self, workspace_bytes: int) -> None:
        self._most_bytes = min(workspace_bytes, _LARGEST_WORKSPACE)
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lasts only while a graph has it

    def find(
        self, resident: LoadedWeights, lane: Lane, shape: Hashable, workspace_bytes: int
    ) -> Replay | None:
        """None if the batch is to be launched directly."""
        graphs: dict[Hashable, Replay] = resident.graphs
        sighted, key = resident.sighted, (lane, shape)
        if lane.is_borrowing:
            return None
        if found := graphs.get(key):
            return None if found.failed else found
        if len(sighted) >= _MOST_SIGHTED:
            sighted.clear()
        sighted[key] = count = sighted.get(key, 0) + 1
        is_full = len(graphs) >= _MOST_GRAPHS
        if (
            count < (_SIGHTINGS_TO_DISPLACE if is_full else _SIGHTINGS)
            or workspace_bytes > self._most_bytes
            or not isinstance(lane, GpuLane)
        ):
            return None
        if is_full:
            displaced = graphs.pop(next(iter(graphs)))
            displaced.graph, displaced.handle = None, 0  # a routine may still refer to it
        del sighted[key]
        graphs[key] = found = Replay(lane)
        return found

    def capture(self, replay: Replay, launch: Callable[[], Sequence[str]]) -> None:
        """Not through `torch.cuda.graph`, which synchronises the device and empties its cache."""
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(self._first.pool() if self._first else None, "thread_local")
            try:
                kernels = tuple(launch())
            finally:
                graph.capture_end()
        except RuntimeError as error:  # such as for want of memory, which graphs cannot borrow
            _log.warning("a shape of batch will be launched without a graph: %s", error)
            replay.failed = True
            return
        self._first = self._first or graph
        replay.graph, replay.handle, replay.kernels = graph, graph.raw_cuda_graph_exec(), kernels
