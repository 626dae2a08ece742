"""Only a real GPU can test CUDA graphs, streams, and 64-bit offsets."""

import pytest
import torch

from fp4serve_kernels import NVFP4Tensor, gemm_batch, grouped_gemm, prepare
from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._gemm import gemm
from tests.support.inputs import FP4, INPUT_TYPES, random_nvfp4, random_rows
from tests.support.reference import Product

pytestmark = pytest.mark.gpu


def on_device(sizes):
    return torch.tensor(sizes, dtype=torch.int32, device="cuda")


def test_int64_sizes_do_not_wrap():
    a, w = random_rows(10, 32, device="cuda"), random_nvfp4(2, 8, 32)
    out = grouped_gemm(a, prepare(w), torch.tensor([2**32 + 3, 7], device="cuda"))
    Product(a, w, [10, 0]).check(out)


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_a_graph_follows_its_group_sizes(gpu_kernel, kind):
    a, w = random_rows(300, 256, kind, "cuda"), random_nvfp4(4, 200, 256, device="cuda")
    sizes = on_device([75] * 4)
    problem = gemm.GemmCall(a, gpu_kernel.prepare(w), sizes, torch.float32).problem
    launches = gpu_kernel.launches([problem])
    for _ in list(gpu_kernel.launches([problem])):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            variant = next(launches)
        for new in ([300, 0, 0, 0], [1, 0, 290, 9]):
            sizes.copy_(on_device(new))
            graph.replay()
            Product(a, w, new).check(problem.out, variant)


@pytest.mark.parametrize("groups", [4, 1024])
@pytest.mark.parametrize("sizes_from", [list, on_device])
def test_the_public_call_can_be_captured(groups, sizes_from):
    """Capture fails on any synchronisation, and on a cudaMalloc outside torch's allocator."""
    sizes = [20] * groups
    a, w = random_rows(sum(sizes), 64, FP4, "cuda"), random_nvfp4(groups, 32, 64, device="cuda")
    weights, given = prepare(w), sizes_from(sizes)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = grouped_gemm(a, weights, given)
    a.data.random_(0, 256)
    graph.replay()
    Product(a, w, sizes).check(out)


@pytest.mark.parametrize("packed", [False, True])
def test_sizes_may_be_written_by_the_launch_just_before(gpu_kernel, packed):
    """Under PDL, Hopper reads the sizes early. Here the previous GEMM is what writes them."""
    counts = [[3, 0, 200, 97], [150, 149, 1, 0], [0, 0, 0, 300]]
    tiny = torch.finfo(torch.float32).smallest_normal * 2**-23  # Its bits are the integer 1.
    nothing = NVFP4Tensor(torch.zeros(4, 2**15, dtype=torch.uint8), torch.ones(4, 2**12))
    writers = [gpu_kernel.prepare(nothing, torch.tensor(each) * tiny) for each in counts]
    row = random_rows(1, 2**16, gpu_kernel.kind, "cuda")
    a = random_rows(300, 256, FP4 if packed else gpu_kernel.kind, "cuda")
    w = random_nvfp4(4, 9000, 256, device="cuda")
    weights, sizes = gpu_kernel.prepare(w), on_device([75] * 4)
    as_floats = sizes.view(torch.float32)[None]
    writes = [
        gemm.GemmCall(row, each, [1], torch.float32, out=as_floats).problem for each in writers
    ]
    reads = [gemm.GemmCall(a, weights, sizes, torch.float32).problem for _ in counts]
    for variant in gpu_kernel.launches(reads[:1]):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for write, read in zip(writes, reads, strict=True):
                variant.launch([write])
                variant.launch([read])
        graph.replay()
        for read, each in zip(reads, counts, strict=True):
            Product(a, w, each).check(read.out, variant)


def test_work_goes_to_the_current_stream():
    w, source = random_nvfp4(1, 64, 64), random_rows(40, 64, device="cuda")
    weights, a = prepare(w), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        a.copy_(source)
        out = grouped_gemm(a, weights, [40])
    torch.cuda.synchronize()
    Product(source, w, [40]).check(out)


def test_each_call_of_a_chain_waits_for_the_one_before(gpu_kernel):
    """Launches overlap under PDL, and each reads the previous one's output and reuses its input."""
    if gpu_kernel.fp4_only:
        pytest.skip("its results are not its inputs' type")
    w = random_nvfp4(40, 1024, 1024, device="cuda")
    weights = gpu_kernel.prepare(NVFP4Tensor(w.data, w.scales, 1 / 200))
    sizes, start = on_device([9] * 40), random_rows(360, 1024, device="cuda")

    def chain(variant, between):
        a, out = start.clone(), torch.empty_like(start)
        for _ in range(12):
            variant.launch([gemm.GemmCall(a, weights, sizes, a.dtype, out=out).problem])
            a, out = out, a
            between()
        return a

    for variant in gpu_kernel.variants:
        if variant.operand_dtype == start.dtype:
            expected = chain(variant, torch.cuda.synchronize)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                result = chain(variant, lambda: None)
            graph.replay()
            assert expected.isfinite().all()
            assert torch.equal(result, expected), variant


