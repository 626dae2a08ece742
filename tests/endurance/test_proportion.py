"""A request ten times the usual costs the server about ten times the CPU time and the memory."""

import functools
import time

import pytest

from fp4serve_client import Client
from tests.support.injection import run_in_children
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.layers import random_call, random_layer
from tests.support.server import TRANSPORTS, memory_of, restart_peak, serving

pytestmark = pytest.mark.endurance

K = 2048
# The heap's reserve is always resident, so it would hide the memory that the event loop takes.
NO_RESERVE = """if 1:
    import asyncio
    from fp4serve_server import heap
    heap.Reserve.refill = lambda *_, **__: asyncio.to_thread(heap.trim)
"""


def tokens(client, times):
    """512 tokens of 2,048 values take 2 MiB, and so do their results."""
    client.put_weights("layer", layer := random_layer(4, K, 16))
    return functools.partial(client.moe, "layer", *random_call(int(512 * times), layer))


def problems(client, times):
    client.put_weights("w", random_nvfp4(16, K))
    return functools.partial(client.gemm_batch, [(random_rows(4, K), "w")] * int(100 * times))


def weights(client, times):
    return functools.partial(client.put_weights, "w", random_nvfp4(int(8 * times), 512, K))


def cost(make, transport, times):
    """CPU seconds, and how far the peak of memory rises.

    On a new server, since memory that is cached would spare only the smaller call its page faults.
    """
    with serving("cpu") as server, Client(server.address, transport=transport) as client:
        make(client, 1 / 8)()
        call, clock = make(client, times), ~server.process.pid << 3 | 2  # clock_getcpuclockid
        resident, began = restart_peak(server), time.clock_gettime(clock)
        call()
        return time.clock_gettime(clock) - began, memory_of(server, "VmHWM") - resident


def least_cost(*arguments):
    """Take the least of three, since one sample on a virtual machine can be four times too slow."""
    return map(min, zip(*(cost(*arguments) for _ in range(3)), strict=True))


@pytest.mark.parametrize(
    ("make", "transport"),
    [*((tokens, each) for each in TRANSPORTS), (problems, "unary"), (weights, "unary")],
)
def test_ten_times_the_size(monkeypatch, tmp_path, make, transport):
    run_in_children(monkeypatch, tmp_path, NO_RESERVE)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # idle threads spin, and that would be counted
    (seconds, peak), (more_seconds, higher_peak) = (least_cost(make, transport, n) for n in (1, 10))
    print(f"{seconds:.3f} to {more_seconds:.3f} s, {peak >> 20} to {higher_peak >> 20} MiB")
    assert more_seconds < 20 * seconds  # by the square it would be 100
    assert higher_peak < 20 * peak
