"""Takes a compute call from any transport to the engine, and encodes its response."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import TypeVar

from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import framing
from fp4serve_proto.wire.memory import padded
from fp4serve_server import heap
from fp4serve_server.engine.engine import Engine
from fp4serve_server.engine.request import Buffer, Inputs, Outcome, Request
from fp4serve_server.frontend.admission import Quota
from fp4serve_server.frontend.buffers import HostBuffer, PinnedPool
from fp4serve_server.frontend.decode import DecodedRequest, RequestDecoder, SignatureCache
from fp4serve_server.frontend.payloads import (
    LONG_COPY_BYTES,
    ComputeMessage,
    OffsetPayload,
    Payload,
)
from fp4serve_server.frontend.validation import validate_payload
from fp4serve_server.limits import Limits
from fp4serve_server.models.registry import Registry
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import Status, status_of

SHORT_MESSAGE_BYTES = 2560  # A longer message could take milliseconds to decode.

_MAX_FREED_INLINE_BYTES = 32 << 20
_THREADS = 4

_Result = TypeVar("_Result")
_OnEnd = Callable[["Call"], None]


class Call:
    """The frontend's record of a compute call, from its first byte until its response has left.

    The engine never sees it. It ends exactly once, and only when nothing will touch its memory.
    """

    decoded: DecodedRequest
    deadline = math.inf  # by perf_counter, as `began` is
    received_bytes = admitted_bytes = 0
    decode_seconds = 0.0
    buffer: HostBuffer | None = None  # It holds a gRPC call's payload, and then its results.
    write_payload: Callable[[memoryview], None] | None = None  # A unary call needs this.
    is_on_thread = False
    cancellation: Status | None = None  # It takes effect when the thread has finished.
    request: Request | None = None
    outcome: Outcome | None = None  # It is set when the call ends.

    def __init__(
        self, operation: str, id: int, began: float, connection: object, on_end: _OnEnd
    ) -> None:
        self.operation = operation
        self.id = id
        self.began = began
        self.connection = connection
        self._on_end = on_end

    def fail(self, status: Status) -> None:
        outcome = Outcome()
        outcome.failure = status
        self.end(outcome)

    def end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._on_end(self)

    def results(self) -> memoryview:
        assert self.buffer
        return self.buffer.memory[padded(self.decoded.payload_bytes) :]

    def stage_seconds(self) -> tuple[float, float, float, float, float]:
        """Return the fields of the protocol's Timings."""
        outcome = self.outcome
        assert outcome
        return self.decode_seconds, outcome.queue, outcome.copy_in, outcome.kernel, outcome.copy_out

    def encode_response(self, session_id: str = "") -> bytes:
        """Return the call's ComputeResponse, without its chunk."""
        outcome = self.outcome
        assert outcome
        if outcome.failure:
            failed = pb.ComputeResponse(id=self.id, failure=encode_failure(outcome.failure))
            failed.failure.request_id = f"{session_id}/{self.id}"
            if outcome.failure.code is StatusCode.OUT_OF_RANGE:
                failed.results_bytes = self.decoded.results_bytes
            return failed.SerializeToString()
        decoded = self.decoded
        if outcome.kernels != decoded.kernels:
            kernels = pb.ComputeResponse()
            getattr(kernels, self.operation).kernels.extend(outcome.kernels)
            decoded.response_signature = decoded.response + kernels.SerializeToString()
            decoded.kernels = outcome.kernels
        header = framing.pack_response_header(
            self.operation, self.id, self.stage_seconds(), outcome.batch_requests
        )
        return header + decoded.response_signature


