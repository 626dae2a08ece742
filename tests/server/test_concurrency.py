"""Each of many concurrent callers must get exactly its own rows."""

import asyncio
import contextlib
import inspect
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fp4serve_client import AsyncClient, Client, Error, NVFP4Tensor, quantize
from tests.support.inputs import INPUT_TYPES, random_nvfp4, random_rows
from tests.support.layers import LayerOutput, random_call, random_layer
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, Scrape, refused, serving


def mixed_calls(client, count):
    """Each is a method's name, its arguments, and a check of what it returns or raises."""
    w, layer, rng = random_nvfp4(3, 200, 64), random_layer(4, 64, 32), random.Random(0)
    client.put_weights("w", w)
    client.put_weights("layer", layer)

    def is_refusal(error):
        assert isinstance(error, Error)
        assert "group_sizes add up to 3" in error.message

    calls = []
    for index in range(count):
        sizes = [rng.choice([0, 1, 2, 9, 3000 if index % 31 == 0 else 5]) for _ in range(3)]
        a = random_rows(sum(sizes), 64, rng.choice(INPUT_TYPES))
        if index % 11 == 0:
            calls.append(("grouped_gemm", (random_rows(4, 64), "w", [1, 1, 1]), is_refusal))
        elif index % 2:
            weights = w if index % 7 == 0 else "w"
            calls.append(("grouped_gemm", (a, weights, sizes), Product(a, w, sizes).check))
        else:
            x, *routing = random_call(rng.choice([1, 2, 3]), layer)
            x = quantize(x * rng.random()) if index % 4 else x
            calls.append(("moe", ("layer", x, *routing), LayerOutput(layer, x, *routing).check))
    return calls


def check_in_threads(clients, calls):
    with ThreadPoolExecutor(12) as pool:
        running = [
            pool.submit(getattr(clients[index % len(clients)], method), *arguments)
            for index, (method, arguments, _) in enumerate(calls)
        ]
    for each, (_, _, check) in zip(running, calls, strict=True):
        check(each.exception() or each.result())


@pytest.mark.parametrize(
    "transports", [*([each] * 3 for each in TRANSPORTS), TRANSPORTS], ids=[*TRANSPORTS, "mixed"]
)
def test_threads_that_share_clients(server, client, reports, transports):
    calls = mixed_calls(client, 400)
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(Client(server.address, transport=each, on_report=reports.append))
            for each in transports
        ]
        check_in_threads(clients, calls)
    assert {report.transport for report in reports} == set(transports)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_tasks_that_share_a_client(server, client, reports, transport):
    calls = mixed_calls(client, 400)
    # A socket holds some 160 unread requests, and any more would rightly go by the stream.
    in_flight = asyncio.Semaphore(128 if transport == "shared" else len(calls))

    async def call(c, method, arguments):
        async with in_flight:
            return await getattr(c, method)(*arguments)

    async def main():
        async with AsyncClient(server.address, transport=transport, on_report=reports.append) as c:
            running = [call(c, method, arguments) for method, arguments, _ in calls]
            return await asyncio.gather(*running, return_exceptions=True)

    for outcome, (_, _, check) in zip(asyncio.run(main()), calls, strict=True):
        check(outcome)
    assert {report.transport for report in reports} == {transport}


def test_with_little_memory_and_with_polling(device, reports):
    """Calls spill from the batch buffers, the pinned pool and the region, and copies overlap."""
    sizes = [f"--{name}-bytes={1 << 20}" for name in ("batch", "pinned", "region")]
    with (
        serving(device, *sizes, "--busy-poll-us=500", "--max-wait-us=200") as server,
        Client(server.address, on_report=reports.append) as first,
        Client(server.address, transport="unary") as second,
    ):
        check_in_threads([first, second], mixed_calls(first, 400))
        a, wide = random_rows(3, 16), random_nvfp4(300_000, 16)  # One row exceeds a batch.
        Product(a, wide, [3]).check(first.grouped_gemm(a, wide, [3], out_dtype=torch.float32))
        assert {report.transport for report in reports} == {"shared", "stream"}
        assert max(report.batch_requests for report in reports) > 1

        def cpu_seconds():
            return Scrape(server).total("process_cpu_seconds_total")

        before = cpu_seconds()
        asyncio.run(asyncio.sleep(1))
        assert cpu_seconds() - before < 0.3  # The polling has stopped.


