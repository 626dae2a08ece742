"""What a server with no room says, and what a client does about it."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from fp4serve_client import AsyncClient, Client
from fp4serve_client._messages import requests, uploads
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from fp4serve_server.models import registry
from fp4serve_server.status import RequestError
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import (
    TRANSPORTS,
    Scrape,
    memory_of,
    open_channel,
    refused,
    serving,
    wait_until,
)
from tests.support.wire import RawStream, result_of, start_of

MIB = 1 << 20
LIMITS = {
    "max-inflight-bytes": 16 * MIB,
    "max-resident-bytes": 4 * MIB,
    "max-upload-bytes": 5 * MIB,
    "max-uploads": 2,
    "max-streams": 4,
}
K, N = 512, 512  # so a row of bfloat16 takes 1 KiB, and so does its result


@pytest.fixture(scope="module")
def server(device):
    with serving(device, *(f"--{flag}={value}" for flag, value in LIMITS.items())) as running:
        yield running


@pytest.fixture(autouse=True)
def _nothing_stays_admitted(server):
    yield
    wait_until(lambda: Scrape(server).total("admission_used") == 0)


@pytest.fixture
def w(client):
    client.put_weights("w", weights := random_nvfp4(N, K))
    return weights


def used(server, resource):
    return Scrape(server).total("admission_used", resource=resource)


def refusals(server, resource="inflight_bytes"):
    return Scrape(server).total("admission_refusals_total", resource=resource)


def claim(id, mebibytes):
    """A call that holds so much once it has begun."""
    return start_of(id, random_rows(rows := int(mebibytes * 512), K), "w", [rows])[0]


@contextlib.contextmanager
def nearly_full(server):
    with RawStream(server) as holder:
        holder.send(claim(1, 15))
        wait_until(lambda: used(server, "inflight_bytes") > 15 * MIB)
        yield


@contextlib.contextmanager
def upload_in_progress(server, stub, weights):
    before, release = used(server, "uploads"), threading.Event()
    header, *rest = uploads.put_weights("slow", weights, None)

    def messages():
        yield header
        release.wait(30)
        yield from rest

    call = stub.PutWeights.future(messages())
    wait_until(lambda: used(server, "uploads") > before)
    try:
        yield
    finally:
        release.set()
    assert call.result().weights.name == "slow"


def test_info_states_the_limits(client):
    limits = client.info().limits
    assert {flag: getattr(limits, flag.replace("-", "_")) for flag in LIMITS} == LIMITS


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_call_that_does_not_fit_is_told_when_to_come_back(server, w, transport):
    small, large = random_rows(4, K), random_rows(1024, K)
    with Client(server.address, transport=transport, retry_seconds=0) as client:
        with nearly_full(server):
            with refused("RESOURCE_EXHAUSTED", "busy", str(16 * MIB)) as caught:
                client.grouped_gemm(large, "w", [1024])
            assert 0 < caught.value.retry_after <= 1
            Product(small, w, [4]).check(client.grouped_gemm(small, "w", [4]))
        wait_until(lambda: used(server, "inflight_bytes") == 0)
        Product(large, w, [1024]).check(client.grouped_gemm(large, "w", [1024]))


def test_any_grpc_client_finds_the_wait_in_a_trailer(server, stub, w):
    request = requests.grouped_gemm(random_rows(1024, K), "w", [1024], None).whole()
    with nearly_full(server), refused("RESOURCE_EXHAUSTED") as caught:
        stub.GroupedGemm(request)
    assert 0 < float(dict(caught.value.trailing_metadata())["retry-after"]) <= 1


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_results_count_before_they_exist(server, client, w, transport):
    client.put_weights("wide", random_nvfp4(65536, 16))
    with (
        nearly_full(server),
        Client(server.address, transport=transport, retry_seconds=0) as hasty,
        refused("RESOURCE_EXHAUSTED", "busy"),
    ):
        hasty.grouped_gemm(random_rows(16, 16), "wide", [16])  # 512 bytes, for 2 MiB


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_call_that_could_never_fit_is_not_told_to_come_back(client, w):
    with refused("RESOURCE_EXHAUSTED", "--max-inflight-bytes") as caught:
        client.grouped_gemm(random_rows(9000, K), "w", [9000])
    assert caught.value.retry_after is None


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("as_a_task", [False, True], ids=["thread", "task"])
def test_a_client_tries_until_there_is_room(server, client, w, transport, as_a_task):
    a, before = random_rows(1024, K), refusals(server)

    async def call():
        async with AsyncClient(server.address, transport=transport) as own:
            return await own.grouped_gemm(a, "w", [1024])

    job = (asyncio.run, call()) if as_a_task else (client.grouped_gemm, a, "w", [1024])
    with ThreadPoolExecutor(1) as pool:
        with nearly_full(server):
            running = pool.submit(*job)
            wait_until(lambda: refusals(server) >= before + 3)
        Product(a, w, [1024]).check(running.result())


def test_a_client_backs_off_and_gives_up_within_its_deadline(server, client, w):
    with nearly_full(server):
        before, began = refusals(server), time.monotonic()
        with refused("RESOURCE_EXHAUSTED", "busy"):  # and not DEADLINE_EXCEEDED
            client.grouped_gemm(random_rows(1024, K), "w", [1024], timeout=3)
        assert time.monotonic() - began > 2
        assert 2 <= refusals(server) - before <= 13  # pauses double from 5 ms to 500 ms


def test_one_connection_cannot_take_all_the_room(server, w):
    a = random_rows(1024, K)
    with RawStream(server) as greedy, Client(server.address, retry_seconds=0) as other:
        for id in range(15):
            greedy.send(claim(id, 1))
        answers = greedy.answers(4)
        assert sorted(answers) == [11, 12, 13, 14]
        assert all(answer.failure.retry_after for answer, _ in answers.values())
        Product(a, w, [1024]).check(other.grouped_gemm(a, "w", [1024]))


@pytest.mark.parametrize(
    ("path", "resource"),
    [
        ("/fp4serve.v1.Fp4Service/PutWeights", "arriving_messages"),
        ("/grpc.health.v1.Health/Check", "health_requests"),
    ],
)
def test_one_connection_of_late_requests_keeps_nobody_out(server, channel, path, resource):
    before, release = refusals(server, resource), threading.Event()
    limit = int(Scrape(server).total("admission_limit", resource=resource))
    late = [channel.stream_unary(path).future(iter(release.wait, True)) for _ in range(limit)]
    wait_until(lambda: refusals(server, resource) > before)
    with open_channel(server) as other:
        Fp4ServiceStub(other).Info(pb.InfoRequest())
        assert HealthStub(other).Check(HealthCheckRequest()).status == 1
    release.set()
    assert sum(call.code().name == "RESOURCE_EXHAUSTED" for call in late) == limit // 4


def test_an_idle_stream_keeps_nothing_of_a_refused_message(server, client):
    def resident():
        client.put_weights("w", random_nvfp4(8, 32))  # which gives back what is only cached
        return memory_of(server, "VmRSS")

    before = resident()
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stream = stack.enter_context(RawStream(server))
            stream.send(pb.ComputeRequest(moe={}, chunk=bytes(60 * MIB)))
            assert stream.answers(1)[0][0].failure.code
        wait_until(lambda: resident() - before < 180 * MIB, 5)


def test_streams_are_bounded_and_hold_up_no_other_call(server, w):
    a = random_rows(4, K)
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(RawStream(server)).send(claim(1, 1))
        wait_until(lambda: used(server, "inflight_bytes") > 4 * MIB)
        time.sleep(1.1)  # Only an open call keeps a stream from being evicted now.
        with Client(server.address, transport="stream", retry_seconds=0) as late:
            with refused("RESOURCE_EXHAUSTED", "4 of 4 streams") as caught:
                late.grouped_gemm(a, "w", [4])
            assert caught.value.retry_after
        with Client(server.address, transport="unary") as unary:
            Product(a, w, [4]).check(unary.grouped_gemm(a, "w", [4]))


def test_the_stream_that_has_been_idle_longest_makes_room_for_a_new_one(server, w):
    a, before = random_rows(4, K), Scrape(server)
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(RawStream(server)) for _ in range(4)]
        for stream in [*streams, streams[0]]:
            stream.start(*start_of(1, a, "w", [4]))
            stream.answers(1)
        time.sleep(1.1)
        with Client(server.address, transport="stream", retry_seconds=0) as late:
            Product(a, w, [4]).check(late.grouped_gemm(a, "w", [4]))
            assert used(server, "streams") == 4
        with refused("UNAVAILABLE", "idle stream"):
            list(streams.pop(1).replies)
        for stream in streams:
            stream.start(*start_of(2, a, "w", [4]))
            Product(a, w, [4]).check(result_of(*stream.answers(1)[2]))
    faults = [
        each.total("requests_total", status="UNAVAILABLE") for each in (before, Scrape(server))
    ]
    assert faults[0] == faults[1]


def test_uploads_in_progress_are_bounded_in_number_and_in_bytes(server, client, stub):
    small, large = random_nvfp4(8, 32), random_nvfp4(2560, 2048)  # 2.8 MiB
    with Client(server.address, retry_seconds=0) as hasty, ThreadPoolExecutor(1) as pool:
        with upload_in_progress(server, stub, large):
            with refused("RESOURCE_EXHAUSTED", "busy", "upload bytes"):
                hasty.put_weights("w", large)
            with upload_in_progress(server, stub, large[:8]):
                with refused("RESOURCE_EXHAUSTED", "2 of 2 uploads"):
                    hasty.put_weights("w", small)
                patient = pool.submit(client.put_weights, "w", small)
        assert patient.result().name == "w"


def test_resident_bytes_are_bounded_and_a_replacement_counts_once(client):
    large = random_nvfp4(2560, 2048)
    kept = client.put_weights("first", large)
    assert client.put_weights("first", large) == kept
    with refused("RESOURCE_EXHAUSTED", "--max-resident-bytes", str(kept.resident_bytes)) as caught:
        client.put_weights("second", large)
    assert caught.value.retry_after is None
    assert client.list_weights() == [kept]
    client.delete_weights("first")
    client.put_weights("second", large)


def test_padding_counts_as_resident(client):
    """These take 1 MiB as they are sent, but each expert is padded to a tile."""
    with refused("RESOURCE_EXHAUSTED", "--max-resident-bytes"):
        client.put_weights("thin", random_nvfp4(1024, 1, 1808))


def test_names_are_bounded(monkeypatch, client):
    monkeypatch.setattr(registry, "MAX_NAMES", 0)
    with pytest.raises(RequestError, match="names, which is the limit"):
        registry.Registry({}, MIB).check_room("w", 0)
    assert client.info().limits.max_names == 16_384


def test_millions_of_empty_problems_are_refused_before_they_are_parsed(channel):
    request = pb.GroupedGemmRequest(problems=[{}]).SerializeToString() * 2_000_000
    with refused("INVALID_ARGUMENT", "problems: there are far more values"):
        channel.unary_unary("/fp4serve.v1.Fp4Service/GroupedGemm")(request)
