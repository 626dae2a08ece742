"""CUDA graphs of the small layer calls that keep coming.

A lane lays out a batch by its shape alone, and routing is read on the device, so one graph serves
every batch of that shape. A bare GEMM is launched directly: its group sizes change with each call.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from fp4serve_kernels import PreparedLayer
from fp4serve_kernels.layers.call import LayerCall
from fp4serve_kernels.layers.run import run, slot_bytes
from fp4serve_server.lanes import Lane

_SIGHTINGS = 3  # of a shape, before it is worth the capture
_SHAPES_PER_LAYER = 64
_LARGEST_WORKSPACE = 64 << 20  # graphs keep theirs, and by then launching is little of the time


@dataclass(slots=True)
class _Shape:
    sightings: int = 0
    graph: torch.cuda.CUDAGraph | None = None
    kernels: tuple[str, ...] = ()


class Graphs:
    """They run one at a time on `stream`, so they share a workspace. They go with their layer."""

    def __init__(self, stream: torch.cuda.Stream, workspace_bytes: int) -> None:
        self._stream, self._most_bytes = stream, min(workspace_bytes, _LARGEST_WORKSPACE)
        self._layers: WeakKeyDictionary[PreparedLayer, OrderedDict[Hashable, _Shape]]
        self._layers = WeakKeyDictionary()
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lasts only while a graph has it

    def replay(self, call: LayerCall, lane: Lane) -> tuple[str, ...] | None:
        """Returns the kernel of each GEMM, or None if the call has to be launched directly."""
        if lane.has_spilled or not lane.stopwatch:
            return None
        shape = self._shape_of(call, lane)
        if shape.graph is None:
            shape.sightings += 1
            workspace = call.ids.numel() * slot_bytes(call.layer)
            if shape.sightings < _SIGHTINGS or workspace > self._most_bytes:
                return None
            shape.graph, shape.kernels = self._capture(call)
        start, end = lane.stopwatch.lap()
        start.record(self._stream)
        shape.graph.replay()
        end.record(self._stream)
        return shape.kernels

    def _shape_of(self, call: LayerCall, lane: Lane) -> _Shape:
        if (shapes := self._layers.get(call.layer)) is None:
            shapes = self._layers[call.layer] = OrderedDict()
        key = (lane, call.ids.shape, call.x.dtype, call.out.dtype)
        if key not in shapes:
            shapes[key] = _Shape()
            if len(shapes) > _SHAPES_PER_LAYER:
                shapes.popitem(last=False)
        shapes.move_to_end(key)
        return shapes[key]

    def _capture(self, call: LayerCall) -> tuple[torch.cuda.CUDAGraph, tuple[str, ...]]:
        """Not through `torch.cuda.graph`, which synchronises the device and empties its cache."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._first.pool() if self._first else None, "thread_local")
        try:
            kernels = tuple(run(call))
        finally:
            graph.capture_end()
        self._first = self._first or graph
        return graph, kernels