def test_a_shape_that_keeps_coming_follows_its_routing_scale_and_weights(client):
    """On a GPU these are replays of a graph."""
    for fp4 in (False, True, False):
        layer = random_layer(8, 64, 32, fp4=fp4)
        client.put_weights("layer", layer)
        for size in range(1, 9):
            x, *routing = random_call(30, layer)
            packed = quantize(x)
            for rows in (x, NVFP4Tensor(packed.data, packed.scales, packed.global_scale / size)):
                LayerOutput(layer, rows, *routing).check(client.moe("layer", rows, *routing))


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_a_gemm_that_keeps_coming_follows_its_groups_and_weights_and_keeps_its_bits(client, kind):
    a = random_rows(12, 256, kind)
    for n in (40, 72, 8):
        client.put_weights("w", w := random_nvfp4(3, n, 256))
        first = client.grouped_gemm(a, "w", [5, 0, 7])
        for sizes in [[5, 0, 7], [0, 11, 1], [4, 4, 4], [6, 6, 0]] * 4:
            Product(a, w, sizes).check(client.grouped_gemm(a, "w", sizes))
        assert torch.equal(client.grouped_gemm(a, "w", [5, 0, 7]), first)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("first", [0, 2])
def test_a_signature_that_was_good_has_its_values_checked_again(client, first):
    client.put_weights("layer", layer := random_layer(4, 512, 16, first_expert=first))
    for tokens in (3, 3000):  # A few ids are checked in one way, and many in another.
        x, ids, weights = random_call(tokens, layer)
        packed, ids[0] = quantize(x), -1
        client.moe("layer", packed, ids, weights)
        for bad in (first - 2, first + 4, -2, 2**32 + 2):
            with refused("INVALID_ARGUMENT", f"topk_ids[2, 0] is {bad}"):
                client.moe("layer", packed, ids.index_fill(0, torch.tensor(2), bad), weights)
        packed.scales.view(torch.uint8)[2, 31] = 0xB8
        with refused("INVALID_ARGUMENT", "x: scales[2, 31] is -1.0"):
            client.moe("layer", packed, ids, weights)
    client.delete_weights("layer")
    with refused("NOT_FOUND"):
        client.moe("layer", packed, ids, weights)


def test_more_routing_than_a_batch_buffer_keeps_pinned(client):
    client.put_weights("layer", layer := random_layer(32, 16, 16))
    given = random_call(8000, layer, top_k=20)
    LayerOutput(layer, *given).check(client.moe("layer", *given))


def test_the_two_clients_have_the_same_methods():
    def methods(kind):
        named = inspect.getmembers(kind, inspect.isfunction)
        return {n: inspect.signature(f) for n, f in named if n[0] != "_" or n == "__init__"}

    assert methods(AsyncClient) == methods(Client)


def test_every_method_of_the_async_client(server):
    w, a = random_nvfp4(2, 8, 32), random_rows(3, 32)

    async def main():
        async with AsyncClient(server.address) as client:
            assert (await client.info()).socket_path == server.socket_path
            stored = await client.put_weights("w", w)
            assert await client.list_weights() == [stored]
            assert await client.gemm_batch([]) == []
            Product(a, w[1], [3]).check((await client.gemm_batch([(a, ("w", 1))]))[0])
            await client.delete_weights("w")
            with refused("NOT_FOUND"):
                await client.delete_weights("w")
            with refused("DEADLINE_EXCEEDED"):
                await client.grouped_gemm(a, w, [1, 2], timeout=0)
        with refused("CANCELLED", "closed"):
            await client.grouped_gemm(a, w, [1, 2])

    asyncio.run(main())
