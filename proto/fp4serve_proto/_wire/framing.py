"""Messages on a byte stream, and chunks in messages."""

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence

from fp4serve_proto._wire import CHUNK_BYTES, heads

Bytes = bytes | memoryview

_LENGTH = struct.Struct("<I")
_CHUNK_TAG = 0x0A  # field 1, length-delimited
_MORE = 0x80  # in a byte of a varint
_LONGEST_VARINT = 5  # of a length


def framed(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


class Deframer:
    """Finds `framed` messages in bytes that arrive cut anywhere."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._held = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Raises ValueError as soon as a length is over the limit."""
        held, messages = self._held, []
        length = len(data) - _LENGTH.size
        if not held and 0 <= length <= self._max_bytes and _LENGTH.unpack_from(data)[0] == length:
            return [data[_LENGTH.size :]]  # as is usual, it came whole and alone
        held += data
        while len(held) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(held)
            if length > self._max_bytes:
                raise ValueError(f"a message has {length} bytes, over {self._max_bytes}")
            if len(held) < (end := _LENGTH.size + length):
                break
            messages.append(bytes(held[_LENGTH.size : end]))
            del held[:end]
        return messages


def chunked(first: bytes, id: int, pieces: Iterable[Bytes]) -> Iterator[bytes]:
    """A call's first message and those that continue it, with `pieces` end to end as chunks.

    They are the bytes that protobuf would write, but it would copy each chunk three times.
    """
    run: list[Bytes] = []
    room = CHUNK_BYTES
    for piece in pieces:
        while len(piece) > room:
            yield with_chunk(first, [*run, piece[:room]])
            first, piece, run, room = heads.write_id(id), piece[room:], [], CHUNK_BYTES
        run.append(piece)
        room -= len(piece)
    yield with_chunk(first, run)


def with_chunk(message: bytes, pieces: Sequence[Bytes]) -> bytes:
    return b"".join([_chunk_prefix(sum(map(len, pieces))), *pieces, message])


def unchunked(data: bytes) -> tuple[bytes, Bytes]:
    """The rest of a message, and its chunk if that comes first, as protobuf puts it.

    Whatever is not plainly one is left in the rest, for protobuf to judge.
    """
    if data and data[0] == _CHUNK_TAG:
        length = 0
        for index, byte in enumerate(data[1 : 1 + _LONGEST_VARINT]):
            length |= (byte & ~_MORE) << 7 * index
            if byte < _MORE:
                if (end := index + 2 + length) <= len(data):
                    return data[end:], memoryview(data)[index + 2 : end]
                break
    return data, b""


@functools.lru_cache(maxsize=1024)
def _chunk_prefix(length: int) -> bytes:
    prefix = [_CHUNK_TAG]
    while length >= _MORE:
        length, low = divmod(length, _MORE)
        prefix.append(low | _MORE)
    return bytes([*prefix, length])
