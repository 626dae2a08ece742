"""The Compute stream carries many calls at once, with their payloads and results in chunks."""

import asyncio
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

import grpc
from grpc import StatusCode

from fp4serve_proto.wire import CHUNK_BYTES, framing
from fp4serve_proto.wire.framing import Bytes, RequestHeader
from fp4serve_server.frontend.grpc.context import ServicerContext
from fp4serve_server.frontend.handler import SHORT_MESSAGE_BYTES, Call, RequestHandler
from fp4serve_server.frontend.session import MessageSession
from fp4serve_server.limits import MAX_OPEN_CALLS
from fp4serve_server.observability.call_log import Caller
from fp4serve_server.status import CANCELLED, EXPIRED, RequestError, Status, status_of


@dataclass(slots=True)
class _Response:
    call: Call
    failure: Status | None
    messages: Iterator[bytes]
    messages_left: int
    encode_seconds: float
    sent_bytes: int = 0


class StreamSession(MessageSession):
    """One Compute stream. It applies backpressure: reads pause while many responses are pending."""

    def __init__(self, caller: Caller, handler: RequestHandler) -> None:
        super().__init__(caller, handler)
        self._unfilled: dict[Call, memoryview] = {}  # It has the part of each payload yet to come.
        self._timers: dict[Call, asyncio.TimerHandle] = {}  # They keep those calls' deadlines.
        self._buffered: dict[Call, int] = {}  # It has the bytes held by every other open call.
        self._buffered_bytes = 0
        self._responses: deque[_Response] = deque()
        self._can_read = asyncio.Event()
        self._can_write = asyncio.Event()
        self._has_read_all = self._is_closed = self._is_writing = False
        self._writes = self._read_pauses = 0
        self._last_active = perf_counter()
        self._fault: Status | None = None

    async def serve(self, context: ServicerContext) -> None:
        """Serve until the client ends the stream. Any other end raises RequestError."""
        reading, writing, watching = (
            asyncio.create_task(each)
            for each in (self._read(context), self._write(context), self._watch_for_stalls())
        )
        try:
            await asyncio.wait([writing, watching], return_when=asyncio.FIRST_COMPLETED)
            status = self._fault or (None if self._has_read_all else self._draining)
            if status:
                raise RequestError(status)
        finally:
            writing.cancel()
            watching.cancel()
            if self._is_decoding:  # A read is left to end, or gRPC would leak its message.
                reading.cancel()
            self._is_closed = True
            while self._responses:
                self._finish(self._responses.popleft())
            self._cancel_all(CANCELLED)

    def drain(self, status: Status) -> None:
        super().drain(status)
        self._can_write.set()

    def idle_seconds(self) -> float:
        is_busy = self._calls or self._is_decoding or self._is_writing
        return 0.0 if is_busy else perf_counter() - self._last_active

    async def _watch_for_stalls(self) -> None:
        """Cancel calls whose payloads stop coming, and return if the client stops reading."""
        seconds = self._handler.limits.stall_seconds
        stalled = Status(StatusCode.DEADLINE_EXCEEDED, f"chunk: none has come for {seconds:g} s")
        while True:
            progress = {call.id: (call.began, call.received_bytes) for call in self._unfilled}
            writes = self._writes if self._is_writing else None
            read_pauses = None if self._is_full() or self._is_decoding else self._read_pauses
            await asyncio.sleep(seconds)
            if self._is_writing and self._writes == writes:
                message = f"the client has read nothing of its answers for {seconds:g} s"
                self._fault = Status(StatusCode.UNAVAILABLE, message)
                return
            if self._read_pauses == read_pauses:
                self._cancel_stalled(progress, stalled)

    def _cancel_stalled(self, progress: dict[int, tuple[float, int]], status: Status) -> None:
        for call in list(self._unfilled):
            if progress.get(call.id) == (call.began, call.received_bytes):
                self._handler.cancel(call, status)

    def _is_full(self) -> bool:
        max_bytes = self._handler.limits.max_call_bytes
        return len(self._buffered) >= MAX_OPEN_CALLS or self._buffered_bytes > max_bytes

    async def _read(self, context: ServicerContext) -> None:
        try:
            while isinstance(data := await context.read(), bytes) and not self._is_closed:
                data, chunk = framing.unchunked(data)
                if len(data) <= SHORT_MESSAGE_BYTES:
                    self._receive_short(data, chunk)
                else:
                    self._read_pauses += 1
                    await self._receive_long(data, chunk)
                    self._can_write.set()  # A drain may have been waiting for this.
                del data, chunk  # An idle stream would otherwise keep its last message.
                while self._is_full():
                    self._read_pauses += 1
                    self._can_read.clear()
                    await self._can_read.wait()
        except Exception as error:
            self._record_fault(error)
        finally:
            self._has_read_all = True
            self._can_write.set()
        for call, unfilled in list(self._unfilled.items()):
            message = f"chunk: the stream ended {len(unfilled)} bytes short of payload_bytes"
            self._handler.cancel(call, Status(StatusCode.INVALID_ARGUMENT, message))

    async def _write(self, context: ServicerContext) -> None:
        """Write a chunk of each response in turn, so that a large one holds up no other."""
        try:
            while self._calls or self._is_decoding or not (self._has_read_all or self._draining):
                if self._responses:
                    await self._write_next(context)
                else:
                    self._can_write.clear()
                    await self._can_write.wait()
        except Exception as error:
            self._record_fault(error)

    def _record_fault(self, error: Exception) -> None:
        # gRPC raises these when a client has gone, before it cancels the client's handler.
        if not isinstance(error, grpc.aio.BaseError | asyncio.InvalidStateError):
            self._fault = status_of(error)

    async def _write_next(self, context: ServicerContext) -> None:
        began = perf_counter()
        data = next(self._responses[0].messages)
        response = self._responses.popleft()
        response.encode_seconds += perf_counter() - began
        response.sent_bytes += len(data)
        response.messages_left -= 1
        if response.messages_left:
            self._responses.append(response)
        else:  # The call is closed once the write has begun.
            asyncio.get_running_loop().call_soon(self._finish, response)
        self._is_writing = True
        self._writes += 1
        await context.write(data)
        self._is_writing = False

    def _begin(self, call: Call, header: RequestHeader, chunk: Bytes) -> None:
        if any(header[2:]):
            raise RequestError("payload_offset, results_offset and results_room need a region")
        if len(chunk) < call.decoded.payload_bytes:
            self._check_unfilled(call.decoded.payload_bytes)
            if call.deadline < math.inf:
                self._timers[call] = asyncio.get_running_loop().call_later(
                    call.deadline - perf_counter(), self._handler.cancel, call, EXPIRED
                )
        self._unfilled[call] = self._handler.allocate(call)
        now = perf_counter()
        call.decode_seconds = now - call.began
        self._continue(call, chunk, now)

    def _check_unfilled(self, more: int) -> None:
        """Limit unfinished payloads. Backpressure cannot, since only reading finishes them."""
        total = more + sum(call.decoded.payload_bytes for call in self._unfilled)
        count = len(self._unfilled) + 1
        limit = self._handler.limits.max_call_bytes
        if total > limit or count > MAX_OPEN_CALLS:
            raise RequestError(
                f"payload_bytes: this stream would have {count} unfinished payloads of {total} "
                f"bytes, over the limit of {MAX_OPEN_CALLS} or of {limit}: finish the others first",
                StatusCode.RESOURCE_EXHAUSTED,
            )

    def _continue(self, call: Call, chunk: Bytes, arrived: float) -> None:
        unfilled = self._unfilled.get(call)
        if unfilled is None:
            raise RequestError("chunk: the payload is whole already")
        length, payload_bytes = len(chunk), call.decoded.payload_bytes
        if length > CHUNK_BYTES:
            raise RequestError(f"chunk has {length} bytes, over {CHUNK_BYTES}")
        if length > len(unfilled):
            sent = payload_bytes - len(unfilled) + length
            raise RequestError(
                f"chunk: {sent} bytes were sent, but payload_bytes is {payload_bytes}"
            )
        unfilled[:length] = chunk
        if length < len(unfilled):
            self._unfilled[call] = unfilled[length:]
        else:
            self._stop_filling(call, payload_bytes + call.decoded.results_bytes)
            self._handler.start_allocated(call, arrived)

    def _stop_filling(self, call: Call, buffered_bytes: int) -> None:
        self._unfilled.pop(call, None)
        if timer := self._timers.pop(call, None):
            timer.cancel()
        self._buffered[call] = buffered_bytes
        self._buffered_bytes += buffered_bytes

    def _on_end(self, call: Call) -> None:
        began = perf_counter()
        if call not in self._buffered:
            self._stop_filling(call, 0)
        assert call.outcome
        failure = call.outcome.failure
        if failure:
            self._handler.release(call)
        results = b"" if failure else call.results()
        messages = framing.chunked(call.encode_response(self.caller.request_id), call.id, [results])
        count = -(-len(results) // CHUNK_BYTES) or 1
        response = _Response(call, failure, messages, count, perf_counter() - began)
        if self._is_closed:
            self._finish(response)
        else:
            self._responses.append(response)
            self._can_write.set()

    def _finish(self, response: _Response) -> None:
        failure = response.failure or (CANCELLED if response.messages_left else None)
        response.messages = iter(())  # It holds views of the buffer that is about to be freed.
        self._close_call(response.call, failure, response.sent_bytes, response.encode_seconds)
        self._buffered_bytes -= self._buffered.pop(response.call)
        self._last_active = perf_counter()
        self._can_read.set()
