"""The client refuses servers that do not add up to one model."""

import time

import pytest
import torch

from fp4serve_client import Client, _client
from fp4serve_client._retry import pause_after
from tests.support.checkpoints import (
    FIRST,
    SECOND,
    Checkpoint,
    by_layer,
    expected_layers,
    per_expert,
)
from tests.support.fleet import addresses, calls_to, kill, part_of, servers, shard, upload
from tests.support.layers import LayerOutput, random_call, random_layer, random_routing
from tests.support.server import free_address, refused

pytestmark = pytest.mark.shards

TWO_LAYERS = "mo_qwen3_w4a16_odd"


def test_shards_are_listed_as_one_layer(four):
    with Client(addresses(four)) as client, Client(four[1].address) as one:
        (whole,), (half,) = client.list_weights(), one.list_weights()
        assert client.info().limits.max_call_bytes == 1 << 30
    assert (whole.shape, whole.layer.first_expert) == ((8, 64, 128), 0)
    assert (half.shape, half.layer.first_expert) == ((4, 64, 128), 4)
    assert whole.resident_bytes == 2 * half.resident_bytes


@pytest.mark.parametrize(("present", "missing"), [(0, "4-7"), (1, "0-3")])
def test_a_gap_is_named_at_once_even_if_no_token_falls_in_it(four, inputs, present, missing):
    x, ids, weights = inputs
    ours, absent, calls = addresses(four[present::2]), free_address(), sum(map(calls_to, four))
    said = (f"no server holds experts {missing} of '{SECOND}'", *ours, f"answering at {absent}")
    started = time.monotonic()
    with Client([*ours, absent]) as client:
        with refused("UNAVAILABLE", *said):
            client.moe(SECOND, x, ids % 4 + 4 * present, weights)
        with refused("UNAVAILABLE", *said):
            client.list_weights()
    assert time.monotonic() - started < 30  # Retries would take 60 s.
    assert sum(map(calls_to, four)) == calls


def test_a_name_that_nobody_holds(four, inputs):
    with Client(addresses(four)) as client, refused("NOT_FOUND", "'typo'", *addresses(four)):
        client.moe("typo", *inputs)


def test_a_missing_shard_of_layers_is_named():
    with (
        servers("cpu", TWO_LAYERS, shard(0, by="layers")) as started,
        Client(addresses(started)) as client,
    ):
        said = f"no server holds '{SECOND}'", started[0].address
        with refused("UNAVAILABLE", *said):
            client.list_weights()
        with refused("UNAVAILABLE", *said):
            client.moe(SECOND, torch.ones(1, 160).half(), *random_routing(1, 6, 2))


@pytest.mark.parametrize("by", ["experts", "layers"])
def test_shards_of_different_checkpoints_are_named(by, tmp_path):
    """They differ only in the last bit of one matrix, which the first server does not even hold."""
    tuned = Checkpoint.copy_of(TWO_LAYERS)
    base = tuned.save(tmp_path / "base", by_layer)
    tuned.tensors[f"{SECOND}.5.up_proj.weight"][-1, -1] ^= 0x80
    other = ["--model", tuned.save(tmp_path / "tuned", by_layer)]
    with (
        servers("cpu", base, shard(0, by=by), [*shard(1, by=by), *other]) as started,
        Client(addresses(started)) as client,
        refused("FAILED_PRECONDITION", "different checkpoints", SECOND, *addresses(started)),
    ):
        client.moe(FIRST, torch.ones(1, 160).half(), *random_routing(1, 6, 2))


def partial_copy(checkpoint, folder, without):
    (checkpoint.save(folder, by_layer) / by_layer(without)).unlink()
    return ["--model", folder]


def test_layers_from_partial_folders_need_a_server_that_has_seen_them_all(tmp_path):
    checkpoint, layer = Checkpoint.copy_of(TWO_LAYERS), expected_layers(TWO_LAYERS)[SECOND]
    models = [
        (0, ["--model", checkpoint.save(tmp_path / "whole", by_layer)]),
        (0, partial_copy(checkpoint, tmp_path / "first", without=SECOND)),
        (1, partial_copy(checkpoint, tmp_path / "second", without=FIRST)),
    ]
    checkpoint.tensors[f"{SECOND}.5.up_proj.weight"] ^= 0x88
    models.append((1, partial_copy(checkpoint, tmp_path / "tuned", without=FIRST)))
    flags = [[*shard(ordinal, by="layers"), *model] for ordinal, model in models]
    inputs = random_call(8, layer)
    with servers("cpu", None, *flags) as (whole, first, second, tuned):
        for pair, said in [
            ([first, tuned], "give one server all the files"),
            ([first, second], "give one server all the files"),
            ([whole, tuned], "different checkpoints"),
        ]:
            both = addresses(pair)
            with Client(both) as client, refused("FAILED_PRECONDITION", said, *both):
                client.moe(SECOND, *inputs)
        with Client(addresses([whole, first, second])) as client:
            before = client.moe(FIRST, *inputs)
            kill(whole)  # Its replica takes over, although that one can vouch for nothing.
            for _ in range(3):
                assert torch.equal(client.moe(FIRST, *inputs), before)
                LayerOutput(layer, *inputs).check(client.moe(SECOND, *inputs))


