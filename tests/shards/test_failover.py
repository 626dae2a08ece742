"""Calls outlive replicas that die, stop, freeze, fill up and come back."""

import asyncio
import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fp4serve_client import AsyncClient, Client, Error
from fp4serve_client._cluster import discovery
from fp4serve_client._messages import requests
from tests.support.checkpoints import SECOND
from tests.support.fleet import addresses, calls_to, frozen, kill, servers, shard
from tests.support.inputs import random_rows
from tests.support.layers import LayerOutput, random_routing
from tests.support.server import TRANSPORTS, Scrape, refused, wait_until
from tests.support.wire import RawStream, with_payload

pytestmark = pytest.mark.shards

MODEL = "ct_dsv3_w4a4"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda each: each.name)
def test_killing_a_replica_of_each_shard_under_load_fails_no_call(
    device, four, call, layer, inputs, number, tmp_path_factory
):
    """Retries are off, so only the other replica can save a call."""
    folder, done, give_up_at = tmp_path_factory.mktemp("s"), threading.Event(), time.time() + 120
    flags = ([*shard(ordinal), "--socket", folder / str(ordinal)] for ordinal in range(2))

    right = LayerOutput(layer, *inputs)

    def goes_on():
        return not done.is_set() and time.time() < give_up_at

    def load(client):
        while goes_on():
            call(client)

    async def load_async(everyone):
        async with AsyncClient(everyone, retry_seconds=0) as client:
            while goes_on():
                for out in await asyncio.gather(*(client.moe(SECOND, *inputs) for _ in "ab")):
                    right.check(out)

    def wait_for_calls(started):
        before = list(map(calls_to, started))
        wait_until(
            lambda: (
                any(each.done() for each in loads)
                or all(calls_to(it) > n + 30 for it, n in zip(started, before, strict=True))
            )
        )

    with servers(device, MODEL, *flags) as doomed, ThreadPoolExecutor(8) as pool:
        everyone = addresses([*doomed, *four[2:]])
        clients = [Client(everyone, transport=each, retry_seconds=0) for each in TRANSPORTS]
        loads = [pool.submit(load, client) for client in clients * 2]
        loads.append(pool.submit(asyncio.run, load_async(everyone)))
        try:
            for server in doomed:
                wait_for_calls([server])
                server.process.send_signal(number)
                server.process.wait()
            wait_for_calls(four[2:])
        finally:
            done.set()
        for each in loads:
            each.result()


def test_a_shard_with_no_replica_is_waited_for(device, four, call):
    with servers(device, MODEL, shard(1)) as (only,), ThreadPoolExecutor(1) as pool:
        both = addresses([four[0], only])
        with Client(both) as patient, Client(both, retry_seconds=0.2) as hasty:
            call(patient), call(hasty)
            kill(only)
            with refused("UNAVAILABLE", "no server holds experts 4-7", only.address):
                call(hasty)
            calls, waiting = calls_to(four[0]), pool.submit(call, patient)
            with servers(device, MODEL, [*shard(1), "--listen", only.address]):
                waiting.result()
                assert calls_to(four[0]) == calls + 1  # Its part was not sent again.


def test_a_server_that_comes_back_with_another_share_is_not_trusted(device, four, call):
    with servers(device, MODEL, shard(1)) as (fickle,):
        client = Client(addresses([*four[:2], fickle]))
        call(client), call(client)
    with client, servers(device, MODEL, [*shard(0), "--listen", fickle.address]) as (reborn,):
        for _ in range(6):
            call(client)
        assert calls_to(reborn)


def test_a_frozen_replica_costs_one_call_and_is_used_again_once_it_thaws(four, call, monkeypatch):
    monkeypatch.setattr(discovery, "_REFRESH_SECONDS", 0.1)
    monkeypatch.setattr(discovery, "_STRAGGLER_SECONDS", 1.0)
    with Client(addresses(four)) as client, Client(addresses(four)) as newcomer:
        call(client), call(client)
        with frozen(four[0]):
            with refused("DEADLINE_EXCEEDED", four[0].address):
                call(client, timeout=1)
            for _ in range(4):
                call(client, timeout=10), call(newcomer, timeout=10)
        calls = calls_to(four[0])
        wait_until(lambda: call(client) or calls_to(four[0]) > calls + 2)


def test_a_client_whose_calls_all_fail_finds_the_replica_that_has_recovered(
    four, call, monkeypatch
):
    def succeeds():
        with contextlib.suppress(Error):
            call(client, timeout=2)
            return True

    with Client(addresses(four)) as client:
        call(client), call(client)
        monkeypatch.setattr(discovery, "_REFRESH_SECONDS", 1000)
        with frozen(four[0]):
            assert not succeeds()
        monkeypatch.setattr(discovery, "_REFRESH_SECONDS", 0.1)
        with frozen(four[2]):
            wait_until(succeeds, seconds=20)


def test_a_layer_that_was_whole_is_waited_for_even_by_its_first_call():
    flags = (shard(ordinal, by="layers") for ordinal in range(2))
    with (
        servers("cpu", "mo_qwen3_w4a16_odd", *flags) as started,
        Client(addresses(started), retry_seconds=2) as client,
    ):
        client.info()
        kill(started[1])
        client.info()
        began = time.monotonic()
        with refused("UNAVAILABLE", SECOND):
            client.moe(SECOND, random_rows(1, 160), *random_routing(1, 6, 2))
        assert time.monotonic() - began > 1


def test_a_busy_replica_gives_way(four, call, device, inputs):
    x, ids, weights = inputs
    start, _ = with_payload(1, requests.moe(SECOND, x, ids % 4 + 4, weights, None))

    def held(resource):
        return Scrape(full).total("admission_used", resource=resource)

    with contextlib.ExitStack() as stack:
        (full,) = stack.enter_context(servers(device, MODEL, [*shard(1), "--max-streams", 1]))
        with Client([four[0].address, full.address]) as first:
            call(first)
        wait_until(lambda: not held("streams"))
        stack.enter_context(RawStream(full)).send(start)  # Its payload never comes.
        wait_until(lambda: held("inflight_bytes"))
        with Client(addresses([four[0], full, four[1]]), retry_seconds=0) as client:
            call(client), call(client)
        with (
            Client(addresses([four[0], full]), retry_seconds=0) as client,
            refused("RESOURCE_EXHAUSTED", full.address) as caught,
        ):
            call(client)
        assert caught.value.retry_after
        assert calls_to(full) == 1


def test_a_closed_client_says_so(four, call):
    with Client(addresses(four)) as client:
        call(client)
    with refused("CANCELLED", "closed"):
        call(client)
