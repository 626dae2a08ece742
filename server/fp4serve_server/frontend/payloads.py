"""Where a request's tensors lie in its payload."""

from abc import ABC, abstractmethod

from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import TENSOR_ALIGNMENT, codec
from fp4serve_server.calls.tasks import Located
from fp4serve_server.errors import RequestError
from fp4serve_server.limits import Limits


class Payload(ABC):
    size: int
    limit: int  # of the results, in bytes
    flag: str  # that sets the limit

    def locate(self, header: pb.Tensor) -> Located:
        form, data_bytes, scale_bytes = codec.validate_header(header)
        start = self._start_of(header, data_bytes, scale_bytes)
        return Located(header, form, slice(start, start + data_bytes + scale_bytes))

    @abstractmethod
    def _start_of(self, header: pb.Tensor, data_bytes: int, scale_bytes: int) -> int: ...


class Attached(Payload):
    """That of a unary request, which is gathered from the tensors' own fields."""

    flag = "--max-message-bytes"

    def __init__(self, limits: Limits) -> None:
        self.size, self.limit = 0, limits.max_message_bytes
        self._parts: list[tuple[int, bytes]] = []

    def write(self, memory: memoryview) -> None:
        while self._parts:
            start, data = self._parts.pop()
            memory[start : start + len(data)] = data

    def _start_of(self, header: pb.Tensor, data_bytes: int, scale_bytes: int) -> int:
        data, scales = codec.inline_bytes(header, data_bytes, scale_bytes)
        if header.offset:
            raise ValueError(f"offset is {header.offset}, but only Compute takes offsets")
        start = self.size + -self.size % TENSOR_ALIGNMENT
        self._parts += [(start, data), (start + data_bytes, scales)]
        self.size = start + data_bytes + scale_bytes
        return start


class Declared(Payload):
    """That of a call in Compute, whose tensors give their offsets. It may not have arrived yet."""

    flag = "--max-call-bytes"

    def __init__(self, size: int, limits: Limits) -> None:
        self.size, self.limit, self._claimed = size, limits.max_call_bytes, 0
        if size < 0:
            raise RequestError(f"payload_bytes is {size}, which is negative")
        if size > self.limit:
            raise RequestError(
                f"payload_bytes is {size}, over the limit of {self.limit}: send fewer rows, or "
                f"raise {self.flag}",
                StatusCode.RESOURCE_EXHAUSTED,
            )

    def _start_of(self, header: pb.Tensor, data_bytes: int, scale_bytes: int) -> int:
        if header.data or header.scales:
            raise ValueError("data and scales must be empty here, and lie in the payload")
        check_span("offset", header.offset, data_bytes + scale_bytes, "the payload", self.size)
        self._claimed += data_bytes + scale_bytes
        if self._claimed > self.size:  # or a small payload could ask for any amount of checking
            raise ValueError(f"tensors overlap: so far they take {self._claimed} bytes")
        return header.offset


def check_span(name: str, offset: int, size: int, whole: str, whole_size: int) -> None:
    if offset < 0 or offset % TENSOR_ALIGNMENT or not 0 <= size <= whole_size - offset:
        raise RequestError(
            f"{name} is {offset}, for {size} bytes: it must be a multiple of {TENSOR_ALIGNMENT}, "
            f"and they must lie within {whole}, which has {whole_size}"
        )