def test_a_lasting_refusal_is_not_retried_as_a_replacement_is(monkeypatch):
    layer, pauses = random_layer(4, 32, 16), []
    monkeypatch.setattr(_client, "pause_after", lambda *it: pauses.append(pause_after(*it)))
    with (
        servers("cpu", None, [], []) as started,
        Client(addresses(started), transport="shared") as client,
    ):
        client.put_weights("layer", layer)
        with refused("FAILED_PRECONDITION", "cannot share memory"):
            client.moe("layer", *random_call(8, layer))
    assert pauses == [None]


def test_shards_that_differ_only_deep_inside_a_large_matrix_are_named(tmp_path):
    layer = random_layer(2, 512, 256)
    checkpoint = Checkpoint(per_expert(FIRST, gate=layer.gate, up=layer.up, down=layer.down))
    base = checkpoint.save(tmp_path / "base")
    checkpoint.tensors[f"{FIRST}.1.down_proj.weight"][300, 7] ^= 1
    other = ["--model", checkpoint.save(tmp_path / "tuned")]
    with (
        servers("cpu", base, shard(0), [*shard(1), *other]) as started,
        Client(addresses(started)) as client,
        refused("FAILED_PRECONDITION", "different checkpoints", *addresses(started)),
    ):
        client.moe(FIRST, *random_call(4, layer))


def test_shards_that_all_restart_with_another_checkpoint_are_refused(tmp_path):
    checkpoint, layer = Checkpoint.copy_of(TWO_LAYERS), expected_layers(TWO_LAYERS)[SECOND]
    checkpoint.tensors[f"{SECOND}.5.up_proj.weight"] ^= 0x88
    where, inputs = [free_address(), free_address()], random_call(8, layer)
    flags = [[*shard(ordinal), "--listen", address] for ordinal, address in enumerate(where)]
    with Client(where) as client:
        with servers("cpu", TWO_LAYERS, *flags):
            client.moe(FIRST, *inputs)
        with (
            servers("cpu", checkpoint.save(tmp_path / "tuned"), *flags),
            refused("FAILED_PRECONDITION", "requires version", "from tuned"),
        ):
            client.moe(SECOND, *inputs)
        with servers("cpu", TWO_LAYERS, *flags):
            LayerOutput(layer, *inputs).check(client.moe(SECOND, *inputs))


@pytest.mark.parametrize("device", ["cpu"], scope="session")
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([*shard(1), "--activations", "16bit"], "different activations, fp4 and 16bit"),
        (shard(1, 3), "overlap, so split them all alike: experts 0-3 on"),
    ],
)
def test_shards_with_other_flags_are_named(four, inputs, flags, said):
    with servers("cpu", "ct_dsv3_w4a4", flags) as (odd,):
        both = addresses([four[0], odd])
        with Client(both) as client, refused("FAILED_PRECONDITION", said, *both):
            client.moe(SECOND, *inputs)


def test_uploaded_shards_are_followed_and_never_mixed():
    old, new = (random_layer(4, 32, 16) for _ in range(2))
    inputs = random_call(8, old, top_k=4)
    with servers("cpu", None, [], [], []) as started, Client(addresses(started)) as client:
        first, second, replica = started
        upload(second, "layer", part_of(old, 2, 4))
        with refused("UNAVAILABLE", "no server holds experts 0-1"):
            client.moe("layer", *inputs)
        for server in (first, replica):
            upload(server, "layer", part_of(old, 0, 2))
        LayerOutput(old, *inputs).check(client.moe("layer", *inputs))

        upload(replica, "layer", part_of(new, 0, 2), "new")  # The next call goes to it.
        with refused("FAILED_PRECONDITION", "replicas of 'layer'", first.address, replica.address):
            client.moe("layer", *inputs)
        upload(first, "layer", part_of(new, 0, 2), "new")
        with refused("FAILED_PRECONDITION", "different revisions, 'new' and 'first'"):
            client.moe("layer", *inputs)
        upload(second, "layer", part_of(new, 2, 4), "new")
        LayerOutput(new, *inputs).check(client.moe("layer", *inputs))

        for server, run in zip(started, [(0, 1), (1, 3), (3, 4)], strict=True):
            upload(server, "layer", part_of(new, *run))
        LayerOutput(new, *inputs).check(client.moe("layer", *inputs))


@pytest.mark.parametrize(
    "given",
    [
        [],
        "",
        "127.0.0.1:1,",
        [50051],
        None,
        "127.0.0.1",
        "http://127.0.0.1:1",
        "127.0.0.1:65536",
        "::1:1",
    ],
)
def test_what_is_no_address_is_refused(given):
    with pytest.raises((TypeError, ValueError), match="give HOST:PORT"):
        Client(given)
