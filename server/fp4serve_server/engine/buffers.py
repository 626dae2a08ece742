"""The device memory of one batch, and the copies into it and out of it."""

import array
import ctypes
import math
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels.runtime import BatchEvents, CudaRuntime, EventTimer, Progress, new_event
from fp4serve_server.engine.request import Op, Request, RowFormat

COUNTER_BYTES = 16  # int64 [2]
OP_SLACK_BYTES = 8 << 10  # This is more than an op needs for alignment and for its group sizes.

_ALIGNMENT = 128
_STAGING_BYTES = 1 << 20
_SHORT_COPY_BYTES = 1 << 20  # It delays the next kernel by less than a change of streams costs.
_COMPUTING = int(Progress.COMPUTING)

RequestOps = Sequence[tuple[Request, Op]]


class BatchBuffer:
    """Holds one batch on the CPU. A runner calls its methods from top to bottom.

    The `stage_*` methods only list copies. Everything is done by address, because making a tensor
    takes 5 µs and replaying a graph needs none. The same calls give the same addresses.
    """

    timer: EventTimer | None = None

    def __init__(self, device: torch.device, size: int) -> None:
        self._own_memory = self._memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.size = size
        self._start = self._memory.data_ptr()
        staging = torch.zeros(_STAGING_BYTES, dtype=torch.uint8, pin_memory=self._memory.is_cuda)
        self._staging = staging.numpy().data
        self._staging_address = staging.data_ptr()
        self.counters = staging[:COUNTER_BYTES].view(torch.int64).numpy()
        self.device_was_idle = True

    def begin(self, nbytes: int) -> None:
        self.began = perf_counter()
        self._next = self._start
        self._staged = COUNTER_BYTES
        self._h2d: list[int] = []  # It holds the destination, source and length of each copy.
        self._d2h: list[int] = []
        self._unpinned_metadata: list[array.array[int]] = []
        self.uses_overflow_buffer = nbytes > self.size  # The scheduler cannot split a row.
        if self.uses_overflow_buffer:
            self._memory = self._own_memory.new_empty(nbytes)
            self._next = self._memory.data_ptr()

    def stage_rows(self, ops: RequestOps, capacity: int) -> tuple[int, int]:
        """Lay the ops' rows end to end, in room for `capacity` rows.

        Return the addresses of their values and of their scales.
        """
        copies = self._h2d
        format = ops[0][1].format
        values = destination = self._next
        for request, op in ops:
            size = op.rows * format.value_bytes
            copies += (destination, request.inputs.payload.address + op.values_offset, size)
            destination += size
        size = capacity * format.value_bytes
        scales = destination = self._next = values + size + -size % _ALIGNMENT
        if format.scale_bytes:
            size = capacity * format.scale_bytes
            self._next += size + -size % _ALIGNMENT
            for request, op in ops:
                source = request.inputs.payload.address + op.scales_offset
                size = op.rows * format.scale_bytes
                if copies[-3] + copies[-1] == destination and copies[-2] + copies[-1] == source:
                    copies[-1] += size
                else:
                    copies += (destination, source, size)
                destination += size
        return values, scales

    def stage_metadata(self, data: bytes) -> int:
        """Place bytes of the engine's own, such as routing, and return their address."""
        size = len(data)
        destination = self._next
        self._next += size + -size % _ALIGNMENT
        start = self._staged
        if start + size <= _STAGING_BYTES:
            self._staging[start : start + size] = data
            self._staged = start + size
            self._h2d += (destination, self._staging_address + start, size)
        else:
            self._unpinned_metadata.append(array.array("B", data))
            self._h2d += (destination, *self._unpinned_metadata[-1].buffer_info())
        return destination

    def stage_copy(self, destination: int, source: int, size: int) -> None:
        self._h2d += (destination, source, size)

    def allocate(self, nbytes: int) -> int:
        start = self._next
        self._next += nbytes + -nbytes % _ALIGNMENT
        return start

    def copy_in(self) -> None:
        _copy_on_host(self._h2d)
        self._launched = perf_counter()

    def tensor(self, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start = address - self._memory.data_ptr()
        end = start + math.prod(shape) * dtype.itemsize
        return self._memory[start:end].view(dtype).view(shape)

    def activations(
        self, values: int, scales: int, rows: int, format: RowFormat
    ) -> tuple[Tensor, Tensor | None]:
        if not format.scale_bytes:
            return self.tensor(values, (rows, format.k), format.dtype), None
        codes = self.tensor(values, (rows, format.value_bytes), torch.uint8)
        return codes, self.tensor(scales, (rows, format.scale_bytes), torch.float8_e4m3fn)

    def stage_results(self, ops: RequestOps, source: int) -> None:
        for request, op in ops:
            size = op.rows * op.format.out_bytes
            self._d2h += (request.output.address + op.out_offset, source, size)
            source += size

    def stage_counters(self, source: int) -> None:
        self._d2h += (self._staging_address, source, COUNTER_BYTES)

    def copy_out(self) -> None:
        self._computed = perf_counter()
        _copy_on_host(self._d2h)
        self._done = perf_counter()

    def poll(self) -> int:
        """Return the batch's `Progress`."""
        return Progress.DONE

    def synchronize(self) -> None:
        """Wait until all that was queued has run, even after a failure."""

    def stage_seconds(self) -> tuple[float, float, float]:
        """Return how long a finished batch took to copy in, to compute and to copy out."""
        launched, computed = self._launched, self._computed
        return launched - self.began, computed - launched, self._done - computed

    def release(self) -> None:
        self._memory = self._own_memory


class Streams(NamedTuple):
    """All batch buffers share these. Uploads stay out of their way, on the default stream."""

    h2d: torch.cuda.Stream
    compute: torch.cuda.Stream
    d2h: torch.cuda.Stream


class CudaBatchBuffer(BatchBuffer):
    """Holds one batch on a GPU. Only `synchronize` waits. Kernels go to the compute stream."""

    timer: EventTimer

    def __init__(self, device: torch.device, size: int, streams: Streams) -> None:
        super().__init__(device, size)
        self.timer = EventTimer()
        self._runtime = CudaRuntime(device.index)
        self._streams = streams
        self._h2d_stream, self._compute_stream, self._d2h_stream = (s.cuda_stream for s in streams)
        self._events = new_event(False), new_event(False), new_event(), *self.timer.event_pair()
        self._copied_in, self._computed_event, done, self._kernel_start, self._kernel_end = (
            event.cuda_event for event in self._events
        )
        self._progress = BatchEvents(self._kernel_start, done_event=done, device=device.index)
        self._done_event = done
        self.timer.reset()  # An eager launch then records the same pair as a replay does.

    def copy_in(self) -> None:
        # An overflow buffer comes from torch's allocator, so earlier kernels may still be using it.
        if self.device_was_idle or self.uses_overflow_buffer:
            self._runtime.copy(self._h2d, None, None, self._compute_stream)
        else:
            self._runtime.copy(self._h2d, None, self._copied_in, self._h2d_stream)
            self._runtime.copy((), self._copied_in, None, self._compute_stream)

    def replay(self, graph: int) -> None:
        """Copy in, and replay a graph. On an idle device that takes one call into the library."""
        copies = self._h2d
        if not self.device_was_idle:
            self.copy_in()
            copies = []
        start, end = self._kernel_start, self._kernel_end
        self._runtime.replay(copies, graph, start, end, self._compute_stream)

    def copy_out(self) -> None:
        if sum(self._d2h[2::3]) <= _SHORT_COPY_BYTES + COUNTER_BYTES:
            self._runtime.copy(self._d2h, None, self._done_event, self._compute_stream)
            self._progress.computed_event = None
        else:
            self._runtime.copy((), None, self._computed_event, self._compute_stream)
            self._runtime.copy(self._d2h, self._computed_event, self._done_event, self._d2h_stream)
            self._progress.computed_event = self._computed_event
        last_event = self.timer.last_event()
        self._progress.end_event = last_event.cuda_event if last_event else self._kernel_end
        self._progress.progress = _COMPUTING
        self._progress.kernel_seconds = -1

    def poll(self) -> int:
        return self._runtime.poll(self._progress)

    def synchronize(self) -> None:
        for stream in self._streams:
            stream.synchronize()

    def release(self) -> None:
        super().release()
        self.timer.reset()

    def stage_seconds(self) -> tuple[float, float, float]:
        kernel, copy_out = self._progress.kernel_seconds, self._progress.copy_out_seconds
        return max(0.0, perf_counter() - self.began - kernel - copy_out), kernel, copy_out


def _copy_on_host(copies: Sequence[int]) -> None:
    for index in range(0, len(copies), 3):
        ctypes.memmove(*copies[index : index + 3])
