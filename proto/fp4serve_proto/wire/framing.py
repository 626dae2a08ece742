"""Frames, chunks and fixed headers, which are written and read without the protobuf library.

Protobuf takes a message's fields in any order. So the message that starts or answers a call is sent
as a fixed-size header, with the few fields that change from call to call, and then a signature,
with all the rest. Signatures recur, since an engine asks for the same layers and shapes again and
again, and each end caches what it decoded from them. That saves about 13 µs a round trip. Every
message is still valid protobuf, and any other encoding of it is simply parsed.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence

from google.protobuf.message import DecodeError, Message

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import CHUNK_BYTES

Bytes = bytes | memoryview
RequestHeader = tuple[int, float, int, int, int]  # It holds the REQUEST_HEADER_FIELDS.

REQUEST_HEADER_FIELDS = ("id", "timeout", "payload_offset", "results_offset", "results_room")
STAGES = tuple(pb.Timings.DESCRIPTOR.fields_by_name)

_FIXED64, LENGTH_DELIMITED, _FIXED32 = 1, 2, 5  # These are protobuf's wire types.
_CONTINUATION_BIT = 0x80
_MAX_VARINT_BYTES, _MAX_LENGTH_BYTES = 10, 5

_FRAME_LENGTH = struct.Struct("<I")
_REQUEST_HEADER = struct.Struct("<BQBdBqBqBq")
_RESPONSE_HEADER = struct.Struct("<BQ5sdBdBdBdBdBI")
_ID = struct.Struct("<BQ")


def _tag(message: type[Message], name: str, wire_type: int) -> int:
    return int(message.DESCRIPTOR.fields_by_name[name].number) << 3 | wire_type


def _response_tags(operation: str) -> tuple[object, ...]:
    """List the constant bytes that lie between the values of a response header."""
    first_stage, *later_stages = (_tag(pb.Timings, stage, _FIXED64) for stage in STAGES)
    timings_bytes = len(STAGES) * (1 + 8)
    timings = _tag(pb.MoeResponse, "timings", LENGTH_DELIMITED), timings_bytes
    response = _tag(pb.ComputeResponse, operation, LENGTH_DELIMITED), 2 + timings_bytes + 1 + 4
    return (
        _tag(pb.ComputeResponse, "id", _FIXED64),
        bytes([*response, *timings, first_stage]),
        *later_stages,
        _tag(pb.MoeResponse, "batch_requests", _FIXED32),
    )


_CHUNK_TAG = _tag(pb.ComputeRequest, "chunk", LENGTH_DELIMITED)
_REQUEST_TAGS = tuple(_tag(pb.ComputeRequest, name, _FIXED64) for name in REQUEST_HEADER_FIELDS)
_RESPONSE_TAGS = {operation: _response_tags(operation) for operation in ("grouped_gemm", "moe")}


def pack_request_header(
    id: int, timeout: float, payload_offset: int = 0, results_offset: int = 0, room: int = 0
) -> bytes:
    a, b, c, d, e = _REQUEST_TAGS
    return _REQUEST_HEADER.pack(a, id, b, timeout, c, payload_offset, d, results_offset, e, room)


def unpack_request_header(data: bytes) -> tuple[RequestHeader | tuple[()], bytes]:
    """Split a request into its header and its signature. Both are empty if it has no header."""
    if len(data) > _REQUEST_HEADER.size:
        fields = _REQUEST_HEADER.unpack_from(data)
        if fields[::2] == _REQUEST_TAGS:
            return fields[1::2], data[_REQUEST_HEADER.size :]
    return (), b""


def pack_response_header(
    operation: str, id: int, stages: Sequence[float], batch_requests: int
) -> bytes:
    a, b, c, d, e, f, g = _RESPONSE_TAGS[operation]
    decode, queue, copy_in, kernel, copy_out = stages
    return _RESPONSE_HEADER.pack(
        a, id, b, decode, c, queue, d, copy_in, e, kernel, f, copy_out, g, batch_requests
    )


def unpack_response_header(data: bytes) -> tuple[int, Sequence[float], int, bytes] | None:
    """Return a response's id, seconds by stage, batch size and signature, if it has a header."""
    if len(data) > _RESPONSE_HEADER.size:
        fields = _RESPONSE_HEADER.unpack_from(data)
        if fields[::2] in _RESPONSE_TAGS.values():
            return fields[1], fields[3:12:2], fields[13], data[_RESPONSE_HEADER.size :]
    return None


