"""One server: finding the best link to it, and finding one again when that breaks."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Literal, get_args

import grpc
from torch import Tensor

from fp4serve_client import errors, records
from fp4serve_client.errors import Error
from fp4serve_client.links.deadlines import deadline_after, seconds_left
from fp4serve_client.links.doorway import Doorway
from fp4serve_client.links.replies import Answer
from fp4serve_client.links.shared import SharedLink
from fp4serve_client.links.stream import StreamLink
from fp4serve_client.links.unary import UnaryLink
from fp4serve_client.records import Report
from fp4serve_client.requests import Request
from fp4serve_proto.v1 import fp4serve_pb2 as pb

Transport = Literal["auto", "shared", "stream", "unary"]

TIMEOUT = 60.0
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # the server's limit is the one that counts
    ("grpc.enable_http_proxy", 0),  # or $https_proxy would capture even loopback calls
    ("grpc.max_reconnect_backoff_ms", 1000),
)


class Connection:
    """All of a client but its methods. It closes when it is dropped."""

    def __init__(
        self, address: str, transport: Transport, on_report: Callable[[Report], object] | None
    ) -> None:
        if transport not in get_args(Transport):
            raise ValueError(f"transport is {transport!r}, not one of {get_args(Transport)}")
        self._links, self._on_report = _Links(address, transport), on_report
        self._is_unary = transport == "unary"
        self._columns: dict[str, int] = {}  # N of the named weights, when they were last met
        self.close = weakref.finalize(self, self._links.close)

    def ask(self, method: str, message: object, timeout: float | None) -> Any:
        return self._links.unary.ask(method, message, self._deadline(timeout))

    async def ask_async(self, method: str, message: object, timeout: float | None) -> Any:
        return await self._links.unary.ask_async(method, message, self._deadline(timeout))

    def compute(self, request: Request, timeout: float | None) -> list[Tensor]:
        links, deadline = self._links, self._deadline(timeout)
        if self._is_unary:
            return self._results(request, links.unary.call(request, deadline))
        for _ in range(2):  # a socket that broke while it was idle shows that only when it is used
            if links.are_broken():
                links.open(deadline)
            if shared := links.shared:
                room = request.form.results_bytes(self._columns)
                if answer := shared.call(request, room, deadline):
                    return self._results(request, answer)
            if not links.are_broken():
                break
        return self._results(request, links.stream_for(request).call(request, deadline))

    async def compute_async(self, request: Request, timeout: float | None) -> list[Tensor]:
        links, deadline = self._links, self._deadline(timeout)
        if self._is_unary:
            return self._results(request, await links.unary.call_async(request, deadline))
        for _ in range(2):
            if links.are_broken():
                await asyncio.to_thread(links.open, deadline)
            if shared := links.shared:
                room = request.form.results_bytes(self._columns)
                if answer := await shared.call_async(request, room, deadline):
                    return self._results(request, answer)
            if not links.are_broken():
                break
        return self._results(request, await links.stream_for(request).call_async(request, deadline))

    def _deadline(self, timeout: float | None) -> float:
        if self._links.process != os.getpid():  # or it would take its parent's answers
            message = "this client was made before a fork: make one in each process"
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)
        return deadline_after(timeout)

    def _results(self, request: Request, answer: Answer) -> list[Tensor]:
        transport, heard, tensors = answer
        for index, (home, _, columns) in enumerate(request.form.outputs):
            if isinstance(columns, str):
                self._columns[columns] = heard[0].results[index].shape[1]
            if not (rows := request.parts[home]).is_cpu:
                tensors[index] = tensors[index].to(rows.device)
        if self._on_report:
            self._on_report(records.report(heard, transport))
        return tensors


class _Links:
    """Apart from `Connection`, so that closing these does not keep that alive."""

    def __init__(self, address: str, transport: Transport) -> None:
        self._address, self._transport, self.process = address, transport, os.getpid()
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self.unary = UnaryLink(self._channel, address)
        self.shared: SharedLink | None = None
        self._stream: StreamLink | None = None
        self._info: pb.InfoResponse | None = None
        self._opening = threading.RLock()  # a signal handler may close us while we open
        self._streaming = threading.Lock()

    def are_broken(self) -> bool:
        link = self.shared or self._stream
        return self._info is None or (link is not None and link.failure is not None)

    def open(self, deadline: float) -> None:
        """Asks again what the server offers, since it may be a new one."""
        if not self._opening.acquire(timeout=seconds_left(deadline) or -1):
            raise errors.expired()
        try:
            if self.are_broken():
                self._info = None
                if self.shared:
                    self.shared.close()
                info = self.unary.ask("Info", pb.InfoRequest(), deadline)
                self.shared = None if self._transport == "stream" else self._share(info, deadline)
                with self._streaming:
                    if self._stream and self._stream.failure:
                        self._stream = None
                self._max_call_bytes, self._info = info.limits.max_call_bytes, info
        finally:
            self._opening.release()

    def stream_for(self, request: Request) -> StreamLink:
        if (size := request.form.payload_bytes) > self._max_call_bytes:  # before any is copied
            raise errors.too_large(size, self._max_call_bytes, "raise --max-call-bytes")
        with self._streaming:
            if not self._stream or self._stream.failure:
                self._stream = StreamLink(self._channel, self._address)
            return self._stream

    def close(self) -> None:
        if self.process != os.getpid():
            return
        if stream := self._stream:
            stream.close()
        self._channel.close()
        with self._opening:
            if self.shared:
                self.shared.close()
            self.shared = self._info = None

    def _share(self, info: pb.InfoResponse, deadline: float) -> SharedLink | None:
        reason = "the server was started without --socket"
        if info.socket_path:
            try:
                return SharedLink(Doorway(info.socket_path, info.instance, deadline), self._address)
            except OSError as error:
                if time.monotonic() >= deadline:  # no verdict: the next call tries again
                    raise errors.expired() from None
                reason = f"{info.socket_path}: {error.strerror or error}"
        if self._transport == "shared":
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, f"cannot share memory: {reason}")
        return None
