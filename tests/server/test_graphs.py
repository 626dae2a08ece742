"""Which batches get a CUDA graph, how they are padded, and what a repeated one gives."""

import weakref
from unittest.mock import Mock

import pytest
import torch

from fp4serve_client import Client, NVFP4Tensor, quantize
from fp4serve_server.engine.graph_runner import GraphRunner
from fp4serve_server.models.loader import LoadedWeights, Origin
from tests.support.injection import run_in_children
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.layers import LayerOutput, identity_layer, random_call, random_layer
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, Scrape, serving

BUFFER = Mock(uses_overflow_buffer=False)


class Graph:
    pass


def capture(graphs, weights, shape):
    """Give a shape a stand-in for its graph, and return a weak reference to that."""
    *_, captured = [graphs.find(weights, BUFFER, shape, 0) for _ in range(3)]
    captured.graph = Graph()
    return weakref.ref(captured.graph)


def test_more_shapes_than_fit_seldom_displace_each_other_but_a_new_favourite_does():
    graphs, weights = GraphRunner(1, True), LoadedWeights(None, "", Origin())
    found = [graphs.find(weights, BUFFER, shape, 0) for shape in [*range(100)] * 50]
    assert len({id(captured) for captured in found if captured}) == 64
    assert any(graphs.find(weights, BUFFER, "new", 0) for _ in range(100))
    assert len(graphs._caches[weakref.ref(weights)].graphs) == 64


def test_a_graph_is_freed_when_it_is_displaced_or_its_weights_go():
    graphs, weights = GraphRunner(1, True), LoadedWeights(None, "", Origin())
    oldest, second, *_ = [capture(graphs, weights, shape) for shape in range(64)]
    assert any(graphs.find(weights, BUFFER, "new", 0) for _ in range(100))
    assert (oldest() is None, second() is None) == (True, False)
    del weights
    graphs.find(LoadedWeights(None, "", Origin()), BUFFER, 0, 0)
    assert second() is None


def test_tokens_are_padded_to_a_few_buckets_while_the_workspace_allows():
    graphs = GraphRunner(1000, False)
    padded = {tokens: graphs.padded_tokens(tokens, 10) for tokens in range(1, 200)}
    assert sorted({padded[t] for t in range(1, 97)}) == [
        1,
        2,
        3,
        4,
        6,
        8,
        12,
        16,
        24,
        32,
        48,
        64,
        96,
    ]
    assert all(tokens <= bucket < 1.5 * tokens for tokens, bucket in padded.items())
    assert all(padded[tokens] == tokens for tokens in range(97, 200))


@pytest.mark.parametrize("activations", ["16bit", "fp4", "packed"])
def test_padding_takes_nothing_from_an_earlier_batch(server, client, activations):
    layer = random_layer(4, 64, 32, fp4=activations == "fp4", router_weight_on_input=True)
    client.put_weights("layer", layer)
    prepare = quantize if activations == "packed" else torch.clone
    x, *routing = random_call(9, layer)
    call = prepare(x), *routing
    outs = []
    for _ in range(5):  # On a GPU, the later turns replay a graph.
        x, *routing = random_call(12, layer)
        client.moe("layer", prepare(1000 * x), *routing)
        before = Scrape(server)
        outs.append(client.moe("layer", *call))
        after = Scrape(server)
        assert (
            after.total("layer_slots_total") - before.total("layer_slots_total") == call[1].numel()
        )
        assert after.total("clipped_blocks_total") == before.total("clipped_blocks_total")
    LayerOutput(layer, *call).check(outs[0])
    assert all(torch.equal(out, outs[0]) for out in outs)


