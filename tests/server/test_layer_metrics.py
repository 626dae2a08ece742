"""The metrics of layers and their experts."""

import numpy as np
import pytest
import torch
from prometheus_client import CollectorRegistry, generate_latest

from fp4serve_client import Client
from fp4serve_server.observability.layers import MAX_LAYERS, LayerMetrics
from tests.support.injection import run_in_children
from tests.support.layers import identity_layer, random_call, random_layer
from tests.support.server import Scrape, serving

NAME = 'a "name" with \\, %d and é'
SLOW_COUNTING = """if 1:
    import time
    from fp4serve_server.observability.layers import LayerMetrics
    count = LayerMetrics.count
    LayerMetrics.count = lambda *arguments: time.sleep(0.05) or count(*arguments)
"""


def test_a_call_moves_each_metric_by_its_own_amount(server, client):
    scales = {"input_scale": 1.0, "down_input_scale": 1.0}
    client.put_weights(NAME, identity_layer(4, first_expert=8, **scales))
    x = torch.tensor([1, 60, 6000, 6000]).bfloat16()[:, None].expand(4, 16)
    ids = torch.tensor([[8, 11], [11, 11], [11, -1], [-1, -1]])
    before = Scrape(server)
    client.moe(NAME, x, ids, torch.ones(4, 2))
    after, experts = Scrape(server), Scrape(server, "/experts")

    counts = {sample.labels["expert"]: sample.value for sample in experts.samples}
    assert counts == {"8": 1, "9": 0, "10": 0, "11": 4}
    assert experts.total("expert_tokens_total", layer=NAME) == 5
    assert after.total("layer_slots_total", layer=NAME) == 5
    assert after.total("expert_imbalance", layer=NAME) == 4 / (5 / 4)
    for name, of_x, of_down in [("quantized", 3, 5), ("clipped", 1, 3)]:
        found = [after.total(f"{name}_blocks_total", input=each) for each in ("x", "down")]
        assert found == [of_x, of_down], name

    def grew(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    assert grew("requests_total", operation="moe", status="OK") == 1
    assert grew("stage_duration_seconds_count", operation="moe") == 6
    assert grew("kernel_launches_total") == 2
    assert grew("flops_total") == 2 * 5 * 3 * 16 * 16


def test_counts_outlast_a_replacement_but_not_a_deletion(server, client):
    def series():
        samples = Scrape(server).samples + Scrape(server, "/experts").samples
        counters = ("fp4serve_layer_slots_total", "fp4serve_expert_tokens_total")
        return [sample.value for sample in samples if sample.name in counters]

    layer = random_layer(2, 16, 16)
    client.put_weights("layer", layer)
    client.moe("layer", *random_call(3, layer))
    client.put_weights("layer", random_layer(2, 32, 16))
    assert series() == [6, 3, 3]
    client.put_weights("layer", random_layer(3, 16, 16))
    assert series() == [0] * 4
    client.delete_weights("layer")
    assert series() == []


@pytest.mark.parametrize("as_ids", [(True, True), (True, False), (False, True), (False, False)])
def test_the_imbalance_follows_recent_traffic(as_ids):
    metrics, experts = LayerMetrics(), range(4)
    metrics.set_layers({"layer": experts})

    def imbalance_after(tokens, as_ids):
        routing = np.int32(experts).repeat(tokens).tobytes() if as_ids else np.int64(tokens)
        for _ in range(100):
            metrics.count("layer", experts, routing)
        (family,) = (each for each in metrics.collect() if each.name.endswith("imbalance"))
        return family.samples[0].value

    assert imbalance_after([400, 0, 0, 0], as_ids[0]) == 4
    assert imbalance_after([100] * 4, as_ids[1]) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("padding", [0, 0.3, 1])
def test_every_id_is_counted_once_however_many_come_at_a_time(server, client, padding):
    client.put_weights("layer", identity_layer(40, first_expert=8))
    expected = torch.zeros(40)
    for tokens in (1, 8, 128, 129, 300, 1, 700, 2):
        ids, before = torch.randint(8, 48, (tokens, 2)), Scrape(server)
        ids[torch.rand(tokens, 2) < padding] = -1
        client.moe("layer", torch.ones(tokens, 16).bfloat16(), ids, torch.ones(tokens, 2))
        expected += (counts := (ids[ids >= 0] - 8).bincount(minlength=40))
        assert [sample.value for sample in Scrape(server, "/experts").samples] == expected.tolist()
        touched = Scrape(server).total("kernel_bytes_total") - before.total("kernel_bytes_total")
        assert touched == tokens * 2 * 32 + counts.count_nonzero() * 3 * 16 * 9


def test_a_scrape_of_the_experts_includes_a_call_that_has_just_returned(monkeypatch, tmp_path):
    run_in_children(monkeypatch, tmp_path, SLOW_COUNTING)
    with serving("cpu") as server, Client(server.address, transport="shared") as client:
        client.put_weights("layer", layer := random_layer(2, 16, 16))
        client.moe("layer", *random_call(3, layer))
        assert Scrape(server, "/experts").total("expert_tokens_total") == 6


@pytest.mark.parametrize("layers", [58, MAX_LAYERS + 50])
def test_a_scrape_is_bounded(layers):
    registry, metrics = CollectorRegistry(), LayerMetrics()
    registry.register(metrics)
    metrics.set_layers(
        {f"model.layers.{number}.mlp.experts": range(256) for number in range(layers)}
    )
    followed = min(layers, MAX_LAYERS)
    assert generate_latest(registry).count(b"layer=") == 6 * followed
    assert "".join(metrics.expert_counts()).count("layer=") == 256 * followed
