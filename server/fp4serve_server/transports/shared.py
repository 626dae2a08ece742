"""The same-host path: messages on a unix socket, and payloads in a region for each client."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import torch
from grpc import StatusCode

from fp4serve_proto.framing import Bytes, Deframer, framed
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.buffers import Region
from fp4serve_server.calls import Call
from fp4serve_server.compute import Compute, answer
from fp4serve_server.errors import RequestError
from fp4serve_server.limits import MAX_OPEN_CALLS, MAX_REGIONS
from fp4serve_server.metrics import Metrics
from fp4serve_server.payloads import check_span
from fp4serve_server.statuses import CANCELLED
from fp4serve_server.transports.session import Session

_UNREAD_BYTES = 1 << 20  # of answers, beyond which a client's requests are left unread too
_RETRY_SECONDS = 0.1
_NO_CHUNKS = "chunk: on this socket, payloads lie in the region"

_log = logging.getLogger(__name__)


class SharedServer:
    def __init__(
        self,
        listener: socket.socket,
        greeting: pb.Greeting,
        device: torch.device,
        compute: Compute,
        metrics: Metrics,
    ) -> None:
        self._listener, self._greeting, self._device = listener, greeting, device
        self._compute, self._metrics = compute, metrics
        self._thread = ThreadPoolExecutor(1, "regions")  # pinning takes milliseconds
        self._clients: set[asyncio.Task[None]] = set()
        self._connections: set[_Connection] = set()
        self._stopping = False
        metrics.follow_regions(self._clients)

    async def start(self) -> None:
        self._listener.setblocking(False)
        self._listener.listen()
        self._accepting = asyncio.create_task(self._accept())

    async def stop(self, grace_seconds: float) -> None:
        self._stopping = True
        self._accepting.cancel()
        self._listener.shutdown(socket.SHUT_RDWR)
        for connection in self._connections:
            connection.drain()
        if self._clients:
            await asyncio.wait(self._clients, timeout=grace_seconds)
        for connection in self._connections:
            connection.abort()

    async def _accept(self) -> None:
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:  # out of descriptors
                _log.warning("cannot accept a client on the socket: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if len(self._clients) >= MAX_REGIONS:
                client.close()
            else:
                self._clients.add(task := asyncio.create_task(self._serve(client)))
                task.add_done_callback(self._clients.remove)

    async def _serve(self, client: socket.socket) -> None:
        loop, size = asyncio.get_running_loop(), self._greeting.region_bytes
        with client:
            try:
                region = await loop.run_in_executor(self._thread, Region, self._device, size)
            except (OSError, RuntimeError) as error:
                _log.warning("a client gets no region, and will use the stream: %s", error)
                return
            connection = _Connection(region, self._compute, self._metrics)
            with contextlib.suppress(OSError):  # it has gone already
                greeting = framed(self._greeting.SerializeToString())
                socket.send_fds(client, [greeting], [region.descriptor], socket.MSG_NOSIGNAL)
                await loop.connect_accepted_socket(lambda: connection, client)
                self._connections.add(connection)
                if self._stopping:
                    connection.drain()
                await connection.over.wait()
                self._connections.remove(connection)
        await loop.run_in_executor(self._thread, region.close)


class _Connection(Session, asyncio.Protocol):
    def __init__(self, region: Region, compute: Compute, metrics: Metrics) -> None:
        super().__init__(compute, metrics)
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
            failure = pb.Failure(code=StatusCode.INVALID_ARGUMENT.value[0], message=str(error))
            self._send(pb.ComputeResponse(failure=failure).SerializeToString())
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

    def drain(self) -> None:
        super().drain()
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
        message = answer(call)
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
