"""These tests cover the public GEMM calls, eager and compiled."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

from fp4serve_kernels import NVFP4Tensor, gemm_batch, grouped_gemm, prepare, quantize
from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._gemm import gemm
from tests.support.inputs import DISGUISES, FP4, INPUT_TYPES, random_nvfp4, random_rows
from tests.support.reference import Product

SIZES = [3, 0, 5]


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_the_result_has_the_inputs_dtype(device, kind):
    a, w = random_rows(8, 48, kind, device), random_nvfp4(3, 20, 48)
    for weights in (w, prepare(w, device)):
        for sizes in (SIZES, tuple(SIZES), torch.tensor(SIZES, device=device)):
            out = grouped_gemm(a, weights, sizes)
            assert out.dtype == (torch.bfloat16 if kind == FP4 else kind)
            Product(a, w, SIZES).check(out)


def test_inputs_and_outputs_may_lie_anywhere(device):
    w = random_nvfp4(3, 32, 32)
    weights = prepare(w, device)
    flat = torch.randn(1000, device=device).half()
    for a in (flat[1:257].view(8, 32), flat[:256].view(32, 8).T, flat[:32].expand(8, 32)):
        spare = torch.zeros(1000, device=device).half()
        for out in (spare[1:257].view(8, 32), spare[:512].view(8, 64)[:, ::2]):
            assert grouped_gemm(a, weights, SIZES, out=out) is out
            Product(a, w, SIZES).check(out)


@pytest.mark.parametrize("disguise", DISGUISES)
def test_tensors_whose_values_are_not_at_their_address(device, disguise):
    a, w = random_rows(8, 32, device=device), random_nvfp4(3, 32, 32)
    sizes, out = torch.tensor(SIZES, dtype=torch.int32, device=device), disguise(a.clone())
    grouped_gemm(disguise(a), prepare(w, device), disguise(sizes), out=out)
    Product(a, w, SIZES).check(torch.empty_like(a).copy_(out))


def test_the_output_may_be_the_input(device):
    a, w = random_rows(300, 2048, device=device), random_nvfp4(1, 2048, 2048, device=device)
    product = Product(a, w, [300])
    product.check(grouped_gemm(a, w, [300], out=a))


@pytest.mark.parametrize("sizes", [SIZES, tuple(SIZES)], ids=["fast path", "general path"])
def test_autograd_notices_that_out_was_overwritten(device, sizes):
    a, w = random_rows(8, 64, FP4, device), prepare(random_nvfp4(3, 32, 64), device)
    out = torch.ones(8, 32, device=device)
    loss = (torch.ones(32, device=device, requires_grad=True) * out).sum()
    grouped_gemm(a, w, sizes, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_no_rows(device, kind):
    out = grouped_gemm(random_rows(0, 32, kind, device), random_nvfp4(2, 7, 32), [0, 0])
    assert out.shape == (0, 7)


def test_prepared_weights_own_their_values(device):
    a, w = random_rows(8, 32, device=device), random_nvfp4(3, 8, 32, device=device)
    weights, product = prepare(w, device), Product(a, w, SIZES)
    w.data.zero_()
    w.global_scale.zero_()
    product.check(grouped_gemm(a, copy.deepcopy(weights), SIZES))
    with pytest.raises(TypeError, match="save the NVFP4Tensor"):
        pickle.dumps(weights)


def test_weights_are_copied_in_slices(device, monkeypatch):
    monkeypatch.setattr("fp4serve_kernels._dispatch.resident._SLICE_BYTES", 2 * 40 * 40)
    a, w = random_rows(10, 80), random_nvfp4(5, 40, 80)
    Product(a, w, [2] * 5).check(grouped_gemm(a, prepare(w, device), [2] * 5))


def test_gemm_batch(device):
    experts, alone, raw = random_nvfp4(3, 9, 32), random_nvfp4(40, 80), random_nvfp4(1, 16)
    cases = [
        (random_rows(5, 32, FP4, device), (prepare(experts, device), 2), experts[2]),
        (random_rows(0, 80, torch.bfloat16, device), prepare(alone, device), alone),
        (random_rows(70, 80, torch.float16, device), prepare(alone, device), alone),
        (random_rows(1, 16, torch.bfloat16, device), raw, raw),
    ]
    outs = gemm_batch([(a, b) for a, b, _ in cases], out_dtype=torch.float32)
    for (a, _, w), out in zip(cases, outs, strict=True):
        Product(a, w, [a.shape[0]]).check(out)
    assert gemm_batch([]) == []


@pytest.mark.parametrize(("count", "launches"), [(1024, 1), (1025, 2)])
def test_a_launch_holds_1024_groups(device, count, launches):
    a, w = random_rows(count, 16, device=device), random_nvfp4(8, 16)
    weights = prepare(w, device)
    problems = [gemm.GemmCall(row[None], weights, [1], torch.float32).problem for row in a]
    assert len(selector.run_gemms(problems)) == launches
    Product(a, w, [count]).check(torch.cat([problem.out for problem in problems]))


def test_no_compiled_graph_comes_from_another_run(tmp_path_factory):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    assert tmp_path_factory.getbasetemp() in Path(cache_dir()).parents


@pytest.mark.cxx
def test_compiled_calls_equal_eager_ones(device):
    up, down = prepare(random_nvfp4(3, 32, 48), device), prepare(random_nvfp4(3, 9, 32), device)

    def layer(x, sizes):
        hidden = grouped_gemm(quantize(x), up, sizes).relu()
        (first,) = gemm_batch([(quantize(hidden, 0.25), (down, 1))])
        return grouped_gemm(hidden, down, sizes, out_dtype=torch.float32) * 2, first

    compiled = torch.compile(layer, fullgraph=True)
    for sizes in (SIZES, torch.tensor([4, 6, 1]), torch.tensor([0, 2, 30])):
        x = torch.randn(int(sum(sizes)), 48, device=device)
        sizes = sizes.to(device) if isinstance(sizes, torch.Tensor) else sizes
        for got, expected in zip(compiled(x, sizes), layer(x, sizes), strict=True):
            assert torch.equal(got, expected)


@pytest.mark.cxx
def test_one_compilation_serves_every_global_scale(device):
    weights, x = prepare(random_nvfp4(3, 9, 32), device), torch.randn(8, 32, device=device)

    def product(scale):
        return grouped_gemm(quantize(x, scale), weights, SIZES, out_dtype=torch.float32)

    compiled = torch.compile(product, fullgraph=True)
    for step in range(1, 15):  # Dynamo gives up after 8 recompilations.
        assert torch.equal(compiled(step / 777), product(step / 777))


def test_a_whole_graph_needs_prepared_weights(device):
    a, w = random_rows(8, 32, device=device), random_nvfp4(3, 9, 32)
    with pytest.raises(RuntimeError, match="must come from prepare"):
        torch.compile(grouped_gemm, fullgraph=True, backend="eager")(a, w, SIZES)


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize(
    "product",
    [
        lambda a, w: grouped_gemm(a, w, SIZES),
        lambda a, w: grouped_gemm(a, prepare(w, a.device), SIZES),
        lambda a, w: torch.compiler.disable(grouped_gemm, recursive=False)(a, w, SIZES),
    ],
    ids=["unprepared weights", "preparing", "a skipped frame"],
)
def test_a_graph_break_does_not_lead_the_compiler_into_a_backend(device, product):
    a, w = random_rows(8, 32, device=device), random_nvfp4(3, 9, 32)
    graphs = []
    compiled = torch.compile(product, backend=lambda graph, _: graphs.append(graph.code) or graph)
    try:
        Product(a, w, SIZES).check(compiled(a, w))
    finally:
        torch.compiler.reset()  # Otherwise later tests would skip grouped_gemm too.
    assert not any("@" in code or "copy_" in code for code in graphs)


def test_the_ops_pass_torchs_checks(device):
    weights, x = prepare(random_nvfp4(3, 9, 32), device), random_rows(8, 32, device=device)
    sizes, scale = torch.tensor(SIZES, device=device), torch.tensor(0.5, device=device)
    codes, scales = torch.ops.fp4serve.quantize(x, scale)
    rest = (weights.storage, list(weights.spec), sizes, torch.float16)
    for op, arguments in [
        (torch.ops.fp4serve.grouped_gemm, (x, None, None, *rest)),
        (torch.ops.fp4serve.grouped_gemm, (codes, scales, scale, *rest)),
        (torch.ops.fp4serve.quantize, (x, scale)),
        (torch.ops.fp4serve.fit_global_scale, (x,)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


A = torch.zeros(8, 32, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("a", "sizes", "options", "message"),
    [
        (A.float(), SIZES, {}, "a must be .* not torch.float32"),
        (A[None], SIZES, {}, r"not \[1, 8, 32\]"),
        (A[:, :16], SIZES, {}, "a has K = 16, but the weights have K = 32"),
        (A, [3, 5], {}, "2 entries, for 3 experts"),
        (A, [9, -1, 0], {}, r"group_sizes\[1\] is -1"),
        (A, [3, 3, 3], {}, "add up to 9, but a has 8 rows"),
        (A, torch.tensor([3, 3, 1]), {}, "add up to 7"),
        (A, [3.0, 0, 5], {}, "sequence of integers"),
        (A, torch.ones(3), {}, "int32 or int64, not torch.float32"),
        (A, SIZES, {"out_dtype": torch.int8}, "not torch.int8"),
        (A, SIZES, {"out": A}, r"out is .* \[8, 32\], but the result is .* \[8, 4\]"),
    ],
)
def test_bad_calls(device, a, sizes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        grouped_gemm(a, prepare(random_nvfp4(3, 4, 32), device), sizes, **options)


def test_bad_pairs():
    weights = prepare(random_nvfp4(3, 4, 32), "cpu")
    with pytest.raises(ValueError, match=r"pairs\[1\]: expert is 3, .* 0 to 2"):
        gemm_batch([(A, (weights, 0)), (A, (weights, 3))])
    with pytest.raises(ValueError, match="b holds 3 experts"):
        gemm_batch([(A, weights)])


@pytest.mark.parametrize(("byte", "message"), [(0x7F, "is nan"), (0xB8, "is -1.0"), (0x80, "sign")])
def test_bad_weight_scales_are_refused_on_any_device(device, byte, message):
    w = random_nvfp4(3, 4, 32, device=device)
    w.scales.view(torch.uint8)[2, 1, 0] = byte
    with pytest.raises(ValueError, match=rf"weights.scales\[2, 1, 0\].*{message}"):
        prepare(w, device)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1025, 1, 16), {}, "1025 experts"),
        ((2, 0, 16), {}, "non-empty"),
        ((1, 2, 3, 16), {}, r"not \[1, 2, 3, 16\]"),
        ((2, 3, 16), {"bias": torch.ones(3)}, r"bias has shape \[3\], not \[2, 3\]"),
        ((2, 3, 16), {"bias": torch.ones(2, 3) / 0}, r"bias\[0, 0\] is inf"),
        ((2, 3, 16), {"kernel": "sm90"}, "'sm90' is not one that runs on cpu: choose from cpu"),
    ],
)
def test_bad_weights(shape, options, message):
    with pytest.raises(ValueError, match=message):
        prepare(random_nvfp4(*shape), "cpu", **options)


def test_dense_weights_are_refused():
    with pytest.raises(TypeError, match="see quantize"):
        prepare(A)
    assert isinstance(quantize(A), NVFP4Tensor)
