"""The Compute stream, through generated stubs alone."""

import math
import time
from itertools import pairwise

import grpc
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fp4serve_client import Client
from fp4serve_client._messages import requests
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.engine.request import Location
from fp4serve_server.frontend.buffers import PinnedPool
from tests.support.inputs import FP4, random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import Scrape, open_channel, refused, serving, wait_until
from tests.support.wire import RawStream, change, result_of, start_of, with_payload

CODES = {code.value[0]: code.name for code in grpc.StatusCode}


@pytest.fixture
def stream(server):
    with RawStream(server) as opened:
        yield opened


@pytest.fixture
def w(client):
    client.put_weights("w", weights := random_nvfp4(2, 24, 32))
    return weights


def check_a_call(stream, w, id=99):
    a = random_rows(5, 32, FP4)
    stream.start(*start_of(id, a, "w", [2, 3]))
    Product(a, w, [2, 3]).check(result_of(*stream.answers(1)[id]))


def unfinished(id, payload_bytes):
    start, _ = start_of(id, random_rows(1, 32), "w", [1, 0])
    start.payload_bytes = payload_bytes
    return start


def failure_of(stream, id):
    failure = stream.answers(1)[id][0].failure
    return f"{CODES[failure.code]}: {failure.message}"


def test_default_limits_move_more_than_a_unary_message_each_way(client, stream):
    rows = 70_000
    a, w = random_rows(rows, 512), random_nvfp4(512, 512)
    assert a.nbytes > client.info().limits.max_message_bytes
    stream.start(*start_of(1, a, w, [rows]))
    out = result_of(*stream.answers(1)[1])
    Product(a[::97], w, [len(a[::97])]).check(out[::97])


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.data())
def test_chunks_may_be_cut_anywhere_and_interleaved(stream, w, counts, data):
    rows = [random_rows(count, 32, FP4) for count in counts]
    queues = []
    for id, a in enumerate(rows):
        start, payload = start_of(id, a, "w", [0, a.shape[0]])
        cuts = sorted(data.draw(st.lists(st.integers(0, len(payload) - 1), max_size=6)))
        start.chunk, *later = (payload[i:j] for i, j in pairwise([0, *cuts, len(payload)]))
        queues.append([start, *(pb.ComputeRequest(id=id, chunk=chunk) for chunk in later)])
    turns = [id for id, messages in enumerate(queues) for _ in messages]
    for id in data.draw(st.permutations(turns)):
        stream.send(queues[id].pop(0))
    for id, answer in stream.answers(len(rows)).items():
        Product(rows[id], w, [0, counts[id]]).check(result_of(*answer))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"payload_bytes": -1}, "INVALID_ARGUMENT: payload_bytes is -1"),
        ({"payload_bytes": 2**62}, f"RESOURCE_EXHAUSTED: payload_bytes is {2**62}, over the limit"),
        ({"a.shape": [3, 32], "group_sizes": [1, 2], "payload_bytes": 71}, "72 bytes were sent"),
        ({"timeout": -1}, "timeout is -1"),
        ({"timeout": math.nan}, "timeout is nan"),
        ({"results_room": 16}, "need a region"),
        ({"a.offset": 16}, "problems[0].a: offset is 16, for 72 bytes"),
        ({"a.offset": -16}, "problems[0].a: offset is -16"),
        ({"a.offset": 2**63 - 16}, "must lie within the payload, which has 72"),
        ({"a.shape": [2, 32], "a.offset": 8}, "a multiple of 16"),
        ({"a.shape": [2**31 - 1, 32]}, "must lie within the payload"),
        ({"a.data": b"x"}, "data and scales must be empty"),
        ({"chunk": bytes(2**20 + 1), "payload_bytes": 2**21}, f"chunk has {2**20 + 1} bytes"),
        ({"payload_bytes": 100, "timeout": 0.05}, "DEADLINE_EXCEEDED"),
    ],
)
def test_a_bad_call_fails_alone(stream, w, changes, said):
    start, payload = start_of(1, random_rows(4, 32, FP4), "w", [1, 3])
    for path, value in changes.items():
        change(start.grouped_gemm.problems[0] if path[:2] in ("a.", "gr") else start, path, value)
    stream.start(start, payload)
    assert said in failure_of(stream, 1)
    check_a_call(stream, w)


def test_tensors_cannot_claim_more_than_the_payload(stream, w):
    start, payload = start_of(1, random_rows(4, 32), "w", [1, 3])
    start.grouped_gemm.problems.append(start.grouped_gemm.problems[0])
    stream.start(start, payload)
    assert "problems[1].a: tensors overlap" in failure_of(stream, 1)


