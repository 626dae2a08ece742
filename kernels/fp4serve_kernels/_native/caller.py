"""Compiles and launches csrc/mailbox/caller.cu, the kernels of a caller that uses a mailbox."""

import ctypes
import functools
from struct import Struct
from typing import Any, NamedTuple

import torch

from fp4serve_kernels._native.driver import api, checked, compile_cubin, context_of

_THREADS, _STRIPES = 1024, 32  # These are as in csrc/common/stripes.cuh.
_QUANTIZED_PER_THREAD, _COPIED_PER_THREAD = 8, 32  # values
_MAX_CTAS = 64  # A send may have to wait for its slot, and must leave a server some SMs.
# The server's launch queues behind our writes, so a short request keeps fewer of them in flight.
_SHORT_REQUEST_BYTES = 5 << 20


class StreamState(NamedTuple):
    handle: int
    capture: int  # It is the id of the graph that the stream is capturing, or 0.


class SlotAddresses(NamedTuple):
    """These are the first fields of the kernels' Call."""

    state: int
    owners: int
    has_failed: int
    header: int
    answers: int
    wakes: int
    failure: int
    near_answers: int
    request: int
    mirror: int
    replies: int
    relay_reply: int
    lane_bytes: int
    request_progress: int
    reply_progress: int


class CallFields(NamedTuple):
    """These are the rest."""

    scales_offset: int
    ids_offset: int
    weights_offset: int
    request_bytes: int
    shape_value: int
    ticket: int
    ticket_mask: int
    group: int
    timeout_nanoseconds: int
    values: int
    ids: int
    weights: int
    tokens: int
    hidden: int
    top_k: int
    first_expert: int
    experts: int
    parts: int
    value_type: int  # These two are indices in `abi.DTYPES`.
    weights_type: int
    input_scale: float
    is_x_weighted: bool
    wide_ids: bool
    pipelines_request: bool
    pipelines_reply: bool


_CALL = Struct(f"{len(SlotAddresses._fields)}Q12Q8if4?0Q")


def compile_caller(capability: tuple[int, int]) -> bytes:
    return compile_cubin("mailbox/caller.cu", capability)


@functools.cache
def _load(device: torch.device) -> list[Any]:
    """All are loaded now, since loading a kernel later could wait for a stream that sleeps."""
    cubin = compile_caller(torch.cuda.get_device_capability(device))
    with context_of(device) as driver:
        module = checked(driver.cuModuleLoadData(cubin), "loading the caller's kernels")
        names = b"send", b"prefetch", b"receive"
        found = (driver.cuModuleGetFunction(module, name) for name in names)
        return [checked(each, "loading the caller's kernels") for each in found]


@functools.lru_cache
def _waits(wakes: int, parts: int) -> list[Any]:
    driver = api()
    operations = [driver.CUstreamBatchMemOpParams() for _ in range(parts)]
    for part, operation in enumerate(operations):
        wait = operation.waitValue
        wait.operation = driver.CUstreamBatchMemOpType.CU_STREAM_MEM_OP_WAIT_VALUE_32
        wait.address = wakes + ctypes.sizeof(ctypes.c_uint32) * part
        wait.value = 1
        wait.flags = int(driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ)
    return operations


class CallerKernels:
    SLOT_STATE_BYTES = 384
    TICKET_BITS = 24

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._send, self._prefetch, self._receive = _load(device)

    def stream_state(self, stream: int | None = None) -> StreamState:
        """The default is the current stream."""
        if stream is None:
            stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        if not stream:  # The default stream cannot capture.
            return StreamState(stream, 0)
        with context_of(self._device) as driver:
            status, is_capturing, capture, *_ = driver.cuStreamGetCaptureInfo(stream)
        checked((status,), "querying the stream")
        return StreamState(stream, int(capture) if is_capturing else 0)

    def send(self, slot: SlotAddresses, call: CallFields, stream: int, after: int) -> None:
        """Unless `after` is 0, the stream first waits for that event."""
        with context_of(self._device) as driver:
            if after:
                checked(driver.cuStreamWaitEvent(stream, after, 0), "queueing a wait")
            _launch(self._send, slot, call, stream, _sending_ctas(call))

    def receive(self, slot: SlotAddresses, call: CallFields, stream: int, end: int) -> None:
        """Unless `end` is 0, that event is then recorded."""
        with context_of(self._device) as driver:
            waits = _waits(slot.wakes, call.parts)
            checked(driver.cuStreamBatchMemOp(stream, len(waits), waits, 0), "queueing a wait")
            if call.pipelines_reply:
                _launch(self._prefetch, slot, call, stream, _STRIPES)
            _launch(self._receive, slot, call, stream, _ctas(call, _COPIED_PER_THREAD))
            if end:
                checked(driver.cuEventRecord(end, stream), "recording an event")


def _sending_ctas(call: CallFields) -> int:
    if call.pipelines_request:
        return _STRIPES if call.request_bytes > _SHORT_REQUEST_BYTES else _STRIPES // 2
    return _ctas(call, _QUANTIZED_PER_THREAD if call.input_scale else _COPIED_PER_THREAD)


def _ctas(call: CallFields, per_thread: int) -> int:
    return min(-(-call.tokens * call.hidden // (_THREADS * per_thread)), _MAX_CTAS)


def _launch(kernel: Any, slot: SlotAddresses, call: CallFields, stream: int, ctas: int) -> None:
    argument = ctypes.c_char_p(_CALL.pack(*slot, *call))
    shape = ctas, 1, 1, _THREADS, 1, 1
    launched = api().cuLaunchKernel(kernel, *shape, 0, stream, ctypes.addressof(argument), 0)
    checked(launched, "launching a caller's kernel")
