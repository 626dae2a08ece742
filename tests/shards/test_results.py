"""Compares what shards compute together with the whole layer in float64."""

import asyncio
import threading
from collections import Counter

import pytest
import torch

from fp4serve_client import AsyncClient, Client, quantize
from tests.support.checkpoints import SECOND, expected_layers, tokens_for
from tests.support.fleet import addresses, calls_to, part_of, servers, shard, upload
from tests.support.inputs import DISGUISES, OUTPUT_TYPES, random_nvfp4, random_rows
from tests.support.layers import LayerOutput, random_call, random_layer, random_routing
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, Scrape, refused, wait_until

pytestmark = pytest.mark.shards


@pytest.fixture
def client(four):
    with Client(addresses(four)) as connected:
        yield connected


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_two_shards_with_two_replicas_match_the_reference(four, layer, inputs, transport, device):
    right, reports = LayerOutput(layer, *inputs), []
    with Client(addresses(four), transport=transport, on_report=reports.append) as client:
        outs = [client.moe(SECOND, *(each.to(device) for each in inputs)) for _ in range(2)]
    for out in outs:
        assert (out.dtype, out.device.type) == (torch.bfloat16, device)
        right.check(out)
    assert [(each.address, each.transport) for each in reports] == [
        (server.address, transport) for server in four
    ]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_async_client_matches_it_too(four, layer, inputs, transport):
    everyone, reports = ",".join(addresses(four)), []

    async def call():
        async with AsyncClient(everyone, transport=transport, on_report=reports.append) as client:
            assert [each.shape[0] for each in await client.list_weights()] == [8]
            return await asyncio.gather(*(client.moe(SECOND, *inputs) for _ in range(6)))

    for out in asyncio.run(call()):
        LayerOutput(layer, *inputs).check(out)
    assert Counter(each.address for each in reports) == dict.fromkeys(addresses(four), 3)


@pytest.mark.parametrize("out_dtype", OUTPUT_TYPES)
@pytest.mark.parametrize("kind", [torch.Tensor.half, quantize, *DISGUISES])
def test_every_kind_of_input_and_output(client, layer, inputs, kind, out_dtype):
    x, ids, weights = inputs
    ids = ids.int().masked_fill(torch.rand(ids.shape) < 0.3, -1)
    right = LayerOutput(layer, x if kind in DISGUISES else kind(x), ids, weights)
    out = client.moe(SECOND, kind(x), ids.T.contiguous().T, weights, out_dtype=out_dtype)
    assert out.dtype == out_dtype
    right.check(out)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_sum_goes_into_out(four, layer, inputs, transport, device):
    async def call(out):
        async with AsyncClient(addresses(four), transport=transport) as client:
            return await client.moe(SECOND, *inputs, out=out)

    with Client(addresses(four), transport=transport) as client:
        for dtype in OUTPUT_TYPES:
            dense = torch.full((64, 128), torch.nan, dtype=dtype, device=device)
            strided = dense.T.contiguous().T
            assert client.moe(SECOND, *inputs, out=dense) is dense
            assert asyncio.run(call(strided)) is strided
            LayerOutput(layer, *inputs).check(dense)
            assert torch.equal(strided, dense)
        client.moe(SECOND, *inputs, out_dtype=torch.float32).resize_(500, 128)


def test_a_shard_gets_only_its_own_tokens(four, client, inputs):
    def tokens():
        return [Scrape(server).total("batch_rows_sum", operation="moe") for server in four[:2]]

    x, _, weights = inputs
    ids = torch.tensor([[0, 1, 3]] * 40 + [[4, -1, 7]] * 10 + [[3, 4, 4]] * 5 + [[-1] * 3] * 9)
    before = tokens()
    client.moe(SECOND, x, ids, weights)
    assert [now - then for now, then in zip(tokens(), before, strict=True)] == [45, 15]

    calls = sum(map(calls_to, four[1::2]))
    client.moe(SECOND, x[:40], ids[:40], weights[:40])
    assert sum(map(calls_to, four[1::2])) == calls