def test_unfinished_payloads_are_bounded_and_can_be_cancelled(stream, w):
    for id in (1, 2):
        stream.send(unfinished(id, 600 << 20))
    assert "RESOURCE_EXHAUSTED: payload_bytes: this stream would have 2" in failure_of(stream, 2)
    check_a_call(stream, w)
    for id in (7, 1):  # to cancel what is not there is no fault
        stream.send(pb.ComputeRequest(id=id, cancel={}))
    assert failure_of(stream, 1).startswith("CANCELLED")
    check_a_call(stream, w, id=1)


def test_a_call_is_refused_before_its_payload_is_sent(stream):
    stream.send(unfinished(1, 600 << 20))
    assert failure_of(stream, 1).startswith("NOT_FOUND")


def test_rows_that_are_only_claimed_take_no_memory(server, client, stream):
    client.put_weights("many", random_nvfp4(600, 1, 16))
    start, _ = start_of(0, random_rows(600, 16, FP4), "many", [1] * 600)
    before = Scrape(server).total("process_resident_memory_bytes")
    for start.id in range(20):
        size = 50_000 + start.id
        start.grouped_gemm.problems[0].group_sizes[:] = [size] * 600
        start.grouped_gemm.problems[0].a.shape[0] = 600 * size
        start.payload_bytes = 9 * 600 * size
        stream.send(start)
        stream.send(pb.ComputeRequest(id=start.id, cancel={}))
        assert failure_of(stream, start.id).startswith("CANCELLED")
    assert Scrape(server).total("process_resident_memory_bytes") - before < 64 << 20


@pytest.mark.parametrize("chunk_is_first", [True, False])
def test_received_bytes_count_a_chunk_once(server, w, chunk_is_first):
    start, payload = start_of(1, random_rows(100, 32), "w", [100, 0])
    fields = [start.SerializeToString(), pb.ComputeRequest(chunk=payload).SerializeToString()]
    data = b"".join(fields[::-1] if chunk_is_first else fields)
    before = Scrape(server).total("received_bytes_total")
    with open_channel(server) as channel:
        list(channel.stream_stream("/fp4serve.v1.Fp4Service/Compute")(iter([data])))
    assert len(data) - 8 < Scrape(server).total("received_bytes_total") - before <= len(data)


@pytest.mark.gpu
def test_no_stream_can_take_the_whole_pinned_pool():
    pool = PinnedPool(torch.device("cuda"), 4096)
    buffers = [pool.allocate(1024, "stalled") for _ in range(4)]
    assert [each.location is Location.PINNED for each in buffers] == [True, True, True, False]
    assert pool.allocate(1024, "another").location is Location.PINNED
    pool.free(buffers[0], "stalled")
    assert pool.allocate(1024, "stalled").location is Location.PINNED


def test_an_id_in_use_ends_the_stream(stream, w):
    for _ in range(2):
        stream.send(unfinished(5, 64))
    with refused("INVALID_ARGUMENT", "id is 5"):
        list(stream.replies)


def test_closing_the_stream_gets_what_was_asked_for(stream, w):
    stream.send(unfinished(1, 64))
    stream.start(*start_of(2, a := random_rows(3, 32), "w", [3, 0]))
    stream.send(None)
    answers = stream.answers(2)
    assert "ended 64 bytes short" in answers[1][0].failure.message
    Product(a, w, [3, 0]).check(result_of(*answers[2]))
    assert list(stream.replies) == []


def test_the_gaps_between_results_hold_nothing_of_earlier_calls(stream):
    pairs = [(random_rows(1, 16), random_nvfp4(1, 16)) for _ in range(50)]
    for id in range(5):
        stream.start(*start_of(id, random_rows(1, 16), random_nvfp4(400, 16), [1]))
        stream.answers(1)
        stream.start(*with_payload(id, requests.gemm_batch(pairs, None)))
        results = stream.answers(1)[id][1]
        assert not torch.tensor(results[:-2]).view(49, 16)[:, 2:].any()


def test_a_client_that_never_reads_stalls_only_itself(device):
    with (
        serving(device, "--max-call-bytes", str(16 << 20)) as server,
        Client(server.address, transport="stream") as client,
    ):
        client.put_weights("w", w := random_nvfp4(8192, 16))
        a = random_rows(256, 16)  # for 4 MiB of results

        def rows():
            return Scrape(server).total("rows_total")

        with RawStream(server) as deaf:
            for id in range(200):
                deaf.start(*start_of(id, a, "w", [256]))
            wait_until(rows)
            time.sleep(1)
            Product(a, w, [256]).check(client.grouped_gemm(a, "w", [256]))
            assert rows() < 50 * 256
        wait_until(lambda: Scrape(server).total("requests_total", status="CANCELLED"))
        Product(a, w, [256]).check(client.grouped_gemm(a, "w", [256]))
