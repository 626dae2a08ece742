"""Finds where a request's tensors lie in its payload."""

from abc import ABC, abstractmethod

import numpy as np
from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import TENSOR_ALIGNMENT, codec
from fp4serve_proto.wire.framing import Bytes
from fp4serve_server.engine.request import TensorRef
from fp4serve_server.errors import RequestError
from fp4serve_server.frontend.parsing import BytesReader
from fp4serve_server.frontend.validation import check_span
from fp4serve_server.limits import Limits

LONG_COPY_BYTES = 4 << 20  # Copying more than this is left to a thread, and releases the GIL.


class Payload(ABC):
    size: int
    max_results_bytes: int
    limit_flag: str  # This flag of `serve` sets that limit.

    def locate(self, header: pb.Tensor) -> TensorRef:
        desc, data_bytes, scale_bytes = codec.validate_header(header)
        start = self._offset_of(header, data_bytes, scale_bytes)
        return TensorRef(desc, slice(start, start + data_bytes + scale_bytes))

    @abstractmethod
    def _offset_of(self, header: pb.Tensor, data_bytes: int, scale_bytes: int) -> int: ...


class InlinePayload(Payload):
    """The payload of a unary request, which is gathered from its tensors' own fields."""

    limit_flag = "--max-message-bytes"

    def __init__(self, read_bytes: BytesReader, limits: Limits) -> None:
        self.size = 0
        self.max_results_bytes = limits.max_message_bytes
        self._read_bytes = read_bytes
        self._parts: list[tuple[int, Bytes]] = []

    def write(self, memory: memoryview) -> None:
        while self._parts:
            start, data = self._parts.pop()
            if len(data) > LONG_COPY_BYTES:
                np.asarray(memory)[start : start + len(data)] = np.frombuffer(data, np.uint8)
            else:
                memory[start : start + len(data)] = data

    def _offset_of(self, header: pb.Tensor, data_bytes: int, scale_bytes: int) -> int:
        start = end = self.size + -self.size % TENSOR_ALIGNMENT
        for name, size in (("data", data_bytes), ("scales", scale_bytes)):
            part = self._read_bytes(getattr(header, name))
            if len(part) != size:
                raise ValueError(
                    f"{name} has {len(part)} bytes, but {pb.Dtype.Name(header.dtype)} "
                    f"of shape {list(header.shape)} needs {size}"
                )
            self._parts.append((end, part))
            end += size
        if header.offset:
            raise ValueError(f"offset is {header.offset}, but only Compute takes offsets")
        self.size = end
        return start


class OffsetPayload(Payload):
    """The payload of a Compute call, whose tensors give their offsets. It may be yet to arrive."""

    limit_flag = "--max-call-bytes"

    def __init__(self, size: int, limits: Limits) -> None:
        if size < 0:
            raise RequestError(f"payload_bytes is {size}, which is negative")
        if size > limits.max_call_bytes:
            raise RequestError(
                f"payload_bytes is {size}, over the limit of {limits.max_call_bytes}: send fewer "
                f"rows, or raise {self.limit_flag}",
                StatusCode.RESOURCE_EXHAUSTED,
            )
        self.size = size
        self.max_results_bytes = limits.max_call_bytes
        self._claimed = 0

    def _offset_of(self, header: pb.Tensor, data_bytes: int, scale_bytes: int) -> int:
        if header.data or header.scales:
            raise ValueError("data and scales must be empty here, and lie in the payload")
        size = data_bytes + scale_bytes
        check_span("offset", header.offset, size, "the payload", self.size)
        self._claimed += size
        if self._claimed > self.size:  # A small payload could otherwise ask for endless checking.
            raise ValueError(f"tensors overlap: so far they take {self._claimed} bytes")
        return header.offset
