"""Layers uploaded to a real server, called, replaced and deleted."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fp4serve_client import Client, Error, LayerInfo, NVFP4Tensor, quantize
from fp4serve_client._messages import uploads
from fp4serve_kernels import moe, prepare
from fp4serve_kernels._moe.layer import ACTIVATIONS
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.cli.local import LocalServer
from tests.support.bad_layers import BAD_CALLS, BAD_LAYERS
from tests.support.layers import LayerOutput, random_call, random_layer, random_routing
from tests.support.server import TRANSPORTS, Scrape, refused, wait_until


@pytest.mark.parametrize("fp4", [False, True], ids=["16bit", "fp4"])
@pytest.mark.parametrize(
    "rules",
    [
        *({"activation": name} for name in ACTIVATIONS),
        {"activation": "swiglu_oai", "limit": 0.7, "alpha": 0.9},
        {"router_weight_on_input": True, "first_expert": 40},
    ],
    ids=lambda rules: "-".join(map(str, rules.values())),
)
def test_every_part_of_a_layer_arrives(client, reports, device, rules, fp4):
    layer = random_layer(5, 48, 80, fp4=fp4, biases=True, **rules)
    stored, given = client.put_weights("layer", layer), random_call(20, layer, 3)
    out = client.moe("layer", *given)
    LayerOutput(layer, *given).check(out)

    prepared = prepare(layer, device, activations="fp4" if fp4 else "16bit")
    assert torch.equal(out, moe(prepared, *given))
    assert client.list_weights() == [stored]
    assert (stored.shape, stored.has_bias, stored.read_only) == ((5, 80, 48), True, False)
    assert stored.resident_bytes == prepared.nbytes
    defaults = (7, 1.702) if layer.activation == "swiglu_oai" else (None, None)
    assert stored.layer == LayerInfo(
        activation=layer.activation,
        limit=pytest.approx(layer.limit or defaults[0]),
        alpha=pytest.approx(layer.alpha or defaults[1]),
        input_scale=float(layer.input_scale.max()) if fp4 else None,
        activations="fp4" if fp4 else "16bit",
        router_weight_on_input=layer.router_weight_on_input,
        first_expert=layer.first_expert,
    )
    (report,) = reports
    assert (report.versions, report.activations) == ((stored.version,), stored.layer.activations)
    assert len(report.kernels) == 2
    assert report.timings.kernel > 0


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ordinary_oddities(client, device):
    layer = random_layer(4, 32, 16, fp4=True)
    client.put_weights("layer", layer)
    x, ids, weights = random_call(4, layer, device=device)
    ids[1], ids[2, 0], ids[3] = 2, -1, -1
    weights[ids < 0], x[3] = torch.nan, torch.nan
    for rows in (x, x.half(), quantize(x)):
        out = client.moe("layer", rows, ids.int(), weights.bfloat16(), out_dtype=torch.float32)
        assert (out.dtype, out.device) == (torch.float32, x.device)
        LayerOutput(layer, rows, ids, weights.bfloat16()).check(out)
        assert client.moe("layer", rows[:0], ids[:0], weights[:0]).shape == (0, 32)
    assert not client.moe("layer", x, torch.full_like(ids, -1), weights).any()


def test_the_version_follows_everything_that_changes_a_result(client):
    layer = random_layer(2, 16, 16, fp4=True)
    doubled = NVFP4Tensor(layer.up.data, layer.up.scales, layer.up.global_scale * 2)
    changes = [
        {},
        {"up": doubled},
        {"gate": layer.up, "up": layer.gate},
        {"gate_bias": torch.ones(2, 16)},
        {"up_bias": torch.ones(2, 16)},
        {"activation": "geglu"},
        {"limit": 3},
        {"activation": "swiglu_oai"},
        {"activation": "swiglu_oai", "alpha": 1},
        {"down_bias": torch.ones(2, 16)},
        {"input_scale": 1.0},
        {"down_input_scale": 1.0},
        {"input_scale": None, "down_input_scale": None},
        {"router_weight_on_input": True},
        {"first_expert": 2},
    ]
    versions = [client.put_weights("a", dataclasses.replace(layer, **c)).version for c in changes]
    assert len(set(versions)) == len(changes)
    assert client.put_weights("b", layer, revision="any").version == versions[0]


def test_a_bad_layer_is_refused_by_name_and_the_old_one_stays(client):
    layer = random_layer(4, 32, 16, fp4=True)
    stored = client.put_weights("layer", layer)
    for changes, said in BAD_LAYERS:
        with refused("INVALID_ARGUMENT", said):
            client.put_weights("layer", dataclasses.replace(layer, **changes))
    with refused("INVALID_ARGUMENT", "a layer holds its own"):
        client.put_weights("layer", layer, bias=torch.zeros(4, 32))
    assert client.list_weights() == [stored]


@pytest.mark.parametrize("missing", ["up", "down"])
def test_a_header_that_lacks_a_projection(stub, missing):
    first = next(uploads.put_weights("layer", random_layer(2, 16, 16), None))
    first.header.layer.ClearField(missing)
    with refused("INVALID_ARGUMENT", f"header.layer.{missing}.matrices: "):
        stub.PutWeights(iter([first]))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_bad_call_is_refused_by_name(client, stub):
    layer = random_layer(4, 32, 16)
    client.put_weights("layer", layer)
    given = dict(zip(("x", "topk_ids", "topk_weights"), random_call(3, layer), strict=True))
    for changes, said in BAD_CALLS:
        with refused("INVALID_ARGUMENT", said):
            client.moe("layer", **given | changes)
    for name in given:
        with refused("INVALID_ARGUMENT", f"{name}: expected a tensor"):
            client.moe("layer", **given | {name: [[0, 1]] * 3})
    with refused("INVALID_ARGUMENT", "layer: expected a name"):
        client.moe(layer, **given)
    with refused("INVALID_ARGUMENT", "x: dtype is DTYPE_UNSPECIFIED"):
        stub.Moe(pb.MoeRequest(layer="layer"))
    with refused("NOT_FOUND", "layer: no weights are named 'other'"):
        client.moe("other", **given)


def test_layers_and_weight_sets_share_names_but_not_calls(client):
    layer = random_layer(2, 16, 16)
    x, ids, weights = random_call(2, layer)
    assert client.put_weights("name", layer.up).layer is None
    with refused("INVALID_ARGUMENT", "'name' is a weight set"):
        client.moe("name", x, ids, weights)
    client.put_weights("name", layer)
    with refused("INVALID_ARGUMENT", "'name' is a layer"):
        client.grouped_gemm(x, "name", [1, 1])


def test_by_default_only_a_b200_runs_an_upload_with_fp4_activations(device):
    expected = (
        "fp4" if device == "cuda" and torch.cuda.get_device_capability() == (10, 0) else "16bit"
    )
    layer = random_layer(4, 64, 32, fp4=True)
    given = random_call(30, layer)
    with LocalServer(device, None) as server, Client(server.address) as client:
        assert client.put_weights("layer", layer).layer.activations == expected
        LayerOutput(layer, *given, expected).check(client.moe("layer", *given))


def test_the_servers_flags_bound_a_call_and_choose_its_activations(device, reports):
    flags = ["--workspace-bytes=1048576", "--max-call-bytes=2097152", "--activations=16bit"]
    layer = random_layer(4, 256, 64, fp4=True)
    with (
        LocalServer(device, None, *flags) as server,
        Client(server.address, on_report=reports.append) as client,
    ):
        assert client.put_weights("layer", layer).layer.activations == "16bit"
        given = random_call(1000, layer)
        LayerOutput(layer, *given, "16bit").check(client.moe("layer", *given))
        assert len(reports[0].kernels) == 2 * (15 if device == "cpu" else 4)  # slices
        assert client.info().limits.workspace_bytes == 1 << 20

        with refused("RESOURCE_EXHAUSTED", "k = 1024", "--workspace-bytes"):
            client.moe("layer", given[0][:1], torch.zeros(1, 1024).int(), torch.ones(1, 1024))
        x = quantize(torch.randn(4097, 256))
        with refused("RESOURCE_EXHAUSTED", "[4097, 256]", "--max-call-bytes"):
            client.moe("layer", x, *random_routing(4097, 4, 1))


def test_each_reply_matches_the_version_that_it_names_while_the_layer_comes_and_goes(
    server, client, reports
):
    layer = random_layer(4, 64, 32, fp4=True)
    doubled = NVFP4Tensor(layer.down.data, layer.down.scales, layer.down.global_scale * 2)
    layers = [layer, dataclasses.replace(layer, down=doubled)]
    given, done = random_call(30, layer), threading.Event()
    expected = {
        client.put_weights("layer", each).version: LayerOutput(each, *given) for each in layers
    }

    def churn():
        with Client(server.address) as other:
            for _ in range(8):
                for each in layers:
                    other.put_weights("layer", each)
                    served = len(reports)
                    wait_until(lambda served=served: len(reports) > served or done.is_set())
                other.delete_weights("layer")

    failures = set()
    with ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn)
        try:
            while not churning.done():
                try:
                    out = client.moe("layer", *given)
                    expected[reports[-1].versions[0]].check(out)
                except Error as error:
                    failures.add(error.code.name)
        finally:
            done.set()
        churning.result()
    assert failures <= {"NOT_FOUND"}
    assert {report.versions[0] for report in reports} == set(expected)


@pytest.mark.endurance
def test_memory_comes_back_after_100_loads(server, client, device):
    def in_use():
        if device == "cpu":
            return Scrape(server).total("process_resident_memory_bytes")
        return -torch.cuda.mem_get_info()[0]

    layer, used = random_layer(8, 512, 512), []
    given = random_call(1, layer, 1)
    for cycle in range(100):
        stored = client.put_weights("layer", layer)
        client.moe("layer", *given)
        client.delete_weights("layer")
        used += [in_use()] if cycle in (19, 99) else []
    assert used[1] - used[0] < 20 * stored.resident_bytes  # a leak would be 80 times
    assert Scrape(server).total("resident_bytes") == 0
