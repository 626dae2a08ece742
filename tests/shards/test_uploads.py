"""Pieces of an uploaded layer are summed only if they belong together."""

import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fp4serve_client import AsyncClient, Client
from tests.support.checkpoints import FIRST
from tests.support.fleet import addresses, kill, part_of, servers, shard, upload
from tests.support.injection import run_in_children
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.layers import LayerOutput, random_call, random_layer
from tests.support.reference import Product
from tests.support.server import free_address, refused

pytestmark = pytest.mark.shards


@pytest.fixture(scope="module")
def three(device):
    with servers(device, None, *[["--activations", "fp4"]] * 3) as started:
        yield started


@pytest.fixture(scope="module")
def two():
    """The second has little room."""
    with servers("cpu", None, [], ["--max-resident-bytes", "100kB"]) as started:
        yield started


def held_by(server):
    with Client(server.address) as own:
        return {each.name: each for each in own.list_weights()}


@pytest.mark.parametrize(
    ("experts", "rules", "runs"),
    [
        (8, {"biases": True, "activation": "swiglu_oai", "limit": 2}, [(0, 2), (2, 3), (5, 3)]),
        (3, {"activation": "relu2", "down_input_scale": 0.02}, [(0, 1), (1, 1), (2, 1)]),
        (2, {"router_weight_on_input": True}, [(0, 1), (1, 1), (0, 1)]),
        (1, {}, [(0, 1)] * 3),
    ],
)
def test_a_client_splits_a_whole_layer(three, experts, rules, runs):
    layer = random_layer(experts, 64, 32, fp4=True, **rules)
    inputs = random_call(64, layer, min(experts, 3))
    with Client(addresses(three)) as client:
        stored = client.put_weights("split", layer, revision="step-1")
        assert (stored.shape, stored.revision) == ((experts, 32, 64), "step-1")
        assert client.list_weights() == [stored]
        out = client.moe("split", *inputs, version=stored.version)
        LayerOutput(layer, *inputs, "fp4").check(out)
        pieces = [held_by(server)["split"] for server in three]
        assert [(each.layer.first_expert, each.shape[0]) for each in pieces] == runs
        client.delete_weights("split")
    assert not any(map(held_by, three))


def test_a_replacement_is_seen_by_other_clients_unless_they_require_a_version(two):
    old, new = (random_layer(4, 32, 16) for _ in range(2))
    inputs = random_call(8, old, top_k=4)

    async def replace():
        async with AsyncClient(addresses(two)[::-1]) as loader:
            return await loader.put_weights("layer", new)

    with Client(addresses(two)) as client:
        before = client.put_weights("layer", old)
        LayerOutput(old, *inputs).check(client.moe("layer", *inputs))
        after = asyncio.run(replace())
        with refused("FAILED_PRECONDITION", before.version, after.version):
            client.moe("layer", *inputs, version=before.version)
        LayerOutput(new, *inputs).check(client.moe("layer", *inputs))


@pytest.mark.parametrize(
    ("revisions", "said"),
    [
        (("step-1", "step-2"), "different revisions, 'step-1' and 'step-2'"),
        (("step-1", None), "different revisions, 'step-1' and ''"),
        ((None, None), "the same revision="),
    ],
)
def test_a_layer_that_is_replaced_on_one_shard_is_refused(two, revisions, said):
    old, new = (random_layer(4, 32, 16) for _ in range(2))
    inputs = random_call(8, old, top_k=4)
    with Client(addresses(two)) as client:
        for server, run in zip(two, [(0, 2), (2, 4)], strict=True):
            upload(server, "layer", part_of(old, *run), "step-1")
        LayerOutput(old, *inputs).check(client.moe("layer", *inputs))
        upload(two[0], "layer", part_of(old, 0, 2), revisions[0])
        upload(two[1], "layer", part_of(new, 2, 4), revisions[1])
        with refused("FAILED_PRECONDITION", said):
            client.moe("layer", *inputs)


