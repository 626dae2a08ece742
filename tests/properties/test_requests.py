"""Whatever a real server is sent gets a prompt answer that is not INTERNAL, at a bounded cost."""

import contextlib
import socket
from unittest import mock

import grpc
import pytest
import torch
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from hypothesis import event, given
from hypothesis import strategies as st

from fp4serve_client import Client, quantize
from fp4serve_client._messages import requests, uploads
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.framing import framed
from fp4serve_server.frontend import parsing
from fp4serve_server.status import RequestError
from tests.support.fuzzing import corrupted, corrupted_bytes
from tests.support.inputs import FP4, random_nvfp4, random_rows
from tests.support.layers import random_call, random_layer
from tests.support.reference import Product
from tests.support.server import Scrape, memory_of, open_channel, serving, wait_until
from tests.support.wire import RawSocket, result_of, with_payload

SERVICE, MIB, PATIENCE = "/fp4serve.v1.Fp4Service", 1 << 20, 30
EXPECTED = {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED"}
ON_A_LINK = EXPECTED | {
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "OUT_OF_RANGE",
}  # which a call can ask for
NAMES = {code.value[0]: code.name for code in grpc.StatusCode}

torch.manual_seed(0)
W, LAYER = random_nvfp4(2, 8, 32), random_layer(4, 32, 16, fp4=True, biases=True)
A, (X, *ROUTING) = random_rows(3, 32), random_call(2, LAYER)
CALLS = [
    requests.grouped_gemm(A, "w", [1, 2], None),
    requests.grouped_gemm(random_rows(3, 32, FP4), W, [3, 0], torch.float32),
    requests.gemm_batch([(A, ("w", 1)), (A.half(), W[0])], None),
    requests.moe("layer", X, *ROUTING, None),
    requests.moe("layer", quantize(X), *ROUTING, torch.float16),
]
UPLOADS = [
    list(uploads.put_weights("new", W, torch.ones(2, 8))),
    list(uploads.put_weights("new", LAYER, None)),
]
any_call = st.sampled_from(range(len(CALLS))).map(CALLS.__getitem__)


@pytest.fixture(scope="module")
def server(device):
    limits = [f"--max-{name}-bytes={4 * MIB}" for name in ("message", "call", "upload")]
    with (
        serving(device, *limits, f"--region-bytes={MIB}") as running,
        Client(running.address) as client,
    ):
        running.restore = lambda: [
            client.put_weights(*each) for each in [("w", W), ("layer", LAYER)]
        ]
        running.restore()
        client.moe("layer", X, *ROUTING)
        before = memory_of(running, "VmHWM") - 16 * MIB  # The heap's reserve is free to be used.
        yield running
        Product(A, W, [1, 2]).check(client.grouped_gemm(A, "w", [1, 2]))
        wait_until(lambda: Scrape(running).total("admission_used") == 0)
        assert memory_of(running, "VmHWM") - before < (128 if device == "cpu" else 512) * MIB
        assert "out of memory" not in running.log()


@pytest.fixture(scope="module")
def send(server):
    """Returns the replies, and the status. Every method is a stream of messages on the wire."""
    with open_channel(server, ("grpc.max_receive_message_length", -1)) as channel:

        def call(method, messages):
            replies, running = [], channel.stream_stream(f"{SERVICE}/{method}")
            with contextlib.suppress(grpc.RpcError):
                for reply in (ended := running(iter(messages), PATIENCE)):
                    replies.append(reply)
            event(status := ended.code().name)
            assert status in EXPECTED, ended.details()
            assert "out of memory" not in (ended.details() or "")
            return replies, status

        yield call


def check_answers(answers):
    for answer in answers:
        event(status := NAMES[answer.failure.code])
        assert status in ON_A_LINK, answer.failure.message
        assert "out of memory" not in answer.failure.message


@given(any_call, st.data())
def test_unary_requests(send, call, data):
    method = "Moe" if isinstance(good := call.whole(), pb.MoeRequest) else "GroupedGemm"
    replies, status = send(method, [data.draw(corrupted(good))])
    assert status != "OK" or replies[0]


@given(st.sampled_from(["Info", "ListWeights", "DeleteWeights", "Moe", "Compute"]), st.binary())
def test_noise(server, send, method, data):
    if send(method, [data])[1] == "OK" and method == "DeleteWeights":
        server.restore()


@given(st.sampled_from([0, 1]), st.data())
def test_uploads(server, send, which, data):
    good = UPLOADS[which]
    messages = [each.SerializeToString() for each in good]
    at = data.draw(st.just(0) | st.integers(0, len(good) - 1))
    messages[at] = data.draw(corrupted(good[at]))
    before, _ = send("ListWeights", [b""])
    replies, status = send("PutWeights", messages)
    if status == "OK":
        name = pb.PutWeightsResponse.FromString(replies[0]).weights.name
        deletion = pb.DeleteWeightsRequest(name=name).SerializeToString()
        assert send("DeleteWeights", [deletion])[1] == "OK"
        if name in ("w", "layer"):
            server.restore()
    assert send("ListWeights", [b""])[0] == before


@given(st.lists(any_call, min_size=1, max_size=3), st.data())
def test_streams(send, calls, data):
    """A stream that ends well has answered the good call at its end, rightly."""
    messages = []
    for id, call in enumerate(calls):
        start, start.chunk = with_payload(id, call)
        messages.append(data.draw(corrupted(start)))
    last, last.chunk = with_payload(12345, CALLS[0])
    replies, status = send("Compute", [*messages, last.SerializeToString()])
    check_answers(answers := list(map(pb.ComputeResponse.FromString, replies)))
    if status == "OK":
        (answer,) = (each for each in answers if each.id == last.id)
        Product(A, W, [1, 2]).check(result_of(answer, answer.chunk))


@given(st.lists(any_call, min_size=1, max_size=3), st.booleans(), st.data())
def test_the_same_host_socket(server, calls, spoil_the_framing, data):
    with RawSocket(server) as raw:
        starts = [raw.place(*with_payload(id, call), at=4096 * id) for id, call in enumerate(calls)]
        if spoil_the_framing:
            sent = b"".join(framed(each.SerializeToString()) for each in starts)
            sent = data.draw(corrupted_bytes(sent))
        else:
            sent = b"".join(framed(data.draw(corrupted(each))) for each in starts)
        cuts = sorted(data.draw(st.lists(st.integers(0, len(sent)), max_size=3)))
        last = raw.place(*with_payload(12345, CALLS[0]), at=1 << 18, results_at=3 << 18, room=64)
        with contextlib.suppress(ConnectionError):  # it has hung up, having said why
            for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                raw.socket.sendall(sent[start:end])
            if spoil_the_framing:  # a length may have swallowed whatever comes next
                raw.socket.shutdown(socket.SHUT_WR)
            else:
                raw.send(last)
        answers = []
        while (answer := raw.answer()) and answer.id != last.id:
            answers.append(answer)
        check_answers(answers)
        if answer:
            assert answer.HasField("grouped_gemm"), answer.failure.message
        elif not spoil_the_framing:
            assert NAMES[answers[-1].failure.code] == "INVALID_ARGUMENT"


def has_a_group(message):
    if any(field.wire_type == 3 for field in UnknownFieldSet(message)):
        return True
    held = [value for field, value in message.ListFields() if field.message_type]
    return any(map(has_a_group, [each for v in held for each in (v if hasattr(v, "add") else [v])]))


@given(any_call, st.data())
def test_counting_fields_first_changes_no_meaning(call, data):
    good, message = call.whole(), data.draw(corrupted(call.whole()))
    try:
        expected = type(good).FromString(message).SerializeToString()
    except DecodeError:
        expected = None
    with mock.patch.object(parsing, "_SHORT_BYTES", 0):
        try:
            assert parsing.parse(type(good), message).SerializeToString() == expected
        except RequestError:  # proto3 has no groups, though its readers skip them
            assert expected is None or has_a_group(type(good).FromString(message))


def restore_bytes(message, read_bytes):
    for field, value in message.ListFields():
        if field.type == field.TYPE_BYTES:
            setattr(message, field.name, bytes(read_bytes(value)))
        elif field.message_type:
            for each in value if hasattr(value, "add") else [value]:
                restore_bytes(each, read_bytes)


@given(any_call, st.data())
def test_leaving_bytes_in_place_changes_no_meaning(call, data):
    good = call.whole()
    message = data.draw(corrupted(good))
    with mock.patch.object(parsing, "_SHORT_BYTES", 0), contextlib.suppress(RequestError):
        parsed, read_bytes = parsing.parse_in_place(type(good), message)
        restore_bytes(parsed, read_bytes)
        expected = type(good).FromString(message)
        for each in (parsed, expected):
            each.DiscardUnknownFields()
        assert parsed.SerializeToString() == expected.SerializeToString()
