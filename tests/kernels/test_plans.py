"""Cached plans and the fast path spare a warm call its planning, but none of its checks."""

import ctypes
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from fp4serve_kernels import NVFP4Tensor, grouped_gemm, moe, prepare
from fp4serve_kernels._backends.base import GemmWorkload
from fp4serve_kernels._dispatch import autotune, selector
from fp4serve_kernels._dispatch.autotune import Bucket
from fp4serve_kernels._gemm import fast_path, gemm
from fp4serve_kernels._moe import run
from fp4serve_kernels._native import abi, build
from fp4serve_kernels._operands.problem import GemmDesc, result_dtype
from fp4serve_kernels._torch_ops import traced_gemm
from tests.support.inputs import DISGUISES, FP4, INPUT_TYPES, random_nvfp4, random_rows
from tests.support.layers import LayerOutput, format_of, random_call, random_layer
from tests.support.reference import Product


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.nvcc, id="interpreted"),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def gpu(request):
    if request.param == "cpu":
        request.getfixturevalue("b200")
    return request.param


@pytest.fixture
def use_fast_path(request, gpu, monkeypatch):
    if gpu == "cpu":
        request.getfixturevalue("b200").enable_fast_path(monkeypatch.setattr)


def int32(sizes, device):
    return torch.tensor(sizes, dtype=torch.int32, device=device)


def no_more_planning(monkeypatch):
    monkeypatch.setattr(
        selector, "select_kernel", lambda *_, **__: pytest.fail("it was planned again")
    )


@pytest.mark.parametrize("kind", [FP4, torch.float16], ids=str)
def test_a_plan_serves_other_tensors_sizes_and_weights(gpu, kind, monkeypatch):
    for sizes in ([3, 0, 9], [0, 10, 2]):
        a, w = random_rows(12, 64, kind, gpu), random_nvfp4(3, 24, 64)
        Product(a, w, sizes).check(grouped_gemm(a, prepare(w, gpu), sizes))
        no_more_planning(monkeypatch)


@pytest.mark.parametrize("fp4", [False, True])
def test_a_layer_s_plan_serves_other_layers(gpu, fp4, monkeypatch):
    for activation in ("geglu_tanh", "geglu"):
        layer = random_layer(2, 32, 16, fp4=fp4, activation=activation)
        given = random_call(5, layer, device=gpu)
        prepared = prepare(layer, gpu, activations=format_of(fp4))
        LayerOutput(layer, *given).check(moe(prepared, *given))
        no_more_planning(monkeypatch)


def test_calls_that_differ_in_one_thing_do_not_share_a_plan(gpu):
    w, packed = random_nvfp4(2, 24, 64), random_rows(6, 64, FP4, gpu)
    weights, values = prepare(w, gpu), random_rows(6, 64, torch.bfloat16, gpu)
    scaled = NVFP4Tensor(packed.data, packed.scales)
    scaled.global_scale = torch.tensor(0.5, device=gpu)
    unaligned = values.new_empty(6 * 24 + 1)[1:].view(6, 24)
    for a in (values, values.half(), packed, scaled):
        for options in ({}, {"out_dtype": torch.float32}, {"out": unaligned}):
            for sizes in ([2, 4], torch.tensor([2, 4], dtype=torch.int32, device=gpu)):
                Product(a, w, [2, 4]).check(grouped_gemm(a, weights, sizes, **options))


def test_a_plan_takes_sizes_on_the_device(gpu):
    a, w = random_rows(12, 64, FP4, gpu), random_nvfp4(3, 24, 64)
    problem = gemm.GemmCall(a, prepare(w, gpu), [4, 4, 4], torch.float32).problem
    for sizes in ([3, 0, 9], [1, 10, 1]):
        problem.group_sizes = torch.tensor(sizes, dtype=torch.int32, device=gpu)
        selector.run_gemms([problem])
        Product(a, w, sizes).check(problem.out)


@pytest.mark.nvcc
def test_autotuning_takes_effect_after_untuned_calls(b200, monkeypatch):
    layer = random_layer(2, 32, 32, fp4=True)
    prepared = prepare(layer, "cpu", activations="fp4")
    call = run.place(prepared, *random_call(4, layer, top_k=2), torch.float32)
    problem = gemm.GemmCall(random_rows(8, 32, FP4), prepared.down, [4, 4], torch.float32).problem
    slow = "portable-64x256"
    assert slow not in run.run_moe(call) + selector.run_gemms([problem])
    monkeypatch.setattr(autotune, "measure", lambda *_: {Bucket(True, 4, 2): {slow: 1}})
    selector.tune(prepared.down)
    assert [run.run_moe(call)[1], *selector.run_gemms([problem])] == [slow, slow]