def test_an_interrupted_upload_is_refused_even_under_the_old_revision(two):
    """A client of other servers, in another order, leaves what an interruption would."""
    old, new = (random_layer(4, 32, 16) for _ in range(2))
    with servers("cpu", None, []) as (spare,), Client(addresses(two), retry_seconds=0.2) as client:
        client.put_weights("layer", old, revision="same")
        with Client(addresses([two[0], spare])) as other:
            other.put_weights("layer", new, revision="same")
        with refused("FAILED_PRECONDITION", "from different uploads", *addresses(two)):
            client.moe("layer", *random_call(8, old, top_k=4))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"limit": 3}, "values of limit, 7.0 and 3.0"),
        ({"alpha": 2}, "values of alpha"),
        ({"activation": "swiglu"}, "activation functions"),
        ({"router_weight_on_input": True}, "router_weight_on_input"),
        ({"input_scale": 0.5}, "input_scale"),
    ],
)
def test_pieces_with_other_rules_are_refused(three, change, said):
    layer = random_layer(4, 32, 16, fp4=True, activation="swiglu_oai")
    upload(three[0], "rules", part_of(layer, 0, 2))
    upload(three[1], "rules", dataclasses.replace(part_of(layer, 2, 4), **change))
    with Client(addresses(three)) as client:
        with refused("FAILED_PRECONDITION", said, *addresses(three[:2])):
            client.moe("rules", *random_call(8, layer, top_k=4))
        client.delete_weights("rules")
        with refused("NOT_FOUND", "'rules'"):
            client.delete_weights("rules")


def test_an_upload_that_one_server_would_refuse_changes_none(two):
    layer, bad = random_layer(4, 32, 16), random_layer(4, 32, 16)
    bad.down.scales.view(torch.uint8)[-1, -1, -1] = 0x7F
    inputs = random_call(8, layer, top_k=4)
    with Client(addresses(two)) as client:
        client.put_weights("layer", layer)
        with refused("INVALID_ARGUMENT", "down", "nan"):
            client.put_weights("layer", bad)
        with refused("RESOURCE_EXHAUSTED", "--max-resident-bytes", two[1].address):
            client.put_weights("layer", random_layer(4, 256, 256))
        absent = free_address()
        with Client([*addresses(two), absent]) as gapped:
            with refused("UNAVAILABLE", "needs every server", absent):
                gapped.put_weights("layer", random_layer(4, 32, 16), timeout=2)
            with refused("UNAVAILABLE", "needs every server", absent):
                gapped.delete_weights("layer", timeout=2)
        LayerOutput(layer, *inputs).check(client.moe("layer", *inputs))


def test_callers_see_the_old_layer_or_the_new_while_two_clients_replace_it(two):
    layers = [random_layer(4, 32, 16) for _ in range(2)]
    inputs = random_call(8, layers[0], top_k=4)
    with ThreadPoolExecutor(2) as pool, Client(addresses(two)) as client:
        writers, results = [Client(addresses(two)), Client(addresses(two)[::-1])], []
        for layer in layers:
            client.put_weights("raced", layer)
            LayerOutput(layer, *inputs).check(out := client.moe("raced", *inputs))
            results.append(out)
        for _ in range(20):
            uploads = [
                pool.submit(w.put_weights, "raced", it)
                for w, it in zip(writers, layers, strict=True)
            ]
            is_last = False
            while not is_last:
                is_last = all(each.done() for each in uploads)
                out = client.moe("raced", *inputs, timeout=20)
                assert any(torch.equal(out, each) for each in results)
            assert all(each.result() for each in uploads)


def test_a_call_outlasts_replacements_that_each_discovery_just_misses(two, monkeypatch):
    """Every discovery finds the same layer, and every request meets the other one."""
    seen, met = (random_layer(4, 32, 16) for _ in range(2))
    inputs, misses = random_call(8, seen, top_k=4), iter(range(3))
    with Client(addresses(two)) as writer, Client(addresses(two)) as client:
        writer.put_weights("flipped", seen)
        client.moe("flipped", *inputs)
        refresh = client._connection.refresh

        def refresh_between_uploads(deadline):
            writer.put_weights("flipped", seen)
            yield from refresh(deadline)
            if next(misses, None) is not None:
                writer.put_weights("flipped", met)

        monkeypatch.setattr(client._connection, "refresh", refresh_between_uploads)
        writer.put_weights("flipped", met)
        LayerOutput(seen, *inputs).check(client.moe("flipped", *inputs))
        writer.delete_weights("flipped")