class RequestHandler:
    """A transport decodes a call, admits it, gives it memory, starts it, and at last releases it.

    Work that could keep the event loop for more than a few milliseconds goes to a thread.
    """

    def __init__(
        self, engine: Engine, registry: Registry, pool: PinnedPool, limits: Limits, metrics: Metrics
    ) -> None:
        self.limits = limits
        self.metrics = metrics
        self.inflight_bytes = Quota("inflight_bytes", limits.max_inflight_bytes, metrics)
        self.signatures = SignatureCache()  # See framing.py.
        self.engine = engine
        self._pool = pool
        self.registry = registry
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(_THREADS, "frontend")
        registry.subscribe(lambda _: self.signatures.clear())

    def on_thread(self, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        return self._loop.run_in_executor(self._threads, work)

    def decode(self, message: ComputeMessage, payload: Payload) -> DecodedRequest:
        return RequestDecoder(self.registry, self.limits, payload).decode(message)

    def decode_signature(self, message: pb.ComputeRequest, operation: str) -> DecodedRequest:
        """Decode a Compute message that has no header or chunk left. It is thread-safe."""
        payload = OffsetPayload(message.payload_bytes, self.limits)
        return self.decode(getattr(message, operation), payload)

    def decode_cached(self, message: pb.ComputeRequest, operation: str) -> DecodedRequest:
        decode = partial(self.decode_signature, message, operation)
        return self.signatures.get_or_decode(message.SerializeToString(), decode)

    def admit(self, call: Call, nbytes: int) -> None:
        self.inflight_bytes.acquire(nbytes, call.connection)
        call.admitted_bytes = nbytes

    def allocate(self, call: Call) -> memoryview:
        """Give a gRPC call its buffer, and return the part that is for the payload."""
        decoded = call.decoded
        size = padded(decoded.payload_bytes) + decoded.results_bytes
        call.buffer = self._pool.allocate(size, call.connection)
        if len(decoded.spec.ops) > 1:  # A gap between results would leak an earlier call's bytes.
            results = call.results()
            end = 0
            for op in decoded.spec.ops:
                results[end : op.out_offset] = bytes(op.out_offset - end)
                end = op.out_offset + op.rows * op.format.out_bytes
        return call.buffer.memory[: decoded.payload_bytes]

    def start(self, call: Call, buffer: HostBuffer, at: int, results_at: int, now: float) -> None:
        """Validate and submit a call whose payload and results lie at these offsets in `buffer`."""
        decoded = call.decoded
        memory, address, location = buffer
        memory = memory[at : at + decoded.payload_bytes]
        payload, output = Buffer(address + at, location), Buffer(address + results_at, location)
        is_long_copy = call.write_payload and decoded.payload_bytes > LONG_COPY_BYTES
        if decoded.validate_on_loop and not is_long_copy:
            self._submit(call, _prepare(call, memory, payload), output, now)
        else:
            call.is_on_thread = True
            prepared = self.on_thread(partial(_prepare, call, memory, payload))
            prepared.add_done_callback(lambda done: self._submit(call, done.result(), output, now))

    def start_allocated(self, call: Call, now: float) -> None:
        assert call.buffer
        self.start(call, call.buffer, 0, padded(call.decoded.payload_bytes), now)

    def cancel(self, call: Call, status: Status) -> None:
        if call.request:
            self.engine.cancel(call.request, status)
        elif call.is_on_thread:
            call.cancellation = call.cancellation or status
        elif not call.outcome:
            call.fail(status)

    def release(self, call: Call) -> None:
        """Give back what an ended call holds, unless a thread is still reading its memory."""
        if call.is_on_thread:
            return
        if call.admitted_bytes:
            self.inflight_bytes.release(call.admitted_bytes, call.connection)
            call.admitted_bytes = 0
            if call.outcome and not call.outcome.failure:
                # Room should come free within about the time that this call took.
                self.inflight_bytes.retry_after = perf_counter() - call.began
        if call.buffer:
            self._pool.free(call.buffer, call.connection)
            is_large = len(call.buffer.memory) > _MAX_FREED_INLINE_BYTES
            references: list[object] = [call.buffer]
            call.buffer = call.request = None
            if is_large:
                heap.free_on_thread(references)

    def _submit(self, call: Call, inputs: Inputs | Status, output: Buffer, arrived: float) -> None:
        call.is_on_thread = False
        inputs = call.cancellation or inputs
        if isinstance(inputs, Status):
            call.fail(inputs)
            return
        call.decode_seconds += perf_counter() - arrived
        spec = call.decoded.spec
        call.request = self.engine.submit(spec, inputs, output, call.end, call.deadline)


def encode_failure(status: Status) -> pb.Failure:
    code = status.code.value[0]
    return pb.Failure(code=code, message=status.message, retry_after=status.retry_after)


def _prepare(call: Call, memory: memoryview, payload: Buffer) -> Inputs | Status:
    decoded = call.decoded
    if call.cancellation:
        return call.cancellation
    try:
        if call.write_payload:
            call.write_payload(memory)
        if not decoded.validate_on_loop:
            decoded.spec.split()
        return validate_payload(decoded.spec.ops, decoded.inline_weights, payload, memory)
    except Exception as error:
        return status_of(error)
