"""Experts from real checkpoints, uploaded and multiplied through gRPC."""

import pytest
import torch

from fp4serve_client import MoELayer, NVFP4Tensor, quantize
from tests.support import granite
from tests.support.checkpoints import FIRST, ROLES, expected_layers
from tests.support.layers import LayerOutput, random_call
from tests.support.reference import Product, values


@pytest.mark.parametrize("projection", ROLES)
@pytest.mark.parametrize("sizes", [[1, 0, 3, 2], [50, 200, 0, 17]], ids=["decode", "prefill"])
def test_modelopt_experts_are_served(client, projection, sizes):
    layer = expected_layers("mo_qwen3_w4a4")[FIRST]
    w = getattr(layer, projection)
    input_scale = float((layer.down_input_scale if projection == "down" else layer.input_scale)[0])
    client.put_weights("experts", w)
    x = torch.randn(sum(sizes), w.shape[-1]) * input_scale * 600
    a = quantize(x, input_scale)
    for dtype in (torch.bfloat16, torch.float32):
        Product(a, w, sizes).check(client.grouped_gemm(a, "experts", sizes, out_dtype=dtype))


@pytest.fixture
def quantised(pytestconfig):
    try:
        return {projection: granite.quantised(projection) for projection in granite.PROJECTIONS}
    except OSError as error:
        if "pretrained" in pytestconfig.option.markexpr:  # asked for by name
            raise
        pytest.skip(f"cannot download {granite.GRANITE}: {error}")


@pytest.mark.pretrained
@pytest.mark.parametrize("tokens", [4, 256])
@pytest.mark.parametrize("projection", granite.PROJECTIONS)
def test_granites_projections_are_served(client, quantised, projection, tokens):
    w, first_original = quantised[projection]
    error = (values(w[0]) - first_original).norm() / first_original.double().norm()
    assert error < 0.1  # NVFP4 costs normally distributed values 9.5%

    client.put_weights(projection, w)
    routed = torch.rand(tokens, 32).topk(8).indices
    sizes = routed.flatten().bincount(minlength=32).tolist()
    x = torch.randn(sum(sizes), w.shape[-1]).bfloat16()
    for a in (quantize(x), x):
        Product(a, w, sizes).check(client.grouped_gemm(a, projection, sizes))


@pytest.mark.pretrained
@pytest.mark.parametrize("fp4", [False, True], ids=["16bit", "fp4"])
def test_a_whole_granite_layer_is_served(client, quantised, fp4):
    both, down = (quantised[projection][0] for projection in granite.PROJECTIONS)
    halves = zip(both.data.chunk(2, dim=1), both.scales.chunk(2, dim=1), strict=True)
    gate, up = (NVFP4Tensor(*half, both.global_scale) for half in halves)
    scales = {"input_scale": 6 / 2688, "down_input_scale": 20 / 2688} if fp4 else {}
    layer = MoELayer(gate=gate, up=up, down=down, **scales)
    client.put_weights("layer", layer)
    given = random_call(200, layer, 8)
    LayerOutput(layer, *given).check(client.moe("layer", *given))
