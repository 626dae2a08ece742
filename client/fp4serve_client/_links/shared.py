"""Calls on the same-host path.

There is no thread here, since waking one would cost as much as the call. Whichever caller is
waiting reads the socket, for itself and for the others.
"""

import asyncio
import contextlib
import copy
import itertools
import threading
import time
from collections.abc import Callable

import grpc
from torch import Tensor

from fp4serve_client._links.deadlines import cancellation, seconds_left
from fp4serve_client._links.doorway import WHOLE_BYTES, Doorway
from fp4serve_client._messages import errors, replies
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.replies import Answer, Heard, Meanwhile, Reply
from fp4serve_client._messages.requests import Form, Request
from fp4serve_proto.wire import framing
from fp4serve_proto.wire.memory import padded

_TOO_LITTLE_ROOM = grpc.StatusCode.OUT_OF_RANGE.value[0]
_CANCEL_SECONDS = 0.1


class _Call:
    """The link holds it until it is answered, since until then the server may write to it."""

    outcome: Heard | Error | None = None
    wake: Callable[[], object] | None = None
    expected: Reply | None = None
    tensors: list[Tensor]  # over `memory`, as that reply would have them

    def __init__(self, id: int, memory: memoryview, room: int) -> None:
        self.id, self.memory, self.room = id, memory, room

    def let_go(self) -> None:
        """Of its block, which an exception's traceback would otherwise keep."""
        self.memory, self.tensors = memoryview(b""), []


class SharedLink:
    """A call returns None if it was not sent: the region or the socket is full, or broken."""

    def __init__(self, doorway: Doorway, address: str) -> None:
        self._doorway, self._region, self._address = doorway, doorway.region, address
        self._ids = itertools.count(1)
        self._unanswered: dict[int, _Call] = {}
        self._reading, self._turn = threading.Lock(), threading.Condition()
        self._followers = self._tasks = 0
        self.failure: Error | None = None

    def call(
        self, request: Request, room: int, deadline: float, meanwhile: Meanwhile
    ) -> Answer | None:
        while call := self._send(request, room, deadline):
            try:
                if meanwhile:
                    meanwhile()
                self._wait(call, deadline)
            except BaseException as error:
                raise self._abandon(call, error) from None
            if not isinstance(answer := self._collect(call, request.form), int):
                return answer
            room = answer
        return None

    async def call_async(self, request: Request, room: int, deadline: float) -> Answer | None:
        if len(request.form.message) > WHOLE_BYTES:  # sending it could block the loop
            return None
        while call := self._send(request, room, deadline):
            try:
                await self._wait_async(call, deadline)
            except BaseException as error:
                raise self._abandon(call, error) from None
            if not isinstance(answer := self._collect(call, request.form), int):
                return answer
            room = answer
        return None

    def close(self) -> None:
        self.failure = self.failure or errors.closed()
        self._doorway.shut()
        self._wake_followers()

    def _send(self, request: Request, room: int, deadline: float) -> _Call | None:
        form, region, payload = request.form, self._region, padded(room)  # it follows the results
        if not (block := region.lend(size := payload + form.payload_bytes)):
            self._read_what_has_come()  # the answers to abandoned calls
            block = region.lend(size)
        if self.failure or not block:
            return None
        start, call = block[0], _Call(next(self._ids), block[1], room)
        region.write(start + payload, request)
        head = framing.pack_request_header(
            call.id, seconds_left(deadline) or 0, start + payload, start, room
        )
        self._unanswered[call.id] = call
        try:
            sent = self._doorway.send(head + form.message, deadline, self._read_what_has_come)
        except OSError as error:
            if isinstance(error, TimeoutError):
                self._unanswered.pop(call.id, None)
                raise errors.expired() from None
            sent, self.failure = False, self.failure or errors.unavailable(self._address, error)
        if not sent:
            self._unanswered.pop(call.id, None)
            return None
        if (last := form.last_reply) and last.results_bytes <= room:  # while the server works
            call.expected, call.tensors = last, last.tensors(call.memory)
        return call

    def _wait(self, call: _Call, deadline: float) -> None:
        while call.outcome is None:
            if self._reading.acquire(False):
                try:
                    while call.outcome is None:
                        if not self.failure:
                            self._doorway.wait(deadline)
                        self._read()
                finally:
                    self._reading.release()
                    self._wake_followers()
                return
            with self._turn:
                self._followers += 1
                try:
                    waits = call.outcome is None and self._reading.locked()
                    if waits and not self._turn.wait(seconds_left(deadline)):
                        raise TimeoutError
                finally:
                    self._followers -= 1

    async def _wait_async(self, call: _Call, deadline: float) -> None:
        loop, answered = asyncio.get_running_loop(), asyncio.Event()
        call.wake = answered.set
        if self.failure:
            self._read()
        if call.outcome is not None:
            return
        if not self._tasks:
            loop.add_reader(self._doorway.fileno, self._read_what_has_come)
        self._tasks += 1
        try:
            async with asyncio.timeout(seconds_left(deadline)):
                await answered.wait()
        finally:
            self._tasks -= 1
            if not self._tasks:
                loop.remove_reader(self._doorway.fileno)

    def _read_what_has_come(self) -> None:
        if self._reading.acquire(False):
            try:
                self._read()
            finally:
                self._reading.release()
                self._wake_followers()

    def _read(self) -> None:
        try:
            for data in self._doorway.receive():
                id, heard = replies.read(data)
                if not self._settle(id, heard) and (failure := heard[0].failure):
                    self.failure = errors.from_failure(failure)  # of the whole connection
        except OSError as error:
            self.failure = self.failure or errors.unavailable(self._address, error)
            for id in list(self._unanswered):
                self._settle(id, copy.copy(self.failure))
        self._wake_followers()

    def _settle(self, id: int, outcome: Heard | Error) -> bool:
        if call := self._unanswered.pop(id, None):
            call.outcome = outcome
            if call.wake:
                call.wake()
        return call is not None

    def _wake_followers(self) -> None:
        if self._followers:
            with self._turn:
                self._turn.notify_all()

    def _collect(self, call: _Call, form: Form) -> Answer | int:
        """The answer, or the room that the call needs."""
        if not isinstance(heard := call.outcome, tuple):
            raise heard or errors.closed()
        if failure := (reply := heard[0]).failure:
            call.let_go()
            if failure.code == _TOO_LITTLE_ROOM and reply.results_bytes > call.room:
                return reply.results_bytes
            raise errors.from_failure(failure)
        form.last_reply = reply
        tensors = call.tensors if reply is call.expected else reply.tensors(call.memory)
        if self._region.is_crowded:
            tensors = [tensor.clone() for tensor in tensors]
        return "shared", heard, tensors

    def _abandon(self, call: _Call, error: BaseException) -> BaseException:
        """Returns what to raise."""
        call.wake = call.let_go
        if call.outcome is not None:
            call.let_go()
        with contextlib.suppress(OSError):  # unless this goes, the call runs or expires unheeded
            deadline = time.monotonic() + _CANCEL_SECONDS
            self._doorway.send(cancellation(call.id), deadline, self._read_what_has_come)
        return errors.expired() if isinstance(error, TimeoutError) else error
