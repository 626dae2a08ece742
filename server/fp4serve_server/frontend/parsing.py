"""From bytes to messages, in memory that is in proportion to them.

Two bytes make an empty message, for which protobuf allocates a hundred. So the fields of a long
request are counted before it is parsed.
"""

from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from fp4serve_kernels.runtime import MAX_GROUPS
from fp4serve_server.errors import RequestError
from fp4serve_server.limits import MAX_PROBLEMS

_Request = TypeVar("_Request", bound=Message)

_SHORT_BYTES = 128 << 10
_MOST_FIELDS = 64 * MAX_PROBLEMS
_MOST_INTEGER_BYTES = 4 * MAX_PROBLEMS * MAX_GROUPS  # each can become eight

_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_MORE = 0x80  # in a byte of a varint
_LONGEST_VARINT = 10


def parse(kind: type[_Request], data: bytes) -> _Request:
    try:
        if len(data) > _SHORT_BYTES:
            _Census(data).count(kind.DESCRIPTOR, 0, len(data))
        return kind.FromString(data)
    except DecodeError:
        raise RequestError(f"these {len(data)} bytes are not a valid {kind.__name__}") from None


class _Census:
    def __init__(self, data: bytes) -> None:
        self._data, self._fields, self._integer_bytes = data, 0, 0

    def count(self, kind: Any, at: int, end: int) -> None:
        """`kind` is the descriptor of the message that lies there."""
        while at < end:
            tag, at = self._varint(at)
            field, wire_type, length = kind.fields_by_number.get(tag >> 3 & 0xFFFFFFF), tag & 7, 0
            if wire_type == _VARINT:
                _, at = self._varint(at)
            elif wire_type == _DELIMITED:
                length, at = self._varint(at)
            elif not (length := _FIXED_BYTES.get(wire_type, 0)):
                raise DecodeError
            if at + length > end:
                raise DecodeError
            if field and wire_type == _DELIMITED:
                if field.message_type:
                    self.count(field.message_type, at, at + length)
                elif field.type == FieldDescriptor.TYPE_INT64:
                    self._integer_bytes += length
            at, self._fields = at + length, self._fields + 1
            if self._fields > _MOST_FIELDS or self._integer_bytes > _MOST_INTEGER_BYTES:
                raise RequestError(
                    f"{field.name if field else kind.name}: there are far more values than "
                    f"{MAX_PROBLEMS} problems of {MAX_GROUPS} groups could need"
                )

    def _varint(self, at: int) -> tuple[int, int]:
        """Its value, and where it ends."""
        value = 0
        for index, byte in enumerate(self._data[at : at + _LONGEST_VARINT]):
            value |= (byte & ~_MORE) << 7 * index
            if byte < _MORE:
                return value, at + index + 1
        raise DecodeError
