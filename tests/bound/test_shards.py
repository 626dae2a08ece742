"""A bound layer works with every address that a client takes, and gives that client's bits."""

import contextlib
import time

import pytest
import torch

from fp4serve_client import Client
from tests.support.bound import INVARIANT, captured, layers, local_servers, padded_call
from tests.support.checkpoints import SECOND
from tests.support.fleet import addresses, calls_to, kill, servers, shard
from tests.support.layers import random_routing
from tests.support.server import refused

pytestmark = [pytest.mark.shards, pytest.mark.timeout(180)]

MODELS = {"experts": "ct_dsv3_w4a4", "layers": "mo_qwen3_w4a16_odd"}  # These have 1 and 2 layers.


def check_every_layer(client, device):
    """Return whether each layer goes through the relay."""
    held = client.list_weights()
    bound = [client.bind(each.name, max_tokens=8, device=device) for each in held]
    for info, experts in zip(held, bound, strict=True):
        assert experts.version == info.version
        for tokens, dtype in [(1, torch.bfloat16), (20, torch.bfloat16), (7, torch.float16)]:
            x = torch.randn(tokens, info.shape[2]).to(dtype)
            call = [each.to(device) for each in (x, *random_routing(tokens, info.shape[0], 2))]
            assert torch.equal(experts(*call), client.moe(info.name, *call))
    client.check()
    return [each.path == "relay" for each in bound]


@pytest.mark.parametrize("by", ["experts", "layers"])
def test_shards_on_this_host_are_called_directly(device, by):
    with local_servers(device, MODELS[by], shard(0, by=by), shard(1, by=by)) as pair:
        with Client(addresses(pair)) as client:
            assert not any(check_every_layer(client, device))
        assert all(map(calls_to, pair))


@pytest.mark.parametrize(("by", "relayed"), [("experts", [True]), ("layers", [False, True])])
def test_a_shard_on_another_host_is_reached_through_the_relay(device, by, relayed):
    with (
        local_servers(device, MODELS[by], shard(0, by=by)) as near,
        servers(device, MODELS[by], [*shard(1, by=by), *INVARIANT]) as far,
    ):
        with Client(addresses(near + far)) as client:
            assert check_every_layer(client, device) == relayed
        with (
            Client(addresses(near + far), transport="shared") as client,
            refused("FAILED_PRECONDITION", "cannot share memory"),
        ):
            client.bind(client.list_weights()[-1].name, device=device)


def test_a_call_waits_for_one_shard_to_restart(device):
    with (
        local_servers(device, None, [], [], []) as three,
        Client(addresses(three)) as client,
        contextlib.ExitStack() as restarted,
    ):
        client.put_weights("plain", layers()["plain"])
        experts, call = client.bind("plain", device=device), padded_call(9, device, top_k=4)
        expected = client.moe("plain", *call)
        if device != "cpu":
            graph, out = captured(lambda: experts(*call))
            graph.replay()
            assert torch.equal(out, expected)
        kill(three[1])
        pending = experts.send(*call)
        restarted.enter_context(servers(device, None, three[1].flags))
        assert torch.equal(pending.wait(), expected)
        for _ in range(20):
            time.sleep(0.05)
            assert torch.equal(experts(*call), expected)
        client.check()


def test_a_gap_is_refused_when_binding(device):
    with (
        local_servers(device, MODELS["experts"], shard(0)) as half,
        Client(addresses(half)) as client,
        refused("UNAVAILABLE", "no server holds experts"),
    ):
        client.bind(SECOND, device=device)
