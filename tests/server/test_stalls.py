"""Clients that stop midway lose what they hold."""

import threading

import pytest

from fp4serve_client._messages import uploads
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import Scrape, refused, serving, wait_until
from tests.support.wire import RawStream, result_of, start_of


@pytest.fixture(scope="module")
def server():
    with serving("cpu", "--stall-seconds", "1") as running:
        yield running


def held(server):
    return Scrape(server).total("admission_used")


def test_an_unfinished_payload_fails_alone_and_an_idle_stream_stays(server, client):
    client.put_weights("w", w := random_nvfp4(8, 32))
    with RawStream(server) as stream:
        stream.send(start_of(1, a := random_rows(4, 32), "w", [4])[0])
        assert stream.answers(1)[1][0].failure.message == "chunk: none has come for 1 s"
        assert held(server) == 1  # the stream itself
        threading.Event().wait(2.5)
        stream.start(*start_of(2, a, "w", [4]))
        Product(a, w, [4]).check(result_of(*stream.answers(1)[2]))


def test_a_payload_that_trickles_in_is_waited_for(server, client):
    client.put_weights("w", w := random_nvfp4(8, 32))
    start, payload = start_of(1, a := random_rows(4, 32), "w", [4])
    with RawStream(server) as stream:
        stream.send(start)
        for at in range(0, len(payload), 16):
            threading.Event().wait(0.15)
            stream.send(pb.ComputeRequest(id=1, chunk=payload[at : at + 16]))
        Product(a, w, [4]).check(result_of(*stream.answers(1)[1]))


def test_a_client_that_reads_no_answers_loses_its_stream(server, client):
    client.put_weights("w", random_nvfp4(8192, 16))
    with RawStream(server) as deaf:
        for id in range(20):
            deaf.start(*start_of(id, random_rows(256, 16), "w", [256]))  # for 4 MiB of results
        wait_until(lambda: held(server) > 1 << 20)
        wait_until(lambda: held(server) == 0)


def test_an_upload_that_stops(server, stub, then_silence):
    header = next(uploads.put_weights("w", random_nvfp4(8, 32), None))
    with refused("DEADLINE_EXCEEDED", "did not arrive whole within 1 s"):
        stub.PutWeights(then_silence(header))
    assert held(server) == 0


@pytest.mark.parametrize("method", ["fp4serve.v1.Fp4Service/Moe", "grpc.health.v1.Health/Check"])
def test_a_request_that_never_comes(server, channel, then_silence, method):
    with refused("DEADLINE_EXCEEDED", "did not arrive whole within 1 s"):
        channel.stream_unary(f"/{method}")(then_silence())
    assert held(server) == 0
