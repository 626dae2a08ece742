"""What the stream and the same-host socket share: many calls at once, told apart by id."""

import time
from abc import ABC, abstractmethod

from google.protobuf.message import DecodeError
from grpc import StatusCode

from fp4serve_proto.framing import Bytes
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.calls import Call
from fp4serve_server.compute import Compute, Request
from fp4serve_server.errors import RequestError, malformed
from fp4serve_server.metrics import Metrics
from fp4serve_server.statuses import STOPPING, Status, status_of, why_cancelled

_LONGEST_TIMEOUT = 1e8


class Session(ABC):
    def __init__(self, compute: Compute, metrics: Metrics) -> None:
        self._compute, self._metrics = compute, metrics
        self._calls: dict[int, Call] = {}  # until the last of each answer has been sent
        self._draining = False

    def drain(self) -> None:
        """Refuses new calls, and ends once the others have been answered."""
        self._draining = True

    def _receive(self, data: bytes) -> None:
        """Raises RequestError for a fault that cannot be put down to one call."""
        arrived = time.perf_counter()
        try:
            message, chunk = self._parse(data)
        except DecodeError:
            raise malformed(pb.ComputeRequest, data) from None
        action, call = message.WhichOneof("action"), self._calls.get(message.id)
        starts = action is not None and action != "cancel"
        if starts and call:
            raise RequestError(f"id is {call.id}, which names a call that has not been answered")
        if starts:
            call = self._calls[message.id] = Call(str(action), self._on_end, message.id)
            call.began = arrived
        elif not call or call.ended:  # its answer and this message have crossed
            return
        call.received += len(data)
        try:
            if starts:
                self._admit(call, message.timeout)
                self._begin(call, message, getattr(message, call.operation), chunk)
            elif action is None:
                self._continue(call, chunk, arrived)
            else:
                left = call.deadline - arrived
                self._compute.cancel(call, why_cancelled(arrived - call.began, left))
        except Exception as error:
            self._compute.cancel(call, status_of(error))

    def _admit(self, call: Call, timeout: float) -> None:
        if self._draining:
            raise RequestError(STOPPING.message, STOPPING.code)
        if not timeout >= 0:
            raise RequestError(f"timeout is {timeout}: it must be 0, for none, or more")
        if 0 < timeout < _LONGEST_TIMEOUT:
            call.deadline = call.began + timeout

    def _cancel_all(self, status: Status) -> None:
        for call in list(self._calls.values()):
            self._compute.cancel(call, status)

    def _close_call(self, call: Call, sent: int, encode_seconds: float) -> None:
        """Before the last of its answer is sent, so that a scrape after that counts the call."""
        self._compute.time_stages(call, encode_seconds)
        status = call.failure.code if call.failure else StatusCode.OK
        if status is not StatusCode.OUT_OF_RANGE:  # a question about room: the call comes again
            seconds, metrics = time.perf_counter() - call.began, self._metrics
            metrics.later(metrics.count_call, call.operation, status, seconds, call.received, sent)
        del self._calls[call.id]

    @abstractmethod
    def _parse(self, data: bytes) -> tuple[pb.ComputeRequest, Bytes]:
        """The message and its chunk."""

    @abstractmethod
    def _begin(self, call: Call, start: pb.ComputeRequest, request: Request, chunk: Bytes) -> None:
        """Starts the call, now or once its payload is whole."""

    @abstractmethod
    def _continue(self, call: Call, chunk: Bytes, arrived: float) -> None:
        """For a message that neither starts a call nor cancels one."""

    @abstractmethod
    def _on_end(self, call: Call) -> None:
        """Answers the call, closes it and releases it."""
