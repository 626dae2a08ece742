"""These tests give custom_kernel its inputs in the layouts of GPU MODE's tasks."""

import pytest
import torch

from fp4serve_kernels import NVFP4Tensor, gpumode
from fp4serve_kernels._dispatch import resident, selector
from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._gemm import gemm
from fp4serve_kernels.gpumode import custom_kernel
from tests.support.inputs import random_nvfp4
from tests.support.reference import Product


class Operand:
    def __init__(self, rows, k, batches, device):
        x = random_nvfp4(batches, rows, k)
        self.matrices = NVFP4Tensor(x.data, torch.randint(0, 3, x.scales.shape).float())
        self.codes = x.data.to(device).view(torch.float4_e2m1fn_x2).permute(1, 2, 0)
        self.raw = self.matrices.scales.permute(1, 2, 0)  # These stay on the CPU.

        shape = (batches, -(-rows // 128), -(-k // 64), 32, 4, 4)
        blocked = torch.full(shape, 0xFF, dtype=torch.uint8).permute(3, 4, 1, 5, 2, 0)
        r, c = torch.meshgrid(torch.arange(rows), torch.arange(k // 16), indexing="ij")
        blocked[r % 32, r % 128 // 32, r // 128, c % 4, c // 4] = self.raw.view(torch.uint8)
        self.blocked = blocked.to(device).view(torch.float8_e4m3fn)


def poisoned(m, n, batches, device):
    return torch.full((batches, m, n), torch.nan, device=device).half().permute(1, 2, 0)


def check_grouped(sizes, forms, device):
    pairs = [(Operand(m, k, b, device), Operand(n, k, b, device)) for m, n, k, b in sizes]
    outs = [poisoned(m, n, batches, device) for m, n, _, batches in sizes]
    abc = [(a.codes, b.codes, c) for (a, b), c in zip(pairs, outs, strict=True)]
    scales = [[(getattr(a, form), getattr(b, form)) for a, b in pairs] for form in forms]

    versions = [c._version for c in outs]
    returned = custom_kernel((abc, *scales, sizes))
    assert all(c._version > old for c, old in zip(outs, versions, strict=True) if c.numel())
    assert [id(c) for c in returned] == [id(c) for c in outs]
    for (a, b), c in zip(pairs, outs, strict=True):
        for batch in range(c.shape[2]):
            Product(a.matrices[batch], b.matrices[batch], [len(c)]).check(c[..., batch])


def check_gemv(k, batches, rows_of_b, with_blocked, device):
    a, b = Operand(200, k, batches, device), Operand(rows_of_b, k, batches, device)
    c = poisoned(200, 1, batches, device)
    blocked = (a.blocked, b.blocked) if with_blocked else ()
    assert custom_kernel((a.codes, b.codes, a.raw, b.raw, *blocked, c)) is c
    for batch in range(batches):
        Product(a.matrices[batch], b.matrices[batch][:1], [200]).check(c[..., batch])


ANY_SIZES = [(96, 128, 256, 1), (130, 33, 80, 3), (0, 64, 64, 1), (1, 256, 512, 2)]


@pytest.mark.parametrize("forms", [["raw", "blocked"], ["raw"], ["blocked"]], ids="+".join)
def test_grouped(device, forms):
    check_grouped(ANY_SIZES, forms, device)


@pytest.mark.parametrize("batches", [1, 4])
@pytest.mark.parametrize("rows_of_b", [1, 128, 130])
@pytest.mark.parametrize("with_blocked", [False, True])
def test_gemv(device, batches, rows_of_b, with_blocked):
    check_gemv(272, batches, rows_of_b, with_blocked, device)


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.nvcc),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def blocked_gpu(request, monkeypatch, fresh_choices):
    """Use an interpreted B200, or a real GPU that is limited to the portable kernel."""
    if request.param == "cpu":
        request.getfixturevalue("b200")
    else:
        for module in (gpumode, selector, resident):
            monkeypatch.setattr(
                module, "available_kernels", lambda device, _: available_kernels(device, "portable")
            )
    return request.param


def test_aligned_operands_are_read_in_place(blocked_gpu, monkeypatch):
    monkeypatch.setattr(gemm, "prepare_weights", lambda *_: pytest.fail("the weights were copied"))
    sizes = [(96, 128, 256, 1), (130, 40, 64, 3), (0, 64, 64, 1), (1, 160, 512, 2)]
    check_grouped(sizes, ["raw", "blocked"], blocked_gpu)
    check_gemv(128, 2, 128, True, blocked_gpu)


def test_other_operands_are_copied(blocked_gpu):
    check_grouped(ANY_SIZES, ["raw", "blocked"], blocked_gpu)


def test_no_groups():
    assert custom_kernel(([], [], [], [])) == custom_kernel([]) == []


def test_sizes_that_contradict_the_tensors_are_refused():
    a, c = Operand(8, 32, 1, "cpu"), poisoned(8, 8, 1, "cpu")
    with pytest.raises(ValueError, match=r"group 0 has \(M, N, K, L\) = \(8, 8, 64, 1\)"):
        custom_kernel(([(a.codes, a.codes, c)], [(a.raw, a.raw)], [(8, 8, 64, 1)]))
    with pytest.raises(ValueError, match="data has 2 entries"):
        custom_kernel((a.codes, c))
