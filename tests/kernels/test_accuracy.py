"""Every variant of every kernel is compared with float64, element by element."""

import pytest
import torch

from fp4serve_kernels import NVFP4Tensor, quantize
from fp4serve_kernels._dispatch.resident import repack
from fp4serve_kernels._gemm import gemm
from fp4serve_kernels._operands.weights import WeightSet, check_weights
from fp4serve_server.cli.bench.shapes import SHAPES
from tests.support.inputs import FP4, INPUT_TYPES, OUTPUT_TYPES, random_nvfp4, random_rows
from tests.support.reference import E4M3, Product, values

RAGGED = [0, 1, 0, 0, 7, 9, 33, 200, 0]

CASES = {
    "ragged and empty": (RAGGED, 320, 512),
    "N = 1": (RAGGED, 1, 256),
    "odd N": (RAGGED, 259, 128),
    "K = 16": (RAGGED, 96, 16),
    "K = 80": (RAGGED, 160, 80),
    "K = 2880": ([3, 0, 50], 130, 2880),
    "one row": ([1], 64, 1024),
    "1,024 groups": ([group * 7 % 5 for group in range(1024)], 40, 64),
    "only the last of 1,024": ([0] * 1023 + [20], 40, 64),
    "every tile height": (list(range(8, 200, 16)), 256, 192),
    "more than a band of tiles": ([1700, 1], 300, 64),
}


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_shapes(kernel, case, kind):
    sizes, n, k = CASES[case]
    a = random_rows(sum(sizes), k, kind, kernel.device)
    kernel.check(a, random_nvfp4(len(sizes), n, k, device=kernel.device), sizes)


@pytest.mark.parametrize("n", [128, 77])
@pytest.mark.parametrize("dtype", OUTPUT_TYPES, ids=str)
@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_types_with_bias(kernel, kind, dtype, n):
    w = random_nvfp4(len(RAGGED), n, 144, device=kernel.device)
    a = random_rows(sum(RAGGED), 144, kind, kernel.device)
    kernel.check(a, w, RAGGED, dtype, bias=torch.randn(len(RAGGED), n))


@pytest.mark.large
@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
@pytest.mark.parametrize("name", SHAPES)
def test_benchmark_shapes(gpu_kernel, name, kind):
    sizes, n, k = SHAPES[name]
    a = random_rows(sum(sizes), k, kind, "cuda")
    dtype = torch.float32 if kind == FP4 else kind
    gpu_kernel.check(a, random_nvfp4(len(sizes), n, k, device="cuda"), sizes, dtype)


def as_kind(a, kind):
    return a if kind == FP4 else values(a).to(kind)


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_every_code_is_exact_at_full_depth(kernel, kind):
    """Every partial sum fits in float32, so one lost or doubled product would show."""

    def operand(*shape):
        x = random_nvfp4(*shape, device=kernel.device)
        return NVFP4Tensor(x.data, torch.randint_like(x.scales.view(torch.uint8), 1, 3).float())

    sizes = [0, 3, 41, 0, 1]
    a, w = operand(sum(sizes), 16384), operand(len(sizes), 136, 16384)
    exact = Product(a, w, sizes).exact
    for variant, out in kernel.results(as_kind(a, kind), kernel.prepare(w), sizes, torch.float32):
        assert torch.equal(out.double(), exact), variant


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_every_pair_of_finite_scales_is_exact(kernel, kind):
    sizes = [127, 0, 127 * 2]
    scales = torch.arange(127, dtype=torch.uint8, device=kernel.device).repeat(3)[:, None]
    a = NVFP4Tensor(random_nvfp4(sum(sizes), 16, device=kernel.device).data, scales)
    w = NVFP4Tensor(random_nvfp4(3, 127, 16, device=kernel.device).data, scales.view(3, 127, 1))
    assert E4M3[1] == 2**-9
    exact = Product(a, w, sizes).exact
    for variant, out in kernel.results(as_kind(a, kind), kernel.prepare(w), sizes, torch.float32):
        assert torch.equal(out.double(), exact), variant


@pytest.mark.parametrize("count", [5, 8, 60])
def test_problems_of_different_shapes_share_a_launch(kernel, count):
    """On a GPU, 60 problems overflow the kernel's parameters."""
    problems, products = [], []
    for index in range(count):
        sizes = [[1 + 37 * index % 150], [2, 0, 19]][index % 2]
        n, k = 1 + 53 * index % 300, 16 * (1 + 7 * index % 23)
        a = random_rows(sum(sizes), k, FP4 if index % 3 else kernel.kind, kernel.device)
        w = random_nvfp4(len(sizes), n, k, device=kernel.device)
        problems.append(gemm.GemmCall(a, kernel.prepare(w), sizes, OUTPUT_TYPES[index % 3]).problem)
        products.append(Product(a, w, sizes))
    for variant in kernel.launches(problems):
        for problem, product in zip(problems, products, strict=True):
            product.check(problem.out, variant)


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_the_number_of_ctas_changes_no_bit(gpu_kernel, kind):
    """On Hopper, the CTA count decides the tile heights and where stream-K splits the tiles."""
    sizes = [*range(3, 190, 8), 0, 400]
    a, w = random_rows(sum(sizes), 2128, kind, "cuda"), random_nvfp4(26, 300, 2128, device="cuda")
    problem = gemm.GemmCall(a, gpu_kernel.prepare(w), sizes, torch.float32).problem
    product = Product(a, w, sizes)
    for variant in gpu_kernel.launches([problem]):
        product.check(first := problem.out.clone(), variant)
        for ctas in (1, 7, 40):
            problem.out.fill_(torch.nan)
            variant._replace(max_resident_ctas=ctas).launch([problem])
            assert torch.equal(problem.out, first), (variant, ctas)


