"""Calls from several clients in one launch, on a real server."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest
import torch

from fp4serve_client import AsyncClient, Client, Error, NVFP4Tensor, quantize
from tests.support.injection import run_in_children, with_fp4_by_default
from tests.support.inputs import FP4, INPUT_TYPES, random_nvfp4, random_rows
from tests.support.layers import LayerOutput, random_call, random_layer
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, Scrape, refused, serving, wait_until

ROWS = 24
PATIENT = ["--max-wait-us", "1000000", "--batch-rows", str(ROWS)]


@pytest.fixture(scope="module")
def server(device):
    """It holds calls for a second, unless they fill a batch."""
    with with_fp4_by_default(serving(device, *PATIENT)) as running:
        yield running


@pytest.fixture
def clients(server, client, reports):
    with connected(server, reports) as three:
        yield three


@contextlib.contextmanager
def connected(server, reports):
    """A client on each transport."""
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(Client(server.address, transport=each, on_report=reports.append))
            for each in TRANSPORTS
        ]
        for each in clients:
            each.grouped_gemm(random_rows(0, 16), random_nvfp4(1, 16), [0])
        reports.clear()
        yield clients


def together(clients, method, calls):
    """Each call's result or error."""
    with ThreadPoolExecutor(len(calls)) as pool:
        pairs = zip(cycle(clients), calls)
        running = [pool.submit(getattr(client, method), *call) for client, call in pairs]
        return [each.exception() or each.result() for each in running]


def rescaled(a, factor):
    return NVFP4Tensor(a.data, a.scales, a.global_scale * factor)


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_gemms_merge_and_each_expert_is_read_once(server, clients, reports, kind):
    w, bias = random_nvfp4(4, 41, 48), torch.randn(4, 41)
    clients[0].put_weights("w", w, bias=bias)
    routings = [[2, 0, 3, 0], [1, 0, 0, 0], [0, 0, 7, 2], [4, 0, 0, 5]]
    rows = [random_rows(sum(sizes), 48, kind) for sizes in routings]
    rows = [rescaled(a, 3.0**i) for i, a in enumerate(rows)] if kind == FP4 else rows
    before = Scrape(server)
    outs = together(clients, "grouped_gemm", list(zip(rows, "wwww", routings, strict=True)))
    for a, sizes, out in zip(rows, routings, outs, strict=True):
        Product(a, w, sizes, bias).check(out)
    assert [report.batch_requests for report in reports] == [4] * 4

    after = Scrape(server)
    grew = {
        name: after.total(name) - before.total(name)
        for name in ("kernel_launches_total", "batch_requests_sum", "kernel_bytes_total")
    }
    moved = 3 * 41 * 27 + ROWS * ((27 if kind == FP4 else 96) + 2 * 41)
    assert list(grew.values()) == [1, 4, moved]


def test_calls_of_one_expert_and_of_several_problems_merge_too(clients, reports):
    w, other = random_nvfp4(5, 24, 32), random_nvfp4(7, 32)
    clients[0].put_weights("w", w)
    rows = [random_rows(6, 32, FP4) for _ in range(4)]
    calls = [[(rows[0], ("w", 4)), (rows[1], other)], [(rows[2], ("w", 2)), (rows[3], ("w", 4))]]
    first, second = together(clients, "gemm_batch", [[call] for call in calls])
    for a, b, out in zip(rows, [w[4], other, w[2], w[4]], first + second, strict=True):
        Product(a, b, [6]).check(out)
    assert [report.batch_requests for report in reports] == [2, 2]


@pytest.mark.parametrize("packed", [False, True], ids=["16bit-x", "packed-x"])
@pytest.mark.parametrize(
    "rules", [{}, {"fp4": True}, {"router_weight_on_input": True}], ids=["16bit", "fp4", "llama4"]
)
def test_layer_calls_merge_whatever_their_scales_and_routing_dtypes(
    clients, reports, rules, packed
):
    layer = random_layer(6, 64, 32, **rules)
    clients[0].put_weights("layer", layer)
    calls = []
    for tokens, id_type, weight_type, size in [
        (10, torch.int32, torch.bfloat16, 1),
        (1, torch.int64, torch.float16, 0.3),
        (13, torch.int64, torch.float32, 0.01),
    ]:
        x, ids, weights = random_call(tokens, layer)
        x = quantize(x * size) if packed else x
        calls.append(("layer", x, ids.to(id_type), weights.to(weight_type)))
    outs = together(clients, "moe", calls)
    assert [report.batch_requests for report in reports] == [3] * 3
    expected = [LayerOutput(layer, *call[1:]) for call in calls]
    expected[0].exact = torch.cat([each.exact for each in expected])
    expected[0].check(torch.cat(outs))


def test_bad_calls_fail_alone_and_a_nan_stays_with_its_caller(clients, reports):
    layer = random_layer(4, 32, 16)
    clients[0].put_weights("layer", layer)
    calls = [["layer", *random_call(8, layer)] for _ in range(6)]
    for bad in calls[:3]:
        bad[2][5, 1] = 4
    calls[3][1][:] = torch.nan
    outs = together(clients, "moe", calls)
    for error in outs[:3]:
        assert "INVALID_ARGUMENT: topk_ids[5, 1] is 4" in str(error)
    assert outs[3].isnan().all()
    for call, out in zip(calls[4:], outs[4:], strict=True):
        LayerOutput(layer, *call[1:]).check(out)
    assert [report.batch_requests for report in reports] == [3] * 3


