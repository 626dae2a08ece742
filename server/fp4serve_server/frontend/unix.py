"""Accepts and authenticates clients on a unix socket, for a frontend that shares memory."""

import asyncio
import contextlib
import logging
import socket
import struct
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor

import torch
from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.framing import Deframer, framed
from fp4serve_server.frontend.handler import RequestHandler, encode_failure
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.frontend.session import OpenSessions, Session
from fp4serve_server.limits import MAX_REGIONS
from fp4serve_server.observability.call_log import Caller, log_call, request_id
from fp4serve_server.status import RequestError

_RETRY_SECONDS = 0.1
_KNOCK_SECONDS = 2
_MAX_KNOCK_BYTES = 256
_PEER_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid

_log = logging.getLogger(__name__)


class SocketSession(Session, asyncio.Protocol):
    closed: asyncio.Event  # The client has gone, and nothing touches its memory.
    _transport: asyncio.Transport

    def abort(self) -> None:
        self._transport.abort()

    def _send(self, message: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(framed(message))


class UnixListener(ABC):
    def __init__(
        self,
        listener: socket.socket,
        greeting: pb.Greeting,
        device: torch.device,
        handler: RequestHandler,
        sessions: OpenSessions,
    ) -> None:
        self._listener = listener
        self._greeting = greeting
        self._device = device
        self._handler = handler
        self._sessions = sessions
        self._thread = ThreadPoolExecutor(1, "regions")  # It maps and pins memory.
        self._own_sessions: set[SocketSession] = set()
        self.clients: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        listener.listen()
        self._accepting = asyncio.create_task(self._accept())

    def stop_listening(self) -> None:
        self._accepting.cancel()
        self._listener.shutdown(socket.SHUT_RDWR)

    async def stop(self, grace_seconds: float) -> None:
        if self.clients:
            await asyncio.wait(self.clients, timeout=grace_seconds)
        for session in self._own_sessions:
            session.abort()

    async def _accept(self) -> None:
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:  # The process may be out of descriptors.
                _log.warning("cannot accept a client on the socket: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if len(self.clients) >= MAX_REGIONS:
                client.close()
            else:
                task = asyncio.create_task(self._admit(client))
                self.clients.add(task)
                task.add_done_callback(self.clients.remove)

    async def _admit(self, client: socket.socket) -> None:
        with client:
            if caller := await self._authenticate(client):
                await self._serve(client, caller)

    @abstractmethod
    async def _serve(self, client: socket.socket, caller: Caller) -> None:
        """Greet a client that has been authenticated, and run its session."""

    def _greet(self, client: socket.socket, *descriptors: int) -> None:
        greeting = framed(self._greeting.SerializeToString())
        socket.send_fds(client, [greeting], descriptors, socket.MSG_NOSIGNAL)

    async def _run(self, client: socket.socket, session: SocketSession) -> None:
        """Return once the client has gone, and nothing touches its memory."""
        await asyncio.get_running_loop().connect_accepted_socket(lambda: session, client)
        self._sessions.add(session)
        self._own_sessions.add(session)
        # A revocation or a stop may have come while the memory was being mapped.
        self._sessions.drain_revoked()
        if self._sessions.refusal:
            session.drain(self._sessions.refusal)
        await session.closed.wait()
        self._sessions.remove(session)
        self._own_sessions.remove(session)

    async def _authenticate(self, client: socket.socket) -> Caller | None:
        """Identify a client before it shares memory and before any of its requests is read."""
        peer = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
        pid, _, _ = _PEER_CREDENTIALS.unpack(peer)
        caller = Caller(request_id(), f"pid:{pid}")
        if not self._sessions.auth.is_required:
            return caller
        try:
            key = await _read_socket_key(client)
            return caller._replace(token_digest=self._sessions.auth.check_socket_key(key))
        except RequestError as error:
            status = error.status
            log_call(caller, "socket", status, 0)
            self._handler.metrics.count_call("socket", status.code, 0, 0, 0)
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
