"""Runs the Blackwell kernels' PTX in the interpreter, under schedules that provoke races.

test_accuracy.py runs them too, under one schedule.
"""

import itertools
import math

import pytest
import torch

from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels._dispatch.resident import borrow
from fp4serve_kernels._gemm import gemm
from fp4serve_server.cli.bench.shapes import SHAPES
from tests.support.inputs import FP4, INPUT_TYPES, OUTPUT_TYPES, random_nvfp4, random_rows
from tests.support.kernels import Kernel
from tests.support.reference import Product

pytestmark = pytest.mark.nvcc

PAIR, SQUARE, NARROW = SM100 = ("sm100-128x256", "sm100-128x128", "sm100-64x128")
CUTLASS = ("cutlass-128x128", "cutlass-256x256")
EVERY_KERNEL = [*SM100, *(pytest.param(name, marks=pytest.mark.slow) for name in CUTLASS)]

# A seed picks the order of warps and copies, and which warps are slowed.
SCHEDULES = [
    {"seed": 1, "multiprocessors": 2, "tmem_base": 32},
    {"seed": 2, "multiprocessors": 3, "tmem_base": 256},
    {"seed": 3, "multiprocessors": 4, "tmem_base": 0},
    {"seed": 4, "multiprocessors": 2, "tmem_base": 160},
]


def named(name):
    return Kernel(name.partition("-")[0], interpreted=True, only=name)


@pytest.fixture(params=SCHEDULES, ids=lambda schedule: f"seed{schedule['seed']}")
def schedule(request):
    return request.param


@pytest.fixture(params=EVERY_KERNEL)
def scheduled(request, schedule, monkeypatch):
    return named(request.param).require(monkeypatch, **schedule)


def test_these_are_all_the_configurations(monkeypatch):
    kernel = Kernel("sm100", interpreted=True).require(monkeypatch, multiprocessors=7)
    found = [
        (variant.name, variant.tile_ctas, variant.max_resident_ctas) for variant in kernel.variants
    ]
    assert found == [(PAIR, 2, 3), (SQUARE, 1, 7), (NARROW, 1, 7)]


CASES = {
    "empty groups first, last and between": ([0, 0, 5, 0, 130, 0], 256, 256),
    "K deeper than the pipeline": ([70, 3], 136, 2880),
    "N = 160 and K = 80": ([1, 129, 64], 160, 80),
    "a peer with no rows": ([40, 200, 17], 96, 320),
    "a peer with no rows in the last tile": ([100, 33], 384, 64),
    "every height of a pair's MMA": (list(range(1, 130, 16)), 136, 64),
}


@pytest.mark.parametrize("case", CASES)
def test_shapes(scheduled, case):
    sizes, n, k = CASES[case]
    scheduled.check(random_nvfp4(sum(sizes), k), random_nvfp4(len(sizes), n, k), sizes, torch.half)


@pytest.mark.parametrize("k", [64, 768])
def test_every_cta_takes_at_least_three_tiles(scheduled, k):
    sizes, n = [257, 0, 128, 300], 512
    (variant,) = scheduled.variants
    tiles = sum(math.ceil(size / variant.tile_rows) for size in sizes) * n // variant.tile_columns
    assert tiles >= 3 * variant.max_resident_ctas
    scheduled.check(random_nvfp4(sum(sizes), k), random_nvfp4(4, n, k), sizes, torch.bfloat16)


@pytest.mark.parametrize("groups", [1, 2, 8, 9, 40])
def test_groups_of_different_m_n_and_k(scheduled, groups):
    """With 9 groups or more, the tensor maps spill to global memory."""
    problems, products = [], []
    for index, dtype in zip(range(groups), itertools.cycle(OUTPUT_TYPES)):
        m, n, k = 1 + 61 * (index + 1) % 140, 1 + 97 * (index + 2) % 280, 16 * (1 + 11 * index % 37)
        a, w = random_nvfp4(m, k), random_nvfp4(n, k)
        problems.append(gemm.GemmCall(a, scheduled.prepare(w), [m], dtype).problem)
        products.append(Product(a, w, [m]))
    for variant in scheduled.launches(problems):
        for problem, product in zip(problems, products, strict=True):
            product.check(problem.out, variant)


@pytest.mark.parametrize("name", EVERY_KERNEL)
def test_weights_past_4_gib(name, monkeypatch):
    """Only two experts' pages are ever touched, so the rest take no memory."""
    kernel = named(name).require(monkeypatch)
    experts, n, k, used = 1024, 128, 2**17, [300, 1023]
    a, w = random_nvfp4(7, k), random_nvfp4(2, n, k)
    w = NVFP4Tensor(w.data, w.scales)
    codes, scales = (torch.empty(experts, n, k // each, dtype=torch.uint8) for each in (2, 16))
    assert codes[: used[0]].nbytes > 2**31
    assert codes[: used[1]].nbytes > 2**32
    codes[used], scales[used] = w.data, w.blocked_scales().view(torch.uint8)
    sizes = [dict(zip(used, [3, 4], strict=True)).get(expert, 0) for expert in range(experts)]
    (weights,) = borrow([(codes, scales)])
    for variant, out in kernel.results(a, weights, sizes, torch.bfloat16):
        Product(a, w, [3, 4]).check(out, variant)


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_the_interpreter_runs_the_portable_kernel_as_hopper_does(kind, monkeypatch):
    """This kernel is tested on hardware, so here it is the interpreter that is being tested."""
    kernel = Kernel("portable", interpreted=True).require(monkeypatch)
    sizes = [0, 3, 21]
    kernel.check(random_rows(24, 144, kind), random_nvfp4(3, 70, 144), sizes)


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_KERNEL)
@pytest.mark.parametrize("shape", ["G1", "G2", "G3", "G4"])
def test_benchmark_shapes_on_a_whole_b200(shape, name, monkeypatch):
    kernel = named(name).require(monkeypatch, multiprocessors=148)
    sizes, n, k = SHAPES[shape]
    kernel.check(random_rows(sum(sizes), k, FP4), random_nvfp4(len(sizes), n, k), sizes, torch.half)