@pytest.mark.parametrize("fp4", [False, True], ids=["16bit", "fp4"])
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_one_signature_from_every_transport_between_other_batches(server, client, fp4, packed):
    client.put_weights("layer", layer := random_layer(8, 64, 32, fp4=fp4))
    other, kept = (random_rows(40, 32), random_nvfp4(8, 32), [40]), []
    for transport in TRANSPORTS * 2:
        with Client(server.address, transport=transport) as caller:
            for turn in range(6):
                x, *routing = random_call(31, layer)
                if packed:
                    x = quantize(x)
                    x = NVFP4Tensor(x.data, x.scales, 1 / 512)
                kept.append((LayerOutput(layer, x, *routing), caller.moe("layer", x, *routing)))
                if turn % 2:
                    caller.grouped_gemm(*other)
    for expected, out in kept:
        expected.check(out)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_repeated_gemm_batch_keeps_its_plan_but_not_its_rows(server, client):
    """Its pairs are out of expert order, and differ in their scales and their widths."""
    held = {"wide": random_nvfp4(3, 40, 32), "narrow": random_nvfp4(2, 8, 32)}
    for name, w in held.items():
        client.put_weights(name, w)
    experts = [("wide", 2), ("narrow", 1), ("wide", 0), ("narrow", 0), ("wide", 2)]
    kept = []
    for turn in range(6):
        rows = [quantize(torch.randn(index, 32), 2.0**-index) for index in range(len(experts))]
        kept += zip(rows, experts, client.gemm_batch(zip(rows, experts, strict=True)), strict=True)
        if turn % 2:
            client.grouped_gemm(random_rows(40, 32), random_nvfp4(8, 32), [40])
    for a, (name, expert), out in kept:
        Product(a, held[name][expert], [a.shape[0]]).check(out)


def test_each_repeat_counts_its_own_clipped_blocks(server, client):
    client.put_weights("layer", identity_layer(1, input_scale=1.0, down_input_scale=1.0))
    routing, clipped = (torch.zeros(8, 1, dtype=torch.int32), torch.ones(8, 1)), 0
    for large in [*range(9), 0]:
        x = torch.ones(8, 16).bfloat16()
        x[:large] = 6000
        client.moe("layer", x, *routing)
        clipped += large
        assert Scrape(server).total("clipped_blocks_total", input="x") == clipped


@pytest.mark.gpu
def test_a_shape_whose_capture_fails_is_served_without_a_graph(monkeypatch, tmp_path):
    planted = """if 1:
        import torch
        from fp4serve_server.engine.graph_runner import GraphRunner
        def capture(self, captured, launch, real=GraphRunner.capture):
            def fail():
                launch()
                raise torch.OutOfMemoryError("planted")
            real(self, captured, fail)
        GraphRunner.capture = capture
    """
    run_in_children(monkeypatch, tmp_path, planted)
    w, layer = random_nvfp4(8, 32), random_layer(4, 32, 16)
    with serving("cuda") as server, Client(server.address) as client:
        client.put_weights("w", w)
        client.put_weights("layer", layer)
        for _ in range(10):
            a, given = random_rows(3, 32), random_call(5, layer)
            Product(a, w, [3]).check(client.grouped_gemm(a, "w", [3]))
            LayerOutput(layer, *given).check(client.moe("layer", *given))
        assert server.log().count("without a graph: planted") == 2


@pytest.mark.gpu
def test_one_graph_serves_a_bucket_and_only_while_it_lasts(monkeypatch, tmp_path):
    planted = """if 1:
        import sys
        from fp4serve_server.engine import buffers, graph_runner
        graph_runner._MAX_GRAPHS, graph_runner._HITS_TO_EVICT = 1, 3
        def replay(*arguments, real=buffers.CudaBatchBuffer.replay):
            print("replaying", file=sys.stderr, flush=True)
            return real(*arguments)
        buffers.CudaBatchBuffer.replay = replay
    """
    run_in_children(monkeypatch, tmp_path, planted)
    layer, replays = random_layer(4, 32, 16), []
    with serving("cuda") as server, Client(server.address) as client:
        client.put_weights("layer", layer)
        for tokens in (9, 12, 5, 10):
            before = server.log().count("replaying")
            for _ in range(5):
                given = random_call(tokens, layer)
                LayerOutput(layer, *given).check(client.moe("layer", *given))
            replays.append(server.log().count("replaying") - before)
    assert replays == [3, 5, 3, 3]
