"""Whatever the sizes, and wherever the bytes are cut, the same messages come out."""

import contextlib
import random
from itertools import pairwise

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import CHUNK_BYTES, framing
from fp4serve_proto.wire.framing import Deframer, chunked, framed, unchunked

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
    sent = list(chunked(first.SerializeToString(), id, pieces))
    read = [pb.ComputeRequest.FromString(data) for data in sent]
    assert b"".join(each.chunk for each in read) == b"".join(pieces)
    assert len(sent) == max(1, -(-sum(lengths) // CHUNK_BYTES))
    assert max(len(each.chunk) for each in read) <= CHUNK_BYTES
    for index, (data, parsed) in enumerate(zip(sent, read, strict=True)):
        rest, chunk = unchunked(data)
        assert chunk == parsed.chunk
        assert pb.ComputeRequest.FromString(rest) == (pb.ComputeRequest(id=id) if index else first)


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
    rest, chunk = unchunked(data)
    try:
        expected = pb.ComputeRequest.FromString(data)
    except DecodeError:
        with pytest.raises(DecodeError):
            pb.ComputeRequest.FromString(rest)
    else:
        message = pb.ComputeRequest.FromString(rest)
        chunk = message.chunk if message.HasField("chunk") else chunk
        assert (message.id, chunk) == (expected.id, expected.chunk)


IDS, SECONDS = st.integers(0, 2**64 - 1), st.floats(0, 1e9)


@given(st.tuples(IDS, SECONDS, *[st.integers(-(2**63), 2**63 - 1)] * 3))
def test_the_head_of_a_start_is_what_protobuf_reads(fields):
    form = pb.ComputeRequest(moe={"layer": "a"}, payload_bytes=7)
    data = framing.pack_request_header(*fields) + form.SerializeToString()
    assert framing.unpack_request_header(data) == (fields, form.SerializeToString())
    form.MergeFrom(
        pb.ComputeRequest(**dict(zip(framing.REQUEST_HEADER_FIELDS, fields, strict=True)))
    )
    assert pb.ComputeRequest.FromString(data) == form
    assert framing.unpack_request_header(form.SerializeToString()) == ((), b"")


@given(st.sampled_from(["moe", "grouped_gemm"]), IDS, st.tuples(*[SECONDS] * 5), st.integers(0, 99))
def test_the_head_of_an_answer_is_what_protobuf_reads(operation, id, stages, batch):
    form = pb.ComputeResponse(**{operation: {"kernels": ["a"]}}).SerializeToString()
    data = framing.pack_response_header(operation, id, stages, batch) + form
    assert framing.unpack_response_header(data) == (id, stages, batch, form)
    timings = dict(zip(framing.STAGES, stages, strict=True))
    answer = {"kernels": ["a"], "timings": timings, "batch_requests": batch}
    assert pb.ComputeResponse.FromString(data) == pb.ComputeResponse(id=id, **{operation: answer})
    assert (
        framing.unpack_response_header(
            pb.ComputeResponse(id=id, failure={}).SerializeToString() * 20
        )
        is None
    )
