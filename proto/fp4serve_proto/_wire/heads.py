"""The few fields that change from call to call, written and read without protobuf.

A message is the same whatever the order of its fields. So one that starts or answers a call is
sent as a head, of fixed size, and then a form: all the rest. Forms recur, since an engine asks for
the same layers and shapes again and again, and each end remembers what it made of those it has
seen. Any other encoding is as valid, and is simply parsed.
"""

import struct
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from fp4serve_proto.v1 import fp4serve_pb2 as pb

START_FIELDS = ("id", "timeout", "payload_offset", "results_offset", "results_room")
STAGES = tuple(pb.Timings.DESCRIPTOR.fields_by_name)

_FIXED64, _NESTED, _FIXED32 = 1, 2, 5  # wire types
_START = struct.Struct("<BQBdBqBqBq")
_ANSWER = struct.Struct("<BQ5sdBdBdBdBdBI")
_ID = struct.Struct("<BQ")


def _tag(message: type[Message], name: str, kind: int) -> int:
    return int(message.DESCRIPTOR.fields_by_name[name].number) << 3 | kind


def _answer_tags(operation: str) -> tuple[object, ...]:
    first, *others = (_tag(pb.Timings, stage, _FIXED64) for stage in STAGES)
    timings_bytes = len(STAGES) * (1 + 8)
    timings = _tag(pb.MoeResponse, "timings", _NESTED), timings_bytes
    answer = _tag(pb.ComputeResponse, operation, _NESTED), 2 + timings_bytes + 1 + 4
    batch = _tag(pb.MoeResponse, "batch_requests", _FIXED32)
    return (
        _tag(pb.ComputeResponse, "id", _FIXED64),
        bytes([*answer, *timings, first]),
        *others,
        batch,
    )


_START_TAGS = tuple(_tag(pb.ComputeRequest, name, _FIXED64) for name in START_FIELDS)
_ANSWER_TAGS = {operation: _answer_tags(operation) for operation in ("grouped_gemm", "moe")}
_EITHER_ANSWER = tuple(_ANSWER_TAGS.values())


def write_start(
    id: int, timeout: float, payload: int = 0, results: int = 0, room: int = 0
) -> bytes:
    a, b, c, d, e = _START_TAGS
    return _START.pack(a, id, b, timeout, c, payload, d, results, e, room)


def read_start(data: bytes) -> tuple[Sequence[Any], bytes]:
    """The START_FIELDS and the form, or nothing if there is no head."""
    if len(data) > _START.size and (fields := _START.unpack_from(data))[::2] == _START_TAGS:
        return fields[1::2], data[_START.size :]
    return (), b""


def write_answer(operation: str, id: int, stages: Sequence[float], batch_requests: int) -> bytes:
    (a, b, c, d, e, f, g), (v, w, x, y, z) = _ANSWER_TAGS[operation], stages
    return _ANSWER.pack(a, id, b, v, c, w, d, x, e, y, f, z, g, batch_requests)


def read_answer(data: bytes) -> tuple[int, Sequence[float], int, bytes] | None:
    """The id, the seconds of each stage, the calls in the batch, and the form."""
    if len(data) > _ANSWER.size and (fields := _ANSWER.unpack_from(data))[::2] in _EITHER_ANSWER:
        return fields[1], fields[3:12:2], fields[13], data[_ANSWER.size :]
    return None


def write_id(id: int) -> bytes:
    """All of a message that continues a call, in either direction, but its chunk."""
    return _ID.pack(_START_TAGS[0], id)
