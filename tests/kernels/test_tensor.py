import numpy as np
import pytest
import torch

from fp4serve_kernels import NVFP4Tensor
from tests.support.inputs import random_nvfp4
from tests.support.reference import values

CODES = torch.zeros(2, 16, dtype=torch.uint8)
SCALES = torch.ones(2, 2)


def test_even_k_is_the_low_nibble():
    data = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8)
    row = NVFP4Tensor(data, torch.tensor([[4.0]]), 0.5).dequantize()[0]
    assert row.tolist() == [0, 1, 2, 3, 4, 6, 8, 12, -0.0, -1, -2, -3, -4, -6, -8, -12]


def test_every_spelling_of_the_parts_is_the_same_tensor(device):
    w = random_nvfp4(3, 5, 48, device=device)
    exact = torch.stack([values(expert) for expert in w])
    for data in (w.data, w.data.view(torch.float4_e2m1fn_x2)):
        for scales in (w.scales, w.scales.view(torch.uint8), w.scales.float()):
            got = NVFP4Tensor(data, scales, w.global_scale).dequantize()
            torch.testing.assert_close(got.double(), exact, rtol=2**-22, atol=0)


@pytest.mark.parametrize(("rows", "columns"), [(128, 4), (130, 5), (300, 180), (1, 1)])
def test_blocked_scales_follow_the_offset_formula(rows, columns):
    w = random_nvfp4(2, rows, 16 * columns)
    across, down = -(-columns // 4), -(-rows // 128)
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    offsets = (r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4

    def blocked(padding):
        tiles = torch.full((2, down * across * 512), padding, dtype=torch.uint8)
        tiles[:, offsets] = w.scales.view(torch.uint8)
        return tiles

    assert torch.equal(w.blocked_scales().view(torch.uint8).flatten(1), blocked(0))
    again = NVFP4Tensor.from_blocked(w.data, blocked(0xFF), w.global_scale)
    assert torch.equal(again.dequantize(), w.dequantize())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((CODES.float(), SCALES), "data must be uint8 .* not torch.float32"),
        (([1, 2], SCALES), "not list"),
        ((CODES[0], SCALES[0]), r"not \[16\]"),
        ((CODES[:, :12], SCALES), "K = 24"),
        ((CODES, SCALES[:, :1]), r"scales has shape \[2, 1\].*needs \[2, 2\]"),
        ((CODES, SCALES.half()), "not torch.float16"),
        ((CODES, SCALES * 1.01), r"scales\[0, 0\] is 1.00.*not an e4m3"),
        ((CODES, SCALES * 480), "is 480.0: not an e4m3"),
        ((CODES, torch.tensor([[1, 1], [1, -2.0]])), r"scales\[1, 1\] is -2.0"),
        ((CODES, SCALES, [1.0]), "global_scale must be a number or a tensor, not list"),
        ((CODES, SCALES, -1), "global_scale is -1"),
        ((CODES, SCALES, 1e39), "global_scale is 1e"),
        ((CODES, SCALES, 1e-46), "would be 0 as a float32"),
        ((CODES, SCALES, torch.ones(2)), r"global_scale has shape \[2\]"),
        ((CODES[:, None], SCALES[:, None], torch.tensor([1, torch.inf])), r"\[1\] is inf"),
    ],
)
def test_bad_parts(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        NVFP4Tensor(*arguments)


@pytest.mark.parametrize(
    "index", [1, -2, np.int64(1), torch.tensor(1, dtype=torch.uint8)], ids=repr
)
def test_any_integer_picks_an_expert(index):
    w = random_nvfp4(3, 4, 16)
    assert torch.equal(w[index].dequantize(), w.dequantize()[1])


@pytest.mark.parametrize("index", [1.0, (0, 1), torch.tensor([1]), torch.tensor(True)], ids=repr)
def test_other_indices_are_refused(index):
    with pytest.raises(TypeError, match="one integer or slice"):
        random_nvfp4(3, 4, 16)[index]


def test_row_major_scales_do_not_pass_for_blocked():
    with pytest.raises(ValueError, match=r"has 4 values.*needs 512"):
        NVFP4Tensor.from_blocked(CODES, SCALES)


def test_global_scales_may_keep_the_trailing_ones_that_they_were_stored_with():
    w = random_nvfp4(3, 4, 16)
    for shape in [(3, 1), (3, 1, 1)]:
        stored = NVFP4Tensor(w.data, w.scales, w.global_scale.view(shape))
        assert torch.equal(stored.dequantize(), w.dequantize())
