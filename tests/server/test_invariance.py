"""--batch-invariant on a real server: a call's bits are the same alone, merged and in slices."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fp4serve_client import Client, NVFP4Tensor, quantize
from fp4serve_proto.checkpoints.reader.options import LoadOptions
from fp4serve_server.cli import local
from fp4serve_server.limits import Limits
from fp4serve_server.models.loader import WeightLoader
from fp4serve_server.models.model import load_model, plan_model
from tests.support.injection import with_fp4_by_default
from tests.support.inputs import FP4, INPUT_TYPES, random_nvfp4, random_rows
from tests.support.layers import random_call, random_layer
from tests.support.server import serving

ROWS = 48  # in a full batch
MODEL = Path(__file__).parents[1] / "data" / "ct_qwen3_w4a4"
FLOAT32 = {"out_dtype": torch.float32}


@pytest.fixture(scope="module")
def server(device):
    """It holds calls for a while, unless they fill a batch."""
    flags = "--max-wait-us", "200000", "--batch-rows", str(ROWS)
    with with_fp4_by_default(serving(device, "--batch-invariant", *flags)) as running:
        yield running


@pytest.fixture
def client(server, reports):
    with Client(server.address, transport="stream", on_report=reports.append) as connected:
        yield connected


def check_merged(method, calls, reports):
    alone = [method(*call, **FLOAT32) for call in calls]
    assert {report.batch_requests for report in reports[-len(calls) :]} == {1}
    with ThreadPoolExecutor(len(calls)) as pool:
        merged = list(pool.map(lambda call: method(*call, **FLOAT32), calls))
    assert max(report.batch_requests for report in reports[-len(calls) :]) > 1
    assert all(map(torch.equal, merged, alone))


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_merged_gemms(client, reports, kind):
    client.put_weights("w", random_nvfp4(3, 264, 2048), bias=torch.randn(3, 264))
    calls = []
    for index, sizes in enumerate([[1, 0, 0], [0, 1, 1], [3, 2, 0], [35, 0, 5]]):
        a = random_rows(sum(sizes), 2048, kind)
        if kind == FP4:  # merged, these become a scale for each row
            a = NVFP4Tensor(a.data, a.scales, 0.0123 * 3**index)
        calls.append((a, "w", sizes))
    check_merged(client.grouped_gemm, calls, reports)


@pytest.mark.parametrize("activations", ["16bit", "fp4", "packed"])
def test_merged_layers(client, reports, activations):
    layer = random_layer(3, 1024, 528, fp4=activations == "fp4", router_weight_on_input=True)
    client.put_weights("layer", layer)
    calls = []
    for tokens in (1, 2, 5, 40):
        x, *routing = random_call(tokens, layer)
        calls.append(("layer", quantize(x) if activations == "packed" else x, *routing))
    check_merged(client.moe, calls, reports)


def test_slices_graphs_and_inline_weights(client):
    a, w = random_rows(2 * ROWS + 5, 2048), random_nvfp4(1, 264, 2048)
    client.put_weights("w", w)
    whole = client.grouped_gemm(a, "w", [len(a)], **FLOAT32)
    for row, weights in enumerate(["w"] * 8 + [w]):  # on a GPU, a shape that repeats gets a graph
        alone = client.grouped_gemm(a[row, None], weights, [1], **FLOAT32)
        assert torch.equal(alone, whole[row, None])
    assert torch.equal(client.grouped_gemm(a, w, [len(a)], **FLOAT32), whole)


@pytest.mark.parametrize("asked", [False, True])
def test_a_model_s_layers_follow_the_flag(asked):
    placement = WeightLoader(torch.device("cpu"), batch_invariant=asked)
    loaded = load_model(
        plan_model(str(MODEL), LoadOptions()), placement, Limits(workspace_bytes=1 << 20)
    )
    assert {resident.weights.batch_invariant for resident in loaded.values()} == {asked}


def test_stored_weights_follow_the_flag_of_the_server_that_restores_them(device, tmp_path):
    a, w, store = random_rows(40, 2048), random_nvfp4(1, 264, 2048), ("--store", str(tmp_path))
    with serving(device, *store) as first, Client(first.address) as client:
        assert not client.info().batch_invariant
        client.put_weights("w", w)
    with serving(device, *store, "--batch-invariant") as second, Client(second.address) as client:
        assert client.info().batch_invariant
        whole = client.grouped_gemm(a, "w", [40], **FLOAT32)
        assert torch.equal(client.grouped_gemm(a[:1], "w", [1], **FLOAT32), whole[:1])


def test_its_variable():
    with (
        local.LocalServer("cpu", FP4SERVE_BATCH_INVARIANT="1") as server,
        Client(server.address) as client,
    ):
        assert client.info().batch_invariant
