"""One client on the same-host socket, with its region."""

import asyncio
import time
from collections.abc import Sequence
from typing import cast

from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.framing import Bytes, Deframer, framed
from fp4serve_server.calls.buffers import Region
from fp4serve_server.calls.call import Call
from fp4serve_server.errors import RequestError
from fp4serve_server.frontend.handler import Compute, answer
from fp4serve_server.frontend.payloads import check_span
from fp4serve_server.frontend.session import Session
from fp4serve_server.limits import MAX_OPEN_CALLS
from fp4serve_server.observability.call_log import Caller, log_call
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import CANCELLED, Status

_UNREAD_BYTES = 1 << 20  # of answers, beyond which a client's requests are left unread too
_NO_CHUNKS = "chunk: on this socket, payloads lie in the region"


class Connection(Session, asyncio.Protocol):
    def __init__(self, caller: Caller, region: Region, compute: Compute, metrics: Metrics) -> None:
        super().__init__(caller, compute, metrics)
        self._region = region
        self._deframer = Deframer(compute.limits.max_message_bytes)
        self._paused = self._deaf = self._gone = False
        self.over = asyncio.Event()  # the client has gone, and the device has left its region

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._transport.set_write_buffer_limits(_UNREAD_BYTES)

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._deframer.feed(data):
                self._receive(message)
        except (RequestError, ValueError) as error:
            status = Status(StatusCode.INVALID_ARGUMENT, str(error))
            log_call(self.caller, "socket", status, 0)
            self._send(pb.ComputeResponse(failure=status.as_failure()).SerializeToString())
            self.abort()
        if len(self._calls) >= MAX_OPEN_CALLS:
            self._pace()

    def pause_writing(self) -> None:
        self._deaf = True
        self._pace()

    def resume_writing(self) -> None:
        self._deaf = False
        self._pace()

    def connection_lost(self, error: Exception | None) -> None:
        self._gone = True
        self._cancel_all(CANCELLED)
        self._close_if_idle()

    def drain(self, status: Status) -> None:
        super().drain(status)
        self._close_if_idle()

    def abort(self) -> None:
        self._transport.abort()

    def _begin(self, call: Call, places: Sequence[int], chunk: Bytes) -> None:
        if chunk:
            raise RequestError(_NO_CHUNKS)
        (payload, results, room), form = places, call.form
        memory, address, call.pinned = self._region.whole
        check_span("payload_offset", payload, form.payload_bytes, "the region", len(memory))
        check_span("results_offset", results, room, "the region", len(memory))
        if room < form.results_bytes:
            message = f"results_room is {room}, but the results take {form.results_bytes} bytes"
            raise RequestError(message, StatusCode.OUT_OF_RANGE)
        call.payload, call.results = address + payload, address + results
        call.received += form.payload_bytes
        self._compute.start(call, memory[payload : payload + form.payload_bytes], call.began)

    def _continue(self, call: Call, chunk: Bytes, arrived: float) -> None:
        raise RequestError(_NO_CHUNKS)

    def _on_end(self, call: Call) -> None:
        began = time.perf_counter()
        message = answer(call, self.caller.request_id)
        seconds = time.perf_counter() - began
        self._send(message)
        sent = len(message) + (0 if call.failure else call.form.results_bytes)
        self._close_call(call, sent, seconds)
        if self._paused:
            self._pace()
        self._close_if_idle()

    def _send(self, message: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(framed(message))

    def _pace(self) -> None:
        paused = self._deaf or len(self._calls) >= MAX_OPEN_CALLS
        if paused != self._paused and not self._transport.is_closing():
            self._paused = paused
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def _close_if_idle(self) -> None:
        if not self._calls and self._gone:
            self.over.set()
        elif not self._calls and self._draining:
            self._transport.close()