@pytest.mark.parametrize("tokens", [0, 3])
def test_tokens_that_go_nowhere_give_zeros(client, layer, tokens):
    ids, weights = torch.full((tokens, 2), -1), torch.full((tokens, 2), torch.nan)
    out = client.moe(SECOND, tokens_for(layer, tokens), ids, weights)
    assert torch.equal(out, torch.zeros(tokens, 128, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda x, ids, w: (x, ids + 1, w), "is 8: the layer holds experts 0 to 7"),
        (lambda x, ids, w: (x, ids - 2, w), "is -2"),
        (lambda x, ids, w: (x[:, :64], ids, w), "x has K = 64"),
        (lambda x, ids, w: (x[1:], ids, w), "x has 63 tokens"),
        (lambda x, ids, w: (x.float(), ids, w), "not torch.float32"),
        (lambda x, ids, w: (x, ids.float(), w), "topk_ids must be int32 or int64"),
        (lambda x, ids, w: (x, ids, w[:, :2]), "topk_weights has shape [64, 2]"),
    ],
)
def test_a_bad_call_is_refused_whole(four, client, inputs, change, said):
    calls = sum(map(calls_to, four))
    with refused("INVALID_ARGUMENT", said):
        client.moe(SECOND, *change(*inputs))
    assert sum(map(calls_to, four)) == calls


@pytest.mark.parametrize(
    ("name", "by", "shards", "top_k"),
    [
        ("mo_gptoss_w4a4", "experts", 3, 2),  # It has biases, and unequal shards.
        ("mo_llama4_w4a4", "experts", 2, 1),  # The router weight is quantised with x.
        ("mo_qwen3_w4a16_odd", "layers", 2, 2),
    ],
)
def test_other_models_and_splits(device, name, by, shards, top_k):
    flags = (shard(ordinal, shards, by) for ordinal in range(shards))
    with servers(device, name, *flags) as started, Client(addresses(started)) as client:
        expected = expected_layers(name)
        listed = {each.name: each.shape for each in client.list_weights()}
        assert listed == {prefix: layer.up.shape for prefix, layer in expected.items()}
        for prefix, layer in expected.items():
            inputs = tokens_for(layer), *random_routing(64, layer.up.shape[0], top_k)
            LayerOutput(layer, *inputs).check(client.moe(prefix, *inputs), prefix)


@pytest.fixture(scope="module")
def bare():
    with servers("cpu", None, [], [], []) as started:
        yield started


def test_partial_results_are_added_in_float32_in_the_order_of_the_experts(bare):
    """The terms differ greatly in size, so any other order or precision gives other bits."""
    whole = random_layer(3, 64, 32)
    x, ids = random_rows(50, 64), torch.tensor([[2, 0, 1]] * 50)
    weights, partials = torch.rand(50, 3) * torch.tensor([1, 300, 0.01]), []
    for expert, server in enumerate(bare):
        upload(server, "sum", part_of(whole, expert, expert + 1))
        with Client(server.address) as own:
            masked = ids.where(ids == expert, -1)
            partials.append(own.moe("sum", x, masked, weights, out_dtype=torch.float32))
    first, second, third = partials
    assert not torch.equal(first + second + third, third + second + first)
    for order in (bare, bare[::-1]):
        with Client(addresses(order)) as client:
            out = client.moe("sum", x, ids, weights, out_dtype=torch.float32)
            assert torch.equal(out, first + second + third)
            assert torch.equal(client.moe("sum", x, ids, weights), out.bfloat16())


def test_replicas_serve_weight_sets_and_inline_weights(bare):
    a, w, other = random_rows(5, 32), random_nvfp4(2, 8, 32), random_nvfp4(8, 32)
    for server in bare[1:]:
        upload(server, "w", w)
    upload(bare[0], "other", other)
    with Client(addresses(bare)) as client:
        for weights in ("w", "w", w):
            Product(a, w, [2, 3]).check(client.grouped_gemm(a, weights, [2, 3]))
        named, inline = client.gemm_batch([(a, ("w", 1)), (a, other)])
        Product(a, w, [0, 5]).check(named)
        Product(a, other, [5]).check(inline)
        with refused("FAILED_PRECONDITION", "no one server holds all of 'other', 'w'"):
            client.gemm_batch([(a, ("w", 1)), (a, "other")])


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_shards_are_called_in_parallel(fault_injector, transport, tmp_path_factory):
    whole, folder = random_layer(2, 32, 16), tmp_path_factory.mktemp("s")
    inputs, outs = random_call(4, whole), []
    with (
        servers("cpu", None, *(["--socket", folder / name] for name in "ab")) as started,
        Client(addresses(started), transport=transport) as client,
    ):
        for expert, server in enumerate(started):
            upload(server, "layer", part_of(whole, expert, expert + 1))
        caller = threading.Thread(target=lambda: outs.append(client.moe("layer", *inputs)))
        with fault_injector.holding():
            caller.start()
            held = {"name": "admission_used", "resource": "inflight_bytes"}
            wait_until(lambda: all(Scrape(server).total(**held) for server in started))
        caller.join()
    LayerOutput(whole, *inputs).check(*outs)
