"""Clients outlive a server that stops, dies, comes back or ends their streams."""

import asyncio
import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from fp4serve_client import AsyncClient, Client, Credentials, Error, _retry
from fp4serve_client._transport import auto
from fp4serve_client._transport.shm import ShmTransport
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.cli.local import LocalServer
from tests.support.certs import Authority
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import (
    PATIENT,
    TRANSPORTS,
    Scrape,
    free_address,
    refused,
    serving,
    wait_until,
)


def answers(client):
    try:
        return bool(client.info())
    except Error:
        return False


def test_clients_follow_a_server_through_a_kill_and_a_stop(device, reports, tmp_path_factory):
    address, path = free_address(), tmp_path_factory.mktemp("s") / "socket"
    a, w = random_rows(3, 32), random_nvfp4(8, 32)
    settings = {"on_report": reports.append, "retry_seconds": 0}
    busy = [Client(address, transport=each, **settings) for each in ("auto", "stream")]
    idle = [Client(address, transport=each, **settings) for each in ("auto", "stream")]

    def call_all():
        for client in busy + idle:
            wait_until(lambda client=client: answers(client))
            Product(a, w, [3]).check(client.grouped_gemm(a, w, [3]))
        return [report.transport for report in reports[-4:]]

    def queue_calls(server, pool):
        busy[0].put_weights("w", w)
        running = [pool.submit(client.grouped_gemm, a, "w", [3]) for client in busy]
        wait_until(lambda: Scrape(server).total("queue_depth") == 2)
        return running

    with ThreadPoolExecutor(2) as pool:
        with serving(device, "--listen", address, *PATIENT, path=path) as server:
            assert call_all() == ["shared", "stream"] * 2
            running = queue_calls(server, pool)
            server.process.kill()
            assert [each.exception().code.name for each in running] == ["UNAVAILABLE"] * 2

        with serving(device, "--listen", address, *PATIENT, path=path) as server:
            assert call_all() == ["shared", "stream"] * 2
            running, began = queue_calls(server, pool), time.monotonic()
            server.process.terminate()
            for each in running:
                Product(a, w, [3]).check(each.result())
            assert server.process.wait(30) == 0
            assert time.monotonic() - began < 7  # Idle clients did not hold it for the whole grace.
            assert not path.exists()
        for client in busy:
            with refused("UNAVAILABLE", address):
                client.grouped_gemm(a, w, [3])

    with LocalServer(device, None, "--listen", address):
        assert call_all() == ["stream"] * 4
        with refused("FAILED_PRECONDITION", "without --socket"):
            Client(address, transport="shared").grouped_gemm(a, w, [3])


