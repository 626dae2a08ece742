"""With batch invariance, a row's or a token's bits do not depend on the rest of its call."""

from types import SimpleNamespace

import pytest
import torch

from fp4serve_kernels import NVFP4Tensor, gemm_batch, grouped_gemm, moe, prepare, quantize
from fp4serve_kernels._backends import FALLBACK
from fp4serve_kernels._dispatch import autotune, selector
from fp4serve_kernels._dispatch.autotune import Bucket
from fp4serve_kernels._moe import cpu
from fp4serve_kernels._moe.layer import ACTIVATIONS
from fp4serve_kernels._operands.problem import GemmDesc
from tests.support.inputs import FP4, INPUT_TYPES, random_nvfp4, random_rows
from tests.support.layers import LayerOutput, format_of, random_call, random_layer
from tests.support.reference import Product


def pick(a, rows):
    if isinstance(a, NVFP4Tensor):
        return NVFP4Tensor(a.data[rows], a.scales.view(torch.uint8)[rows], a.global_scale)
    return a[rows]


def subsets(total, counts):
    return [torch.randperm(total)[:count] for count in counts]


def differing_calls(a, weights, sizes, counts, dtype=torch.float32):
    """Count the calls on subsets of the rows whose bits differ from the full call's."""
    whole, differing = grouped_gemm(a, weights, sizes, out_dtype=dtype), 0
    experts = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    for index, rows in enumerate(subsets(len(experts), counts)):
        rows = rows[experts[rows].argsort(stable=True)]  # Each group's rows stay shuffled.
        some = experts[rows].bincount(minlength=len(sizes))
        some = some.int().to(weights.device) if index % 2 else some.tolist()
        out = grouped_gemm(pick(a, rows), weights, some, out_dtype=dtype)
        differing += not torch.equal(out, whole[rows])
    return differing


def check_tokens(layer, given, counts, dtype=torch.float32):
    whole = moe(layer, *given, out_dtype=dtype)
    for tokens in subsets(len(whole), counts):
        out = moe(layer, *(pick(each, tokens) for each in given), out_dtype=dtype)
        assert torch.equal(out, whole[tokens]), len(tokens)
    return whole


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows(device, kind, dtype):
    sizes, w, bias = [70, 0, 1, 33], random_nvfp4(4, 75, 2064), torch.randn(4, 75)
    a = random_rows(sum(sizes), 2064, kind, device)
    weights = prepare(w, device, bias=bias, batch_invariant=True)
    assert not differing_calls(a, weights, sizes, [1, 1, 1, 2, 3, 5, 8, 17, 40, 99], dtype)
    Product(a, w, sizes, bias).check(grouped_gemm(a, weights, sizes, out_dtype=dtype))


def test_the_cpu_is_not_invariant_unless_it_is_asked_to_be():
    weights = prepare(random_nvfp4(1, 75, 2064), "cpu")
    assert not weights.batch_invariant
    assert differing_calls(random_rows(70, 2064), weights, [70], [1, 2, 3])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
@pytest.mark.parametrize("kernel_name", [None, "portable"])
@pytest.mark.parametrize(
    ("sizes", "n", "k"),
    [([300, 0, 1, 17, 64, 129, 256, 200], 4096, 2048), ([1500, 40], 384, 7168)],
    ids=["wide", "deep"],
)
def test_rows_of_real_sizes(kind, kernel_name, sizes, n, k):
    w = random_nvfp4(len(sizes), n, k, device="cuda")
    weights = prepare(w, kernel=kernel_name, batch_invariant=True)
    counts = [1, 1, 2, 7, 8, 16, 33, 64, 100, 130, 250, 400, 600, 900]
    assert not differing_calls(random_rows(sum(sizes), k, kind, "cuda"), weights, sizes, counts)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_a_backend_that_claims_one_order_has_one(gpu_kernel, kind):
    if not gpu_kernel.variants[0].backend.batch_invariant:
        pytest.skip("it claims none")
    sizes = [300, 0, 1, 17, 64, 129]
    a, w = random_rows(sum(sizes), 2880, kind, "cuda"), random_nvfp4(6, 1000, 2880, device="cuda")
    results = gpu_kernel.results(a, gpu_kernel.prepare(w), sizes, torch.float32)
    first, *others = (out.clone() for _, out in results)
    assert all(torch.equal(out, first) for out in others)


@pytest.mark.gpu
def test_on_hopper_it_keeps_all_of_sm90_and_nothing_else():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    w = random_nvfp4(8, 4096, 16)
    chosen = kernels_for(prepare(w, batch_invariant=True), torch.bfloat16)
    assert len(chosen) > 1
    assert all(name.rpartition("-")[0] == "sm90" for name in chosen)
    assert not prepare(w).batch_invariant


def test_pairs_of_other_shapes_in_the_launch_change_nothing(device):
    shapes = [(1, 40, 2048), (90, 300, 1024), (9, 24, 4096)]
    pairs = [
        (random_rows(m, k, kind, device), prepare(random_nvfp4(n, k), device, batch_invariant=True))
        for m, n, k in shapes
        for kind in INPUT_TYPES
    ]
    for pair, out in zip(pairs, gemm_batch(pairs, out_dtype=torch.float32), strict=True):
        assert torch.equal(gemm_batch([pair], out_dtype=torch.float32)[0], out)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("activations", ["16bit", "fp4", "packed"])
