"""A device's lanes, and putting a batch on one."""

from collections.abc import Sequence
from typing import cast

import torch

from fp4serve_server.batches import gemm, layer
from fp4serve_server.batches.graphs import Graphs
from fp4serve_server.batches.rows import Launched
from fp4serve_server.calls import Part
from fp4serve_server.lanes import GpuLane, Lane, Streams
from fp4serve_server.limits import LANES, Limits, Tuning
from fp4serve_server.metrics import Metrics
from fp4serve_server.placement import Placement
from fp4serve_server.tasks import GemmTask, LayerTask

_FEW_TASKS = 64


class Device:
    def __init__(
        self, placement: Placement, limits: Limits, tuning: Tuning, metrics: Metrics
    ) -> None:
        self._kernel, self._limits, self._metrics = placement.kernel, limits, metrics
        self._streams: Streams | None = None
        self._graphs: Graphs | None = None
        device, size = placement.device, limits.batch_bytes
        if device.type != "cuda":
            self.lanes = [Lane(device, size)]
            return
        self._streams = Streams(*(torch.cuda.Stream(device, priority=-1) for _ in Streams._fields))
        self.lanes = [GpuLane(device, size, self._streams) for _ in range(LANES)]
        if tuning.graphs:
            self._graphs = Graphs(self._streams.compute, limits.workspace_bytes)

    def attach(self) -> None:
        """Once on each thread that launches."""
        if self._streams:
            torch.cuda.set_stream(self._streams.compute)

    def is_quick(self, batch: Sequence[Part]) -> bool:
        """Whether launching it returns at once, rather than computing, or waiting for copies."""
        for part in batch:
            if len(part.tasks) > _FEW_TASKS or not (part.call.payload and part.call.payload.pinned):
                return False
            for task in part.tasks:
                if not task.version:  # inline weights, which have to be made resident
                    return False
        return self._streams is not None

    def launch(self, batch: Sequence[Part], lane: Lane) -> Launched:
        tasks = [task for part in batch for task in part.tasks]
        if isinstance(tasks[0], GemmTask):
            return gemm.launch(cast("list[GemmTask]", tasks), lane, self._kernel, self._metrics)
        calls, workspace = cast("list[LayerTask]", tasks), self._limits.workspace_bytes
        return layer.launch(calls, lane, workspace, self._graphs, self._metrics)
