"""The device memory of one batch, and the copies to it and from it."""

import array
import ctypes
import functools
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp4serve_kernels.native import library
from fp4serve_kernels.stopwatch import Stopwatch, new_event

Run = tuple[int, int]  # of host memory: its address and its length

_ALIGNMENT = 128
_COUNTERS = 2
_NOTE_DTYPES = {"i": torch.int32, "l": torch.int64, "f": torch.float32}
_SHORT_COPY_BYTES = 1 << 20  # it holds up the next kernel for less than changing streams costs


class Lane:
    """For the CPU. A batch calls the methods in this order, and `send` and `receive` only plan."""

    stopwatch: Stopwatch | None = None

    def __init__(self, device: torch.device, size: int) -> None:
        self.device, self._size = device, size
        self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
        self._view = functools.lru_cache(maxsize=4096)(_view)  # making one takes 5 µs
        self._counters = torch.zeros(_COUNTERS, dtype=torch.int64, pin_memory=device.type == "cuda")
        self.clear()

    def begin(self, device_is_idle: bool) -> None:
        self._began = time.perf_counter()

    def send(self, runs: Iterable[Run], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A tensor that will hold the runs, end to end."""
        tensor, to = self._reserve(shape, dtype)
        for address, size in runs:
            _plan(self._inward, to, address, size)
            to += size
        return tensor

    def send_notes(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        """Small arrays of our own, in one copy. Those with wider elements must come first."""
        notes = array.array("B", b"".join([each.tobytes() for each in arrays]))
        self._held.append(notes)
        whole = self.send([notes.buffer_info()], (len(notes),), torch.uint8)
        view, start, tensors = _view if self.has_spilled else self._view, 0, []
        for each in arrays:
            tensors.append(view(whole, start, each.shape, _NOTE_DTYPES[each.dtype.char]))
            start += each.nbytes
        return tensors

    def copy_in(self) -> None:
        _move(self._inward)
        self._launched = time.perf_counter()

    def receive(self, runs: Iterable[Run], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A tensor that will be dealt out to the runs."""
        tensor, source = self._reserve(shape, dtype)
        for address, size in runs:
            _plan(self._outward, address, source, size)
            source += size
        return tensor

    def receive_counters(self, counters: Tensor) -> NDArray[np.int64]:
        """Where they will be, until the lane's next batch."""
        self._outward += (self._counters.data_ptr(), counters.data_ptr(), counters.nbytes)
        return self._counters.numpy()

    def copy_out(self) -> None:
        self._computed = time.perf_counter()
        _move(self._outward)

    def has_computed(self) -> bool:
        return True

    def is_done(self) -> bool:
        return True

    def wait(self) -> None:
        """Until it is done, or after a failure, until all that was queued has run."""

    def seconds(self) -> tuple[float, float, float]:
        """Copying in, in kernels, and copying out."""
        launched, computed = self._launched, self._computed
        return launched - self._began, computed - launched, time.perf_counter() - computed

    def clear(self) -> None:
        self._used = 0
        self._inward: list[int] = []  # as `library.copy` takes them
        self._outward: list[int] = []
        self._held: list[object] = []
        self.has_spilled = False

    def _reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, int]:
        start, size = self._used, math.prod(shape) * dtype.itemsize
        if start + size <= self._size:
            self._used = start + size + -size % _ALIGNMENT
            tensor = self._view(self._buffer, start, shape, dtype)
        else:  # the batcher counts neither routing nor padding, and cannot cut a row
            self._held.append(tensor := torch.empty(shape, dtype=dtype, device=self.device))
            self.has_spilled = True
        return tensor, tensor.data_ptr()


class Streams(NamedTuple):
    """Shared by all lanes. Uploads are on the default stream, out of the way."""

    inward: torch.cuda.Stream
    compute: torch.cuda.Stream
    outward: torch.cuda.Stream


class GpuLane(Lane):
    """Nothing here waits but `wait`. Kernels must go to `streams.compute`."""

    stopwatch: Stopwatch

    def __init__(self, device: torch.device, size: int, streams: Streams) -> None:
        super().__init__(device, size)
        self._frees_device: torch.cuda.Event
        self.stopwatch, self._streams, self._index = Stopwatch(), streams, device.index
        self._in, self._compute, self._out = (stream.cuda_stream for stream in streams)
        self._arrived, self._left, self._done = new_event(False), new_event(False), new_event()

    def begin(self, device_is_idle: bool) -> None:
        self._began, self._is_first = time.perf_counter(), device_is_idle
        self.stopwatch.reset()

    def copy_in(self) -> None:
        # What torch's allocator hands out may still be in use by earlier kernels.
        if self._is_first or self.has_spilled:
            library.copy(self._inward, None, None, self._index, self._compute)
        else:
            library.copy(self._inward, None, self._arrived.cuda_event, self._index, self._in)
            library.copy((), self._arrived.cuda_event, None, self._index, self._compute)

    def copy_out(self) -> None:
        done = self._done.cuda_event
        if sum(self._outward[2::3]) <= _SHORT_COPY_BYTES:
            self._frees_device = self._done
            library.copy(self._outward, None, done, self._index, self._compute)
        else:
            self._frees_device = self._left
            library.copy((), None, self._left.cuda_event, self._index, self._compute)
            library.copy(self._outward, self._left.cuda_event, done, self._index, self._out)

    def has_computed(self) -> bool:
        return bool(self._frees_device is not self._done and self._frees_device.query())

    def is_done(self) -> bool:
        return bool(self._done.query())

    def wait(self) -> None:
        for stream in self._streams:
            stream.synchronize()

    def seconds(self) -> tuple[float, float, float]:
        whole, kernel = time.perf_counter() - self._began, self.stopwatch.seconds_in_launches()
        copy_out = self.stopwatch.seconds_until(self._done)
        return max(0.0, whole - kernel - copy_out), kernel, copy_out


def _view(of: Tensor, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return of[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _plan(copies: list[int], to: int, source: int, size: int) -> None:
    """A copy that goes on where the last one ends joins it."""
    if copies and copies[-3] + copies[-1] == to and copies[-2] + copies[-1] == source:
        copies[-1] += size
    else:
        copies += (to, source, size)


def _move(copies: Sequence[int]) -> None:
    for index in range(0, len(copies), 3):
        ctypes.memmove(*copies[index : index + 3])
