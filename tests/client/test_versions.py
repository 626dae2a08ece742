"""A call requires a version, and a client keeps to the model that it first saw."""

import asyncio
import dataclasses

import pytest
import torch

from fp4serve_client import AsyncClient, Client
from fp4serve_client._messages import requests
from tests.support.checkpoints import DATA, FIRST, SECOND, Checkpoint, expected_layers, tokens_for
from tests.support.fleet import servers
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.layers import LayerOutput, random_call, random_layer, random_routing
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, Scrape, free_address, refused, serving

MODEL = "mo_gptoss_w4a4"


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_required_version_is_checked_before_computing(server, transport):
    old, new = (random_layer(4, 32, 16) for _ in range(2))
    a, inputs = random_rows(3, 32), random_call(5, old)
    with Client(server.address, transport=transport) as client:

        def calls(layer, w):
            return [
                lambda: client.moe("layer", *inputs, version=layer.version),
                lambda: client.grouped_gemm(a, "w", [3, 0, 0, 0], version=w.version),
                lambda: client.gemm_batch(
                    [(a, old.up[0]), (a, ("w", 0))], versions={"w": w.version}
                )[1],
            ]

        before = client.put_weights("layer", old), client.put_weights("w", old.up)
        results = [call() for call in calls(*before)]
        LayerOutput(old, *inputs).check(results[0])

        after = client.put_weights("layer", new, revision="step-2"), client.put_weights("w", new.up)
        launches = Scrape(server).total("kernel_launches_total")
        for call, index in zip(calls(*before), (0, 1, 1), strict=True):
            said = before[index].version, after[index].version, *["'step-2'"] * (index == 0)
            with refused("FAILED_PRECONDITION", *said):
                call()
        assert Scrape(server).total("kernel_launches_total") == launches
        LayerOutput(new, *inputs).check(client.moe("layer", *inputs))  # The pin has moved.
        for call in calls(*after)[1:]:
            Product(a, new.up[0], [3]).check(call())

        client.put_weights("layer", old), client.put_weights("w", old.up)
        assert all(map(torch.equal, results, [call() for call in calls(*before)]))


def test_a_version_that_would_require_nothing_is_refused(server, w):
    a = random_rows(3, 32)
    with Client(server.address) as client:
        (info,) = (each for each in client.list_weights() if each.name == "w")
        for version in ("", 7, info):
            with refused("INVALID_ARGUMENT", "version must be the version in a WeightsInfo"):
                client.grouped_gemm(a, "w", [3, 0], version=version)
        with refused("INVALID_ARGUMENT", "inline weights have none"):
            client.grouped_gemm(a, w, [3, 0], version=info.version)
        with refused("INVALID_ARGUMENT", "'typo', which no pair uses"):
            client.gemm_batch([(a, ("w", 0))], versions={"typo": info.version})


def test_a_server_that_ignores_the_version_is_not_believed(server, w, monkeypatch):
    monkeypatch.setattr(requests, "_with_versions", lambda message, versions: message)
    with Client(server.address) as client, refused("FAILED_PRECONDITION", "version 0123"):
        client.grouped_gemm(random_rows(3, 32), "w", [3, 0], version="0123")


@pytest.mark.parametrize(
    ("revision", "said"), [(7, "expected a string"), ("a\nb", "printed"), ("r" * 257, "257")]
)
def test_a_bad_revision_is_refused(server, revision, said):
    with Client(server.address) as client, refused("INVALID_ARGUMENT", "revision", said):
        client.put_weights("labelled", random_nvfp4(8, 32), revision=revision)


