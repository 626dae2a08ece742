"""Experts from real checkpoints, uploaded and multiplied through gRPC."""

import pytest
import torch

from fp4serve_client import quantize
from tests.support import granite
from tests.support.checkpoints import FIRST, ROLES, expected_layers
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


@pytest.mark.pretrained
@pytest.mark.parametrize("tokens", [4, 256])
@pytest.mark.parametrize("projection", granite.PROJECTIONS)
def test_a_granite_layer_is_served(client, pytestconfig, projection, tokens):
    try:
        w, first_original = granite.quantised(projection)
    except OSError as error:
        if "pretrained" in pytestconfig.option.markexpr:  # asked for by name
            raise
        pytest.skip(f"cannot download {granite.MODEL}: {error}")
    error = (values(w[0]) - first_original).norm() / first_original.double().norm()
    assert error < 0.1  # NVFP4 costs normally distributed values 9.5%

    client.put_weights(projection, w)
    routed = torch.rand(tokens, 32).topk(8).indices
    sizes = routed.flatten().bincount(minlength=32).tolist()
    x = torch.randn(sum(sizes), w.shape[-1]).bfloat16()
    for a in (quantize(x), x):
        Product(a, w, sizes).check(client.grouped_gemm(a, projection, sizes))
