"""What the stream and the unix sockets share: many calls at once, told apart by id."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from time import perf_counter

from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import framing
from fp4serve_proto.wire.framing import Bytes, RequestHeader
from fp4serve_server.frontend.auth import Authenticator, Permission
from fp4serve_server.frontend.decode import DecodedRequest
from fp4serve_server.frontend.handler import Call, RequestHandler
from fp4serve_server.frontend.parsing import parse_in_place
from fp4serve_server.observability.call_log import Caller, log_call, logs_successes
from fp4serve_server.status import (
    EXPIRED,
    OK,
    REVOKED,
    RequestError,
    Status,
    cancellation_status,
    status_of,
)

_MAX_TIMEOUT_SECONDS = 1e8  # A longer one counts as none.


# A message is its header, its action, its chunk, and if it starts a call, the request or its fault.
_Message = tuple[RequestHeader, str, Bytes, DecodedRequest | Status | None]


class Session:
    def __init__(self, caller: Caller, handler: RequestHandler) -> None:
        self.caller = caller
        self._handler = handler
        self._calls: dict[int, Call] = {}  # A call stays until all of its response has been sent.
        self._draining: Status | None = None
        self._logs_successes = logs_successes()

    def drain(self, status: Status) -> None:
        """Refuse new calls with `status`, and close once the open ones have been answered."""
        self._draining = status

    def _cancel_all(self, status: Status) -> None:
        for call in list(self._calls.values()):
            self._handler.cancel(call, status)

    def _seconds_of(self, call: Call) -> float:
        return perf_counter() - call.began

    def _close_call(
        self, call: Call, failure: Status | None, sent_bytes: int, encode_seconds: float
    ) -> None:
        del self._calls[call.id]
        self._handler.release(call)
        metrics = self._handler.metrics
        status = failure or OK
        if not failure:
            metrics.observe_stages(call.operation, (*call.stage_seconds(), encode_seconds))
        if status.code is StatusCode.OUT_OF_RANGE:  # The call will come again, with more room.
            return
        seconds = self._seconds_of(call)
        metrics.count_call(call.operation, status.code, seconds, call.received_bytes, sent_bytes)
        if failure or self._logs_successes:
            caller = self.caller._replace(request_id=f"{self.caller.request_id}/{call.id}")
            log_call(caller, call.operation, status, seconds)


class MessageSession(Session, ABC):
    """Its `_receive` methods raise RequestError for a fault that is not one call's alone."""

    _is_decoding = False  # A call may be about to open.

    def _receive_short(self, data: bytes, chunk: Bytes = b"") -> None:
        arrived = perf_counter()
        header, signature = framing.unpack_request_header(data)
        decoded = self._handler.signatures.get(signature)
        if header and decoded:
            message: _Message = header, decoded.spec.operation, chunk, decoded
        else:
            message = _parse(data, chunk, self._handler.decode_cached)
        self._dispatch(message, len(data), len(chunk), arrived, self._draining)

    async def _receive_long(self, data: bytes, chunk: Bytes = b"") -> None:
        """Decode a message on a thread. The next one must wait, since it may continue this call."""
        arrived = perf_counter()
        refusal = self._draining
        self._is_decoding = True
        try:
            work = partial(_parse, data, chunk, self._handler.decode_signature)
            message = await self._handler.on_thread(work)
        finally:
            self._is_decoding = False
        self._dispatch(message, len(data), len(chunk), arrived, refusal)

    def _dispatch(
        self, message: _Message, size: int, chunk_size: int, arrived: float, refusal: Status | None
    ) -> None:
        header, action, chunk, decoded = message
        id, timeout, _, _, _ = header
        if decoded is None:
            self._follow_up(id, action, chunk, size + chunk_size, arrived)
            return
        if id in self._calls:
            raise RequestError(f"id is {id}, which names a call that has not been answered")
        call = Call(action, id, arrived, self, self._on_end)
        call.received_bytes = size + chunk_size
        self._calls[id] = call
        try:
            if refusal:
                raise RequestError(refusal)
            if 0 < timeout < _MAX_TIMEOUT_SECONDS:
                call.deadline = arrived + timeout
            elif not timeout >= 0:
                raise RequestError(f"timeout is {timeout}: it must be 0, for none, or more")
            if isinstance(decoded, Status):
                raise RequestError(decoded)
            call.decoded = decoded
            self._handler.admit(call, decoded.host_bytes + size)
            self._begin(call, header, chunk)
        except Exception as error:
            self._handler.cancel(call, status_of(error))

    def _follow_up(self, id: int, action: str, chunk: Bytes, size: int, arrived: float) -> None:
        call = self._calls.get(id)
        if not call or call.outcome:  # The message has crossed the call's response.
            return
        call.received_bytes += size
        try:
            if action == "expire":
                self._handler.cancel(call, EXPIRED)
            elif action == "cancel":
                status = cancellation_status(arrived - call.began, call.deadline - arrived)
                self._handler.cancel(call, status)
            else:
                self._continue(call, chunk, arrived)
        except RequestError as error:
            self._handler.cancel(call, status_of(error))

    @abstractmethod
    def _begin(self, call: Call, header: RequestHeader, chunk: Bytes) -> None:
        """Start an admitted call, now or once its payload is whole."""

    @abstractmethod
    def _continue(self, call: Call, chunk: Bytes, arrived: float) -> None:
        """Take a message that neither starts a call nor cancels one."""

    @abstractmethod
    def _on_end(self, call: Call) -> None:
        """Send a call's response, and close it."""


class OpenSessions(set[Session]):
    """Holds the sessions of every frontend, so that a stop or a revocation reaches them all."""

    def __init__(self, auth: Authenticator) -> None:
        self.auth = auth
        self.refusal: Status | None = None  # Once it is set, every new call gets it.

    def drain(self, status: Status) -> None:
        self.refusal = status
        for session in self:
            session.drain(status)

    def drain_revoked(self) -> None:
        for session in self:
            if not self.auth.allows(session.caller.token_digest, Permission.COMPUTE):
                session.drain(REVOKED)


def _parse(
    data: bytes, chunk: Bytes, decode: Callable[[pb.ComputeRequest, str], DecodedRequest]
) -> _Message:
    request, read_bytes = parse_in_place(pb.ComputeRequest, data)
    header = attrgetter(*framing.REQUEST_HEADER_FIELDS)(request)
    if request.HasField("chunk"):
        chunk = read_bytes(request.chunk)
    action = request.WhichOneof("action") or ""
    if action in ("", "cancel"):
        return header, "expire" if request.cancel.expired else action, chunk, None
    for name in (*framing.REQUEST_HEADER_FIELDS, "chunk"):
        request.ClearField(name)
    try:
        return header, action, chunk, decode(request, action)
    except Exception as error:
        return header, action, chunk, status_of(error)
