"""Starting, being found, and stopping."""

import re
import signal
import socket
import threading

import pytest
import torch
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from fp4serve_client import Client
from fp4serve_client._messages import requests, uploads
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from fp4serve_server import __version__
from fp4serve_server.address import Address
from fp4serve_server.cli.local import LocalServer
from fp4serve_server.errors import StartupError
from fp4serve_server.observability.http import MetricsServer
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import Scrape, get, open_channel, probe, refused, wait_until

SERVICE = "fp4serve.v1.Fp4Service"


def wait_until_computing(server):
    """Half a second of CPU time is far more than receiving a call takes."""
    busy = Scrape(server).total("process_cpu_seconds_total") + 0.5
    wait_until(lambda: Scrape(server).total("process_cpu_seconds_total") > busy)


def test_info(client, device):
    info = client.info()
    assert info.version == __version__
    assert torch.device(info.device).type == device
    assert info.kernels[-1].startswith({"cpu": "cpu", "cuda": "portable"}[device])
    assert info.excluded_kernels == ()
    assert (info.limits.max_message_bytes, info.limits.max_groups) == (64 << 20, 1024)


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health(channel, service):
    reply = health_pb2_grpc.HealthStub(channel).Check(
        health_pb2.HealthCheckRequest(service=service)
    )
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_health_of_an_unknown_service(channel):
    health = health_pb2_grpc.HealthStub(channel)
    request = health_pb2.HealthCheckRequest(service="other")
    with refused("NOT_FOUND"):
        health.Check(request)
    assert next(health.Watch(request)).status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN


