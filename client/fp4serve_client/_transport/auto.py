"""Picks the fastest transport to one server, and picks again when that one breaks."""

import _thread
import atexit
import math
import os
import threading
import time
import weakref
from functools import partial
from typing import Any, Literal

import grpc

from fp4serve_client._messages import errors
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.requests import Request
from fp4serve_client._transport import forks
from fp4serve_client._transport.base import Job, PendingCall, single_flight
from fp4serve_client._transport.control_socket import open_control_socket
from fp4serve_client._transport.credentials import Credentials
from fp4serve_client._transport.shm import ShmTransport
from fp4serve_client._transport.stream import StreamTransport
from fp4serve_client._transport.unary import ControlRequest, UnaryTransport
from fp4serve_proto.v1 import fp4serve_pb2 as pb

Transport = Literal["auto", "shared", "stream", "unary"]

_open_transports: dict["AutoTransport", weakref.ref[object]] = {}


class AutoTransport:
    """One gRPC channel and the transports that were found through it.

    Args:
        owner: The transport closes when this object is dropped.
        may_block: `submit` may wait for the server, since its caller would only wait anyway.
    """

    def __init__(
        self,
        owner: object,
        channel: grpc.Channel,
        address: str,
        credentials: Credentials,
        choice: Transport,
        may_block: bool,
    ) -> None:
        self._channel = channel
        self._address = address
        self._credentials = credentials
        self._choice = choice
        self._may_block = may_block
        self._process = os.getpid()
        self.unary = UnaryTransport(channel, address, credentials)
        self._shm: ShmTransport | None = None
        self._stream: StreamTransport | None = None
        self._max_call_bytes = 0
        self._connect_job: Job[bool] | None = None
        self._probes: dict[float, Job[bool]] = {}
        self._connecting = threading.Lock()
        self._opening_stream = threading.RLock()
        self._closing = threading.RLock()
        # Python code in a weakref callback would swallow Ctrl-C, so this one is made of builtins.
        close_on_a_thread = partial(next, map(_thread.start_new_thread, [self.close], [()]))
        _open_transports[self] = weakref.ref(owner, close_on_a_thread)

    def connect(self) -> Job[bool] | None:
        """Return the job that a compute request has to wait for, if there is one."""
        transport = self._shm or self._stream
        if (transport and not transport.failure) or self._choice == "unary":
            return None
        self._connect_job = single_flight(self._connect_job, self._connect)
        return self._connect_job

    def submit(self, request: Request | ControlRequest, deadline: float) -> PendingCall[Any]:
        if isinstance(request, ControlRequest) or self._choice == "unary":
            return self.unary.submit(request, deadline, self._may_block)
        shm = self._shm
        if shm and (call := shm.submit(request, deadline)):
            return call
        size = request.spec.payload_bytes
        if size > self._max_call_bytes:
            raise errors.too_large(size, self._max_call_bytes, "raise --max-call-bytes")
        stream = self._stream
        if not stream or stream.failure:
            stream = self._open_stream()
        return stream.submit(request, deadline)

    def probe(self, timeout: float) -> Job[bool]:
        """Find out whether the server is alive. Its event loop answers even during a batch."""

        def is_alive() -> bool:
            try:
                self._info(time.monotonic() + timeout)
            except Error as error:
                return error.code not in errors.NO_RESPONSE
            return True

        job = self._probes[timeout] = single_flight(self._probes.get(timeout), is_alive)
        return job

    def discard(self, error: Error) -> None:
        """Close without waiting, since an interruption inside gRPC can wedge the channel."""
        self._fail(error)
        _open_transports.pop(self, None)
        Job(self.close)

    def close(self) -> bool:
        if self._process == os.getpid():  # A forked child must leave its parent's sockets open.
            self._fail(errors.closed())
            with self._closing, forks.using_grpc():
                self._channel.close()
            _open_transports.pop(self, None)
        return True

    def _fail(self, error: Error) -> None:
        error = self.unary.failure = self.unary.failure or error
        for transport in (self._shm, self._stream):
            if transport:
                transport.fail(error)
        self._shm = self._stream = None

    def _open_stream(self) -> StreamTransport:
        if not self._opening_stream.acquire(timeout=1):  # Its holder was interrupted.
            raise errors.interrupted(self._address)
        stream = self._stream
        if not stream or stream.failure:
            stream = self._stream = StreamTransport(self._channel, self._address, self._credentials)
        self._opening_stream.release()
        if self.unary.failure:
            stream.fail(self.unary.failure)
        return stream

    def _connect(self) -> bool:
        """Ask what the server offers, since it may not be the same server as before."""
        with self._connecting:
            transport = self._shm or self._stream
            if not transport or transport.failure:
                info = self._info()
                self._max_call_bytes = info.limits.max_call_bytes
                self._shm = None if self._choice == "stream" else self._open_shm(info)
                if not self._shm:
                    self._open_stream()
        if self.unary.failure:
            self._fail(self.unary.failure)
        return True

    def _open_shm(self, info: pb.InfoResponse) -> ShmTransport | None:
        reason = "the server was started without --socket, or this token may not compute"
        if info.socket_path:
            try:
                return ShmTransport(open_control_socket(info), self._address, self._may_block)
            except OSError as error:
                reason = f"{info.socket_path}: {error.strerror or error}"
        if self._choice != "shared":
            return None
        if self._info().instance != info.instance:
            raise errors.unavailable(self._address, "it has restarted")
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, f"cannot share memory: {reason}")

    def _info(self, deadline: float = math.inf) -> pb.InfoResponse:
        request = ControlRequest("Info", pb.InfoRequest)
        info: pb.InfoResponse = self.unary.submit(request, deadline, may_block=True).result()
        return info


@atexit.register
def _close_all() -> None:
    for transport in list(_open_transports):
        transport.close()
