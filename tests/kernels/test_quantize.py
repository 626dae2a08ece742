from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fp4serve_kernels import NVFP4Tensor, quantize
from tests.support.reference import values

VLLM = load_file(Path(__file__).parents[1] / "data" / "vllm_act_quant.safetensors")


def bytes_of(tensor):
    return tensor.cpu().view(torch.uint8)


@pytest.mark.parametrize(
    "reciprocal", [lambda g: 1 / g.item(), torch.reciprocal], ids=["f64", "f32"]
)
@pytest.mark.parametrize("case", ["edge", "rand", "rand2"])
def test_bits_equal_vllms(device, case, reciprocal):
    q = quantize(VLLM[f"{case}.x"].to(device), reciprocal(VLLM[f"{case}.g"]))
    codes = values(NVFP4Tensor(q.data, torch.ones(q.scales.shape, device=device))).bfloat16()
    assert torch.equal(bytes_of(q.scales), bytes_of(VLLM[f"{case}.scales"]))
    assert torch.equal(bytes_of(codes), bytes_of(VLLM[f"{case}.values"]))


def test_each_matrix_gets_its_own_global_scale(device):
    x = torch.zeros(3, 2, 32, device=device)
    x[0, 0, :3] = torch.tensor([-2688.0 * 4, torch.inf, torch.nan])
    x[2, 1, 20] = 21.0
    q = quantize(x)
    assert q.global_scale.tolist() == [4.0, 1.0, 2**-7]
    assert torch.equal(q.dequantize()[1:], x[1:])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_block_gets_the_nan_scale(device, bad):
    x = torch.full((2, 32), 6.0, device=device)
    x[0, 17] = bad
    assert bytes_of(quantize(x, 1.0).scales).tolist() == [[0x38, 0x7F], [0x38, 0x38]]


@pytest.mark.parametrize("size", [1e-36, 1e-20, 1.0, 1e37])
def test_error_is_small_at_any_magnitude(size):
    x = torch.randn(64, 64).double() * size
    assert (quantize(x).dequantize() - x).norm() < 0.12 * x.norm()


def test_subnormal_input_does_not_become_nan():
    assert quantize(torch.full((1, 16), 1e-44)).dequantize().isfinite().all()


def test_slices_and_strides_do_not_change_the_result():
    x = torch.randn(3, 4096, 700).transpose(1, 2)
    whole = quantize(x)
    for expert in range(3):
        alone = quantize(x[expert].contiguous())
        assert torch.equal(whole[expert].dequantize(), alone.dequantize())


@pytest.mark.gpu
def test_gpu_and_cpu_agree():
    x = torch.randn(16, 128, 256) * torch.rand(16, 128, 1)
    assert torch.equal(quantize(x.cuda()).dequantize().cpu(), quantize(x).dequantize())


@pytest.mark.parametrize("shape", [(0, 32), (2, 0, 32)])
def test_no_rows(shape):
    assert quantize(torch.empty(shape)).dequantize().shape == shape


@pytest.mark.parametrize(
    ("x", "scale", "message"),
    [
        (torch.ones(2, 24), None, r"multiple of 16, not \[2, 24\]"),
        (torch.ones(16), None, "rows, K"),
        (torch.ones(2, 16, dtype=torch.int32), None, "not torch.int32"),
        (torch.ones(2, 16), 0.0, "global_scale is 0.0"),
        (torch.ones(2, 16), -1.0, "global_scale is -1.0"),
        (torch.ones(2, 16), float("nan"), "global_scale is nan"),
        (torch.ones(2, 2, 16), torch.tensor([1.0, 0.0]), "global_scale is 0.0"),
        (torch.ones(2, 2, 16), torch.ones(3), r"shape \[3\]"),
    ],
)
def test_bad_input(x, scale, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize(x, scale)
