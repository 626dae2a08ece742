"""Where a call's tensors and results lie in host memory. Each transport has its own kind."""

from abc import ABC, abstractmethod

from grpc import StatusCode

from fp4serve_proto import CHUNK_BYTES, TENSOR_ALIGNMENT, codec
from fp4serve_proto.framing import Bytes
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.buffers import Pool, Span
from fp4serve_server.errors import RequestError
from fp4serve_server.limits import Limits


class Payload(ABC):
    pinned = True  # all of it, and the results
    limit: int  # of the results, in bytes
    flag = "--max-call-bytes"  # that sets the limit

    @abstractmethod
    def find(self, message: pb.Tensor, data_bytes: int, scale_bytes: int) -> Span:
        """A tensor's data and then its scales."""

    @abstractmethod
    def room(self, size: int) -> Span:
        """For the results."""

    @abstractmethod
    def release(self) -> None:
        """Once the device has finished with it."""


class _Pooled(Payload):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._taken: list[Span] = []

    def room(self, size: int) -> Span:
        self._taken.append(span := self._pool.take(size))
        self.pinned &= span.pinned
        return span

    def release(self) -> None:
        while self._taken:
            self._pool.give_back(self._taken.pop())


class Attached(_Pooled):
    """In a unary request."""

    flag = "--max-message-bytes"

    def __init__(self, pool: Pool, limits: Limits) -> None:
        super().__init__(pool)
        self.limit = limits.max_message_bytes

    def find(self, message: pb.Tensor, data_bytes: int, scale_bytes: int) -> Span:
        data, scales = codec.attached(message, data_bytes, scale_bytes)
        if message.offset:
            raise ValueError(f"offset is {message.offset}, but only Compute takes offsets")
        span = self.room(data_bytes + scale_bytes)
        span.memory[:data_bytes], span.memory[data_bytes:] = data, scales
        return span


class _Detached(Payload):
    """Its tensors are found by their offsets."""

    _whole: Span
    _claimed = 0

    def _declared(self, start: pb.ComputeRequest, limits: Limits) -> int:
        self.limit = limits.max_call_bytes
        if (size := start.payload_bytes) < 0:
            raise RequestError(f"payload_bytes is {size}, which is negative")
        if size > self.limit:
            raise RequestError(
                f"payload_bytes is {size}, over the limit of {self.limit}: send fewer rows, or "
                f"raise {self.flag}",
                StatusCode.RESOURCE_EXHAUSTED,
            )
        return size

    def find(self, message: pb.Tensor, data_bytes: int, scale_bytes: int) -> Span:
        if message.data or message.scales:
            raise ValueError("data and scales must be empty here, and lie in the payload")
        size = data_bytes + scale_bytes
        span = _inside(self._whole, "the payload", "offset", message.offset, size)
        self._claimed += size  # or a small payload could ask for any amount of checking
        if self._claimed > len(self._whole.memory):
            raise ValueError(f"tensors overlap: so far they take {self._claimed} bytes")
        return span


class Streamed(_Pooled, _Detached):
    """Gathered from chunks."""

    def __init__(self, pool: Pool, limits: Limits, start: pb.ComputeRequest) -> None:
        super().__init__(pool)
        self.size = self.missing = self._declared(start, limits)

    def reserve(self) -> None:
        self._whole = self.room(self.size)

    def add(self, chunk: Bytes) -> None:
        start, length = self.size - self.missing, len(chunk)
        if length > CHUNK_BYTES:
            raise RequestError(f"chunk has {length} bytes, over {CHUNK_BYTES}")
        if length > self.missing:
            raise RequestError(
                f"chunk: {start + length} bytes were sent, but payload_bytes is {self.size}"
            )
        self._whole.memory[start : start + length] = chunk
        self.missing -= length


class Shared(_Detached):
    """In a client's region, which the client can write to at any moment."""

    def __init__(self, region: Span, limits: Limits, start: pb.ComputeRequest) -> None:
        size, room = self._declared(start, limits), start.results_room
        self._whole = _inside(region, "the region", "payload_offset", start.payload_offset, size)
        self._results = _inside(region, "the region", "results_offset", start.results_offset, room)
        self.pinned = region.pinned

    def room(self, size: int) -> Span:
        if size > (room := len(self._results.memory)):
            message = f"results_room is {room}, but the results take {size} bytes"
            raise RequestError(message, StatusCode.OUT_OF_RANGE)
        return self._results

    def release(self) -> None:
        del self._whole, self._results


def _inside(whole: Span, what: str, name: str, offset: int, size: int) -> Span:
    if offset < 0 or offset % TENSOR_ALIGNMENT or not 0 <= size <= len(whole.memory) - offset:
        raise RequestError(
            f"{name} is {offset}, for {size} bytes: it must be a multiple of {TENSOR_ALIGNMENT}, "
            f"and they must lie within {what}, which has {len(whole.memory)}"
        )
    return whole.part(offset, size)
