"""gRPC copies unary messages on the event loop, so it must find their pages already mapped."""

import mmap
import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fp4serve_client import Client
from fp4serve_client._messages import requests
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from tests.support.injection import run_in_children
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import Scrape, memory_of, open_channel, refused, serving, wait_until

GLIBC = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
MIB = 1 << 20
ROWS = 7936  # With 4,096 columns, they take 62 MiB.
GROUPED_GEMM = "/fp4serve.v1.Fp4Service/GroupedGemm"

# The reserve is not ready for as long as the gate exists.
GATED_RESERVE = """if 1:
    import asyncio, pathlib
    from fp4serve_server import heap

    async def wait(_, gate=pathlib.Path({gate!r})):
        while gate.exists():
            await asyncio.sleep(0.01)
    heap.Reserve.wait = wait
"""

pytestmark = pytest.mark.skipif(GLIBC < (2, 35), reason="needs glibc 2.35")


@pytest.fixture
def gate(monkeypatch, tmp_path):
    run_in_children(monkeypatch, tmp_path, GATED_RESERVE.format(gate=str(tmp_path / "gate")))
    return tmp_path / "gate"


def arriving(server):
    return Scrape(server).total("admission_used", resource="arriving_messages")


def bytes_faulted_on_the_loop(server, function, *arguments):
    def faults():
        stat = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/stat").read_text()
        return int(stat.rpartition(")")[2].split()[7])

    before = faults()
    function(*arguments)
    return (faults() - before) * mmap.PAGESIZE


@pytest.mark.parametrize(
    ("n", "k", "limit"),
    [(16, 4096, "64MiB"), (4096, 16, "64MiB"), (16, 3 * 4096, "192MiB")],
    ids=["request", "response", "raised limit"],
)
def test_a_message_near_the_limit(device, n, k, limit):
    def bytes_faulted_by_a_call(weights):
        return bytes_faulted_on_the_loop(server, client.grouped_gemm, a, weights, [ROWS])

    a, w = torch.ones(ROWS, k, dtype=torch.bfloat16), random_nvfp4(n, k)
    with (
        serving(device, "--max-message-bytes", limit) as server,
        Client(server.address, transport="unary") as client,
    ):
        for weights in (w, "w", "w"):  # The first precedes any upload, and the rest follow one.
            assert bytes_faulted_by_a_call(weights) < 16 * MIB
            client.put_weights("w", w)
        assert any(bytes_faulted_by_a_call("w") < MIB for _ in range(12))


def test_a_burst_that_outgrows_the_reserve(device):
    def burst():
        for response in [call.future(request) for _ in range(12)]:
            out = bytearray(response.result().results[0].out.data)
            right.check(torch.frombuffer(out, dtype=torch.float32).view(ROWS, 16)[::97])

    a, w = random_rows(ROWS, 4096), random_nvfp4(16, 4096)
    right = Product(a[::97], w, [len(a[::97])])
    # It is serialised beforehand, or the client would be too slow for the requests to pile up.
    request = requests.grouped_gemm(a, w, [ROWS], torch.float32).whole().SerializeToString()
    with serving(device) as server, open_channel(server) as channel:
        call = channel.unary_unary(GROUPED_GEMM, None, pb.GroupedGemmResponse.FromString)
        assert bytes_faulted_on_the_loop(server, burst) < a.nbytes


def test_unread_responses_that_outgrow_the_reserve():
    def call_without_reading():
        for count in range(1, 11):
            unread.append(channel.unary_stream(GROUPED_GEMM)(request))
            wait_until(lambda count=count: Scrape(server).total("requests_total") == count)

    a, w, unread = random_rows(ROWS, 16), random_nvfp4(4096, 16), []
    request = requests.grouped_gemm(a, w, [ROWS], None).whole().SerializeToString()
    with serving("cpu") as server, open_channel(server, ("grpc.http2.bdp_probe", 0)) as channel:
        assert bytes_faulted_on_the_loop(server, call_without_reading) < 128 * MIB


def test_only_unary_compute_calls_wait_and_they_are_not_blamed_for_a_stall(gate):
    a, w = random_rows(4, 32), random_nvfp4(16, 32)
    with (
        serving("cpu", "--stall-seconds=2") as server,
        Client(server.address, transport="unary") as unary,
        Client(server.address, transport="stream") as stream,
        ThreadPoolExecutor() as pool,
    ):
        gate.touch()
        waiting = pool.submit(unary.grouped_gemm, a, w, [4])
        wait_until(lambda: arriving(server) == 1)
        unary.put_weights("w", w, timeout=20)
        Product(a, w, [4]).check(stream.grouped_gemm(a, "w", [4], timeout=20))
        time.sleep(2.2)
        assert not waiting.done()
        gate.unlink()
        Product(a, w, [4]).check(waiting.result())


def test_requests_that_expire_while_they_wait_are_freed_afterwards(gate):
    def expire_ten():
        gate.touch()
        for _ in range(10):
            with refused("DEADLINE_EXCEEDED"):
                client.grouped_gemm(a, w, [512], timeout=0.2)
        assert arriving(server) > 0
        gate.unlink()
        wait_until(lambda: arriving(server) == 0)
        return memory_of(server, "VmRSS")

    a, w = random_rows(512, 4096), random_nvfp4(16, 4096)
    with serving("cpu") as server, Client(server.address, transport="unary") as client:
        first, *_, last = (expire_ten() for _ in range(9))
        assert last - first < 50 * a.nbytes  # A leak would take 80 times as much.


def test_a_stop_that_abandons_waiting_requests_logs_no_error(gate):
    request = requests.grouped_gemm(random_rows(4, 32), random_nvfp4(16, 32), [4], None).whole()
    with serving("cpu") as server, open_channel(server) as channel:
        gate.touch()
        call = channel.unary_unary(GROUPED_GEMM).future(request.SerializeToString())
        wait_until(lambda: arriving(server) == 1)
        server.process.terminate()
        assert call.exception(30)
        gate.unlink()
        assert server.process.wait(30) == 0
        assert "ERROR" not in server.log()
