"""One client's connection to the shared-memory socket."""

import asyncio
from collections import deque
from time import perf_counter
from typing import cast

from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.framing import Bytes, Deframer, RequestHeader
from fp4serve_server.frontend.buffers import HostBuffer
from fp4serve_server.frontend.handler import (
    SHORT_MESSAGE_BYTES,
    Call,
    RequestHandler,
    encode_failure,
)
from fp4serve_server.frontend.session import MessageSession
from fp4serve_server.frontend.unix import SocketSession
from fp4serve_server.frontend.validation import check_span
from fp4serve_server.limits import MAX_OPEN_CALLS
from fp4serve_server.observability.call_log import Caller, log_call
from fp4serve_server.status import CANCELLED, RequestError, Status, status_of

_MAX_UNSENT_BYTES = 1 << 20  # Beyond this much of responses, a client's requests are left unread.
_TURN_SECONDS = 0.002  # Many messages can arrive at once, and other callers must not wait for all.
_NO_CHUNKS = "chunk: on this socket, payloads lie in the region"


class ShmSession(MessageSession, SocketSession):
    def __init__(self, caller: Caller, region: HostBuffer, handler: RequestHandler) -> None:
        super().__init__(caller, handler)
        self._region = region
        self._deframer = Deframer(handler.limits.max_message_bytes)
        self._backlog: deque[bytes] = deque()  # It waits for a thread, or for the loop's next turn.
        self._backlog_task: asyncio.Task[None] | None = None
        self._read_paused = self._write_paused = self._is_disconnected = False
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)

    def data_received(self, data: bytes) -> None:
        turn_ends = perf_counter() + _TURN_SECONDS
        try:
            for message in self._deframer.feed(data):
                if (
                    self._backlog
                    or len(message) > SHORT_MESSAGE_BYTES
                    or perf_counter() > turn_ends
                ):
                    self._backlog.append(message)
                else:
                    self._receive_short(message)
        except (RequestError, ValueError) as error:
            self._hang_up(Status(StatusCode.INVALID_ARGUMENT, str(error)))
        if self._backlog and not self._backlog_task:
            self._backlog_task = asyncio.create_task(self._work_off_backlog())
        if self._backlog or len(self._calls) >= MAX_OPEN_CALLS:
            self._apply_backpressure()

    def pause_writing(self) -> None:
        self._write_paused = True
        self._apply_backpressure()

    def resume_writing(self) -> None:
        self._write_paused = False
        self._apply_backpressure()

    def connection_lost(self, error: Exception | None) -> None:
        self._is_disconnected = True
        if self._backlog_task:
            self._backlog_task.cancel()
        self._cancel_all(CANCELLED)
        self._close_if_idle()

    def drain(self, status: Status) -> None:
        super().drain(status)
        self._close_if_idle()

    async def _work_off_backlog(self) -> None:
        try:
            while self._backlog:  # A message stays in it meanwhile, so that later ones queue up.
                if len(self._backlog[0]) > SHORT_MESSAGE_BYTES:
                    await self._receive_long(self._backlog[0])
                else:
                    self._receive_short(self._backlog[0])
                    await asyncio.sleep(0)
                self._backlog.popleft()
        except Exception as error:
            self._hang_up(status_of(error))
        self._backlog_task = None
        self._apply_backpressure()
        self._close_if_idle()

    def _hang_up(self, status: Status) -> None:
        log_call(self.caller, "socket", status, 0)
        self._send(pb.ComputeResponse(failure=encode_failure(status)).SerializeToString())
        self.abort()

    def _begin(self, call: Call, header: RequestHeader, chunk: Bytes) -> None:
        if chunk:
            raise RequestError(_NO_CHUNKS)
        _, _, payload, results, room = header
        size = len(self._region.memory)
        payload_bytes, results_bytes = call.decoded.payload_bytes, call.decoded.results_bytes
        check_span("payload_offset", payload, payload_bytes, "the region", size)
        check_span("results_offset", results, room, "the region", size)
        if room < results_bytes:
            message = f"results_room is {room}, but the results take {results_bytes} bytes"
            raise RequestError(message, StatusCode.OUT_OF_RANGE)
        call.received_bytes += payload_bytes
        self._handler.start(call, self._region, payload, results, call.began)

    def _continue(self, call: Call, chunk: Bytes, arrived: float) -> None:
        raise RequestError(_NO_CHUNKS)

    def _on_end(self, call: Call) -> None:
        began = perf_counter()
        response = call.encode_response(self.caller.request_id)
        encode_seconds = perf_counter() - began
        self._send(response)
        assert call.outcome
        failure = call.outcome.failure
        sent_bytes = len(response) + (0 if failure else call.decoded.results_bytes)
        self._close_call(call, failure, sent_bytes, encode_seconds)
        if self._read_paused:
            self._apply_backpressure()
        self._close_if_idle()

    def _apply_backpressure(self) -> None:
        pauses = (
            self._write_paused or bool(self._backlog_task) or len(self._calls) >= MAX_OPEN_CALLS
        )
        if pauses != self._read_paused and not self._transport.is_closing():
            self._read_paused = pauses
            if pauses:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    def _close_if_idle(self) -> None:
        if not self._calls and self._is_disconnected:
            self.closed.set()
        elif not self._calls and self._draining and not self._backlog_task:
            self._transport.close()
