"""The same-host path: letting clients in on a unix socket, and giving each a region."""

import asyncio
import contextlib
import logging
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import torch
from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.framing import Deframer, framed
from fp4serve_server.calls.buffers import Region
from fp4serve_server.errors import RequestError
from fp4serve_server.frontend.auth import Access, Permission
from fp4serve_server.frontend.handler import Compute
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.frontend.shm.session import Connection
from fp4serve_server.limits import MAX_REGIONS
from fp4serve_server.observability.call_log import Caller, log_call, request_id
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import REVOKED, Status, status_of

_RETRY_SECONDS = 0.1
_KNOCK_SECONDS, _KNOCK_BYTES = 2, 256
_PEER = struct.Struct("iII")  # its process, user and group

_log = logging.getLogger(__name__)


class SharedServer:
    def __init__(
        self,
        listener: socket.socket,
        greeting: pb.Greeting,
        device: torch.device,
        compute: Compute,
        access: Access,
        metrics: Metrics,
    ) -> None:
        self._listener, self._greeting, self._device = listener, greeting, device
        self._compute, self._access, self._metrics = compute, access, metrics
        self._thread = ThreadPoolExecutor(1, "regions")  # pinning takes milliseconds
        self._clients: set[asyncio.Task[None]] = set()
        self._connections: set[Connection] = set()
        self._refusal: Status | None = None
        metrics.follow_regions(self._clients)

    async def start(self) -> None:
        self._listener.setblocking(False)
        self._listener.listen()
        self._accepting = asyncio.create_task(self._accept())

    def refuse(self, status: Status) -> None:
        self._refusal = status
        self._accepting.cancel()
        self._listener.shutdown(socket.SHUT_RDWR)
        for connection in self._connections:
            connection.drain(status)

    def end_revoked(self) -> None:
        for connection in self._connections:
            if not self._access.allows(connection.caller.token, Permission.COMPUTE):
                connection.drain(REVOKED)

    async def stop(self, grace_seconds: float) -> None:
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
            if not (caller := await self._authenticate(client)):
                return
            try:
                region = await loop.run_in_executor(self._thread, Region, self._device, size)
            except (OSError, RuntimeError) as error:
                _log.warning("a client gets no region, and will use the stream: %s", error)
                return
            connection = Connection(caller, region, self._compute, self._metrics)
            with contextlib.suppress(OSError):  # it has gone already
                greeting = framed(self._greeting.SerializeToString())
                socket.send_fds(client, [greeting], [region.descriptor], socket.MSG_NOSIGNAL)
                await loop.connect_accepted_socket(lambda: connection, client)
                self._connections.add(connection)
                self.end_revoked()  # either may have come while its region was made
                if self._refusal:
                    connection.drain(self._refusal)
                await connection.over.wait()
                self._connections.remove(connection)
        await loop.run_in_executor(self._thread, region.close)

    async def _authenticate(self, client: socket.socket) -> Caller | None:
        """Before it has a region, or any request is read."""
        pid, _, _ = _PEER.unpack(
            client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
        )
        caller = Caller(request_id(), f"pid:{pid}")
        if not self._access.authenticates:
            return caller
        try:
            return caller._replace(token=self._access.check_socket_key(await _knock(client)))
        except RequestError as error:
            log_call(caller, "socket", status := status_of(error), 0)
            self._metrics.count_call("socket", status.code, 0, 0, 0)
            with contextlib.suppress(OSError):
                refusal = pb.Greeting(failure=status.as_failure()).SerializeToString()
                client.send(framed(refusal), socket.MSG_NOSIGNAL)
            return None


async def _knock(client: socket.socket) -> bytes:
    loop, deframer = asyncio.get_running_loop(), Deframer(_KNOCK_BYTES)
    with contextlib.suppress(OSError, RequestError, ValueError):
        async with asyncio.timeout(_KNOCK_SECONDS):
            while data := await loop.sock_recv(client, _KNOCK_BYTES):
                for message in deframer.feed(data):
                    return parse(pb.Knock, message).socket_key
    raise RequestError("this socket needs a Knock first", StatusCode.UNAUTHENTICATED)
