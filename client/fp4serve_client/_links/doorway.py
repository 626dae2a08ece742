"""The same-host socket, as whole messages. Any thread may send, and one at a time may receive."""

import contextlib
import math
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable

from google.protobuf.message import DecodeError

from fp4serve_client._links.deadlines import seconds_left
from fp4serve_client._links.region import Region
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import MAX_MESSAGE_BYTES
from fp4serve_proto.wire.framing import Deframer, framed

WHOLE_BYTES = 32_000  # Linux takes up to 32 KiB whole or not at all, so `send` never waits

_READ_BYTES = 1 << 16
_GREETING_SECONDS = 5.0
_LONGEST_POLL_MS = 60_000  # poll() overflows at some weeks
_FULL_POLL_MS = 5


class Doorway:
    """Raises OSError once the server has gone, and its subclass TimeoutError at a deadline."""

    def __init__(self, info: pb.InfoResponse, deadline: float) -> None:
        self._socket, self._deframer = socket.socket(socket.AF_UNIX), Deframer(MAX_MESSAGE_BYTES)
        try:
            self._socket.settimeout(min(_GREETING_SECONDS, seconds_left(deadline) or math.inf))
            self._socket.connect(info.socket_path)
            if info.socket_key:
                knock = pb.Knock(socket_key=info.socket_key).SerializeToString()
                self._socket.sendall(framed(knock), socket.MSG_NOSIGNAL)
            self._hear_greeting(info.instance)
        except BaseException:
            self._socket.close()
            raise
        self._socket.setblocking(False)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._writable.register(self._socket, select.POLLOUT)
        self._sending = threading.Lock()
        self.fileno = self._socket.fileno()
        weakref.finalize(self, self._socket.close)  # any sooner, and it might be in use

    def send(self, message: bytes, deadline: float, while_full: Callable[[], object]) -> bool:
        """False if the socket is full. It waits only to finish a message that it has begun."""
        data = framed(message)
        if not self._sending.acquire(False) and not self._sending.acquire(
            timeout=seconds_left(deadline) or -1
        ):
            raise TimeoutError
        try:
            if not (sent := self._send_some(data)):
                while_full()
                return False
            while data := data[sent:]:
                if time.monotonic() >= deadline:
                    raise TimeoutError
                while_full()  # a server stops reading from a client that does not read
                self._writable.poll(_FULL_POLL_MS)
                sent = self._send_some(data)
            return True
        except BaseException:  # a part of the message may have gone
            self.shut()
            raise
        finally:
            self._sending.release()

    def wait(self, deadline: float) -> None:
        """Until there is something to receive."""
        poll = self._readable.poll
        if self._busy_poll:
            until = min(deadline, time.monotonic() + self._busy_poll)
            while time.monotonic() < until:
                if poll(0):
                    return
                os.sched_yield()
        while not poll(max(0.0, min(_LONGEST_POLL_MS, 1e3 * (deadline - time.monotonic())))):
            if time.monotonic() >= deadline:
                raise TimeoutError

    def receive(self) -> list[bytes]:
        """Whatever has come, without waiting."""
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionResetError("its socket closed")
        return self._deframer.feed(data)

    def shut(self) -> None:
        """Wakes whoever is waiting. It takes no lock, so a signal handler may call it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send_some(self, data: bytes) -> int:
        try:
            return self._socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0

    def _hear_greeting(self, instance: str) -> None:
        """No token or request precedes this, since on another host the path may be anyone's."""
        data, descriptors, _, _ = socket.recv_fds(self._socket, _READ_BYTES, 1)
        try:
            try:
                (greeting,) = map(pb.Greeting.FromString, self._deframer.feed(data))
            except (DecodeError, ValueError):
                greeting = pb.Greeting()
            if not descriptors:
                raise ConnectionRefusedError(greeting.failure.message or "it offers no region")
            if greeting.instance != instance:
                raise ConnectionRefusedError("it is another server's")
            self.region = Region(descriptors[0], greeting.region_bytes)
            self._busy_poll = greeting.busy_poll
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
