"""A device's streams and batch buffers, and the probes that tell whether it still works."""

import torch

from fp4serve_kernels.runtime import RawStream, new_event
from fp4serve_server.engine.buffers import BatchBuffer, CudaBatchBuffer, Streams
from fp4serve_server.limits import GPU_BATCH_BUFFERS

_HIGH_PRIORITY = -1


class Device:
    def __init__(self, device: torch.device, buffer_bytes: int) -> None:
        self.is_gpu = device.type == "cuda"
        if not self.is_gpu:
            self.buffers = [BatchBuffer(device, buffer_bytes)]
            return
        self._streams = Streams(*(torch.cuda.Stream(device, _HIGH_PRIORITY) for _ in range(3)))
        self.buffers = [
            CudaBatchBuffer(device, buffer_bytes, self._streams) for _ in range(GPU_BATCH_BUFFERS)
        ]
        self._upload_stream = torch.cuda.default_stream(device)
        self._upload_marker = new_event(False)

    def new_table(self) -> tuple[CudaBatchBuffer, RawStream]:
        """Return a buffer that holds no rows, for batches that run in place, and their stream."""
        compute = self._streams.compute
        return CudaBatchBuffer(compute.device, 1, self._streams), RawStream(compute)

    def attach(self) -> None:
        """Direct this thread's kernels to the compute stream."""
        if self.is_gpu:
            torch.cuda.set_stream(self._streams.compute)

    def check(self) -> None:
        """Raise after a sticky error, which fails every CUDA call until the process ends."""
        if self.is_gpu:
            self._streams.h2d.query()

    def uploads_have_progressed(self) -> bool:
        """Say whether the upload stream has run all that it held when this was last true."""
        if not self.is_gpu:
            return True
        has_progressed = bool(self._upload_marker.query())
        if has_progressed:
            self._upload_marker.record(self._upload_stream)
        return has_progressed
