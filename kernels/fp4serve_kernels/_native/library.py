"""Calls the native libraries, which queue work on a stream and never wait."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp4serve_kernels._native import abi
from fp4serve_kernels._native.build import build_library
from fp4serve_kernels._native.build_config import MAIN, Library
from fp4serve_kernels._operands.weights import PreparedWeights
from fp4serve_kernels._utils import devices
from fp4serve_kernels._utils.devices import DeviceError

EventPair = tuple[torch.cuda.Event, torch.cuda.Event]

# A native call takes a device index, a stream and scratch memory, and returns an error or None.
Native = Callable[[int, int, int], bytes | None]


def load(lib: Library) -> ctypes.CDLL:
    return devices.simulator.load(lib.name) if devices.simulator else _load(lib)


@functools.cache
def _load(lib: Library) -> ctypes.CDLL:
    path = build_library(lib)
    try:
        return abi.declare(ctypes.CDLL(str(path)))
    except OSError as error:
        raise DeviceError(f"cannot load the kernels ({error}): delete {path} to rebuild") from None


@functools.cache
def open_device(library: ctypes.CDLL, device: torch.device) -> Sequence[tuple[abi.KernelInfo, str]]:
    """Load each kernel on the device, and pair it with its error, if any."""
    opened = []
    for number in range(library.fp4_kernel_count()):
        info = abi.KernelInfo()
        failure = ""
        try:
            call(device, lambda index, *_: library.fp4_load_kernel(number, index, info))  # noqa: B023
        except DeviceError as error:
            failure = str(error)
        opened.append((info, failure))
    return opened


def repack_fragments(
    weights: PreparedWeights, first_expert: int, codes: Tensor, scales: Tensor
) -> None:
    given = (_weights(weights), address(codes), address(scales), first_expert, len(codes))
    function = load(MAIN).fp4_repack_weights
    call(weights.device, lambda index, stream, _: function(*given, index, stream))


def write_descriptors(weights: Sequence[PreparedWeights], descriptors: Tensor) -> None:
    table = (abi.Weights * len(weights))(*map(_weights, weights))
    given = (table, len(weights), address(descriptors))
    function = load(MAIN).fp4_write_descriptors
    call(descriptors.device, lambda index, stream, _: function(*given, index, stream))


def call(device: torch.device, function: Native, scratch_bytes: int = 0) -> None:
    """Call on the current stream. Scratch is freed at once, as only later work can reuse it."""
    if devices.simulator:
        devices.simulator.call(function, scratch_bytes)
        return
    # The public equivalents of these functions take over 10 µs, so Inductor bypasses them too.
    cuda = torch._C
    index = device.index
    scratch = 0
    previous = cuda._cuda_exchangeDevice(index)
    try:
        stream = cuda._cuda_getCurrentRawStream(index)
        if scratch_bytes:
            scratch = cuda._cuda_cudaCachingAllocator_raw_alloc(scratch_bytes, stream)
        message = function(index, stream, scratch)
    finally:
        if scratch:
            cuda._cuda_cudaCachingAllocator_raw_delete(scratch)
        if previous != index:
            cuda._cuda_maybeExchangeDevice(previous)
    if message is not None:
        raise DeviceError(message.decode())


def empty_matrix(device: torch.device, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """On the current GPU, this bypasses torch's dispatcher, as Inductor does."""
    index = device.index
    if index is None or torch._C._cuda_getDevice() != index:
        return torch.empty(shape, dtype=dtype, device=device)
    matrix: Tensor = torch._C._dynamo.guards._empty_strided_cuda(shape, (shape[1], 1), dtype)  # type: ignore[attr-defined]
    return matrix


def address(tensor: Tensor | None) -> int:
    return tensor.data_ptr() if tensor is not None and tensor.numel() else 0


def _weights(weights: PreparedWeights) -> abi.Weights:
    parts, spec = weights.sections, weights.spec
    addresses = map(address, (parts.codes, parts.scales, parts.global_scales, parts.bias))
    return abi.Weights(*addresses, spec.experts, spec.n, spec.k, spec.split, spec.layout)


class RawStream:
    """Queues copies and graph replays on a stream, and polls events, by their raw handles."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._enqueue = load(MAIN).fp4_enqueue
        self._poll = load(MAIN).fp4_poll
        self._stream, self._device = stream.cuda_stream, stream.device_index

    def enqueue(
        self, copies: Sequence[int], after: int = 0, start: int = 0, graph: int = 0, end: int = 0
    ) -> None:
        """Queue an Fp4Work. `copies` holds the destination, the source and the length of each."""
        size = len(copies)
        fields = self._stream, after, start, graph, end, self._device, size // 3
        if message := self._enqueue(struct.pack(f"{abi.WORK.format}{size}q", *fields, *copies)):
            raise DeviceError(message.decode())

    def watcher(self, express: abi.Express) -> Callable[[bool], int]:
        """Return `fp4_watch`, for launches on this stream."""
        express.stream, express.device = self._stream, self._device
        return functools.partial(load(MAIN).fp4_watch, ctypes.pointer(express))

    def poll(self, batch: abi.BatchEvents) -> int:
        """Poll the batch's events, and return its `Progress`."""
        if message := self._poll(batch):
            raise DeviceError(message.decode())
        return int(batch.progress)


class EventTimer:
    """Hands out pairs of events, which the library records immediately around each launch.

    Recording them from Python would count the interpreter's time as the kernel's. Read the times
    only after the stream is synchronised.
    """

    def __init__(self) -> None:
        self._pairs: list[EventPair] = []
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def event_pair(self) -> EventPair:
        if self._used == len(self._pairs):
            self._pairs.append((new_event(), new_event()))
        self._used += 1
        return self._pairs[self._used - 1]

    def last_event(self) -> torch.cuda.Event | None:
        return self._pairs[self._used - 1][1] if self._used else None

    def seconds_in_each(self) -> list[float]:
        return [start.elapsed_time(end) / 1e3 for start, end in self._pairs[: self._used]]


def handles_of(events: EventPair) -> tuple[int, int]:
    return events[0].cuda_event, events[1].cuda_event


def new_event(timed: bool = True) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=timed)
    event.record()  # torch creates the CUDA event on first use.
    return event
