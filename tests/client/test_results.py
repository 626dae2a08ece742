"""Results own their memory, and `out` receives them."""

import asyncio
import gc
import os
import time
from pathlib import Path

import pytest
import torch

from fp4serve_client import AsyncClient, Client, quantize
from tests.support.fleet import frozen
from tests.support.inputs import OUTPUT_TYPES, negated_view, random_nvfp4, random_rows
from tests.support.layers import LayerOutput, random_call, random_layer
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, Scrape, refused, wait_until

pytestmark = pytest.mark.parametrize("transport", TRANSPORTS)

LAYOUTS = {
    "dense": lambda out: out,
    "transposed": lambda out: out.T.contiguous().T,
    "sliced": lambda out: out.repeat(2, 2)[::2, 1::2],
    "negated": negated_view,
}


@pytest.fixture
def client(server, transport, reports):
    with Client(server.address, transport=transport, on_report=reports.append) as connected:
        yield connected


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_out_is_filled_and_returned(server, client, transport, reports, w, device, layout):
    client.put_weights("layer", layer := random_layer(4, 32, 16))
    a, given = random_rows(5, 32), random_call(5, layer)

    def call_async(method, *arguments, out):
        async def call():
            async with AsyncClient(server.address, transport=transport) as own:
                return await getattr(own, method)(*arguments, out=out)

        return asyncio.run(call())

    for method, arguments, columns, right in [
        ("grouped_gemm", (a, "w", [2, 3]), 24, Product(a, w, [2, 3])),
        ("grouped_gemm", (a, w, [2, 3]), 24, Product(a, w, [2, 3])),
        ("moe", ("layer", *given), 32, LayerOutput(layer, *given)),
    ]:
        for dtype in OUTPUT_TYPES:
            blank = torch.full((5, columns), torch.nan, dtype=dtype, device=device)
            first, second = layout(blank), layout(blank.clone())
            assert getattr(client, method)(*arguments, out=first) is first
            assert call_async(method, *arguments, out=second) is second
            right.check(first.resolve_neg())
            assert torch.equal(first, second)
    assert {report.transport for report in reports} == {transport}


def test_out_may_be_the_input_or_empty_or_large(client):
    client.put_weights("square", w := random_nvfp4(32, 32))
    for rows in (3, 0, 40_000):
        a = random_rows(rows, 32)
        right = Product(a.clone(), w, [rows])
        right.check(client.grouped_gemm(a, "square", [rows], out=a))


