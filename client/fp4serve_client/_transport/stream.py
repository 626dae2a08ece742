"""The streaming transport: one long-lived Compute RPC that all threads or tasks share."""

import ctypes
import threading
from collections.abc import Iterator, Sequence

import grpc
from torch import Tensor

from fp4serve_client._messages import Error, Request, Response, errors
from fp4serve_client._messages.responses import ResultSpec
from fp4serve_client._transport import base
from fp4serve_client._transport.channel import Channel, grpc_users
from fp4serve_proto.wire import CHUNK_BYTES, framing
from fp4serve_proto.wire.memory import borrowed_bytes, host_bytes, new_result

_METHOD = "/fp4serve.v1.Fp4Service/Compute"

# Asking gRPC for the next response takes the GIL just when the caller needs it, and would cost a
# small call 4%. So an idle stream asks once its next request has left, or after this long.
_RECEIVER_PAUSE_SECONDS = 0.001


class _Results:
    """The host tensors that a response's chunks fill."""

    def __init__(self, specs: Sequence[ResultSpec], tensors: Sequence[Tensor] = ()) -> None:
        self.specs = specs
        self.tensors = tensors or [new_result(shape, dtype, "cpu") for dtype, shape, _ in specs]
        self.buffers = list(map(borrowed_bytes, self.tensors))


class StreamCall(base.PendingCall[Response]):
    transport = "stream"
    _preallocated: _Results | None = None
    _first: tuple[Response, _Results] | None = None  # Only the first message describes the results.
    _received_bytes = 0
    _is_released = False

    def __init__(self, owner: "StreamTransport", id: int, request: Request) -> None:
        super().__init__()
        self._owner = owner
        self._id = id
        self._request = request
        self._filling = threading.Lock()
        if request.out_is_scratch and request.out is not None:
            self._preallocated = _Results(request.expected, [request.out])

    def preallocate(self) -> None:
        """Make small results ready, with their pages in the cache, while the server works."""
        if not self._preallocated and self._request.results_room <= CHUNK_BYTES:
            results = _Results(self._request.expected)
            for tensor in results.tensors:
                ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)
            self._preallocated = results

    def receive(self, response: Response, chunk: framing.Bytes) -> Response | None:
        """Store a chunk, and return the response once it is complete."""
        if not self._first:
            results = self._preallocated
            if not (results and results.specs == response.spec.results):
                results = _Results(response.spec.results)
            response.tensors += results.tensors
            self._first = response, results
        response, results = self._first
        start = self._received_bytes
        self._received_bytes = end = start + len(chunk)
        with self._filling:
            if self._is_released:  # `out` may now be another call's.
                return None
            for (_, _, offset), buffer in zip(results.specs, results.buffers, strict=True):
                low = max(start, offset)
                high = min(end, offset + len(buffer))
                if low < high:
                    buffer[low - offset : high - offset] = chunk[low - start : high - start]
        return response if end >= response.spec.results_bytes else None

    def release(self, deadline: float) -> None:
        with self._filling:
            self._is_released = True
        if self.outcome is None:
            self._owner.cancel(self._id, deadline)


class StreamTransport(base.MultiplexedTransport[StreamCall]):
    """gRPC has one thread that sends and one that receives. A third keeps the latter going."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel.address)
        # Unsent requests are kept by id, so that cancelling one frees its payload.
        self._small: dict[int, bytes] = {}
        self._large: dict[int, Iterator[bytes]] = {}
        self._sender_alarm = threading.Lock()
        self._receiver_alarm = threading.Lock()
        base.Job(lambda: self._serve(channel))

    def submit(self, request: Request, deadline: float) -> StreamCall:
        pieces: list[framing.Bytes] = []
        is_small = request.spec.payload_bytes <= CHUNK_BYTES  # It is copied before this returns.
        end = 0
        for (offset, size), part in zip(request.spec.spans, request.parts, strict=True):
            pieces += (bytes(offset - end), borrowed_bytes(part) if is_small else host_bytes(part))
            end = offset + size
        id = next(self._ids)
        first = framing.pack_request_header(id, base.seconds_left(deadline) or 0) + request.message
        call = self._calls[id] = StreamCall(self, id, request)
        if is_small:
            self._small[id] = framing.with_chunk(first, pieces)
        else:
            self._large[id] = framing.chunked(first, id, pieces)
        _ring(self._sender_alarm)
        if self.failure:  # The call may have been added after `fail` ended the others.
            self.fail(self.failure)
        return call

    def cancel(self, id: int, deadline: float) -> None:
        self._calls.pop(id, None)
        if not (self._small.pop(id, None) or self._large.pop(id, None)):
            self._small[id] = base.cancellation(id, deadline)
            _ring(self._sender_alarm)

    def fail(self, error: Error) -> None:
        super().fail(error)
        self._small.clear()
        self._large.clear()
        _ring(self._sender_alarm)
        _ring(self._receiver_alarm)

    def _end_if_idle(self) -> bool:
        if not self._calls:
            self.fail(errors.unavailable(self._address, "the stream was closed for a fork"))
        return self.failure is not None

    def _outgoing(self) -> Iterator[bytes]:
        """Send large payloads one after another, with small requests between their chunks."""
        while not self.failure:
            self._sender_alarm.acquire()
            yield from self._small_messages()
            for id in list(self._large):
                for chunk in self._large.pop(id, ()):
                    if id not in self._calls:
                        break
                    yield chunk
                    _ring(self._receiver_alarm)
                    yield from self._small_messages()

    def _small_messages(self) -> Iterator[bytes]:
        for id in list(self._small):
            if message := self._small.pop(id, None):
                yield message
                _ring(self._receiver_alarm)
                if call := self._calls.get(id):
                    call.preallocate()

    def _serve(self, channel: Channel) -> None:
        error = errors.unavailable(self._address, "it ended the stream")
        try:
            grpc_users[self] = self._end_if_idle
            method: grpc.StreamStreamMultiCallable[bytes, bool]
            method = channel.grpc.stream_stream(_METHOD, response_deserializer=self._receive)
            for is_idle in method(self._outgoing(), metadata=channel.metadata()):
                if is_idle:
                    self._receiver_alarm.acquire(timeout=_RECEIVER_PAUSE_SECONDS)
        except grpc.RpcError as rpc:
            # The RPC raises itself. That cycle would leave its finaliser, which takes a lock, to
            # whichever thread or forked child collects garbage next.
            error = errors.from_rpc(rpc.with_traceback(None), self._address)
        except Error as bad_token:
            error = bad_token.with_traceback(None)
        finally:
            grpc_users.pop(self, None)
            self.fail(channel.failure or error)

    def _receive(self, data: bytes) -> bool:
        """Handle a message as gRPC's deserializer, which wakes the caller one thread sooner.

        Return whether it ended the last open call. gRPC would take None for a failure.
        """
        is_idle = False
        try:
            message, chunk = framing.unchunked(data)
            id, response = self._parse(message)
            if call := self._calls.get(id):
                whole = response if response.spec.failure else call.receive(response, chunk)
                if whole:
                    self._calls.pop(id, None)
                    self._receiver_alarm.acquire(False)  # Only a later request may end the pause.
                    is_idle = not self._calls
                    call.finish(whole)
        except Exception as error:
            self.fail(Error(grpc.StatusCode.INTERNAL, f"cannot read a response: {error!r}"))
        return is_idle


def _ring(alarm: threading.Lock) -> None:
    try:
        alarm.release()
    except RuntimeError:  # It is already ringing.
        return
