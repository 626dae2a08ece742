"""A device that runs out of memory, crashes or hangs."""

import contextlib
import subprocess
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fp4serve_client import Client
from fp4serve_server.cli.local import LocalServer
from tests.support.fault_injector import GREEDY_ROWS
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import (
    PATIENT,
    TRANSPORTS,
    Scrape,
    events,
    free_address,
    get,
    open_channel,
    probe,
    refused,
    serving,
    wait_until,
)

HEALTH = health_pb2.HealthCheckResponse


@contextlib.contextmanager
def one_client_of_each_kind(server):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Client(server.address, transport=each, retry_seconds=0))
            for each in TRANSPORTS
        ]


def test_running_out_of_memory_fails_one_call_of_a_batch(device, fault_injector):
    w, rows = random_nvfp4(8, 32), [random_rows(count, 32) for count in (4, GREEDY_ROWS, 5)]
    with (
        serving(device, *PATIENT) as server,
        one_client_of_each_kind(server) as clients,
        ThreadPoolExecutor(3) as pool,
    ):
        clients[0].put_weights("w", w)
        calls = zip(clients, rows, strict=True)
        running = [pool.submit(client.grouped_gemm, a, "w", [len(a)]) for client, a in calls]
        with refused("RESOURCE_EXHAUSTED", "out of memory"):
            running[1].result()
        for a, each in zip(rows[::2], running[::2], strict=True):
            Product(a, w, [len(a)]).check(each.result())
        Product(rows[0], w, [4]).check(clients[1].grouped_gemm(rows[0], "w", [4]))
        assert [probe(server, name) for name in ("/livez", "/readyz")] == [200, 200]


@pytest.mark.gpu
def test_an_upload_that_the_gpu_has_no_room_for_leaves_the_old_weights(monkeypatch):
    fraction = (810 << 20) / torch.cuda.get_device_properties().total_memory
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", f"per_process_memory_fraction:{fraction:.6f}")
    a, w = random_rows(4, 32), random_nvfp4(8, 32)
    with serving("cuda", "--batch-bytes", str(1 << 20)) as server, Client(server.address) as client:
        kept = client.put_weights("w", w)
        with refused("RESOURCE_EXHAUSTED", "out of memory"):
            client.put_weights("w", random_nvfp4(100, 4096, 4096))  # 900 MiB
        assert client.list_weights() == [kept]
        Product(a, w, [4]).check(client.grouped_gemm(a, "w", [4]))


@pytest.mark.parametrize(("fault", "said"), [("crash", "assert"), ("hang", "is stuck, after 2 s")])
def test_a_broken_device_fails_every_call_and_ends_the_process(device, fault_injector, fault, said):
    flags = (*PATIENT, "--no-batching", "--hang-seconds", "2", "--log-format", "json")
    with (
        serving(device, *flags) as server,
        open_channel(server) as channel,
        one_client_of_each_kind(server) as clients,
        ThreadPoolExecutor(9) as pool,
    ):
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == HEALTH.SERVING
        clients[0].put_weights("w", random_nvfp4(8, 32))
        call = (random_rows(4, 32), "w", [4])
        for client in clients:
            client.grouped_gemm(*call)

        fault_injector.order(fault)
        running = [pool.submit(client.grouped_gemm, *call) for client in clients * 3]
        assert next(health).status == HEALTH.NOT_SERVING
        assert [probe(server, name) for name in ("/livez", "/readyz")] == [503, 503]
        errors = [each.exception() for each in running]
        assert [error.code.name for error in errors] == ["UNAVAILABLE"] * 9
        assert sum("device has failed" in error.message for error in errors) >= 6  # the queued
        assert server.process.wait(10) == 1
        ours = [line for line in server.log().splitlines() if "CRITICAL" in line]
        assert len(ours) == 1
        assert said in ours[0]


def test_an_event_loop_that_is_stuck_ends_the_process(fault_injector):
    """As it is in a CUDA call that waits for a kernel which never finishes."""
    with (
        LocalServer("cpu", None, "--hang-seconds", "1", "--log-format", "json") as server,
        Client(server.address, retry_seconds=0) as client,
        fault_injector.holding("loop"),
    ):
        with refused("UNAVAILABLE"):
            client.list_weights()
        assert server.process.wait(10) == 1
        (event,) = events(server, "the device has failed")
    assert event["error"] == "the event loop is stuck, after 1 s"


def test_an_idle_server_and_a_steady_stream_of_batches_are_no_hang(device):
    with serving(device, "--hang-seconds", "1") as server, Client(server.address) as client:
        client.put_weights("w", random_nvfp4(8, 32))
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2)
        with ThreadPoolExecutor(4) as pool:
            a = random_rows(4, 32)
            list(pool.map(lambda _: client.grouped_gemm(a, "w", [4]), range(3000)))
        assert Scrape(server).total("rows_total") == 12_000


def test_a_server_is_alive_but_not_ready_until_its_weights_are_loaded(fault_injector, tmp_path):
    store, metrics, address = ("--store", str(tmp_path / "store")), free_address(), free_address()
    with serving("cpu", *store) as server, Client(server.address) as client:
        kept = client.put_weights("w", random_nvfp4(8, 32))

    def status(name):
        with contextlib.suppress(urllib.error.URLError):
            return get(f"http://{metrics}/{name}")[0]

    command = [sys.executable, "-m", "fp4serve_server", "serve", "--device", "cpu", *store]
    with contextlib.ExitStack() as stack:
        with fault_injector.holding("store"):
            process = subprocess.Popen([*command, "--listen", address, "--metrics", metrics])
            stack.callback(process.wait)
            stack.callback(process.terminate)
            wait_until(lambda: status("livez") == 200)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1)
            assert status("readyz") == 503
            with refused("UNAVAILABLE"):
                Client(address).list_weights()
        wait_until(lambda: status("readyz") == 200)
        assert Client(address).list_weights() == [kept]