@pytest.mark.large
def test_launches_that_share_the_gpu_all_finish(gpu_kernel):
    """CTAs wait for each other, and here only some of a launch's CTAs are resident at a time."""
    sizes = [30, 0, 200, 7] * 8
    a, w = random_rows(sum(sizes), 2048, FP4, "cuda"), random_nvfp4(32, 2048, 2048, device="cuda")
    weights, product = gpu_kernel.prepare(w), Product(a, w, sizes)
    streams = [torch.cuda.Stream(priority=-i) for i in range(3)]
    problems = [gemm.GemmCall(a, weights, sizes, torch.float32).problem for _ in streams]
    for variant in gpu_kernel.launches(problems[:1]):
        torch.cuda.synchronize()
        for stream, problem in [*zip(streams, problems, strict=True)] * 10:
            with torch.cuda.stream(stream):
                variant.launch([problem])
        torch.cuda.synchronize()
        for problem in problems:
            product.check(problem.out, variant)


def test_new_weights_at_an_old_address_are_read_afresh(gpu_kernel):
    for n, k in [(256, 128), (128, 256), (64, 512), (256, 128)]:
        gpu_kernel.check(random_rows(40, k, gpu_kernel.kind, "cuda"), random_nvfp4(1, n, k), [40])


def test_results_return_to_the_device_of_the_input():
    a, w = random_rows(5, 32), random_nvfp4(1, 8, 32)
    assert grouped_gemm(a, prepare(w, "cuda"), [5]).is_cpu
    (out,) = gemm_batch([(a.cuda(), prepare(w, "cpu"))])
    assert out.is_cuda
    Product(a, w, [5]).check(out)


def test_untuned_hopper_splits_k_only_for_few_rows_and_few_columns():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    cases = [(8, 8192, "sm90"), (16, 64, "sm90-split"), (100, 64, "sm90")]
    for rows, n, expected in cases:
        weights = prepare(random_nvfp4(2, n, 16))
        call = gemm.GemmCall(random_rows(2 * rows, 16), weights, [rows] * 2, torch.bfloat16)
        assert [name.rpartition("-")[0] for name in selector.run_gemms([call.problem])] == [
            expected
        ]


@pytest.mark.large
def test_skewed_groups_give_the_same_right_bits_every_time(gpu_kernel):
    sizes = [4096] + [1, 0] * 15 + [1]
    a, w = random_rows(sum(sizes), 1024, FP4, "cuda"), random_nvfp4(32, 2048, 1024, device="cuda")
    weights, product = gpu_kernel.prepare(w), Product(a, w, sizes)
    first = {}
    for _ in range(50):
        for variant, out in gpu_kernel.results(a, weights, on_device(sizes), torch.float32):
            if variant not in first:
                product.check(out, variant)
                first[variant] = out.clone()
            assert torch.equal(out, first[variant])


@pytest.mark.large
def test_weights_past_4_gib(gpu_kernel):
    sizes = [0] * 384
    for expert, rows in {0: 2, 74: 1, 147: 40, 293: 3, 383: 130}.items():
        sizes[expert] = rows
    w = random_nvfp4(384, 4096, 7168, device="cuda")
    assert w.data.nbytes > 2**32
    gpu_kernel.check(random_rows(sum(sizes), 7168, gpu_kernel.kind, "cuda"), w, sizes)


@pytest.mark.large
def test_outputs_past_2_to_the_31_elements(gpu_kernel):
    rows, n = 2**19 + 300, 4096
    a, w = random_rows(rows, 16, gpu_kernel.kind, "cuda"), random_nvfp4(2, n, 16, device="cuda")
    head, tail = Product(a[:100], w, [100, 0]), Product(a[-600:], w, [500, 100])
    sizes = [rows - 100, 100]
    for variant, out in gpu_kernel.results(a, gpu_kernel.prepare(w), sizes, torch.bfloat16):
        head.check(out[:100], variant)
        tail.check(out[-600:], variant)
        assert not out.isnan().any()


def test_a_global_scale_on_the_gpu_stays_there():
    packed, w = random_nvfp4(6, 32, device="cuda"), random_nvfp4(1, 8, 32)
    scale, weights = torch.tensor(0.5, device="cuda"), prepare(w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = grouped_gemm(NVFP4Tensor(packed.data, packed.scales, scale), weights, [6])
    scale.fill_(3.0)
    graph.replay()
    Product(NVFP4Tensor(packed.data, packed.scales, 3.0), w, [6]).check(out)
