"""Experts from real checkpoints, uploaded and multiplied through gRPC."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fp4serve_client import NVFP4Tensor, quantize
from tests.support import granite
from tests.support.reference import Product, values

DATA = Path(__file__).parent.parent / "data"
TRUTH = json.loads((DATA / "mo_qwen3_w4a4.truth.json").read_text())
EXPERTS = 4


@pytest.fixture(params=["gate", "up", "down"])
def modelopt(request):
    """A projection's weights, its input scale, and each expert's name in the checkpoint."""
    tensors = load_file(DATA / "mo_qwen3_w4a4" / "model.safetensors")
    stems = [f"model.layers.0.mlp.experts.{e}.{request.param}_proj" for e in range(EXPERTS)]
    *weights, input_scales = (
        torch.stack([tensors[f"{stem}.{part}"] for stem in stems])
        for part in ("weight", "weight_scale", "weight_scale_2", "input_scale")
    )
    return NVFP4Tensor(*weights), float(input_scales.max()), stems


def test_modelopt_experts_dequantise_as_their_exporter_does(modelopt, device):
    w, _, stems = modelopt
    assert len(TRUTH) == 3 * EXPERTS
    matrices = w.to(device).dequantize().bfloat16().cpu() + 0  # ModelOpt reads -0 as +0
    for stem, matrix in zip(stems, matrices, strict=True):
        digest = hashlib.sha256(matrix.view(torch.uint8).numpy().tobytes()).hexdigest()
        assert digest == TRUTH[f"{stem}.weight"]


@pytest.mark.parametrize("sizes", [[1, 0, 3, 2], [50, 200, 0, 17]], ids=["decode", "prefill"])
def test_modelopt_experts_are_served(client, modelopt, sizes):
    w, input_scale, _ = modelopt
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
