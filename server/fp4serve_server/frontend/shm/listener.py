"""Accepts clients on the unix socket, authenticates them, and gives each a region."""

import asyncio
import contextlib
import logging
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.framing import Deframer, framed
from fp4serve_server.frontend.handler import RequestHandler, encode_failure
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.frontend.session import OpenSessions
from fp4serve_server.frontend.shm.region import SharedRegion
from fp4serve_server.frontend.shm.session import ShmSession
from fp4serve_server.limits import MAX_REGIONS
from fp4serve_server.observability.call_log import Caller, log_call, request_id
from fp4serve_server.status import RequestError

_RETRY_SECONDS = 0.1
_KNOCK_SECONDS = 2
_MAX_KNOCK_BYTES = 256
_PEER_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid

_log = logging.getLogger(__name__)


@dataclass
class ShmListener:
    listener: socket.socket
    greeting: pb.Greeting
    device: torch.device
    handler: RequestHandler
    sessions: OpenSessions

    def __post_init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "regions")
        self._clients: set[asyncio.Task[None]] = set()
        self.handler.metrics.shared_regions.set_function(self._clients.__len__)
        self.listener.setblocking(False)
        self.listener.listen()
        self._accepting = asyncio.create_task(self._accept())

    def stop_listening(self) -> None:
        self._accepting.cancel()
        self.listener.shutdown(socket.SHUT_RDWR)

    async def stop(self, grace_seconds: float) -> None:
        if self._clients:
            await asyncio.wait(self._clients, timeout=grace_seconds)
        for session in self.sessions:
            if isinstance(session, ShmSession):
                session.abort()

    async def _accept(self) -> None:
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(self.listener)
            except OSError as error:  # The process may be out of descriptors.
                _log.warning("cannot accept a client on the socket: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if len(self._clients) >= MAX_REGIONS:
                client.close()
            else:
                task = asyncio.create_task(self._serve(client))
                self._clients.add(task)
                task.add_done_callback(self._clients.remove)

    async def _serve(self, client: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        size = self.greeting.region_bytes
        with client:
            caller = await self._authenticate(client)
            if not caller:
                return
            try:
                region = await loop.run_in_executor(self._thread, SharedRegion, self.device, size)
            except (OSError, RuntimeError) as error:
                _log.warning("a client gets no region, and will use the stream: %s", error)
                return
            session = ShmSession(caller, region.buffer, self.handler)
            with contextlib.suppress(OSError):  # The client has gone already.
                greeting = framed(self.greeting.SerializeToString())
                socket.send_fds(client, [greeting], [region.descriptor], socket.MSG_NOSIGNAL)
                await loop.connect_accepted_socket(lambda: session, client)
                self.sessions.add(session)
                # A revocation or a stop may have come while the region was being made.
                self.sessions.drain_revoked()
                if self.sessions.refusal:
                    session.drain(self.sessions.refusal)
                await session.closed.wait()
                self.sessions.remove(session)
        await loop.run_in_executor(self._thread, region.close)

    async def _authenticate(self, client: socket.socket) -> Caller | None:
        """Identify a client before it gets a region and before any of its requests is read."""
        peer = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
        pid, _, _ = _PEER_CREDENTIALS.unpack(peer)
        caller = Caller(request_id(), f"pid:{pid}")
        if not self.sessions.auth.is_required:
            return caller
        try:
            key = await _read_socket_key(client)
            return caller._replace(token_digest=self.sessions.auth.check_socket_key(key))
        except RequestError as error:
            status = error.status
            log_call(caller, "socket", status, 0)
            self.handler.metrics.count_call("socket", status.code, 0, 0, 0)
            with contextlib.suppress(OSError):
                refusal = pb.Greeting(failure=encode_failure(status)).SerializeToString()
                client.send(framed(refusal), socket.MSG_NOSIGNAL)
            return None


async def _read_socket_key(client: socket.socket) -> bytes:
    deframer = Deframer(_MAX_KNOCK_BYTES)
    with contextlib.suppress(OSError, RequestError, ValueError):
        async with asyncio.timeout(_KNOCK_SECONDS):
            while data := await asyncio.get_running_loop().sock_recv(client, _MAX_KNOCK_BYTES):
                for message in deframer.feed(data):
                    return parse(pb.Knock, message).socket_key
    raise RequestError("this socket needs a Knock first", StatusCode.UNAUTHENTICATED)