def test_a_call_that_makes_a_launch_fail_takes_no_other_with_it(
    device, reports, monkeypatch, tmp_path
):
    planted = """if 1:
        from fp4serve_server.engine.gemm import GemmRunner
        def launch(self, batch, buffer, real=GemmRunner.launch):
            if any(chunk.rows == 7 for _, chunk in batch):
                raise MemoryError("planted")
            return real(self, batch, buffer)
        GemmRunner.launch = launch
    """
    run_in_children(monkeypatch, tmp_path, planted)
    w, rows = random_nvfp4(8, 32), [random_rows(count, 32) for count in (8, 7, 9)]
    with serving(device, *PATIENT) as server, connected(server, reports) as clients:
        clients[0].put_weights("w", w)
        outs = together(clients, "grouped_gemm", [(a, "w", [len(a)]) for a in rows])
    assert str(outs[1]) == "RESOURCE_EXHAUSTED: the server is out of memory: planted"
    for a, out in zip(rows[::2], outs[::2], strict=True):
        Product(a, w, [len(a)]).check(out)


def test_with_batching_off_nothing_merges_or_waits(device, reports):
    with (
        serving(device, *PATIENT, "--no-batching") as server,
        connected(server, reports) as clients,
    ):
        clients[0].put_weights("w", random_nvfp4(8, 32))
        together(clients, "grouped_gemm", [(random_rows(2, 32), "w", [2])] * 6)
    assert [report.batch_requests for report in reports] == [1] * 6
    assert max(report.timings.queue for report in reports) < 1


def test_a_lone_call_waits_as_long_as_it_was_told_to_and_no_longer(client, reports):
    client.put_weights("w", random_nvfp4(8, 32))
    client.grouped_gemm(random_rows(1, 32), "w", [1])
    assert 1 <= reports[0].timings.queue < 2


def test_calls_that_cannot_merge_share_one_wait(clients, reports):
    for name in "abcd":
        clients[0].put_weights(name, random_nvfp4(8, 32))
    together(clients, "grouped_gemm", [(random_rows(1, 32), name, [1]) for name in "abcd"])
    assert [report.batch_requests for report in reports] == [1] * 4
    assert 1 <= max(report.timings.queue for report in reports) < 2


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_expired_and_cancelled_calls_are_never_launched(server, client, transport):
    w, a = random_nvfp4(8, 32), random_rows(ROWS, 32)
    client.put_weights("w", w)
    before = Scrape(server)

    def grew(name, **labels):
        return Scrape(server).total(name, **labels) - before.total(name, **labels)

    async def give_up():
        async with AsyncClient(server.address, transport=transport) as other:
            call = asyncio.create_task(other.grouped_gemm(a[:3], "w", [3]))
            await asyncio.to_thread(wait_until, lambda: grew("queue_depth") == 1)
            call.cancel()
            await asyncio.to_thread(wait_until, lambda: grew("queue_depth") == 0)

    asyncio.run(give_up())
    client.grouped_gemm(a[:0], "w", [0])  # Connecting could use up the timeout.
    with refused("DEADLINE_EXCEEDED"):
        client.grouped_gemm(a[:5], "w", [5], timeout=0.3)
    wait_until(lambda: grew("requests_total", status="DEADLINE_EXCEEDED") == 1)
    Product(a, w, [ROWS]).check(client.grouped_gemm(a, "w", [ROWS]))
    assert grew("rows_total") == ROWS
    assert grew("requests_total", status="CANCELLED") == 1


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_call_over_the_budget_runs_in_slices(client, reports):
    w, sizes = random_nvfp4(4, 33, 48), [30, 0, 1, 65]
    client.put_weights("w", w)
    a = random_rows(4 * ROWS, 48, FP4)
    Product(a, w, sizes).check(client.grouped_gemm(a, "w", sizes))

    layer = random_layer(4, 32, 16)
    client.put_weights("layer", layer)
    x, *routing = random_call(3 * ROWS, layer)
    LayerOutput(layer, quantize(x), *routing).check(client.moe("layer", quantize(x), *routing))
    assert [len(report.kernels) for report in reports] == [4, 2 * 3]


@pytest.mark.parametrize("transport", TRANSPORTS[:2])
def test_a_small_call_overtakes_a_large_one_from_the_same_client(server, client):
    client.put_weights("w", random_nvfp4(8, 16))
    large, small = random_rows(ROWS * 3000, 16), random_rows(ROWS, 16)
    before = Scrape(server).total("rows_total")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(client.grouped_gemm, large, "w", [len(large)])
        while Scrape(server).total("rows_total") == before:
            time.sleep(0.001)
        client.grouped_gemm(small, "w", [ROWS])
        assert not running.done()
        assert not isinstance(running.exception(), Error)
