"""The shared-memory transport. Tensors lie in a region, and only headers cross the socket.

It has no thread, since waking one would cost as much as the call. Whichever caller is waiting reads
the socket, for itself and for the others.

An exception leaves a lock held, since what it guards may be half changed. The transport is then
failed, and nobody waits long for a lock.
"""

import asyncio
import contextlib
import mmap
import os
import select
import socket
import threading
import time
from collections import deque

import torch
from google.protobuf.message import DecodeError

from fp4serve_client._messages import Error, Request, Response, errors
from fp4serve_client._transport import base
from fp4serve_client._transport.greeting import greet
from fp4serve_kernels.runtime import host_copy, is_dense
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import MAX_MESSAGE_BYTES, framing
from fp4serve_proto.wire.memory import Arena, padded, tensor_from_buffer

_ATOMIC_SEND_BYTES = 32_000  # Linux takes up to 32 KiB whole or not at all.
_READ_BYTES = 1 << 16
_MAX_ABANDONED_BYTES = 16 << 20  # This bounds what expired calls hold while a server is stalled.
_CANCEL_SECONDS = 0.1


class _SelfClosingSocket(socket.socket):
    """Closes with its last reference. Any sooner, another thread might be polling it."""

    __del__ = socket.SocketType.close  # A finalizer written in Python could swallow Ctrl-C.


class ShmCall(base.PendingCall[Response]):
    transport = "shared"

    def __init__(self, owner: "ShmTransport", id: int, start: int, size: int) -> None:
        self.waiters = base.Waiters()
        self._owner = owner
        self.block = id, start, size  # It holds the results, and then the payload.

    def wait(self, until: float) -> None:
        self._owner.wait_for(self, until)

    def watch(self, loop: asyncio.AbstractEventLoop, is_watching: bool) -> None:
        self._owner.watch(loop, is_watching)

    def collect(self, request: Request, response: Response) -> None:
        owner = self._owner
        for index, (dtype, shape, offset) in enumerate(response.spec.results):
            tensor = request.destination(index, dtype, shape)
            start = self.block[1] + offset
            size = tensor.nbytes
            if tensor.is_cpu and is_dense(tensor) and 0 <= offset <= request.results_room - size:
                host_copy(tensor.data_ptr(), owner.region_address + start, size)
            else:
                tensor.copy_(tensor_from_buffer(owner.region, dtype, shape, start))
            response.tensors.append(tensor)

    def release(self, deadline: float) -> None:
        self._owner.released.append(self.block)
        if self.outcome is None:  # If the socket is full, the call runs or expires on its own.
            message = base.cancellation(self.block[0], deadline)
            self._owner.send(message, time.monotonic() + _CANCEL_SECONDS)
        del self._owner  # An abandoned call would form a cycle with it.


