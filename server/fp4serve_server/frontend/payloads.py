"""Finds where a request's tensors lie in its payload."""

import struct
from abc import ABC, abstractmethod
from itertools import islice

import numpy as np
from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import TENSOR_ALIGNMENT, codec
from fp4serve_proto.wire.framing import Bytes
from fp4serve_server.engine.request import TensorRef
from fp4serve_server.frontend.parsing import BytesReader
from fp4serve_server.frontend.validation import check_span
from fp4serve_server.limits import MAX_PROBLEMS, Limits
from fp4serve_server.status import RequestError

ComputeMessage = pb.GroupedGemmRequest | pb.MoeRequest

LONG_COPY_BYTES = 4 << 20  # Copying more than this is left to a thread, and releases the GIL.

_MAX_TENSORS = 3 * MAX_PROBLEMS  # Decoding refuses a request with more, and locates none of them.
_PLACE = struct.Struct("<QQQ")  # a tensor's offset, and the lengths of its data and its scales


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

    def __init__(self, message: ComputeMessage, read_bytes: BytesReader, limits: Limits) -> None:
        """Replace each tensor's bytes with their place, which makes `message` a signature."""
        self.size = 0
        self.max_results_bytes = limits.max_message_bytes
        self._parts: list[tuple[int, Bytes]] = []
        for header in islice(codec.tensors(message), _MAX_TENSORS):
            start = self.size + -self.size % TENSOR_ALIGNMENT
            data, scales = read_bytes(header.data), read_bytes(header.scales)
            self._parts += (start, data), (start + len(data), scales)
            self.size = start + len(data) + len(scales)
            header.data = _PLACE.pack(start, len(data), len(scales))
            header.scales = b""

    def write(self, memory: memoryview) -> None:
        while self._parts:
            start, data = self._parts.pop()
            if len(data) > LONG_COPY_BYTES:
                np.asarray(memory)[start : start + len(data)] = np.frombuffer(data, np.uint8)
            else:
                memory[start : start + len(data)] = data

    def _offset_of(self, header: pb.Tensor, data_bytes: int, scale_bytes: int) -> int:
        start, data, scales = _PLACE.unpack(header.data)
        for name, given, needed in (("data", data, data_bytes), ("scales", scales, scale_bytes)):
            if given != needed:
                raise ValueError(
                    f"{name} has {given} bytes, but {pb.Dtype.Name(header.dtype)} "
                    f"of shape {list(header.shape)} needs {needed}"
                )
        if header.offset:
            raise ValueError(f"offset is {header.offset}, but only Compute takes offsets")
        return int(start)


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