def test_a_signal_handler_may_close_the_client_that_it_interrupts(device):
    def interrupt():
        wait_until(lambda: Scrape(server).total("queue_depth") == 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    with serving(device, *PATIENT) as server, ThreadPoolExecutor(1) as pool:
        for transport in ("shared", "stream"):
            client = Client(server.address, transport=transport)
            client.put_weights("w", random_nvfp4(8, 32))
            before = signal.signal(signal.SIGUSR1, lambda *_, client=client: client.close())
            interrupting = pool.submit(interrupt)
            try:
                with refused("CANCELLED", "closed"):
                    client.grouped_gemm(random_rows(1, 32), "w", [1])
            finally:
                interrupting.result()
                signal.signal(signal.SIGUSR1, before)
            wait_until(lambda: Scrape(server).total("queue_depth") == 0)


def test_closing_a_client_fails_the_calls_of_its_other_threads(device):
    with serving(device, *PATIENT) as server, ThreadPoolExecutor(3) as pool:
        for transport in TRANSPORTS:
            with Client(server.address, transport=transport) as client:
                client.put_weights("w", random_nvfp4(8, 32))
                call = (client.grouped_gemm, random_rows(1, 32), "w", [1])
                running = [pool.submit(*call) for _ in range(3)]
                wait_until(lambda: Scrape(server).total("queue_depth") == 3)
            assert [each.exception().code.name for each in running] == ["CANCELLED"] * 3
            wait_until(lambda: Scrape(server).total("queue_depth") == 0)
        assert Scrape(server).total("rows_total") == 0


def test_calls_outlive_their_server_if_it_has_a_store(device, reports, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("s"), free_address()
    flags = ("--listen", address, "--store", str(folder / "store"))
    a, w = random_rows(3, 32), random_nvfp4(8, 32)
    clients = [Client(address, transport=each, on_report=reports.append) for each in TRANSPORTS]

    async def call_as_a_task(transport):
        async with AsyncClient(address, transport=transport, on_report=reports.append) as client:
            return await client.grouped_gemm(a, "w", [3])

    with ThreadPoolExecutor(8) as pool:
        with serving(device, *flags, *PATIENT, path=folder / "socket") as server:
            for client in clients:
                client.put_weights("w", w)
            clients[0].put_weights("old", w)
            running = [pool.submit(each.grouped_gemm, a, "w", [3]) for each in clients]
            running += [pool.submit(asyncio.run, call_as_a_task(each)) for each in TRANSPORTS[:2]]
            wait_until(lambda: Scrape(server).total("queue_depth") == 5)
            server.process.kill()
        changes = [
            pool.submit(clients[0].put_weights, "new", w),
            pool.submit(clients[1].delete_weights, "old"),
        ]
        with serving(device, *flags, path=folder / "socket"):
            for each in running:
                Product(a, w, [3]).check(each.result())
            assert [each.exception() for each in changes] == [None, None]
            assert [each.name for each in clients[2].list_weights()] == ["new", "w"]
    assert {report.transport for report in reports} == set(TRANSPORTS)


def test_a_server_that_stays_away_is_given_up_at_the_deadline():
    with LocalServer("cpu") as server:
        (client := Client(server.address)).info()
    began = time.monotonic()
    with refused("UNAVAILABLE", server.address):
        client.info(timeout=2)
    assert 1 < time.monotonic() - began < 10


def test_a_stop_under_load_fails_no_call_but_as_unavailable():
    a, w = random_rows(3, 32), random_nvfp4(8, 32)
    expected = Product(a, w, [3])

    def call_until_it_fails(transport):
        with Client(server.address, transport=transport, retry_seconds=0) as client:
            while True:
                expected.check(client.grouped_gemm(a, w, [3]))

    with serving("cpu") as server, ThreadPoolExecutor(24) as pool:
        running = [pool.submit(call_until_it_fails, each) for each in TRANSPORTS + ["unary"] * 21]
        wait_until(lambda: Scrape(server).total("rows_total") > 600)
        server.process.terminate()
        assert {each.exception().code.name for each in running} == {"UNAVAILABLE"}


def test_a_server_that_goes_before_its_socket_is_opened_is_unavailable(monkeypatch):
    def late(*arguments):
        server.process.kill()
        server.process.wait()
        return ShmTransport(*arguments)

    monkeypatch.setattr(auto, "ShmTransport", late)
    with serving("cpu") as server, refused("UNAVAILABLE"):
        client = Client(server.address, transport="shared", retry_seconds=0)
        client.grouped_gemm(random_rows(3, 32), "w", [3])


@contextlib.contextmanager
def mock_server(methods):
    service = grpc.method_handlers_generic_handler("fp4serve.v1.Fp4Service", methods)
    with ThreadPoolExecutor(2) as pool:
        mock = grpc.server(pool, [service])
        address = f"127.0.0.1:{mock.add_insecure_port('127.0.0.1:0')}"
        mock.start()
        try:
            yield address
        finally:
            mock.stop(0).wait()


@pytest.mark.parametrize("transport", ["stream", "unary"])
def test_an_internal_error_from_the_server_is_not_retried(transport):
    """It has a request id, even if it reads like a proxy's reset."""
    calls = []

    def fail(_, context):
        calls.append(context)
        context.set_trailing_metadata([("x-request-id", "7")])
        context.abort(grpc.StatusCode.INTERNAL, "Received RST_STREAM with error code 2")

    info = pb.InfoResponse(limits={"max_call_bytes": 1 << 20}).SerializeToString()
    methods = {
        "Info": grpc.unary_unary_rpc_method_handler(lambda *_: info),
        "GroupedGemm": grpc.unary_unary_rpc_method_handler(fail),
        # A stream that failed before its first request would be replaced, which is no retry.
        "Compute": grpc.stream_stream_rpc_method_handler(lambda it, rpc: fail(next(it), rpc)),
    }
    with (
        mock_server(methods) as address,
        Client(address, transport=transport) as client,
        refused("INTERNAL", "RST_STREAM"),
    ):
        client.grouped_gemm(random_rows(1, 32), "w", [1], timeout=10)
    assert len(calls) == 1


def test_a_retry_that_could_only_expire_does_not_hide_the_cause(monkeypatch):
    def refuse(_, context):
        calls.append(context)
        if len(calls) > 1:
            time.sleep(0.5)
        context.set_trailing_metadata([("retry-after", str(context.time_remaining() - 0.08))])
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the server is busy")

    monkeypatch.setattr(_retry, "_JITTER", 1)
    calls = []
    with (
        mock_server({"Info": grpc.unary_unary_rpc_method_handler(refuse)}) as address,
        Client(address) as client,
        refused("RESOURCE_EXHAUSTED", "busy"),
    ):
        client.info(timeout=3)
    assert len(calls) == 1


def test_renewed_certificates_are_read_when_the_client_reconnects(tmp_path):
    address, a, w = free_address(), random_rows(3, 32), random_nvfp4(8, 32)

    def renew():
        """A new authority overwrites every file."""
        authority = Authority(tmp_path)
        certificate, key = authority.issue("server")
        own = dict(zip(("cert_file", "key_file"), authority.issue("client"), strict=True))
        tls = "--tls-cert", certificate, "--tls-key", key, "--tls-client-ca", authority.certificate
        return tls, Credentials(ca_file=authority.certificate, **own)

    flags, credentials = renew()
    clients = [Client(address, transport=each, credentials=credentials) for each in TRANSPORTS]
    clients.append(Client([address], credentials=credentials))
    for _ in range(2):
        with serving("cpu", "--listen", address, *flags):
            for client in clients:
                Product(a, w, [3]).check(client.grouped_gemm(a, w, [3], timeout=20))
        renew()


def test_one_more_client_is_served_when_every_stream_is_idle():
    """Each client whose stream was ended for another's reconnects, even with retries off."""
    a, w = random_rows(3, 32), random_nvfp4(8, 32)
    with LocalServer("cpu") as server, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(server.address, retry_seconds=0)) for _ in range(257)]
        assert clients[0].info().limits.max_streams == 256
        for client in clients[:-1]:
            client.grouped_gemm(a, w, [3])
        time.sleep(1.5)
        for client in [clients[-1], *clients[:10]]:
            Product(a, w, [3]).check(client.grouped_gemm(a, w, [3], timeout=5))
