"""Parses messages in bounded memory and time, whatever their length.

Two bytes make an empty message, for which protobuf allocates a hundred, so the fields of a long
message are counted first. Protobuf also holds the GIL while it copies a `bytes` field, so the same
pass can leave those where they lie.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from fp4serve_kernels.runtime import MAX_GROUPS
from fp4serve_proto.wire.framing import LENGTH_DELIMITED, Bytes, field_prefix, read_varint
from fp4serve_server.limits import MAX_PROBLEMS
from fp4serve_server.status import RequestError

_Message = TypeVar("_Message", bound=Message)
BytesReader = Callable[[bytes], Bytes]  # It takes a `bytes` field's value, and gives its contents.

_SHORT_BYTES = 128 << 10
_MAX_FIELDS = 64 * MAX_PROBLEMS
_MAX_INTEGER_BYTES = 4 * MAX_PROBLEMS * MAX_GROUPS  # Each of them can become eight.

_VARINT_WIRE_TYPE = 0
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_SPAN = struct.Struct("<QQ")


def parse(kind: type[_Message], data: bytes) -> _Message:
    if len(data) > _SHORT_BYTES:
        parse_in_place(kind, data)
    try:
        return kind.FromString(data)
    except DecodeError:
        raise _invalid(kind, data) from None


def parse_in_place(
    kind: type[_Message], data: bytes, max_fields: int = _MAX_FIELDS
) -> tuple[_Message, BytesReader]:
    """Parse a message without copying its `bytes` fields, which the returned function reads."""
    if len(data) <= _SHORT_BYTES:
        return parse(kind, data), bytes
    try:
        stripped = _FieldCounter(data, max_fields).strip(kind.DESCRIPTOR, 0, len(data))
        message = kind.FromString(stripped)
    except DecodeError:
        raise _invalid(kind, data) from None
    return message, lambda span: memoryview(data)[slice(*_SPAN.unpack(span))] if span else b""


def _invalid(kind: type[Message], data: bytes) -> RequestError:
    return RequestError(f"these {len(data)} bytes are not a valid {kind.__name__}")


class _FieldCounter:
    def __init__(self, data: bytes, max_fields: int) -> None:
        self._data = data
        self._fields_left = max_fields
        self._integer_bytes = 0

    def strip(self, descriptor: Any, start: int, end: int) -> bytes:
        """Return the message that lies there, with the span of each `bytes` field as its value."""
        kept = []
        for tag, field_start, value_start, value_end in _fields(self._data, start, end):
            field = descriptor.fields_by_number.get(tag >> 3 & 0xFFFFFFF)
            kind = field.type if field and tag & 7 == LENGTH_DELIMITED else None
            self._fields_left -= 1
            if kind == FieldDescriptor.TYPE_INT64:
                self._integer_bytes += value_end - value_start
            if self._fields_left < 0 or self._integer_bytes > _MAX_INTEGER_BYTES:
                raise RequestError(
                    f"{field.name if field else descriptor.name}: there are far more values than "
                    f"{MAX_PROBLEMS} problems of {MAX_GROUPS} groups could need"
                )
            if kind == FieldDescriptor.TYPE_MESSAGE:
                value = self.strip(field.message_type, value_start, value_end)
            elif kind == FieldDescriptor.TYPE_BYTES:
                value = _SPAN.pack(value_start, value_end) if value_start < value_end else b""
            else:
                kept.append(self._data[field_start:value_end] if field else b"")
                continue
            kept += field_prefix(field.number << 3 | LENGTH_DELIMITED, len(value)), value
        return b"".join(kept)


def _fields(data: bytes, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's tag, where it starts, and where its value starts and ends."""
    while start < end:
        tag, value_start = read_varint(data, start)
        wire_type = tag & 7
        if wire_type == _VARINT_WIRE_TYPE:
            _, value_end = read_varint(data, value_start)
        elif wire_type == LENGTH_DELIMITED:
            length, value_start = read_varint(data, value_start)
            value_end = value_start + length
        elif wire_type in _FIXED_BYTES:
            value_end = value_start + _FIXED_BYTES[wire_type]
        else:
            raise DecodeError
        if value_end > end:
            raise DecodeError
        yield tag, start, value_start, value_end
        start = value_end