def test_a_warm_call_is_still_checked(device):
    weights, a = prepare(random_nvfp4(2, 8, 32), device), random_rows(5, 32, device=device)
    grouped_gemm(a, weights, [2, 3])
    for given, options, message in [
        ((a, weights, [2, 4]), {}, "add up to 6"),
        ((a, weights, [6, -1]), {}, "is -1"),
        ((a, weights, [2.0, 3]), {}, "sequence of integers"),
        ((a, weights, [2, 3]), {"out": a}, r"out is .* \[5, 32\]"),
        ((a, weights, [2, 3]), {"out_dtype": []}, r"out_dtype must be .* not \[\]"),
        ((a.tolist(), weights, [2, 3]), {}, "a must be .* not list"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            grouped_gemm(*given, **options)


def test_rounded_workloads_are_few_and_keep_to_their_side_of_each_tile_height():
    profile, seen = prepare(random_nvfp4(7, 8, 16), "cpu").desc, set()
    for rows in range(1, 8000):
        work = GemmWorkload.of([GemmDesc(profile, rows, None, torch.float32, 7, None, False)])
        exact = rows / work.groups
        assert exact <= work.group_rows <= 1.07 * exact
        for height in (1, 8, 16, 64, 128, 192, 256):
            assert (exact <= height) == (work.group_rows <= height)
        seen.add(work)
    assert len(seen) < 200


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_the_fast_path_serves_other_tensors_sizes_and_weights(
    gpu, use_fast_path, kind, listed, monkeypatch
):
    for sizes in ([3, 0, 9], [0, 10, 2]):
        a, w = random_rows(12, 64, kind, gpu), random_nvfp4(3, 24, 64)
        if kind == FP4:
            a.global_scale = 0.5 + sizes[0]
        weights, wide = prepare(w, gpu), torch.empty(12, 24, device=gpu)
        monkeypatch.setattr(
            gemm, "grouped_gemm", lambda *_: pytest.fail("it took the general path")
        )
        for options in ({}, {"out_dtype": torch.float32}, {"out": wide}):
            out = grouped_gemm(a, weights, sizes if listed else int32(sizes, gpu), **options)
            assert out.dtype == (torch.float32 if options else result_dtype(a, None))
            Product(a, w, sizes).check(out)
        assert out is wide
        no_more_planning(monkeypatch)


def test_the_op_takes_the_fast_path(gpu, use_fast_path, monkeypatch):
    a, w = random_rows(5, 64, device=gpu), random_nvfp4(2, 8, 64)
    monkeypatch.setattr(gemm, "grouped_gemm", lambda *_: pytest.fail("it took the general path"))
    out = traced_gemm(a, prepare(w, gpu), int32([2, 3], gpu), None, a.dtype)
    Product(a, w, [2, 3]).check(out)


def test_the_fast_path_leaves_what_a_kernel_cannot_use_in_place(gpu, use_fast_path):
    weights, flat = prepare(random_nvfp4(2, 32, 64), gpu), random_rows(1, 2048, device=gpu)[0]
    a, out = flat[256:768].view(8, 64), flat[1024:1280].view(8, 32)
    usual = {"a": a, "weights": weights, "sizes": int32([3, 5], gpu), "out_dtype": None, "out": out}

    def is_taken(**changes):
        return fast_path.grouped_gemm(*(usual | changes).values()) is not None

    assert is_taken()
    for start, apart in [(0, True), (8, False), (760, False), (768, True)]:
        assert is_taken(out=flat[start : start + 256].view(8, 32)) == apart
    for name in ("a", "sizes", "out"):
        good = usual[name]
        spare = good.new_zeros(2 * good.numel())
        unaligned, strided = spare[1 : 1 + good.numel()], spare[::2]
        others = [unaligned.view_as(good), strided.view_as(good), good.to("meta")]
        for odd in (*others, *(disguise(good) for disguise in DISGUISES)):
            assert not is_taken(**{name: odd})
    assert not is_taken(sizes=usual["sizes"].long())
    assert not is_taken(a=a[:0], out=None)

    packed = random_rows(8, 64, FP4, gpu)
    packed.global_scale = 2.0
    assert is_taken(a=packed)
    assert not is_taken(a=NVFP4Tensor(packed.data, packed.scales.mT.contiguous().mT))
    good = packed.scales
    unaligned = good.new_empty(1 + good.numel())[1:].view_as(good)
    for packed.scales in (unaligned, good.to("meta"), torch._neg_view(good)):
        assert not is_taken(a=packed)
    packed.scales = good
    packed.global_scale = torch.tensor(2.0, device=gpu)
    assert not is_taken(a=packed)


def test_a_call_beside_the_fast_path_is_still_checked(gpu, use_fast_path):
    weights, a = prepare(random_nvfp4(2, 8, 64), gpu), random_rows(5, 64, device=gpu)
    grouped_gemm(a, weights, sizes := int32([2, 3], gpu))
    for given, options, message in [
        ((a.float(), weights, sizes), {}, "a must be .* not torch.float32"),
        ((a[:, :32].contiguous(), weights, sizes), {}, "a has K = 32"),
        ((a, weights, sizes[:1]), {}, "1 entries, for 2 experts"),
        ((a, weights, sizes[None]), {}, "must be a vector"),
        ((a, weights, [2, 4]), {}, "add up to 6"),
        ((a[None], weights, [2, 3]), {}, r"a must be \[rows, K\]"),
        ((random_rows(5, 32, FP4, gpu), weights, sizes), {}, "a has K = 32"),
        ((a, weights, sizes), {"out": a.clone()}, r"out is .* \[5, 64\]"),
        ((a, weights, sizes), {"out_dtype": []}, r"out_dtype must be .* not \[\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            grouped_gemm(*given, **options)


def test_the_compiler_is_not_led_into_the_fast_path(monkeypatch):
    weights, a, reached = prepare(random_nvfp4(2, 8, 64), "cpu"), random_rows(5, 64), []
    monkeypatch.setattr(fast_path, "grouped_gemm", lambda *given: reached.append(given))
    skipped = torch.compiler.disable(grouped_gemm, recursive=False)
    try:
        torch.compile(lambda: skipped(a, weights, int32([2, 3], "cpu")), backend="eager")()
    finally:
        torch.compiler.reset()  # Otherwise later tests would skip grouped_gemm too.
    assert not reached


@pytest.mark.nvcc
def test_autotuning_takes_effect_on_the_fast_path(b200, monkeypatch):
    b200.enable_fast_path(monkeypatch.setattr)
    weights, a = prepare(random_nvfp4(2, 8, 64), "cpu"), random_rows(5, 64)
    grouped_gemm(a, weights, sizes := int32([2, 3], "cpu"))
    monkeypatch.setattr(autotune, "measure", lambda *_: {})
    selector.tune(weights)
    monkeypatch.setattr(selector, "select_kernel", choose := Mock(wraps=selector.select_kernel))
    grouped_gemm(a, weights, sizes)
    choose.assert_called_once()


@pytest.mark.gpu
def test_threads_share_a_plan():
    weights = prepare(random_nvfp4(2, 64, 256), "cuda")
    calls = [(random_rows(9, 256, FP4, "cuda"), weights, [1 + i, 8 - i]) for i in range(8)]
    expected = [grouped_gemm(*call) for call in calls]
    torch.cuda.synchronize()

    def always_the_same(call, right):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(out, right) for out in [grouped_gemm(*call) for _ in range(300)])

    with ThreadPoolExecutor(len(calls)) as pool:
        assert all(pool.map(always_the_same, calls, expected))


@pytest.mark.gpu
def test_a_call_may_be_the_first_that_its_thread_makes_to_cuda():
    a, w = random_rows(5, 64, device="cuda"), random_nvfp4(2, 8, 64)
    weights, out = prepare(w, "cuda"), torch.empty(5, 8, device="cuda")
    call = partial(grouped_gemm, a, weights, [2, 3], out=out)
    call()
    out.fill_(torch.nan)
    with ThreadPoolExecutor(1) as pool:
        Product(a, w, [2, 3]).check(pool.submit(call).result())


@pytest.mark.gpu
def test_scratch_memory_and_workspaces_are_given_back():
    layer = random_layer(2, 64, 32, fp4=True)
    prepared, given = (
        prepare(layer, "cuda", activations="fp4"),
        random_call(5, layer, device="cuda"),
    )
    a, before = random_rows(5, 32, FP4, "cuda"), torch.cuda.memory_allocated()
    moe(prepared, *given)
    grouped_gemm(a, prepared.down, [2, 3])
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.cxx
def test_the_packed_structs_have_the_sizes_of_the_headers():
    sizes = {
        "Fp4Call": abi.CALL.size,
        "Fp4Problem": abi.PROBLEM.size,
        "Fp4Operands": abi.OPERANDS.size,
        "Fp4Moe": abi.MOE.size,
        "Fp4Work": abi.WORK.size,
        "Fp4KernelInfo": ctypes.sizeof(abi.KernelInfo),
        "Fp4Weights": ctypes.sizeof(abi.Weights),
        "Fp4BatchEvents": ctypes.sizeof(abi.BatchEvents),
    }
    checks = "".join(f"static_assert(sizeof({name}) == {size});" for name, size in sizes.items())
    command = ["g++", "-fsyntax-only", f"-I{build.SOURCES}", "-xc++", "-"]
    headers = '#include "moe/moe_api.h"\n#include "host/runtime_api.h"\n'
    subprocess.run(command, input=headers + checks, text=True, check=True)


def test_the_functions_have_the_names_and_argument_counts_of_the_headers():
    """`abi.declare` skips a name that a library lacks, so only a GPU would notice a wrong one."""
    headers = "".join(path.read_text() for path in build.SOURCES.rglob("*api.h"))
    declared = re.findall(r" (fp4_\w+)\(([^)]*)\);", headers)
    counts = {name: len(arguments.split(",")) if arguments else 0 for name, arguments in declared}
    assert counts == {name: len(arguments) for name, (_, arguments) in abi.FUNCTIONS.items()}