class ShmTransport(base.MultiplexedTransport[ShmCall]):
    def __init__(self, info: pb.InfoResponse, address: str, may_block: bool) -> None:
        super().__init__(address)
        self._may_block = may_block
        self._socket = _SelfClosingSocket(socket.AF_UNIX)
        self._deframer = framing.Deframer(MAX_MESSAGE_BYTES)
        self.region, self._busy_poll_seconds = self._connect(info)
        self.region_address = torch.frombuffer(self.region, dtype=torch.uint8).data_ptr()
        self.released: deque[tuple[int, int, int]] = deque()
        self._arena = Arena(len(self.region))
        self._sending = threading.Lock()  # It guards the arena too.
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._reading = threading.Lock()
        self._followers = base.Waiters()  # These wait while another thread reads.
        self._watching_tasks = 0

    def submit(self, request: Request, deadline: float) -> ShmCall | None:
        """Send a request, or return None if the region or the socket has no room for it."""
        if len(request.message) > _ATOMIC_SEND_BYTES and not self._may_block:
            return None
        room = padded(request.results_room)
        size = room + request.spec.payload_bytes
        start = self._allocate(size, deadline)
        if start is None:
            self._poll()  # Late responses may free the blocks of abandoned calls.
            start = self._allocate(size, deadline)
        if start is None:
            return None
        payload = start + room
        for (offset, length), part in zip(request.spec.spans, request.parts, strict=True):
            if part.is_cpu and is_dense(part):
                host_copy(self.region_address + payload + offset, part.data_ptr(), length)
            else:
                view = tensor_from_buffer(self.region, part.dtype, part.shape, payload + offset)
                view.copy_(part.detach())

        id = next(self._ids)
        call = self._calls[id] = ShmCall(self, id, start, size)
        timeout = base.seconds_left(deadline) or 0
        header = framing.pack_request_header(id, timeout, payload, start, room)
        if self.send(header + request.message, deadline):
            if request.out is None:
                request.preallocate()
            return call
        self._calls.pop(id, None)
        if self.failure:
            call.is_disconnected = True
            call.finish(self.failure)
            return call
        self.released.append(call.block)
        self._poll()  # The server stops reading from a client that does not read.
        return None

    def fail(self, error: Error) -> None:
        self.failure = self.failure or error
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This wakes the thread that is reading.
        super().fail(error)
        self._followers.wake()

    def wait_for(self, call: ShmCall, until: float) -> None:
        while not self._reading.acquire(False):
            self._followers.block(lambda: bool(call.outcome) or not self._reading.locked(), until)
            if call.outcome or time.monotonic() >= until:
                return
        busy_poll_ends = min(until, time.monotonic() + self._busy_poll_seconds)
        while call.outcome is None:
            now = time.monotonic()
            if now < busy_poll_ends or self._poller.poll(max(0.0, 1e3 * (until - now))):
                self._read()
            else:
                break
        self._reading.release()
        if self._followers:
            self._followers.wake()

    def watch(self, loop: asyncio.AbstractEventLoop, is_watching: bool) -> None:
        self._watching_tasks += 1 if is_watching else -1
        if not self._watching_tasks:
            loop.remove_reader(self._socket.fileno())
        elif is_watching and self._watching_tasks == 1:
            loop.add_reader(self._socket.fileno(), self._poll)

    def _connect(self, info: pb.InfoResponse) -> tuple[memoryview, float]:
        greeting, descriptors = greet(self._socket, info.socket_path, info)
        self._socket.setblocking(False)
        if not descriptors:
            raise ConnectionRefusedError("it offers no region")
        try:
            return memoryview(mmap.mmap(descriptors[0], greeting.region_bytes)), greeting.busy_poll
        finally:
            os.close(descriptors[0])

    def _allocate(self, size: int, deadline: float) -> int | None:
        if not (self._sending.acquire(False) or self._wait_to_send(deadline)):
            return None
        offset = None
        abandoned_bytes = 0
        for _ in range(len(self.released)):
            id, start, length = block = self.released.popleft()
            if id in self._calls:  # The server may write to the block until it has responded.
                abandoned_bytes += length
                self.released.append(block)
            elif length == size and offset is None:  # Calls of one size tend to follow each other.
                offset = start
            else:
                self._arena.free(start)
        if offset is None and abandoned_bytes <= _MAX_ABANDONED_BYTES:
            offset = self._arena.allocate(size)
        self._sending.release()
        return offset

    def _wait_to_send(self, deadline: float) -> bool:
        return self._sending.acquire(timeout=min(1, base.seconds_left(deadline) or 1))

    def send(self, message: bytes, deadline: float) -> bool:
        """Return whether it was sent. It waits only to finish a message that it has begun."""
        if not (self._sending.acquire(False) or self._wait_to_send(deadline)):
            return False
        data = whole = framing.framed(message)
        while data:
            try:
                data = data[self._socket.send(data, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                if len(data) == len(whole):
                    break
                if time.monotonic() >= deadline:
                    self.fail(errors.unavailable(self._address, "it stopped reading"))
                    raise errors.expired() from None
                self._poll()
                time.sleep(0.001)
            except ConnectionError as error:  # The responses to other calls can still be read.
                self.failure = self.failure or errors.unavailable(self._address, error)
                break
        self._sending.release()
        return not data

    def _poll(self) -> None:
        try:
            if self._reading.acquire(False):
                self._read()
                self._reading.release()
                self._followers.wake()
        except BaseException:  # An event loop calls this outside of any call.
            self.fail(errors.unavailable(self._address, "the client was interrupted"))
            raise

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
            if not data:
                raise ConnectionResetError("its socket closed")
            for message in self._deframer.feed(data):
                id, response = self._parse(message)
                if call := self._calls.get(id):
                    call.finish(response)
                    self._calls.pop(id, None)
                elif response.spec.failure:  # The server is about to close the socket.
                    self.failure = errors.from_failure(response.spec.failure)
        except BlockingIOError:
            os.sched_yield()  # The server may need this core.
            return
        except (ConnectionError, DecodeError) as error:
            self.fail(errors.unavailable(self._address, error))
        if self._followers:
            self._followers.wake()