def test_autograd_notices_that_out_was_overwritten(client, w):
    out = torch.ones(5, 24)
    loss = (torch.ones(24, requires_grad=True) * out).sum()
    client.grouped_gemm(random_rows(5, 32), "w", [2, 3], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_bad_out_is_refused_before_anything_is_sent(server, client, w):
    a, good = random_rows(5, 32), torch.zeros(5, 24)
    routing = torch.zeros(5, 1, dtype=torch.int32), torch.ones(5, 1)
    with torch.inference_mode():
        sealed = torch.zeros(5, 24)
    before = Scrape(server).total("requests_total")
    for out, said in [
        ([0.0], "out must be a tensor, not list"),
        (good.int(), "out must be float16, bfloat16 or float32, not torch.int32"),
        (good[:4], "out has shape [4, 24], but the result is [5, 24]"),
        (good[:, :8], "out has shape [5, 8], but the result is [5, 24]"),
        (good[0], "out has shape [24]"),
        (good[:1].expand(5, 24), "share memory"),
        (good.to("meta"), "on the CPU or a GPU"),
        (good.to_sparse(), "strided"),
        (good.clone().requires_grad_(), "requires grad"),
        (sealed, "inference mode"),
    ]:
        with refused("INVALID_ARGUMENT", said):
            client.grouped_gemm(a, w, [2, 3], out=out)
    with refused("INVALID_ARGUMENT", "out is torch.float32, but out_dtype is torch.float16"):
        client.grouped_gemm(a, w, [2, 3], out=good, out_dtype=torch.float16)
    with refused("INVALID_ARGUMENT", "out has shape [5, 24], but the result is [5, 32]"):
        client.moe("layer", a, *routing, out=good)
    assert Scrape(server).total("requests_total") == before


def test_an_out_of_the_wrong_width_for_resident_weights_is_left_alone(client, w):
    for columns in (8, 40):
        out = torch.zeros(5, columns)
        with refused(
            "INVALID_ARGUMENT", f"out has shape [5, {columns}], but the result is [5, 24]"
        ):
            client.grouped_gemm(random_rows(5, 32), "w", [2, 3], out=out)
        assert not out.any()


def test_a_late_response_does_not_write_to_out(server, client, transport, w):
    a, out = random_rows(5, 32), torch.zeros(5, 24)

    async def cancel_one():
        async with AsyncClient(server.address, transport=transport) as own:
            await own.grouped_gemm(a, "w", [2, 3])
            with frozen(server):  # A quick response would end the task before it first waits.
                task = asyncio.create_task(own.grouped_gemm(a, "w", [2, 3], out=out))
                await asyncio.sleep(0)
            time.sleep(0.2)  # noqa: ASYNC251 (The response arrives before the task can run.)
            task.cancel()
            await own.grouped_gemm(a, "w", [2, 3])
            await asyncio.wait([task])
            assert task.cancelled()

    client.grouped_gemm(a, "w", [2, 3])
    with frozen(server), refused("DEADLINE_EXCEEDED"):
        client.grouped_gemm(a, "w", [2, 3], out=out, timeout=0.2)
    Product(a, w, [2, 3]).check(client.grouped_gemm(a, "w", [2, 3]))
    asyncio.run(cancel_one())
    assert not out.any()


def test_a_result_is_an_ordinary_tensor(client, w):
    y = client.grouped_gemm(random_rows(5, 32), "w", [2, 3])
    before = y.clone()
    if not (child := os.fork()):
        y.mul_(2)
        os._exit(0)
    os.waitpid(child, 0)
    assert torch.equal(y, before)
    assert y.untyped_storage().nbytes() == y.nbytes
    assert torch.equal(y.resize_(500, 24)[:5], before)


def test_results_of_closed_clients_hold_nothing(server, transport, w):
    def held():
        regions = Path("/proc/self/maps").read_text().count("memfd:fp4serve")
        return regions, len(list(Path("/proc/self/fd").iterdir()))

    with Client(server.address) as keeper:
        keeper.info()  # gRPC opens descriptors of its own for the first channel.
        (regions, descriptors), kept = held(), []
        for _ in range(20):
            with Client(server.address, transport=transport) as client:
                kept.append((client, client.grouped_gemm(random_rows(40, 32), "w", [20, 20])))
        wait_until(lambda: held()[0] <= regions and held()[1] <= descriptors, 10)


def test_results_that_are_alive_at_forks_take_no_room(client, transport, reports):
    client.put_weights("wide", random_nvfp4(1 << 16, 16))
    for _ in range(10):
        y = client.grouped_gemm(random_rows(8, 16), "wide", [8])
        assert y.nbytes == 1 << 20  # The region holds eight of these.
        os.waitpid(os.fork() or os._exit(0), 0)
    client.grouped_gemm(random_rows(56, 16), "wide", [56])
    assert {report.transport for report in reports} == {transport}


def test_new_scales_and_group_sizes_leave_nothing_for_the_garbage_collector(server, transport, w):
    """A full collection is slow, and starts only if objects accumulate or form cycles."""
    layer = random_layer(4, 32, 16)
    x, *routing = random_call(2, layer)
    a = random_rows(100, 32)

    def calls(steps):
        for step in steps:
            client.moe("layer", quantize(x, 1 + step / 1000), *routing)
            client.grouped_gemm(quantize(a), "w", [step, 100 - step])
            client.grouped_gemm(a, "w", [step, 100 - step])

    with Client(server.address, transport=transport) as client:
        client.put_weights("layer", layer)
        calls(range(5))
        gc.collect()
        gc.disable()
        try:
            before = len(gc.get_objects())
            calls(range(5, 100))
            assert len(gc.get_objects()) - before < 95
        finally:
            gc.enable()