def pack_id(id: int) -> bytes:
    """Return a message that continues a call in either direction, without its chunk."""
    return _ID.pack(_REQUEST_TAGS[0], id)


def framed(message: bytes) -> bytes:
    """Prefix a message with its length, as the shared-memory socket requires."""
    return _FRAME_LENGTH.pack(len(message)) + message


class Deframer:
    """Finds `framed` messages in bytes that may arrive cut anywhere."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Return the messages that are now whole. A length over the limit raises ValueError."""
        buffer = self._buffer
        length = len(data) - _FRAME_LENGTH.size
        is_alone = not buffer and 0 <= length <= self._max_bytes
        if is_alone and _FRAME_LENGTH.unpack_from(data)[0] == length:
            return [data[_FRAME_LENGTH.size :]]  # This saves a small call about 2%.
        buffer += data
        messages = []
        while len(buffer) >= _FRAME_LENGTH.size:
            (length,) = _FRAME_LENGTH.unpack_from(buffer)
            if length > self._max_bytes:
                raise ValueError(f"a message has {length} bytes, over {self._max_bytes}")
            end = _FRAME_LENGTH.size + length
            if len(buffer) < end:
                break
            messages.append(bytes(buffer[_FRAME_LENGTH.size : end]))
            del buffer[:end]
        return messages


def chunked(first: bytes, id: int, pieces: Iterable[Bytes]) -> Iterator[bytes]:
    """Yield a call's first message and those that continue it, with `pieces` cut into chunks.

    These are the bytes that protobuf would write, but it would copy each chunk three times.
    """
    chunk: list[Bytes] = []
    room = CHUNK_BYTES
    for piece in pieces:
        while len(piece) > room:
            yield with_chunk(first, [*chunk, piece[:room]])
            first = pack_id(id)
            piece = piece[room:]
            chunk = []
            room = CHUNK_BYTES
        chunk.append(piece)
        room -= len(piece)
    yield with_chunk(first, chunk)


def with_chunk(message: bytes, pieces: Sequence[Bytes]) -> bytes:
    """Put `pieces`, end to end, before a message as its chunk field."""
    return b"".join([field_prefix(_CHUNK_TAG, sum(map(len, pieces))), *pieces, message])


def field_prefix(tag: int, length: int) -> bytes:
    """Return the bytes that come before a length-delimited field of this length."""
    prefix = [tag]
    while length >= _CONTINUATION_BIT:
        length, low_bits = divmod(length, _CONTINUATION_BIT)
        prefix.append(low_bits | _CONTINUATION_BIT)
    return bytes([*prefix, length])


def unchunked(data: bytes) -> tuple[bytes, Bytes]:
    """Split a message into the rest of it and its chunk, which protobuf writes first.

    Anything that is not plainly a chunk stays in the rest, for protobuf to judge.
    """
    if data and data[0] == _CHUNK_TAG:
        try:
            length, start = read_varint(data, 1)
        except DecodeError:
            return data, b""
        if start <= 1 + _MAX_LENGTH_BYTES and start + length <= len(data):
            return data[start + length :], memoryview(data)[start : start + length]
    return data, b""


def read_varint(data: bytes, start: int) -> tuple[int, int]:
    """Return a varint's value and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + _MAX_VARINT_BYTES]):
        value |= (byte & ~_CONTINUATION_BIT) << 7 * index
        if byte < _CONTINUATION_BIT:
            return value, start + index + 1
    raise DecodeError
