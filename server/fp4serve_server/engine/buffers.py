"""The device memory of one batch, and the copies to it and from it."""

import array
import ctypes
import functools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels.runtime import BatchEvents, CudaRuntime, EventTimer, Progress, new_event
from fp4serve_server.calls.batch import Piece
from fp4serve_server.calls.call import Call
from fp4serve_server.calls.tasks import Task

ALIGNMENT = 128
COUNTER_BYTES = 16  # int64 [2]

_NOTE_BYTES = 1 << 20
_SHORT_COPY_BYTES = 1 << 20  # it holds up the next kernel for less than changing streams costs


class Plan(NamedTuple):
    """The copies of a lone call, with blanks for the addresses in its payload and its results."""

    inward: list[int]
    outward: list[int]
    sources: Sequence[tuple[int, int]]  # places in `inward`, each with its offset in the payload
    out: int  # the offset in the results of the first copy in `outward`


class Lane:
    """For the CPU. A batch calls the methods in this order; `send_*` and `receive_*` only plan.

    It deals in addresses, because making a tensor takes 5 µs, and a graph needs none.
    """

    stopwatch: EventTimer | None = None

    def __init__(self, device: torch.device, size: int) -> None:
        self._own = self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
        self._size, self._start = size, self._own.data_ptr()
        self._view = functools.lru_cache(maxsize=4096)(functools.partial(_view, self._own))
        notes = torch.zeros(_NOTE_BYTES, dtype=torch.uint8, pin_memory=self._own.is_cuda)
        self._notes, self._notes_address = notes.numpy().data, notes.data_ptr()
        self.counters = notes[:COUNTER_BYTES].view(torch.int64).numpy()  # which come back

    def begin(self, nbytes: int, device_is_idle: bool) -> None:
        self.began, self._is_first, self._next = time.perf_counter(), device_is_idle, self._start
        self._inward: list[int] = []  # the destination, source and length of each copy
        self._outward: list[int] = []
        self._long_notes: list[object] = []
        self._noted = COUNTER_BYTES
        self.is_borrowing = nbytes > self._size  # the batcher cannot cut a row
        if self.is_borrowing:
            self._buffer = self._own.new_empty(nbytes)
            self._next = self._buffer.data_ptr()

    def send_rows(self, pieces: Sequence[Piece]) -> tuple[int, int]:
        """Where their values will lie, end to end, and where their scales will."""
        copies, values = self._inward, self._next
        to = values
        for call, task in pieces:
            copies += (to, call.payload + task.values, size := task.rows * task.value_width)
            to += size
        to = scales = to + (values - to) % ALIGNMENT
        for call, task in pieces if pieces[0][1].scale_width else ():
            source, size = call.payload + task.scales, task.rows * task.scale_width
            if copies[-3] + copies[-1] == to and copies[-2] + copies[-1] == source:
                copies[-1] += size
            else:
                copies += (to, source, size)
            to += size
        self._next = to + (values - to) % ALIGNMENT
        return values, scales

    def send_notes(self, data: bytes) -> int:
        """Bytes of our own, such as routing."""
        to, start, size = self._next, self._noted, len(data)
        if start + size <= _NOTE_BYTES:
            self._notes[start : start + size], self._noted = data, start + size
            self._inward += (to, self._notes_address + start, size)
        else:  # they are not pinned, so their copy takes longer
            self._long_notes.append(notes := array.array("B", data))
            self._inward += (to, *notes.buffer_info())
        self._next = to + size + -size % ALIGNMENT
        return to

    def plan_of(self, call: Call) -> Plan | None:
        """Of a batch that has sent the rows of this call alone, and then one lot of notes."""
        if self._long_notes:
            return None
        inward, outward = self._inward, self._outward
        sources = [(place, inward[place] - call.payload) for place in range(1, len(inward) - 3, 3)]
        return Plan(inward, outward, sources, outward[0] - call.results)

    def follow(self, plan: Plan, call: Call, notes: bytes, device_is_idle: bool) -> None:
        """In place of `begin` and all planning, for a call of the form that the plan was of."""
        self.began, self._is_first, self.is_borrowing = time.perf_counter(), device_is_idle, False
        self._inward, self._outward, sources, out = plan
        for place, offset in sources:
            self._inward[place] = call.payload + offset
        self._outward[0] = call.results + out
        self._notes[COUNTER_BYTES : COUNTER_BYTES + len(notes)] = notes

    def copy_in(self) -> None:
        _move(self._inward)
        self._launched = time.perf_counter()

    def reserve_results(self, nbytes: int) -> int:
        start, self._next = self._next, self._next + nbytes + -nbytes % ALIGNMENT
        return start

    def tensor(self, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.is_borrowing:
            return _view(self._buffer, address, shape, dtype)
        return self._view(address, shape, dtype)

    def rows(
        self, values: int, scales: int, count: int, like: Task
    ) -> tuple[Tensor, Tensor | None]:
        if not like.scale_width:
            return self.tensor(values, (count, like.k), like.dtype), None
        codes = self.tensor(values, (count, like.value_width), torch.uint8)
        return codes, self.tensor(scales, (count, like.scale_width), torch.float8_e4m3fn)

    def receive_results(self, pieces: Sequence[Piece], source: int) -> None:
        for call, task in pieces:
            self._outward += (call.results + task.out, source, size := task.rows * task.out_width)
            source += size

    def receive_counters(self, source: int) -> None:
        self._outward += (self._notes_address, source, COUNTER_BYTES)

    def copy_out(self) -> None:
        self._computed = time.perf_counter()
        _move(self._outward)
        self._done_at = time.perf_counter()

    def poll(self) -> int:
        """Its `Progress`."""
        return Progress.DONE

    def wait(self) -> None:
        """Until all that was queued has run, even after a failure."""

    def seconds(self) -> tuple[float, float, float]:
        """Copying in, in kernels, and copying out, once `poll` has said that it is done."""
        launched, computed = self._launched, self._computed
        return launched - self.began, computed - launched, self._done_at - computed

    def end(self) -> None:
        self._buffer = self._own


class Streams(NamedTuple):
    """Shared by all lanes. Uploads are on the default stream, out of the way."""

    inward: torch.cuda.Stream
    compute: torch.cuda.Stream
    outward: torch.cuda.Stream


class GpuLane(Lane):
    """Nothing here waits but `wait`. Kernels must go to `streams.compute`."""

    stopwatch: EventTimer

    def __init__(self, device: torch.device, size: int, streams: Streams) -> None:
        super().__init__(device, size)
        self.stopwatch, self._streams, self._driver = (
            EventTimer(),
            streams,
            CudaRuntime(device.index),
        )
        self._in, self._compute, self._out = (stream.cuda_stream for stream in streams)
        self._events = new_event(False), new_event(False), new_event(), *self.stopwatch.event_pair()
        self._arrived, self._left, self._done, self._first, self._last = (
            event.cuda_event for event in self._events
        )
        self._watch = BatchEvents(self._first, done_event=self._done, device=device.index)

    def copy_in(self) -> None:
        # What torch's allocator hands out may still be in use by earlier kernels.
        if self._is_first or self.is_borrowing:
            self._driver.copy(self._inward, None, None, self._compute)
        else:
            self._driver.copy(self._inward, None, self._arrived, self._in)
            self._driver.copy((), self._arrived, None, self._compute)
        self.stopwatch.reset()

    def replay(self, graph: int) -> None:
        self._driver.replay(graph, self._first, self._last, self._compute)

    def copy_out(self) -> None:
        watch, last = self._watch, self.stopwatch.last_event()
        watch.progress, watch.end_event = (
            Progress.COMPUTING,
            last.cuda_event if last else self._last,
        )
        if sum(self._outward[2::3]) <= _SHORT_COPY_BYTES + COUNTER_BYTES:
            watch.computed_event = None
            self._driver.copy(self._outward, None, self._done, self._compute)
        else:
            watch.computed_event = self._left
            self._driver.copy((), None, self._left, self._compute)
            self._driver.copy(self._outward, self._left, self._done, self._out)

    def poll(self) -> int:
        return self._driver.watch(self._watch)

    def wait(self) -> None:
        for stream in self._streams:
            stream.synchronize()

    def seconds(self) -> tuple[float, float, float]:
        kernel, copy_out = self._watch.kernel_seconds, self._watch.copy_out_seconds
        return max(0.0, time.perf_counter() - self.began - kernel - copy_out), kernel, copy_out


def _view(of: Tensor, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    start = address - of.data_ptr()
    return of[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _move(copies: Sequence[int]) -> None:
    for index in range(0, len(copies), 3):
        ctypes.memmove(*copies[index : index + 3])
