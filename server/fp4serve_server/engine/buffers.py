"""The device memory of one batch, and the copies into it and out of it."""

import array
import functools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels.runtime import (
    BatchEvents,
    EventTimer,
    InPlaceReport,
    Progress,
    RawStream,
    host_copy,
    new_event,
)
from fp4serve_server.engine.plan import BatchPlan
from fp4serve_server.engine.request import Batch, Location, RowFormat

COUNTER_BYTES = 16  # int64 [2]

_STAGING_BYTES = 1 << 20
_SOURCES_OFFSET = 8 << 10  # For a batch that runs in place, the report comes first.
_GATHERED_BYTES = 8 << 10  # Gathering saves 5 µs on an H100, but from about 14 KiB it saves none.
_SHORT_COPY_BYTES = 1 << 20  # It delays the next kernel by less than a change of streams costs.
_COMPUTING, _DONE = int(Progress.COMPUTING), int(Progress.DONE)
_DEVICE = Location.DEVICE


class _Memory:
    def __init__(self, size: int, device: torch.device) -> None:
        words = torch.empty(-(-size // 8), dtype=torch.int64, device=device)
        self.address = words.data_ptr()
        self.as_dtype: Callable[[torch.dtype], Tensor] = functools.cache(words.view)


class BatchBuffer:
    """Holds one batch on the CPU. A runner calls its methods from top to bottom.

    It works by address, because making a tensor takes microseconds and a graph needs none.
    """

    timer: EventTimer | None = None
    uses_overflow_buffer = runs_in_place = False
    device_was_idle = True
    began = 0.0  # by perf_counter
    _h2d: list[int]  # It holds the destination, the source and the length of each copy.

    def __init__(self, device: torch.device, size: int) -> None:
        self._device = device
        self._own_memory = self._memory = _Memory(size, device)
        self.size = size
        self.start = self._memory.address
        pinned = torch.zeros(_STAGING_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._staging = pinned.numpy().data
        self._staging_address = pinned.data_ptr()

    def reserve(self, nbytes: int) -> int:
        """Return the address of room for a batch."""
        self.uses_overflow_buffer = nbytes > self.size  # The scheduler cannot split a row.
        if self.uses_overflow_buffer:
            self._memory = _Memory(nbytes, self._device)
        return self._memory.address

    def stage(self, plan: BatchPlan, batch: Batch) -> memoryview:
        """List the copies into the buffer, and return the metadata, which may still be changed."""
        if plan.inputs_end - plan.start <= _GATHERED_BYTES:
            return self._gather(plan, batch)
        h2d: list[int] = []
        self._h2d = h2d
        for destination, index, offset, size in plan.inputs:
            h2d += (destination, batch[index][0].inputs.payload.address + offset, size)
        size = len(plan.metadata)
        if size <= _STAGING_BYTES:
            metadata, source = self._staging[:size], self._staging_address
            metadata[:] = plan.metadata
        else:
            self._unpinned = array.array("B", plan.metadata)
            metadata, source = memoryview(self._unpinned), self._unpinned.buffer_info()[0]
        if size:  # It goes last, or several microseconds of copying would be timed as kernels.
            h2d += (plan.metadata_address, source, size)
        return metadata

    def _gather(self, plan: BatchPlan, batch: Batch) -> memoryview:
        """Lay a small batch out in the staging memory, so that it takes one copy."""
        start, staging = plan.start, self._staging_address
        self._h2d = [start, staging, plan.inputs_end - start]
        for destination, index, offset, size in plan.inputs:
            payload = batch[index][0].inputs.payload
            if payload.location is _DEVICE:
                self.stage_copy(destination, payload.address + offset, size)
            else:
                host_copy(staging + destination - start, payload.address + offset, size)
        at = plan.metadata_address - start
        metadata = self._staging[at : at + len(plan.metadata)]
        metadata[:] = plan.metadata
        return metadata

    def stage_copy(self, destination: int, source: int, size: int) -> None:
        self._h2d += (destination, source, size)

    def copy_in(self) -> None:
        _copy_on_host(self._h2d)
        self._launched = perf_counter()

    def tensor(self, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """View a vector or a matrix. The address must be aligned for the dtype."""
        offset = (address - self._memory.address) // dtype.itemsize
        return self._memory.as_dtype(dtype).as_strided(shape, (*shape[1:], 1), offset)

    def activations(
        self, values: int, scales: int, rows: int, format: RowFormat
    ) -> tuple[Tensor, Tensor | None]:
        if not format.scale_bytes:
            return self.tensor(values, (rows, format.k), format.dtype), None
        codes = self.tensor(values, (rows, format.value_bytes), torch.uint8)
        return codes, self.tensor(scales, (rows, format.scale_bytes), torch.float8_e4m3fn)

    def copy_out(self, plan: BatchPlan, batch: Batch) -> None:
        d2h = []
        for source, index, offset, size in plan.outputs:
            d2h += [batch[index][0].output.address + offset, source, size]
        if plan.has_counters:
            d2h += [self._staging_address, plan.metadata_address, COUNTER_BYTES]
        self._copy_out(d2h)

    def _copy_out(self, d2h: list[int]) -> None:
        self._computed = perf_counter()
        _copy_on_host(d2h)
        self._done = perf_counter()

    def read_counters(self, size: int) -> bytes:
        """Return what the device counted in a finished batch."""
        return self._staging[:size].tobytes()

    def poll(self) -> int:
        """Return the batch's `Progress`."""
        return Progress.DONE

    def has_stalled(self) -> bool:
        """Say whether a finished batch gave up waiting for its pipelined request."""
        return False

    def synchronize(self) -> None:
        """Wait until all that was queued has run, even after a failure."""

    def stage_seconds(self) -> tuple[float, float, float]:
        """Return how long a finished batch took to copy in, to compute and to copy out."""
        launched, computed = self._launched, self._computed
        return launched - self.began, computed - launched, self._done - computed

    def release(self) -> None:
        self._memory = self._own_memory
        self.uses_overflow_buffer = False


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
        self._streams = streams
        self._h2d_stream, self._compute_stream, self._d2h_stream = map(RawStream, streams)
        self._events = new_event(False), new_event(False), new_event(), *self.timer.event_pair()
        self._copied_in, self._computed_event, done, self._kernel_start, self._kernel_end = (
            event.cuda_event for event in self._events
        )
        self._progress = BatchEvents(self._kernel_start, done_event=done, device=device.index)
        self._done_event = done
        self.timer.reset()  # An eager launch then records the same pair as a replay does.
        self.report_address = self._staging_address
        self.sources_address = self._staging_address + _SOURCES_OFFSET
        self.sources = self._staging[_SOURCES_OFFSET:]
        self._reported_nanoseconds = self._staging[:8].cast("Q")
        self.pinned_routing: list[Tensor] = []

    def begin_in_place(self) -> None:
        """Such a batch has no copies or events. Its last kernel reports that it has ended."""
        self.runs_in_place = True
        self._reported_nanoseconds[0] = 0

    def launch_in_place(self, graph: int) -> None:
        self._compute_stream.enqueue((), graph=graph)

    def copy_in(self) -> None:
        # An overflow buffer comes from torch's allocator, so earlier kernels may still be using it.
        if self.device_was_idle or self.uses_overflow_buffer:
            self._compute_stream.enqueue(self._h2d)
        else:
            self._h2d_stream.enqueue(self._h2d, end=self._copied_in)
            self._compute_stream.enqueue((), after=self._copied_in)

    def replay(self, graph: int) -> None:
        """Copy in, and replay a graph. On an idle device that takes one call into the library."""
        copies = self._h2d
        if not self.device_was_idle:
            self.copy_in()
            copies = []
        start, end = self._kernel_start, self._kernel_end
        self._compute_stream.enqueue(copies, start=start, graph=graph, end=end)

    def _copy_out(self, d2h: list[int]) -> None:
        if sum(d2h[2::3]) <= _SHORT_COPY_BYTES + COUNTER_BYTES:
            self._compute_stream.enqueue(d2h, end=self._done_event)
            self._progress.computed_event = None
        else:
            self._compute_stream.enqueue((), end=self._computed_event)
            self._d2h_stream.enqueue(d2h, after=self._computed_event, end=self._done_event)
            self._progress.computed_event = self._computed_event
        last_event = self.timer.last_event()
        self._progress.end_event = last_event.cuda_event if last_event else self._kernel_end
        self._progress.progress = _COMPUTING
        self._progress.kernel_seconds = -1

    def poll(self) -> int:
        if self.runs_in_place:
            return _DONE if self._reported_nanoseconds[0] else _COMPUTING
        return self._compute_stream.poll(self._progress)

    def has_stalled(self) -> bool:
        return self.runs_in_place and bool(InPlaceReport.read(self._staging).has_stalled)

    def synchronize(self) -> None:
        for stream in self._streams:
            stream.synchronize()

    def release(self) -> None:
        super().release()
        self.timer.reset()
        self.runs_in_place = False
        self.pinned_routing.clear()

    def stage_seconds(self) -> tuple[float, float, float]:
        if self.runs_in_place:  # Its copies are a part of its kernels.
            return 0.0, self._reported_nanoseconds[0] / 1e9, 0.0
        kernel, copy_out = self._progress.kernel_seconds, self._progress.copy_out_seconds
        return max(0.0, perf_counter() - self.began - kernel - copy_out), kernel, copy_out


def _copy_on_host(copies: Sequence[int]) -> None:
    for index in range(0, len(copies), 3):
        host_copy(*copies[index : index + 3])
