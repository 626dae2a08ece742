"""Finding the best link to one server, and finding one again when that breaks."""

import asyncio
import os
import threading
import time
from typing import Literal

import grpc

from fp4serve_client._links.credentials import Credentials, open_channel
from fp4serve_client._links.deadlines import seconds_left
from fp4serve_client._links.doorway import Doorway
from fp4serve_client._links.shared import SharedLink
from fp4serve_client._links.stream import StreamLink
from fp4serve_client._links.unary import Question, UnaryLink
from fp4serve_client._messages import errors
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.replies import Answer, Meanwhile
from fp4serve_client._messages.requests import Request
from fp4serve_proto.v1 import fp4serve_pb2 as pb

Transport = Literal["auto", "shared", "stream", "unary"]

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # the server's limit is the one that counts
    ("grpc.enable_http_proxy", 0),  # or $https_proxy would capture even loopback calls
    ("grpc.use_local_subchannel_pool", 1),  # or clients would share one connection's limits
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 15_000),  # a host that has vanished closes nothing
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Links:
    def __init__(
        self, address: str, transport: Transport, credentials: Credentials, authority: str | None
    ) -> None:
        self._address, self._transport, self.process = address, transport, os.getpid()
        self._channel = open_channel(address, credentials, _CHANNEL_OPTIONS, authority)
        self.unary, self._credentials = UnaryLink(self._channel, address, credentials), credentials
        self.columns: dict[str, int] = {}  # N of the named weights, when they were last met
        self._shared: SharedLink | None = None
        self._stream: StreamLink | None = None
        self._info: pb.InfoResponse | None = None
        self._opening = threading.RLock()  # a signal handler may close us while we open
        self._streaming = threading.Lock()

    def call(self, request: Request, deadline: float, meanwhile: Meanwhile = None) -> Answer:
        for _ in range(2):  # a socket that broke while it was idle shows that only when it is used
            if self._are_broken():
                self._open(deadline)
            if shared := self._shared:
                room = request.form.results_bytes(self.columns)
                if answer := shared.call(request, room, deadline, meanwhile):
                    return answer
            if not self._are_broken():
                break
        return self._stream_for(request).call(request, deadline, meanwhile)

    async def call_async(self, request: Request, deadline: float) -> Answer:
        for _ in range(2):
            if self._are_broken():
                await asyncio.to_thread(self._open, deadline)
            if shared := self._shared:
                room = request.form.results_bytes(self.columns)
                if answer := await shared.call_async(request, room, deadline):
                    return answer
            if not self._are_broken():
                break
        return await self._stream_for(request).call_async(request, deadline)

    def close(self) -> None:
        if self.process != os.getpid():
            return
        if stream := self._stream:
            stream.close()
        self.unary.is_closed = True
        self._channel.close()
        with self._opening:
            if self._shared:
                self._shared.close()
            self._shared = self._info = None

    def _are_broken(self) -> bool:
        link = self._shared or self._stream
        return self._info is None or (link is not None and link.failure is not None)

    def _open(self, deadline: float) -> None:
        """Asks again what the server offers, since it may be a new one."""
        if not self._opening.acquire(timeout=seconds_left(deadline) or -1):
            raise errors.expired()
        try:
            if self._are_broken():
                self._info = None
                if self._shared:
                    self._shared.close()
                info = self._ask_info(deadline)
                self._shared = None if self._transport == "stream" else self._share(info, deadline)
                with self._streaming:
                    if self._stream and self._stream.failure:
                        self._stream = None
                self._max_call_bytes, self._info = info.limits.max_call_bytes, info
        finally:
            self._opening.release()

    def _ask_info(self, deadline: float) -> pb.InfoResponse:
        info: pb.InfoResponse = self.unary.ask(Question("Info", pb.InfoRequest), deadline)
        return info

    def _stream_for(self, request: Request) -> StreamLink:
        if (size := request.form.payload_bytes) > self._max_call_bytes:  # before any is copied
            raise errors.too_large(size, self._max_call_bytes, "raise --max-call-bytes")
        with self._streaming:
            if not self._stream or self._stream.failure:
                self._stream = StreamLink(self._channel, self._address, self._credentials)
            return self._stream

    def _share(self, info: pb.InfoResponse, deadline: float) -> SharedLink | None:
        reason = "the server was started without --socket, or this token may not compute"
        if info.socket_path:
            try:
                return SharedLink(Doorway(info, deadline), self._address)
            except OSError as error:
                if time.monotonic() >= deadline:  # no verdict: the next call tries again
                    raise errors.expired() from None
                reason = f"{info.socket_path}: {error.strerror or error}"
        if self._transport == "shared":
            if self._ask_info(deadline).instance != info.instance:  # it raises if that has gone
                raise errors.unavailable(self._address, "it has restarted")
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, f"cannot share memory: {reason}")
        return None
