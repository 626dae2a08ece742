"""Picks the fastest transport to one server, and picks again when that one breaks."""

import _thread
import atexit
import contextlib
import math
import os
import sys
import time
import traceback
import weakref
from functools import partial
from threading import Condition
from typing import Any

from fp4serve_client._messages import ControlRequest, Error, Request, errors, uploads
from fp4serve_client._transport.base import Job, PendingCall, single_flight
from fp4serve_client._transport.channel import Channel
from fp4serve_client._transport.shm import ShmTransport
from fp4serve_client._transport.stream import StreamTransport
from fp4serve_client._transport.threads import wait_for_threads
from fp4serve_client._transport.unary import UnaryTransport
from fp4serve_proto.v1 import fp4serve_pb2 as pb

_open_transports: dict["AutoTransport", weakref.ref[object]] = {}


class AutoTransport:
    """Holds the transports that were found through one channel, until `owner` is dropped."""

    def __init__(self, owner: object, channel: Channel) -> None:
        self.channel = channel
        self.unary = UnaryTransport(channel)
        self._choice = channel.settings.transport
        self._process = os.getpid()
        self._shm: ShmTransport | None = None
        self._stream: StreamTransport | None = None
        self._max_call_bytes = 0
        self._connecting: Job[bool] | None = None
        self._probes: dict[float, PendingCall[Any]] = {}
        # Python code in a weakref callback could swallow Ctrl-C, so this one is made of builtins.
        close_on_a_thread = partial(next, map(_thread.start_new_thread, [self.close], [()]))
        _open_transports[self] = weakref.ref(owner, close_on_a_thread)

    def connect(self) -> Job[bool] | None:
        """Return the job that a compute request has to wait for, if there is one."""
        transport = self._shm or self._stream
        if (transport and not transport.failure) or self._choice == "unary":
            return None
        self._connecting = single_flight(self._connecting, self._connect)
        return self._connecting

    def submit(self, request: Request | ControlRequest, deadline: float) -> PendingCall[Any]:
        if isinstance(request, ControlRequest) or self._choice == "unary":
            return self.unary.submit(request, deadline, self.channel.settings.may_block)
        shm = self._shm
        if shm and (call := shm.submit(request, deadline)):
            return call
        size = request.spec.payload_bytes
        if size > self._max_call_bytes:
            raise errors.too_large(size, self._max_call_bytes, "raise --max-call-bytes")
        return self._live_stream().submit(request, deadline)

    def probe(self, timeout: float) -> PendingCall[Any]:
        """Ask for the server's info, which it gives even during a long batch."""
        probe = self._probes.get(timeout)
        if not probe or probe.outcome is not None:
            probe = self.unary.submit(uploads.INFO, time.monotonic() + timeout, block=False)
            self._probes[timeout] = probe
        return probe

    def discard(self) -> None:
        """Close without waiting, since an interruption inside gRPC can wedge the channel."""
        # gRPC's locks are Conditions, and Ctrl-C leaves one held if it lands in their methods.
        for frame, _ in traceback.walk_tb(sys.exc_info()[2]):
            if isinstance(lock := frame.f_locals.get("self"), Condition):
                with contextlib.suppress(RuntimeError):
                    lock.release()
        self._fail(errors.unavailable(self.channel.address, "the client is reconnecting"))
        _open_transports.pop(self, None)
        Job(self.close)

    def close(self) -> None:
        if self._process == os.getpid():  # A forked child must leave its parent's sockets open.
            self._fail(errors.closed())
            self.channel.close()
            _open_transports.pop(self, None)

    def _fail(self, error: Error) -> None:
        self.channel.failure = self.channel.failure or error
        for transport in (self._shm, self._stream):
            if transport:
                transport.fail(self.channel.failure)
        self._shm = self._stream = None

    def _live_stream(self) -> StreamTransport:
        stream = self._stream
        if not stream or stream.failure:
            stream = self._stream = StreamTransport(self.channel)
        return stream

    def _connect(self) -> bool:
        """Ask again what the server offers, since it may be a new one."""
        info = self.unary.submit(uploads.INFO, math.inf, block=True).result()
        self._max_call_bytes = info.limits.max_call_bytes
        self._shm = None if self._choice == "stream" else self._open_shm(info)
        if not self._shm:
            self._live_stream()
        if self.channel.failure:
            self._fail(self.channel.failure)
        return True

    def _open_shm(self, info: pb.InfoResponse) -> ShmTransport | None:
        reason = "the server was started without --socket, or this token may not compute"
        if info.socket_path:
            try:
                return ShmTransport(info, self.channel.address, self.channel.settings.may_block)
            except OSError as error:
                reason = f"{info.socket_path}: {error.strerror or error}"
        if self._choice != "shared":
            return None
        if self.unary.submit(uploads.INFO, math.inf, block=True).result().instance != info.instance:
            raise errors.unavailable(self.channel.address, "it has restarted")
        raise errors.precondition(f"cannot share memory: {reason}")


@atexit.register
def _close_all() -> None:
    for transport in list(_open_transports):
        transport.close()
    wait_for_threads()
