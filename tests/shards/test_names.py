"""One DNS name may stand for all the servers, as with a headless Service."""

import socket

import pytest

from fp4serve_client import Client
from fp4serve_client._cluster import discovery
from tests.support.checkpoints import SECOND
from tests.support.fleet import calls_to, kill, servers, shard
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import free_address, refused, wait_until

pytestmark = pytest.mark.shards

IPS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]


@pytest.fixture
def port():
    return free_address().rpartition(":")[2]


def test_the_client_follows_the_name(dns, port, call, monkeypatch):
    monkeypatch.setattr(discovery, "_REFRESH_SECONDS", 0.1)
    flags = ([*shard(n), "--listen", f"{ip}:{port}"] for ip, n in zip(IPS, (0, 1, 3), strict=True))
    with (
        servers("cpu", "ct_dsv3_w4a4", *flags) as (_, second, replica),
        Client(f"shards.test:{port}", retry_seconds=0) as client,
    ):
        with refused("UNAVAILABLE", "shards.test", "not known"):
            call(client)
        dns["shards.test"] = IPS[:1]
        with refused("UNAVAILABLE", f"no server holds experts 4-7 of '{SECOND}'", IPS[0]):
            call(client)
        dns["shards.test"] = IPS[:2]
        call(client)

        dns["shards.test"] = IPS  # A new replica is found with no failure to prompt it.
        wait_until(lambda: call(client) or calls_to(replica))

        def is_left_alone():
            calls = calls_to(replica)
            call(client), call(client)
            return calls_to(replica) == calls

        dns["shards.test"] = IPS[:2]
        wait_until(is_left_alone)

        monkeypatch.setattr(discovery, "_REFRESH_SECONDS", 1000)
        dns["shards.test"] = [IPS[0], IPS[2]]  # A pod is replaced.
        kill(second)
        call(client)
        dns.clear()  # The resolver fails.
        assert client.list_weights()
        call(client)


def test_a_name_for_one_server_takes_uploads_and_follows_it(dns, port):
    a, w = random_rows(3, 32), random_nvfp4(8, 32)
    with (
        servers("cpu", None, *(["--listen", f"{ip}:{port}"] for ip in IPS[:2])) as (old, _),
        Client(f"one.test:{port}") as client,
    ):
        dns["one.test"] = [IPS[0], "::1"]  # It does not listen at the second.
        client.put_weights("w", w)
        Product(a, w, [3]).check(client.grouped_gemm(a, "w", [3]))
        assert [each.name for each in client.list_weights()] == ["w"]

        dns["one.test"] = IPS[1:2]
        kill(old)
        Product(a, w, [3]).check(client.grouped_gemm(a, w, [3]))
        with refused("NOT_FOUND", "no weights are named 'w'"):
            client.grouped_gemm(a, "w", [3])


def test_one_server_stays_in_reach_past_a_silent_address_and_a_hung_resolver(dns, port):
    w = random_nvfp4(8, 32)
    with (
        servers("cpu", None, ["--listen", f"{IPS[0]}:{port}"]),
        socket.create_server(("::1", int(port)), family=socket.AF_INET6),  # It never answers.
        Client(f"one.test:{port}") as client,
    ):
        dns["one.test"] = [IPS[0], "::1"]
        client.put_weights("a", w, timeout=10)
        dns.is_answering.clear()
        try:
            client.put_weights("b", w, timeout=10)
            assert [each.name for each in client.list_weights(timeout=10)] == ["a", "b"]
        finally:
            dns.is_answering.set()


def test_an_error_has_the_name_as_well_as_the_address(dns, port):
    dns["none.test"] = IPS[:1]
    with Client(f"none.test:{port}") as client, refused("UNAVAILABLE", "none.test", IPS[0]):
        client.info()