def test_a_server_that_dns_has_dropped_is_a_gap_and_misses_no_change(dns):
    port, ips = free_address().rpartition(":")[2], ["127.0.0.2", "127.0.0.3"]
    layer, name = random_layer(4, 32, 16), f"pods.test:{port}"
    with servers("cpu", None, *(["--listen", f"{ip}:{port}"] for ip in ips)) as started:
        dns["pods.test"] = ips
        with Client(name) as client:
            client.put_weights("layer", layer), client.put_weights("w", layer.up)
        before, dns["pods.test"] = held_by(started[0]), ips[:1]
        with Client(name, retry_seconds=0) as client:
            with refused("UNAVAILABLE", "no server holds experts 2-3"):
                client.moe("layer", *random_call(8, layer, top_k=4))
            with refused("UNAVAILABLE", "'w' was uploaded to 2 servers"):
                client.put_weights("w", layer.gate)
            with refused("UNAVAILABLE", "'layer' was uploaded to 2 servers"):
                client.delete_weights("layer")
        assert held_by(started[0]) == before


def test_servers_with_other_activations_refuse_before_any_changes(two, three):
    scaled = random_layer(4, 32, 16, fp4=True)
    with Client(addresses([two[0], three[0]])) as client:
        with refused("FAILED_PRECONDITION", "different activations, 16bit and fp4"):
            client.put_weights("mixed", scaled)
        with refused("INVALID_ARGUMENT", three[0].address, "input_scale is missing"):
            client.put_weights("mixed", random_layer(4, 32, 16))
    assert "mixed" not in held_by(two[0]) | held_by(three[0])
    with Client(addresses(two)) as client:  # These servers never look at the input scales.
        assert client.put_weights("mixed", dataclasses.replace(scaled, input_scale=0.0))


def test_a_full_disk_on_one_server_changes_none(monkeypatch, tmp_path):
    full = "import shutil; shutil.disk_usage = lambda path: shutil._ntuple_diskusage(0, 0, 9999)"
    run_in_children(monkeypatch, tmp_path, full)
    with (
        servers("cpu", None, [], ["--store", tmp_path / "store"]) as started,
        Client(addresses(started)) as client,
    ):
        stored = client.put_weights("layer", random_layer(2, 32, 16))
        with refused("RESOURCE_EXHAUSTED", "No space left", started[1].address):
            client.put_weights("layer", random_layer(4, 128, 64))
        assert client.list_weights() == [stored]


def test_a_weight_set_is_copied_to_every_server(two):
    a, w = random_rows(5, 32), random_nvfp4(2, 8, 32)
    with Client(addresses(two)) as client:
        stored = client.put_weights("w", w)
        Product(a, w, [2, 3]).check(client.grouped_gemm(a, "w", [2, 3], version=stored.version))
        with refused("FAILED_PRECONDITION", "0123", stored.version):
            client.grouped_gemm(a, "w", [2, 3], version="0123")
    assert [held_by(server)["w"] for server in two] == [stored] * 2


def test_a_models_layer_cannot_be_shadowed_on_the_shard_that_lacks_it():
    flags = (shard(ordinal, by="layers") for ordinal in range(2))
    with servers("cpu", "mo_qwen3_w4a16_odd", *flags) as started:
        with Client(addresses(started)) as client, refused("FAILED_PRECONDITION", "read-only"):
            client.put_weights(FIRST, random_layer(4, 32, 16))
        assert FIRST not in held_by(started[1])


def test_the_labels_survive_a_restart(tmp_path):
    layer = random_layer(4, 32, 16)
    inputs, flags = random_call(8, layer, top_k=4), [["--store", tmp_path / it] for it in "ab"]
    with servers("cpu", None, *flags) as started, Client(addresses(started)) as client:
        stored = client.put_weights("layer", layer, revision="step é")
        for server in started:
            kill(server)
    with servers("cpu", None, *flags) as started, Client(addresses(started)) as client:
        assert client.list_weights() == [stored]
        LayerOutput(layer, *inputs).check(client.moe("layer", *inputs))