def test_clients_refuse_another_model_until_theirs_is_back(device, tmp_path):
    """The second layer is not called until the model has changed."""
    checkpoint, layers, address = Checkpoint.copy_of(MODEL), expected_layers(MODEL), free_address()
    right = checkpoint.save(tmp_path / "base")
    for layer in layers:
        checkpoint.tensors[f"{layer}.down_proj"] ^= 0x88
    tuned = checkpoint.save(tmp_path / "tuned")
    inputs = tokens_for(layers[FIRST]), *random_routing(64, 4, 2)
    blocking = [Client(address, transport=each) for each in TRANSPORTS] + [Client([address])]
    awaiting, lister, asker, explicit = AsyncClient(address), *(Client(address) for _ in range(3))
    calls = [client.moe for client in blocking]
    calls.append(lambda *arguments: asyncio.run(awaiting.moe(*arguments)))

    def restarted(folder, activations):
        flags = "--listen", address, "--model", str(folder), "--activations", activations
        return serving(device, *flags)

    with restarted(right, "fp4"):
        versions = {each.name: each.version for each in lister.list_weights()}
        digest = asker.info().model.digest
        explicit.moe(FIRST, *inputs, version=versions[FIRST])
        for call in calls:
            LayerOutput(layers[FIRST], *inputs, "fp4").check(call(FIRST, *inputs))
    calls += [lister.moe, asker.moe, explicit.moe]

    for folder, activations in [(tuned, "fp4"), (right, "16bit")]:
        with restarted(folder, activations) as server, Client(address) as newcomer:
            for held in newcomer.list_weights():
                said = versions[held.name], held.version, f"from {folder.name} ", f"{activations} "
                for call in calls:
                    with refused(
                        "FAILED_PRECONDITION", *said, f"from base (digest {digest}), with fp4"
                    ):
                        call(held.name, *inputs)
            assert Scrape(server).total("kernel_launches_total") == 0
            moved = blocking[0].moe(held.name, *inputs, version=held.version)
            assert torch.equal(moved, newcomer.moe(held.name, *inputs))

    with restarted(right, "fp4"):
        for call in calls:
            LayerOutput(layers[SECOND], *inputs, "fp4").check(call(SECOND, *inputs))


@pytest.mark.parametrize("count", [1, 2])
def test_a_restart_cannot_change_a_stored_layers_activations_unnoticed(count, tmp_path):
    layer, where = random_layer(4, 32, 16, fp4=True), [free_address() for _ in range(count)]
    inputs = random_call(8, layer, top_k=4)

    def restarted(activations):
        flags = [["--listen", it, "--store", tmp_path / it] for it in where]
        return servers("cpu", None, *([*it, "--activations", activations] for it in flags))

    address, names = ",".join(where), ("called", "listed", "own")
    with Client(address) as client:
        with restarted("fp4"), Client(address) as loader:
            loader.put_weights("called", layer), loader.put_weights("listed", layer)
            first = client.moe("called", *inputs)
            before = client.put_weights("own", layer)
        with restarted("16bit"), Client(address) as newcomer:
            held, x = newcomer.list_weights()[0], inputs[0].clone()
            for name in names * 2:
                with refused("FAILED_PRECONDITION", before.version, held.version, "with fp4"):
                    client.moe(name, x, *inputs[1:], out=x)
            assert torch.equal(x, inputs[0])
            moved = client.moe("own", *inputs, version=held.version)
            assert torch.equal(moved, newcomer.moe("own", *inputs))
        with restarted("fp4"):
            assert all(torch.equal(client.moe(name, *inputs), first) for name in names)
        with restarted("16bit"), Client(address) as loader:
            loader.put_weights("called", layer), client.put_weights("own", layer)
            LayerOutput(layer, *inputs, "16bit").check(client.moe("called", *inputs))
        with restarted("16bit"):
            assert torch.equal(client.moe("own", *inputs), moved)


def test_an_uploads_name_is_pinned_once_a_model_has_it(tmp_path):
    layer, flags = expected_layers(MODEL)[FIRST], ("--listen", free_address())
    inputs, checkpoint = (tokens_for(layer), *random_routing(64, 4, 2)), Checkpoint.copy_of(MODEL)
    checkpoint.tensors[f"{FIRST}.down_proj"] ^= 0x88
    with Client(flags[1]) as client:
        with serving("cpu", *flags):
            client.put_weights(FIRST, dataclasses.replace(layer, limit=1))
            client.moe(FIRST, *inputs)
        with serving("cpu", *flags, "--model", str(DATA / MODEL)):
            for _ in range(2):
                LayerOutput(layer, *inputs, "16bit").check(client.moe(FIRST, *inputs))
        with (
            serving("cpu", *flags, "--model", str(checkpoint.save(tmp_path))),
            refused("FAILED_PRECONDITION", "requires version"),
        ):
            client.moe(FIRST, *inputs)
