"""Whatever the sizes, and wherever the bytes are cut, the same messages come out."""

import contextlib
import random
from itertools import pairwise

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4serve_proto import CHUNK_BYTES
from fp4serve_proto.framing import Deframer, chunked, framed, unchunked
from fp4serve_proto.v1 import fp4serve_pb2 as pb

NEAR_EDGES = st.builds(
    lambda edge, off: max(0, edge + off),
    st.sampled_from([0, 1 << 7, 1 << 14, CHUNK_BYTES // 2, CHUNK_BYTES, 2 * CHUNK_BYTES]),
    st.integers(-2, 2),
)
NOISE = random.Random(0).randbytes(3 * CHUNK_BYTES)


@given(st.lists(st.binary(max_size=300)), st.data())
def test_frames_survive_any_cuts(messages, data):
    whole = b"".join(map(framed, messages))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)))))
    deframer = Deframer(300)
    pieces = [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]
    assert [each for piece in pieces for each in deframer.feed(piece)] == messages


@given(st.integers(301, 2**32 - 1))
def test_a_long_frame_is_refused_by_its_length_alone(length):
    with pytest.raises(ValueError, match=f"{length} bytes, over 300"):
        Deframer(300).feed(length.to_bytes(4, "little"))


@given(st.lists(st.binary(max_size=12)))
def test_noise_gives_only_frames_that_it_held(pieces):
    deframer, found = Deframer(8), []
    with contextlib.suppress(ValueError):
        for piece in pieces:
            found += deframer.feed(piece)
    assert b"".join(pieces).startswith(b"".join(map(framed, found)))


@settings(max_examples=60)
@given(st.lists(NEAR_EDGES, max_size=4), st.integers(0, 2**64 - 1))
def test_chunks_are_what_protobuf_reads_and_add_up_to_the_payload(lengths, id):
    pieces = [memoryview(NOISE)[index:][:length] for index, length in enumerate(lengths)]
    first = pb.ComputeRequest(id=id, moe={"layer": "a"}, payload_bytes=sum(lengths))
    sent = list(chunked(first, pieces))
    read = [pb.ComputeRequest.FromString(data) for data in sent]
    assert b"".join(each.chunk for each in read) == b"".join(pieces)
    assert len(sent) == max(1, -(-sum(lengths) // CHUNK_BYTES))
    assert max(len(each.chunk) for each in read) <= CHUNK_BYTES
    for index, (data, parsed) in enumerate(zip(sent, read, strict=True)):
        message, chunk = unchunked(pb.ComputeRequest, data)
        assert chunk == parsed.chunk
        assert message == (pb.ComputeRequest(id=id) if index else first)


FIELDS = st.one_of(
    st.binary(max_size=6),
    st.binary(max_size=200).map(lambda chunk: pb.ComputeRequest(chunk=chunk).SerializeToString()),
    st.sampled_from(
        [b"\x0a", b"\x0a\x00", b"\x0a\x81\x00x", b"\x0a\xff\xff\xff\xff\xff", b"\x10\x07"]
    ),
)


@settings(max_examples=1000)
@given(st.lists(FIELDS, max_size=4).map(b"".join))
def test_any_bytes_are_read_as_protobuf_reads_them(data):
    try:
        expected = pb.ComputeRequest.FromString(data)
    except DecodeError:
        with pytest.raises(DecodeError):
            unchunked(pb.ComputeRequest, data)
    else:
        message, chunk = unchunked(pb.ComputeRequest, data)
        assert (message.id, chunk) == (expected.id, expected.chunk)
