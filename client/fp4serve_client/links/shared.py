"""Calls on the same-host path.

There is no thread here, since waking one would cost as much as the call. Whichever caller is
waiting reads the socket, for itself and for the others.
"""

import asyncio
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable

import grpc

from fp4serve_client import errors
from fp4serve_client.errors import Error
from fp4serve_client.links.base import Answer, cancellation, reply_of, seconds_left
from fp4serve_client.links.doorway import Doorway
from fp4serve_client.requests import Request
from fp4serve_proto.v1 import fp4serve_pb2 as pb

_TOO_LITTLE_ROOM = grpc.StatusCode.OUT_OF_RANGE.value[0]
_CANCEL_SECONDS = 0.1


class _Call:
    outcome: pb.ComputeResponse | Error | None = None
    wake: Callable[[], object] | None = None

    def __init__(self, id: int, payload: int, results: int, room: int) -> None:
        self.id, self.payload, self.results, self.room = id, payload, results, room


class SharedLink:
    """A call returns None if it was not sent: the region has no room, or the server has gone."""

    def __init__(self, doorway: Doorway, address: str) -> None:
        self._doorway, self._region, self._address = doorway, doorway.region, address
        self._ids = itertools.count(1)
        self._unanswered: dict[int, _Call] = {}
        self._abandoned: list[_Call] = []  # the server may still write to their memory
        self._reading, self._turn = threading.Lock(), threading.Condition()
        self._followers = self._tasks = 0
        self.failure: Error | None = None

    def call(self, request: Request, room: int, deadline: float) -> Answer | None:
        while call := self._send(request, room, deadline):
            try:
                self._wait(call, deadline)
            except BaseException as error:
                raise self._abandon(call, error) from None
            if not isinstance(answer := self._collect(call), int):
                return answer
            room = answer
        return None

    async def call_async(self, request: Request, room: int, deadline: float) -> Answer | None:
        while call := self._send(request, room, deadline):
            try:
                await self._wait_async(call, deadline)
            except BaseException as error:
                raise self._abandon(call, error) from None
            if not isinstance(answer := self._collect(call), int):
                return answer
            room = answer
        return None

    def close(self) -> None:
        self.failure = self.failure or errors.closed()
        self._doorway.shut()
        with self._reading:
            self._doorway.close()
        self._wake_followers()

    def _send(self, request: Request, room: int, deadline: float) -> _Call | None:
        if self._abandoned:
            self._read_what_has_come()
            self._reclaim()
        if self.failure or not (offsets := self._region.take(request.payload_bytes, room)):
            return None
        call, message = _Call(next(self._ids), *offsets, room), request.message
        try:
            self._region.write(call.payload, request.parts)
        except BaseException:
            self._region.give_back(*offsets)
            raise
        message.id, message.timeout = call.id, seconds_left(deadline) or 0
        message.payload_offset, message.results_offset, message.results_room = *offsets, room
        data = message.SerializeToString()
        self._unanswered[call.id] = call
        try:
            self._doorway.send(data, deadline, self._read_what_has_come)
        except OSError as error:
            self._unanswered.pop(call.id, None)
            self._region.give_back(*offsets)
            if isinstance(error, TimeoutError):
                raise errors.expired() from None
            self.failure = self.failure or errors.unavailable(self._address, error)
            return None
        finally:  # while the server works, and in case the stream has to take it
            message.payload_offset = message.results_offset = message.results_room = 0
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
        if not self._tasks:  # a copy, which `close` cannot pull from under the loop
            self._watched = os.dup(self._doorway.fileno())
            loop.add_reader(self._watched, self._read_what_has_come)
        self._tasks += 1
        try:
            async with asyncio.timeout(seconds_left(deadline)):
                await answered.wait()
        finally:
            self._tasks -= 1
            if not self._tasks:
                loop.remove_reader(self._watched)
                os.close(self._watched)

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
                response = pb.ComputeResponse.FromString(data)
                if not self._settle(response.id, response):  # it is about the whole connection
                    self.failure = errors.from_failure(response.failure)
        except OSError as error:
            self.failure = self.failure or errors.unavailable(self._address, error)
            for id in list(self._unanswered):
                self._settle(id, Error(self.failure.code, self.failure.message))
        self._wake_followers()

    def _settle(self, id: int, outcome: pb.ComputeResponse | Error) -> bool:
        if call := self._unanswered.pop(id, None):
            call.outcome = outcome
            if call.wake:
                call.wake()
        return call is not None

    def _wake_followers(self) -> None:
        if self._followers:
            with self._turn:
                self._turn.notify_all()

    def _collect(self, call: _Call) -> Answer | int:
        """The answer, or the room that the call needs."""
        outcome = call.outcome
        if isinstance(outcome, pb.ComputeResponse) and not outcome.HasField("failure"):
            size = outcome.results_bytes
            memory = self._region.collect(call.payload, call.results, call.room, size)
            return "shared", reply_of(outcome), [memory]
        self._region.give_back(call.payload, call.results)
        if not isinstance(outcome, pb.ComputeResponse):
            raise outcome or errors.closed()
        if outcome.failure.code == _TOO_LITTLE_ROOM and outcome.results_bytes > call.room:
            return outcome.results_bytes
        raise errors.from_failure(outcome.failure)

    def _abandon(self, call: _Call, error: BaseException) -> BaseException:
        """Returns what to raise."""
        self._abandoned.append(call)
        with contextlib.suppress(OSError):
            deadline = time.monotonic() + _CANCEL_SECONDS
            self._doorway.send(cancellation(call.id), deadline, self._read_what_has_come)
        return errors.expired() if isinstance(error, TimeoutError) else error

    def _reclaim(self) -> None:
        with self._turn:
            for call in [each for each in self._abandoned if each.outcome is not None]:
                self._abandoned.remove(call)
                self._region.give_back(call.payload, call.results)
