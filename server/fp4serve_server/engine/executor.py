"""A device's lanes, and putting a batch on one."""

from typing import Any

import torch

from fp4serve_kernels.runtime import new_event
from fp4serve_server.calls.batch import Batch, Launched
from fp4serve_server.engine.buffers import GpuLane, Lane, Streams
from fp4serve_server.engine.gemm import GemmLauncher
from fp4serve_server.engine.graph_runner import Graphs
from fp4serve_server.engine.moe import LayerLauncher
from fp4serve_server.limits import LANES, Limits, Tuning
from fp4serve_server.models.loader import WeightLoader
from fp4serve_server.observability.metrics import Metrics

_TASK_BYTES = 8 << 10  # more than a task needs for padding and group sizes


class Device:
    def __init__(
        self, placement: WeightLoader, limits: Limits, tuning: Tuning, metrics: Metrics
    ) -> None:
        device, size, self._streams = placement.device, limits.batch_bytes, None
        if device.type == "cuda":
            self._streams = Streams(*(torch.cuda.Stream(device, -1) for _ in Streams._fields))
            self.lanes: list[Lane] = [GpuLane(device, size, self._streams) for _ in range(LANES)]
            self._marker, self._uploading = new_event(False), torch.cuda.default_stream(device)
        else:
            self.lanes = [Lane(device, size)]
        graphs = Graphs(limits.workspace_bytes) if self._streams and tuning.graphs else None
        self._layers = LayerLauncher(limits.workspace_bytes, graphs, metrics)
        self._launchers: dict[str, Any] = {
            "grouped_gemm": GemmLauncher(placement, graphs, metrics),
            "moe": self._layers,
        }

    def attach(self) -> None:
        """Once on each thread that launches."""
        if self._streams:
            torch.cuda.set_stream(self._streams.compute)

    def check(self) -> None:
        """Raises after a sticky error, which fails every CUDA call until the process ends."""
        if self._streams:
            self._streams.inward.query()

    def uploads_move(self) -> bool:
        """Whether their stream has got to where it ended when this was last true."""
        if not self._streams:
            return True
        if has_moved := self._marker.query():
            self._marker.record(self._uploading)
        return bool(has_moved)

    def launch(self, batch: Batch, lane: Lane, is_idle: bool) -> Launched:
        call = batch[0][0]
        if len(batch) == 1 and (routine := call.form.routines.get(lane)) and routine.replay.handle:
            return self._layers.repeat(routine, call, is_idle)
        pieces, nbytes = [], 0
        for call, part in batch:
            nbytes += part.nbytes
            for task in part.tasks:
                pieces.append((call, task))
        lane.begin(nbytes + len(pieces) * _TASK_BYTES, is_idle)
        launched: Launched = self._launchers[call.operation].launch(pieces, lane)
        return launched
