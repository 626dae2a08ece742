"""Pending calls, and how the logic above the transports waits for them.

A transport's `submit` returns a `PendingCall`. The logic of a call is a generator of `Steps`. It
yields a pending call and a monotonic time, and resumes once the call has ended or the time has
come. `run` drives it for `Client`, and _aio.py for `AsyncClient`.

Ctrl-C can interrupt a calling thread anywhere, so such threads use only primitives written in C,
and an interrupted client discards its transports.
"""

import _thread
import asyncio
import copy
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from grpc import StatusCode

from fp4serve_client._messages import Error, Request, Response, responses
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import framing

T = TypeVar("T")
Call = TypeVar("Call", bound="PendingCall[Response]")
Steps = Generator[tuple["PendingCall[Any]", float], None, T]

LONGEST_TIMEOUT = 1e8  # Far longer ones overflow in gRPC, and expire at once.
_SHORTEST_TIMEOUT = 1e-9  # On the wire, 0 means no timeout.


def seconds_left(deadline: float) -> float | None:
    return None if deadline == math.inf else max(_SHORTEST_TIMEOUT, deadline - time.monotonic())


def run(steps: Steps[T]) -> T:
    try:
        while True:
            pending, until = next(steps)
            pending.wait(until)
    except StopIteration as stop:
        result: T = stop.value
        return result


class Waiters(set[Callable[[], object]]):
    """Holds a callback for each thread or task that is waiting."""

    def wake(self) -> None:
        for wake in list(self):
            try:
                wake()
            except RuntimeError:  # It is awake, or its event loop has closed.
                continue

    def block(self, is_ready: Callable[[], bool], until: float) -> None:
        # A lock is the alarm, since SimpleQueue.get can outlast a short timeout on CPython 3.11.
        alarm = threading.Lock()
        alarm.acquire()
        self.add(alarm.release)
        if not is_ready():
            alarm.acquire(timeout=seconds_left(until) or -1)
        self.discard(alarm.release)


class PendingCall(Generic[T]):
    transport: str
    outcome: T | Error | None = None
    is_disconnected = False  # The call failed because its socket or stream ended.

    def __init__(self) -> None:
        self.waiters = Waiters()

    def finish(self, outcome: T | Error) -> None:
        if self.outcome is None:
            self.outcome = outcome
        if self.waiters:
            self.waiters.wake()

    def wait(self, until: float) -> None:
        if self.outcome is None:
            self.waiters.block(lambda: self.outcome is not None, until)

    def watch(self, loop: asyncio.AbstractEventLoop, is_watching: bool) -> None:
        """Start or stop whatever an event loop has to do for this call to end."""

    def result(self) -> T:
        if isinstance(self.outcome, Error):
            raise copy.copy(self.outcome)  # Its traceback would form a cycle with this object.
        assert self.outcome is not None
        return self.outcome

    def collect(self, request: Request, response: Response) -> None:
        """Move the results into place. The caller does this, so no failed attempt writes `out`."""
        for index, result in enumerate(response.tensors):
            if result is request.out:
                continue
            if request.out is not None or request.device_of(index) != result.device:
                destination = request.destination(index, result.dtype, result.shape)
                response.tensors[index] = destination.copy_(result)

    def release(self, deadline: float) -> None:
        """Free what the call holds, and cancel it if it has not ended."""


class Job(PendingCall[T]):
    """Runs blocking work on a thread of its own. Any number of callers may wait for it."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()
        _thread.start_new_thread(self._run, (work,))  # Ctrl-C could wedge `Thread.start`.

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self.finish(work())
        except Error as error:
            self.finish(copy.copy(error))
        except Exception as error:
            self.finish(Error(StatusCode.INTERNAL, f"the client failed: {error!r}"))


def single_flight(previous: Job[T] | None, work: Callable[[], T]) -> Job[T]:
    return previous if previous and previous.outcome is None else Job(work)


def gather(calls: list[Steps[None]]) -> Steps[None]:
    """Run calls side by side on one thread. All are sent before any response is waited for."""

    def urgency(call: Steps[None]) -> tuple[bool, bool, float]:
        pending, until = waits[call]
        # A call that waits for a job is still connecting, and has not sent its request.
        return pending.outcome is None, not isinstance(pending, Job), until

    try:
        waits = {call: wait for call in calls if (wait := next(call, None))}
        while waits:
            call = min(waits, key=urgency)
            yield waits.pop(call)
            if wait := next(call, None):
                waits[call] = wait
    finally:
        for call in calls:
            call.close()


class MultiplexedTransport(Generic[Call]):
    """A connection that carries many calls at once, and tells them apart by their ids."""

    failure: Error | None = None

    def __init__(self, address: str) -> None:
        self._address = address
        self._ids = itertools.count(1)
        self._calls: dict[int, Call] = {}  # These have no response yet.

    def fail(self, error: Error) -> None:
        """End the connection and its calls. It takes no lock, so a signal handler may call it."""
        self.failure = self.failure or error
        for id, call in self._calls.copy().items():
            call.is_disconnected = True
            call.finish(self.failure)
            self._calls.pop(id, None)

    def _parse(self, message: bytes) -> tuple[int, Response]:
        header = framing.unpack_response_header(message)
        if not header:
            return responses.parse(message)
        id, stage_seconds, batch_requests, signature = header
        return id, Response(responses.spec_of(signature), stage_seconds, batch_requests, [])


def cancellation(id: int, deadline: float) -> bytes:
    cancel = pb.ComputeRequest.Cancel(expired=time.monotonic() >= deadline)
    return pb.ComputeRequest(id=id, cancel=cancel).SerializeToString()
