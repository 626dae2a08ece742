"""A result that its type can hold is right, however large or small its global scales are."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fp4serve_client import Client
from fp4serve_kernels import NVFP4Tensor, gemm_batch, grouped_gemm, prepare, quantize
from fp4serve_kernels._dispatch.resident import repack
from fp4serve_kernels._gemm import gemm
from fp4serve_kernels._operands.weights import WeightSet, check_weights
from tests.support.inputs import random_nvfp4
from tests.support.layers import LayerOutput, random_call, random_layer
from tests.support.reference import Product, values
from tests.support.server import PATIENT, serving

LARGEST = torch.finfo(torch.float32).max
wide_outputs = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def float32(scale):
    return torch.tensor(scale, dtype=torch.float32).item()


def scaled(x, global_scale):
    return NVFP4Tensor(x.data, x.scales, global_scale)


def operand(*shape, block_scale, global_scale, device="cpu"):
    """Every value is positive, so that no sum cancels to below its type's range."""
    codes = random_nvfp4(*shape, device=device).data & 0x77 | 0x11
    scales = torch.full((*shape[:-1], shape[-1] // 16), float(block_scale), device=device)
    return NVFP4Tensor(codes, scales, global_scale)


# Each has the global scales of the rows and of the weights, and every block scale.
EXTREMES = {
    "huge rows": (1e36, 1e-30, 1),
    "huge weights": (1e-30, 1e36, 1),
    "the largest on the rows": (LARGEST, 1e-38, 448),
    "the largest on the weights": (1e-38, LARGEST, 448),
    "tiny rows": (1e-43, 1e38, 2**-9),
    "tiny weights": (1e38, 1e-43, 2**-9),
    "their product overflows": (1e20, 1e20, 2**-9),
    "their product is subnormal": (1e-22, 1e-21, 448),
    "their product underflows": (1e-23, 4e-23, 448),
}


@wide_outputs
@pytest.mark.parametrize("case", EXTREMES)
def test_scales_on_the_host_and_for_each_row(kernel, case, dtype):
    """The two give the same bits, which merged requests need for batch invariance."""
    of_rows, of_weights, block = map(float32, EXTREMES[case])
    sizes, device = [3, 0, 18], kernel.device
    a = operand(21, 128, block_scale=block, global_scale=of_rows, device=device)
    w = operand(3, 40, 128, block_scale=block, global_scale=of_weights, device=device)
    product, weights = Product(a, w, sizes), kernel.prepare(w)
    assert product.exact.min() > torch.finfo(dtype).tiny

    by_row = gemm.GemmCall(a, weights, sizes, dtype).problem
    by_row.a_global_scale = 1.0
    by_row.row_scales = torch.full((21,), of_rows, dtype=torch.float64, device=device)
    by_host = kernel.results(a, weights, sizes, dtype)
    for (variant, out), _ in zip(by_host, kernel.launches([by_row]), strict=True):
        product.check(out, variant)
        assert torch.equal(by_row.out, out), variant.name


@pytest.mark.parametrize("n", [48, 77])  # An odd N takes the scalar stores.
def test_each_row_and_half_has_a_range_of_its_own(kernel, n):
    """Ordinary rows share their tiles with rows whose scales multiply to beyond float32."""
    rows, split, device = 180, 32, kernel.device
    a = operand(rows, 64, block_scale=448, global_scale=1.0, device=device)
    a.scales.view(torch.uint8)[1::3] = 1
    row_scales = torch.tensor([1.0, 2e22, 1e-27], device=device).repeat(rows // 3).double()
    halves = [
        operand(1, width, 64, block_scale=block, global_scale=float32(scale), device=device)
        for width, block, scale in ((split, 448, 1e-16), (n - split, 2**-9, 1e18))
    ]
    parts = tuple(check_weights(half).parts[0] for half in halves)
    weights = repack(WeightSet(parts), device, kernel.layout)
    problem = gemm.GemmCall(a, weights, [rows], torch.float32).problem
    problem.row_scales = row_scales
    products = [Product(values(a) * row_scales[:, None], half, [rows]) for half in halves]
    for variant in kernel.launches([problem]):
        for product, out in zip(products, problem.out.tensor_split([split], 1), strict=True):
            product.check(out, variant)


@wide_outputs
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("of_rows", "of_weights", "others"),
    [(LARGEST, LARGEST, torch.inf), (LARGEST, 0.0, 0.0), (0.0, LARGEST, 0.0)],
)
def test_zero_times_huge_scales_is_zero(kernel, of_rows, of_weights, others, biased, dtype):
    a = operand(2, 64, block_scale=1, global_scale=of_rows, device=kernel.device)
    a.data[0] = 0
    w = operand(1, 8, 64, block_scale=1, global_scale=of_weights)
    weights = kernel.prepare(w, torch.ones(1, 8) if biased else None)
    for variant, out in kernel.results(a, weights, [2], dtype):
        assert out.tolist() == [[0 + biased] * 8, [others + biased] * 8], variant.name


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(("of_rows", "of_weights"), [(1e36, 1e-30), (1e-30, 1e36)])
def test_the_public_calls(device, of_rows, of_weights, as_tensor):
    def ones(rows, scale):
        codes = torch.full((rows, 256), 0x22, dtype=torch.uint8, device=device)
        scale = torch.tensor(scale, device=device) if as_tensor else scale
        return NVFP4Tensor(codes, torch.ones(rows, 32, device=device), scale)

    a, w = ones(3, of_rows), prepare(ones(8, of_weights), device)
    options = {"out_dtype": torch.float32}
    for out in (grouped_gemm(a, w, [3], **options), *gemm_batch([(a, w)] * 2, **options)):
        assert out.flatten().tolist() == pytest.approx([5.12e8] * 24, rel=1e-6)


def test_calls_that_a_server_merges(device):
    w = operand(2, 24, 64, block_scale=448, global_scale=float32(1e-30))
    rows = [operand(4, 64, block_scale=448, global_scale=float32(s)) for s in (1e36, 1.0, 1e-14)]
    reports = []
    with (
        serving(device, *PATIENT, "--batch-rows", "12") as server,
        Client(server.address, on_report=reports.append) as client,
        ThreadPoolExecutor(len(rows)) as pool,
    ):
        client.put_weights("w", w)
        outs = list(pool.map(lambda a: client.grouped_gemm(a, "w", [1, 3]), rows))
    assert [report.batch_requests for report in reports] == [3] * 3
    for a, out in zip(rows, outs, strict=True):
        Product(a, w, [1, 3]).check(out)


def rescaled(layer, **factors):
    """Multiply each named projection's global scales."""
    changes = {
        name: scaled(getattr(layer, name), getattr(layer, name).global_scale * factor)
        for name, factor in factors.items()
    }
    return dataclasses.replace(layer, **changes)


def test_a_layer_with_huge_input_scales(kernel):
    """x and the activation's result are near 2**118, and the weights make up for both."""
    layer = random_layer(2, 64, 32, fp4=True)
    layer = dataclasses.replace(
        rescaled(layer, gate=2.0**-116, down=2.0**-116),
        input_scale=layer.input_scale * 2.0**116,
        down_input_scale=layer.down_input_scale * 2.0**116,
    )
    x, *routing = random_call(20, layer)
    kernel.check_layer(layer, x * 2.0**116, *routing)


@pytest.mark.parametrize("where", ["host", "device", "tokens"])
@pytest.mark.parametrize(
    ("of_x", "of_router", "of_weights"),
    [
        (2.0**120, None, 2.0**-120),
        (2.0**120, 2.0**20, 2.0**-132),  # x's scale times the router weight overflows.
        (2.0**-120, 2.0**-16, 2.0**127),  # Here it underflows.
    ],
    ids=["huge", "weighted up", "weighted down"],
)
def test_a_layer_with_packed_x(kernel, of_x, of_router, of_weights, where):
    layer = random_layer(2, 64, 32, router_weight_on_input=bool(of_router))
    layer = rescaled(layer, gate=of_weights, up=of_weights)
    x, ids, weights = random_call(10, layer)
    x, weights = scaled(quantize(x, 2.0**-9), of_x * 2.0**-9), weights * (of_router or 1)
    expected, call = LayerOutput(layer, x, ids, weights), kernel.layer_call(layer, x, ids, weights)
    assert expected.exact.norm(dim=1).min() > 0
    on_device = torch.full((10,), x.global_scale, device=kernel.device)
    if where == "device":
        call.x_global_scale = on_device[0]
    elif where == "tokens":
        call.x_global_scale, call.token_scales = 1.0, on_device
    for name in kernel.layer_runs(call):
        expected.check(call.out, name)


@pytest.mark.parametrize("activation", ["swiglu", "geglu"])  # Only the first may be fused.
def test_a_layer_whose_scales_multiply_to_less_than_float32_holds(kernel, activation):
    """The router weight and up's scale make about 2**-170, which x of 2**108 brings back."""
    layer = random_layer(2, 64, 32, activation=activation, router_weight_on_input=True)
    layer = rescaled(layer, gate=2.0**-40, up=2.0**-90, down=2.0**50)
    x, ids, weights = random_call(10, layer)
    kernel.check_layer(layer, x * 2.0**108, ids, weights * 2.0**-68)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(
    ("codes", "block", "scale"), [(0x10, 448, 1e36), (0x77, 2**-9, 2.0**-141)], ids=["huge", "tiny"]
)
def test_dequantize(device, codes, block, scale, as_tensor):
    """The two scales multiply to beyond float32's range, and the codes bring that back."""
    data = torch.full((1, 1, 8), codes, dtype=torch.uint8, device=device)
    scales, scale = torch.full((1, 1, 1), float(block), device=device), float32(scale)
    x = NVFP4Tensor(data, scales, torch.tensor(scale, device=device) if as_tensor else scale)
    assert torch.equal(x.dequantize(), values(scaled(x, scale)).float())


def test_quantize_with_the_largest_global_scale(device):
    x = torch.full((1, 16), 6 * 2.0**-9 * LARGEST, device=device)
    torch.testing.assert_close(quantize(x, LARGEST).dequantize(), x)