# Hopper interleaves the halves if they are equal.
@pytest.mark.parametrize(("split", "n"), [(48, 90), (48, 96), (272, 544)])
def test_scales_per_row_and_per_half(kernel, split, n):
    sizes = [5, 0, 40]
    a = random_rows(45, 64, kernel.kind, kernel.device)
    w = random_nvfp4(3, n, 64, device=kernel.device)
    w = NVFP4Tensor(w.data, w.scales)
    halves, row_scales = torch.rand(3, 2) + 0.5, torch.rand(45, device=kernel.device) + 0.5
    parts = [
        check_weights(NVFP4Tensor(w.data[:, columns], w.scales[:, columns], scales)).parts[0]
        for columns, scales in zip((slice(split), slice(split, n)), halves.T, strict=True)
    ]
    weights = repack(WeightSet(tuple(parts)), kernel.device, kernel.layout)
    problem = gemm.GemmCall(a, weights, sizes, torch.float32).problem
    problem.row_scales = row_scales.double()

    scaled = values(a) * row_scales[:, None]
    first, second = (Product(scaled, NVFP4Tensor(w.data, w.scales, s), sizes) for s in halves.T)
    for variant in kernel.launches([problem]):
        first.check(torch.cat([problem.out[:, :split], first.exact[:, split:].float()], 1), variant)
        second.check(torch.cat([second.exact[:, :split].float(), problem.out[:, split:]], 1))


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_a_nan_stays_in_its_row(kernel, kind):
    sizes = [4, 30]
    a = random_rows(34, 80, kind, kernel.device)
    weights = kernel.prepare(random_nvfp4(2, 70, 80))
    clean = [out.clone() for _, out in kernel.results(a, weights, sizes, torch.float32)]
    for row in (3, 4):
        if kind == FP4:
            a.scales.view(torch.uint8)[row, 0] = 0x7F
        else:
            a[row, 0] = torch.nan
    for before, (_, out) in zip(
        clean, kernel.results(a, weights, sizes, torch.float32), strict=True
    ):
        assert out[3:5].isnan().all()
        assert torch.equal(out[:3], before[:3])
        assert torch.equal(out[5:], before[5:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ([10, 0, 50, 40], [10, 0, 50, 40]),
        ([-5, 60, -(2**31), 40], [0, 60, 0, 40]),
        ([70, 70, 70, 70], [70, 30, 0, 0]),
        ([1, 2**31 - 1, 2**31 - 1, 2**31 - 1], [1, 99, 0, 0]),
        ([10, 3, 0, 20], [10, 3, 0, 20]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
    ],
)
def test_sizes_on_the_device_are_made_safe(native_kernel, given, meant, dtype):
    device, covered = native_kernel.device, sum(meant)
    a, w = random_rows(100, 96, native_kernel.kind, device), random_nvfp4(4, 72, 96, device=device)
    problem = gemm.GemmCall(a, native_kernel.prepare(w), [25] * 4, dtype).problem
    problem.group_sizes = torch.tensor(given, dtype=torch.int32, device=device)
    product = Product(a[:covered], w, meant)
    for variant in native_kernel.launches([problem]):
        product.check(problem.out[:covered], variant)
        assert (problem.out[covered:] == 0).all()


@pytest.mark.parametrize("k", [32, 64])
def test_a_negative_activation_scale_spoils_only_its_row(native_kernel, k):
    a = random_nvfp4(3, k, device=native_kernel.device)
    a.scales.view(torch.uint8)[1, 1] = 0xB8
    weights = native_kernel.prepare(random_nvfp4(1, 8, k))
    for variant, out in native_kernel.results(a, weights, [3], torch.bfloat16):
        assert out.isnan().tolist() == [[False] * 8, [True] * 8, [False] * 8], variant


@pytest.mark.parametrize("rows", [1, 128, 200])
def test_activation_scales_may_come_blocked(native_kernel, rows):
    a = random_nvfp4(rows, 320, device=native_kernel.device)
    w = random_nvfp4(1, 40, 320, device=native_kernel.device)
    problem = gemm.GemmCall(a, native_kernel.prepare(w), [rows], torch.float16).problem
    problem.a_scales, problem.a_scales_blocked = a.blocked_scales().contiguous(), True
    for variant in native_kernel.launches([problem]):
        Product(a, w, [rows]).check(problem.out, variant)


def test_float16_overflows_to_infinity(kernel):
    ones = NVFP4Tensor(torch.full((2, 8), 0x22, dtype=torch.uint8), torch.ones(2, 1))
    a = torch.tensor([[5000.0], [-5000.0]]).expand(2, 16).half()
    a = quantize(a) if kernel.fp4_only else a
    for _, out in kernel.results(a, kernel.prepare(ones), [2], torch.float16):
        assert out.tolist() == [[torch.inf] * 2, [-torch.inf] * 2]


def test_the_rule_rejects_one_ulp_of_error_and_nan():
    a, w = random_rows(4, 64), random_nvfp4(1, 8, 64)
    product = Product(a, w, [4])
    right = product.exact.bfloat16()
    product.check(right)
    away = torch.where(right > product.exact, torch.inf, -torch.inf).to(right)
    one_off = right.clone()
    one_off[0, 0] = right.nextafter(away)[0, 0]
    for wrong in (one_off, right * torch.nan, right * torch.inf):
        with pytest.raises(AssertionError):
            product.check(wrong)
