"""A server that is frozen or slow costs a caller no more than it must."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fp4serve_client import AsyncClient, Client, Error, _connection
from fp4serve_client._transport import stream
from tests.support.fleet import addresses, calls_to, frozen, part_of, servers, upload
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.layers import LayerOutput, random_call, random_layer
from tests.support.server import PATIENT, TRANSPORTS, Scrape, memory_of, refused, serving

THIS_PROCESS = SimpleNamespace(process=SimpleNamespace(pid=os.getpid()))


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with servers("cpu", None, *(["--socket", folder / name] for name in "ab")) as started:
        yield started


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.timeout(120)
def test_stalled_shards_fail_a_call_at_its_deadline(two, transport):
    whole = random_layer(2, 32, 16)
    given = random_call(4, whole)
    for expert, server in enumerate(two):
        upload(server, "split", part_of(whole, expert, expert + 1))
    with Client(addresses(two), transport=transport) as client:
        client.moe("split", *given)
        with frozen(two[0]), frozen(two[1]):
            for timeout in [0.02] * 20 + [1e-5] * 500:
                began = time.monotonic()
                with refused("DEADLINE_EXCEEDED"):
                    client.moe("split", *given, timeout=timeout)
                assert time.monotonic() - began < 5
        LayerOutput(whole, *given).check(client.moe("split", *given))


@pytest.mark.parametrize("transport", ["shared", "stream"])
def test_a_call_that_expired_is_not_counted_as_cancelled(transport):
    """The server reads the request and its cancellation together, so its own clock cannot tell."""
    a = random_rows(1, 32)
    with serving("cpu", *PATIENT) as server, Client(server.address, transport=transport) as client:
        client.put_weights("w", random_nvfp4(8, 32))
        client.grouped_gemm(a, "w", [1])
        with frozen(server), refused("DEADLINE_EXCEEDED"):
            client.grouped_gemm(a, "w", [1], timeout=2)
        client.grouped_gemm(a, "w", [1])
        scrape = Scrape(server)
    assert scrape.total("requests_total", status="DEADLINE_EXCEEDED") == 1
    assert scrape.total("requests_total", status="CANCELLED") == 0


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("rows", [13_000, 16_000], ids=["one chunk", "two chunks"])
def test_calls_that_expire_on_a_stalled_server_leave_no_memory(two, transport, rows):
    upload(two[0], "layer", layer := random_layer(2, 32, 16))
    x, *routing = random_call(rows, layer, top_k=1)  # They take about 1 MB.

    def expire(_):
        try:  # `refused` would keep the tensors alive in a reference cycle.
            client.moe("layer", x.clone(), *routing, timeout=0.02)
        except Error as error:
            return error.code.name

    with Client(two[0].address, transport=transport) as client, ThreadPoolExecutor(10) as pool:
        client.moe("layer", *random_call(1, layer))
        with frozen(two[0]):
            list(pool.map(expire, range(30)))
            before = memory_of(THIS_PROCESS, "VmRSS")
            assert set(pool.map(expire, range(500))) == {"DEADLINE_EXCEEDED"}
            assert memory_of(THIS_PROCESS, "VmRSS") - before < 100 << 20
        client.moe("layer", *random_call(1, layer))


@pytest.mark.parametrize(
    ("transport", "is_async"), [*((each, False) for each in TRANSPORTS), ("shared", True)]
)
@pytest.mark.timeout(120)
def test_a_frozen_replica_is_given_up_even_with_no_timeout(two, reports, transport, is_async):
    layer = random_layer(2, 32, 16)
    given = random_call(4, layer)
    for server in two:
        upload(server, "layer", layer)
    kind = AsyncClient if is_async else Client
    client = kind(addresses(two), transport=transport, on_report=reports.append, retry_seconds=0)

    def call_each():
        for _ in two:
            out = client.moe("layer", *given, timeout=None)
            LayerOutput(layer, *given).check(asyncio.run(out) if is_async else out)

    call_each()
    with frozen(two[0]):
        began = time.monotonic()
        call_each()
        assert time.monotonic() - began < 15
    assert [report.address for report in reports] == [*addresses(two), *[two[1].address] * 2]
    assert {report.transport for report in reports} == {transport}


@pytest.mark.timeout(120)
def test_a_lone_frozen_server_is_given_up_too(two, monkeypatch):
    monkeypatch.setattr(_connection, "_PROBE_SECONDS", 0.2)
    upload(two[0], "layer", layer := random_layer(2, 32, 16))
    with Client(two[0].address, transport="shared", retry_seconds=0) as client:
        client.moe("layer", *random_call(1, layer))
        with frozen(two[0]), refused("UNAVAILABLE", "stopped responding"):
            client.moe("layer", *random_call(1, layer), timeout=None)


def test_a_replica_that_is_busy_with_a_long_batch_is_waited_for(fault_injector, tmp_path_factory):
    layer, folder = random_layer(2, 32, 16), tmp_path_factory.mktemp("s")
    given = random_call(4, layer)
    with (
        servers("cpu", None, *(["--socket", folder / name] for name in "ab")) as started,
        Client(addresses(started), retry_seconds=0) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        for server in started:
            upload(server, "layer", layer)
        with fault_injector.holding():
            running = pool.submit(client.moe, "layer", *given, timeout=None)
            time.sleep(7)
        LayerOutput(layer, *given).check(running.result())
        assert list(map(calls_to, started)) == [1, 0]


@pytest.mark.parametrize("threads", [1, 4])
def test_no_call_waits_for_an_idle_streams_pause_to_run_out(two, threads, monkeypatch):
    monkeypatch.setattr(stream, "_RECEIVER_PAUSE_SECONDS", 20)
    upload(two[0], "layer", layer := random_layer(2, 32, 16))
    two_chunks = random_call(16_000, layer, top_k=1)
    calls = [*(random_call(1, layer) for _ in range(20)), two_chunks]

    def call(given):
        LayerOutput(layer, *given).check(client.moe("layer", *given, timeout=10))

    with Client(two[0].address, transport="stream") as client, ThreadPoolExecutor(threads) as pool:
        list(pool.map(call, calls * 5))
        time.sleep(0.1)
        with frozen(two[0]), refused("DEADLINE_EXCEEDED"):
            client.moe("layer", *two_chunks, timeout=0.1)
        call(calls[0])