def test_reflection(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
    assert "GroupedGemm" in DescriptorPool(database).FindServiceByName(SERVICE).methods_by_name


def test_probes(server):
    assert [probe(server, name) for name in ("/livez", "/readyz", "/other")] == [200, 200, 404]


def test_a_wrong_path_is_told_the_right_ones(server):
    root = server.metrics_url.removesuffix("/metrics")
    paths = re.findall(r"/[\w/]+", get(f"{root}/")[1])
    assert paths == ["/metrics", "/metrics/experts", "/livez", "/readyz"]
    assert {probe(server, path) for path in paths} == {200}


def test_alive_comes_before_ready():
    with MetricsServer(Address("127.0.0.1", 0)) as monitor:
        statuses = [get(f"http://{monitor.address}/{name}")[0] for name in ("livez", "readyz")]
    assert statuses == [200, 503]


@pytest.mark.parametrize("flag", ["--listen", "--metrics"])
def test_a_port_in_use_is_an_error(server, flag):
    with pytest.raises(StartupError, match=f"listen on {server.address}: Address already in use"):
        LocalServer("cpu", None, flag, server.address)


def test_a_name_is_refused_if_any_of_its_addresses_is_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = Address("localhost", taken.getsockname()[1])
        with pytest.raises(StartupError, match="in use"):
            address.check_free()


@pytest.mark.parametrize("text", ["127.0.0.1:0", "localhost:65535", "[::1]:80"])
def test_addresses_read_back(text):
    assert str(Address.parse(text)) == text


@pytest.mark.parametrize("text", ["", "50051", ":50051", "host", "host:65536", "::1:80", "h:-1"])
def test_what_is_not_an_address(text):
    with pytest.raises(StartupError, match="is not HOST:PORT"):
        Address.parse(text)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_accepted_calls_finish_and_refuses_new_ones(device, number):
    header, *chunks = uploads.put_weights("w", random_nvfp4(8, 32), None)
    sent, release = threading.Event(), threading.Event()

    def slow():
        yield header
        sent.set()
        release.wait(30)
        yield from chunks

    with LocalServer(device) as server, open_channel(server) as channel:
        stub = Fp4ServiceStub(channel)
        accepted = stub.PutWeights.future(slow())
        sent.wait()
        with Client(server.address) as client:
            client.info()
            server.process.send_signal(number)
            wait_until(lambda: probe(server, "/readyz") == 503)
        # One that got in just before the port closed would retry for longer than the grace.
        with (
            Client(server.address, retry_seconds=0) as late,
            refused("UNAVAILABLE", server.address),
        ):
            late.info()
        release.set()
        assert accepted.result().weights.name == "w"
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log()


def test_health_watches_are_told_of_a_stop_and_end():
    status = health_pb2.HealthCheckResponse
    with LocalServer("cpu") as server, open_channel(server) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        gone, watch = (health.Watch(health_pb2.HealthCheckRequest()) for _ in range(2))
        assert [next(each).status for each in (gone, watch)] == [status.SERVING] * 2
        gone.cancel()
        server.process.terminate()
        assert [reply.status for reply in watch] == [status.NOT_SERVING]
        assert server.process.wait(30) == 0


def test_calls_that_outlast_the_grace_are_abandoned():
    release = threading.Event()

    def stalled():
        yield next(uploads.put_weights("other", random_nvfp4(8, 32), None))
        release.wait(60)

    with LocalServer("cpu", None, "--no-batching") as server, open_channel(server) as channel:
        stub = Fp4ServiceStub(channel)
        stub.PutWeights(uploads.put_weights("w", random_nvfp4(65536, 2048), None))
        minutes = requests.gemm_batch([(random_rows(1, 2048), "w")] * 500, None).whole()
        calls = [stub.PutWeights.future(stalled()), stub.GroupedGemm.future(minutes)]
        wait_until_computing(server)
        server.process.terminate()
        assert server.process.wait(20) == 0
        release.set()
        assert [call.code().name for call in calls] == ["UNAVAILABLE"] * 2
        assert "Traceback" not in server.log()


def test_a_call_that_expires_in_the_queue_is_never_launched():
    with LocalServer("cpu", None, "--no-batching") as server, Client(server.address) as client:
        client.put_weights("w", random_nvfp4(32, 2048, 2048))
        client.gemm_batch([(random_rows(0, 2048), ("w", 0))])  # Connecting could use up a timeout.
        with open_channel(server) as channel:
            slow = requests.gemm_batch([(random_rows(1, 2048), ("w", 0))] * 600, None).whole()
            running = Fp4ServiceStub(channel).GroupedGemm.future(slow)
            wait_until_computing(server)
            with refused("DEADLINE_EXCEEDED"):
                client.gemm_batch([(random_rows(1, 2048), ("w", 0))], timeout=0.3)
            running.result()
        client.gemm_batch([(random_rows(1, 2048), ("w", 0))])  # waits for the queue to empty
        scrape = Scrape(server)
    assert scrape.total("rows_total") == 601
    assert scrape.total("requests_total", status="DEADLINE_EXCEEDED") == 1


def test_flags_set_the_limits_and_the_kernel(device):
    kernel = {"cpu": "cpu", "cuda": "portable-16x64"}[device]
    flags = ["--max-message-bytes", str(2 << 20), "--max-upload-bytes", "5000"]
    flags += ["--max-call-bytes", str(3 << 20)]
    reports = []
    with (
        LocalServer(device, kernel, *flags) as server,
        Client(server.address, on_report=reports.append) as client,
    ):
        a, w = random_rows(500, 64), random_nvfp4(100, 64)
        client.put_weights("w", w)
        for weights in ("w", w):
            Product(a, w, [500]).check(client.grouped_gemm(a, weights, [500]))
        assert [report.kernels for report in reports] == [client.info().kernels] * 2
        assert client.info().kernels == (kernel,)
        with refused("RESOURCE_EXHAUSTED", "7200 bytes", "limit of 5000"):
            client.put_weights("w", random_nvfp4(200, 64))
        with refused("RESOURCE_EXHAUSTED", str(3 << 20), "--max-call-bytes"):
            client.grouped_gemm(random_rows(16_000, 64), "w", [16_000])
        with (
            Client(server.address, transport="unary") as unary,
            refused("RESOURCE_EXHAUSTED", str(2 << 20), "--max-message-bytes"),
        ):
            unary.grouped_gemm(random_rows(12_000, 64), "w", [12_000])
