"""What the stream and the same-host socket share: many calls at once, told apart by id."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from time import perf_counter

from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import framing
from fp4serve_proto.wire.framing import Bytes
from fp4serve_server.calls.call import Call
from fp4serve_server.errors import RequestError
from fp4serve_server.frontend.handler import Compute
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.observability.call_log import Caller, log_call, logs_successes
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import OK, FailedError, Status, status_of, why_cancelled

_LONGEST_TIMEOUT = 1e8


class Session(ABC):
    def __init__(self, caller: Caller, compute: Compute, metrics: Metrics) -> None:
        self.caller, self._compute, self._metrics = caller, compute, metrics
        self._calls: dict[int, Call] = {}  # until the last of each answer has been sent
        self._draining: Status | None = None
        self._logs_successes = logs_successes()

    def drain(self, status: Status) -> None:
        """Refuses new calls with it, and ends once the others have been answered."""
        self._draining = status

    def _receive(self, data: bytes, chunk: Bytes = b"") -> None:
        """Raises RequestError for a fault that cannot be put down to one call."""
        arrived, compute, size = perf_counter(), self._compute, len(data) + len(chunk)
        head, rest = framing.unpack_request_header(data)
        if form := compute.forms.get(rest):
            operation = form.operation
        else:
            message = parse(pb.ComputeRequest, data)
            chunk = message.chunk if message.HasField("chunk") else chunk
            operation = message.WhichOneof("action") or ""
            if operation in ("", "cancel"):
                self._follow_up(message, size, chunk, arrived)
                return
            head = tuple(getattr(message, name) for name in framing.REQUEST_HEADER_FIELDS)

        id, timeout, *places = head
        if id in self._calls:
            raise RequestError(f"id is {id}, which names a call that has not been answered")
        call = self._calls[id] = Call(operation, id, arrived, self._on_end)
        call.received = size
        try:
            if self._draining:
                raise FailedError(self._draining)
            if 0 < timeout < _LONGEST_TIMEOUT:
                call.deadline = arrived + timeout
            elif not timeout >= 0:
                raise RequestError(f"timeout is {timeout}: it must be 0, for none, or more")
            call.form = form or compute.form_of(message, operation)
            compute.admission.admit(call, call.form.nbytes + len(data), self)
            self._begin(call, places, chunk)
        except Exception as error:
            compute.cancel(call, status_of(error))

    def _follow_up(self, message: pb.ComputeRequest, size: int, chunk: Bytes, now: float) -> None:
        if not (call := self._calls.get(message.id)) or call.ended:  # it has crossed the answer
            return
        call.received += size
        try:
            if message.HasField("cancel"):
                self._compute.cancel(call, why_cancelled(now - call.began, call.deadline - now))
            else:
                self._continue(call, chunk, now)
        except RequestError as error:
            self._compute.cancel(call, status_of(error))

    def _cancel_all(self, status: Status) -> None:
        for call in list(self._calls.values()):
            self._compute.cancel(call, status)

    def _close_call(self, call: Call, sent: int, encode_seconds: float) -> None:
        del self._calls[call.id]
        self._compute.release(call)
        if not call.failure:
            self._metrics.time_stages(call.operation, (*call.stages(), encode_seconds))
        status = call.failure.code if call.failure else StatusCode.OK
        if status is not StatusCode.OUT_OF_RANGE:  # a question about room: the call comes again
            seconds = perf_counter() - call.began
            self._metrics.count_call(call.operation, status, seconds, call.received, sent)
            if call.failure or self._logs_successes:
                caller = self.caller._replace(request_id=f"{self.caller.request_id}/{call.id}")
                log_call(caller, call.operation, call.failure or OK, seconds)

    @abstractmethod
    def _begin(self, call: Call, places: Sequence[int], chunk: Bytes) -> None:
        """Starts the call, now or once its payload is whole. `places` are those in a region."""

    @abstractmethod
    def _continue(self, call: Call, chunk: Bytes, arrived: float) -> None:
        """For a message that neither starts a call nor cancels one."""

    @abstractmethod
    def _on_end(self, call: Call) -> None:
        """Answers the call, and closes it."""
