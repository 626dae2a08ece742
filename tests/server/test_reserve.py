"""gRPC copies unary messages on the event loop, so it must find their pages already mapped."""

import mmap
import platform
import re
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
from tests.support.server import memory_of, open_channel, refused, serving, wait_until

GLIBC = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
MIB = 1 << 20
ROWS = 7936  # With 4,096 columns, they take 62 MiB.

# A trim says that it has been reached, and then lasts for as long as the gate exists.
GATED_TRIM = """if 1:
    import pathlib, time
    from fp4serve_server import heap

    def trim(gate=pathlib.Path({gate!r})):
        if gate.exists():
            gate.write_text("reached")
        while gate.exists():
            time.sleep(0.01)
    heap.trim = trim
"""

pytestmark = pytest.mark.skipif(GLIBC < (2, 35), reason="needs glibc 2.35")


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
        method = "/fp4serve.v1.Fp4Service/GroupedGemm"
        call = channel.unary_unary(method, response_deserializer=pb.GroupedGemmResponse.FromString)
        assert bytes_faulted_on_the_loop(server, burst) < a.nbytes


def test_only_unary_calls_wait_for_the_reserve_and_those_that_expire_are_freed(
    monkeypatch, tmp_path
):
    gate = tmp_path / "gate"
    run_in_children(monkeypatch, tmp_path, GATED_TRIM.format(gate=str(gate)))
    a, w = random_rows(512, 4096), random_nvfp4(16, 4096)
    with (
        serving("cpu") as server,
        Client(server.address, transport="unary") as unary,
        Client(server.address, transport="stream") as stream,
        ThreadPoolExecutor() as pool,
    ):
        gate.touch()
        try:
            pool.submit(unary.put_weights, "w", w)
            wait_until(gate.read_text)
            patient = pool.submit(unary.grouped_gemm, a, "w", [512])
            Product(a, w, [512]).check(stream.grouped_gemm(a, "w", [512], timeout=10))
            assert unary.info(timeout=10).device == "cpu"
            before = memory_of(server, "VmRSS")
            for _ in range(50):
                with refused("DEADLINE_EXCEEDED"):
                    unary.grouped_gemm(a, "w", [512], timeout=0.05)
            assert memory_of(server, "VmRSS") - before < 25 * a.nbytes
        finally:
            gate.unlink()
        Product(a, w, [512]).check(patient.result())