def test_tokens(device, activation, activations):
    fp4 = activations == "fp4"
    layer = random_layer(4, 528, 208, fp4=fp4, biases=True, activation=activation)
    x, *routing = random_call(60, layer, 3, device)
    given = (quantize(x) if activations == "packed" else x.half(), *routing)
    prepared = prepare(layer, device, activations=format_of(fp4), batch_invariant=True)
    whole = check_tokens(prepared, given, [1, 1, 2, 7, 25, 59])
    LayerOutput(layer, *given).check(whole)


def test_the_cpu_s_activation_before_it_is_rounded():
    """Rounding to 16 bits hides all but one in thousands of such differences."""
    layer = prepare(random_layer(1, 16, 48), "cpu", batch_invariant=True)
    call, sums = SimpleNamespace(layer=layer, dtype=torch.float32), torch.randn(100, 96)
    whole, *alone = (
        cpu._activate(call, each, None, [len(each)]).a for each in (sums, *sums.split(1))
    )
    assert torch.equal(torch.cat(alone), whole)


@pytest.mark.gpu
@pytest.mark.parametrize("fp4", [False, True])
def test_tokens_of_real_sizes(fp4):
    layer = random_layer(8, 2048, 2048, fp4=fp4, device="cuda")
    given = random_call(1200, layer, 2, "cuda")
    prepared = prepare(layer, activations=format_of(fp4), batch_invariant=True)
    check_tokens(prepared, given, [1, 1, 4, 9, 32, 70, 200, 500, 1100])


def test_it_survives_compilation(device):
    layer = random_layer(2, 1024, 1024)
    prepared = prepare(layer, device, batch_invariant=True)

    def model(x, ids, weights):
        product = grouped_gemm(x, prepared.down, [x.shape[0], 0], out_dtype=torch.float32)
        return product, moe(prepared, x, ids, weights, out_dtype=torch.float32)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    given = random_call(40, layer, device=device)
    for count in (2, 40):
        for out, whole in zip(compiled(*(t[:count] for t in given)), model(*given), strict=True):
            assert torch.equal(out, whole[:count])


def test_it_must_be_a_bool():
    with pytest.raises(TypeError, match="batch_invariant must be a bool, not str"):
        prepare(random_nvfp4(8, 16), "cpu", batch_invariant="no")


def kernels_for(weights, dtype):
    """Return the kernels selected for calls of any size. A dtype of None means packed."""
    descs = [
        GemmDesc(weights.desc, rows, dtype, torch.bfloat16, weights.spec.experts, None, False)
        for rows in (1, 8, 30, 128, 1000, 4000, 50_000)
    ]
    return {selector.select_kernel(desc).name for desc in descs}


@pytest.mark.nvcc
class TestOnAB200:
    @pytest.fixture(autouse=True)
    def _weights(self, b200):
        self.w = random_nvfp4(8, 2048, 16)

    def test_one_kernel_serves_each_kind_of_activations_however_they_were_timed(self, monkeypatch):
        times = {Bucket(True, 16, 8): {"sm100-64x128": 2, "sm100-128x256": 1, "portable-8x32": 1}}
        monkeypatch.setattr(autotune, "measure", lambda *_: times)
        steady, free = (prepare(self.w, "cpu", batch_invariant=on) for on in (True, False))
        untimed = kernels_for(steady, None)
        selector.tune(steady)
        assert not free.batch_invariant
        for dtype, backend in ((None, "sm100"), (torch.float16, "portable")):
            (name,) = kernels_for(steady, dtype)
            assert name.startswith(backend)
            assert len(kernels_for(free, dtype)) > 1
        assert kernels_for(steady, None) == untimed

    def test_a_forced_backend_is_kept_to_one_kernel(self):
        (name,) = kernels_for(prepare(self.w, "cpu", kernel="portable", batch_invariant=True), None)
        assert name.startswith("portable")

    def test_a_backend_that_sums_in_one_order_keeps_all_its_kernels(self, monkeypatch):
        monkeypatch.setattr(FALLBACK, "batch_invariant", True)
        weights = prepare(self.w, "cpu", kernel="portable", batch_invariant=True)
        assert len(kernels_for(weights, None)) > 1

    @pytest.mark.parametrize("kind", [FP4, torch.bfloat16], ids=str)
    def test_rows(self, kind):
        a, w = random_rows(70, 1024, kind), random_nvfp4(2, 40, 1024)
        steady, free = (prepare(w, "cpu", batch_invariant=on) for on in (True, False))
        assert not differing_calls(a, steady, [67, 3], [1, 2, 20])
        assert differing_calls(a, free, [67, 3], [1, 2, 20])

    @pytest.mark.parametrize("fp4", [False, True])
    def test_tokens(self, fp4):
        layer = random_layer(2, 512, 32, fp4=fp4)
        prepared = prepare(layer, "cpu", activations=format_of(fp4), batch_invariant=True)
        check_tokens(prepared, random_call(20, layer), [1, 5])


@pytest.mark.slow
def test_cutlass_scales_a_lone_call_as_it_does_a_merged_one(b200):
    b200.with_cutlass = True
    w, a = random_nvfp4(1, 512, 64), random_rows(200, 64, FP4)
    weights = prepare(w, "cpu", kernel="cutlass", batch_invariant=True)
    a.global_scale = 0.0123
    alone = grouped_gemm(a, weights, [200], out_dtype=torch.float16)
    a.global_scale = torch.tensor(0.0123)  # A tensor becomes a scale for each row.
    assert torch.equal(grouped_gemm(a, weights, [200], out_dtype=torch.float16), alone)
