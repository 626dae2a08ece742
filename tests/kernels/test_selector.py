"""A call's kernel is selected by the heuristic, by autotuning, or by the user."""

import math
import types

import pytest
import torch

from fp4serve_kernels import gemm_batch, grouped_gemm, prepare
from fp4serve_kernels._backends.base import GemmWorkload, KernelConfig
from fp4serve_kernels._backends.sm90 import Sm90
from fp4serve_kernels._dispatch import autotune, selector
from fp4serve_kernels._dispatch.autotune import Bucket
from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._gemm import gemm
from fp4serve_kernels._operands.problem import FP4 as PACKED
from fp4serve_kernels._operands.weights import Layout
from fp4serve_server.cli.bench.shapes import SHAPES, gemm_shape
from fp4serve_server.cli.doctor import report
from tests.support.inputs import FP4, random_nvfp4, random_rows
from tests.support.interpreted import H100
from tests.support.reference import Product

CPU = torch.device("cpu")
PAIR, SQUARE, NARROW = "sm100-128x256", "sm100-128x128", "sm100-64x128"


def kernel_for(weights, w, sizes, kind=FP4):
    a = random_rows(sum(sizes), w.shape[-1], kind, weights.device)
    call = gemm.GemmCall(a, weights, sizes, torch.bfloat16)
    (name,) = selector.run_gemms([call.problem])
    Product(a, w, sizes).check(call.result())
    return name


@pytest.mark.nvcc
class TestOnAB200:
    @pytest.fixture(autouse=True)
    def _weights(self, b200):
        self.w = random_nvfp4(2, 40, 64)

    def test_the_portable_kernel_is_the_last_candidate(self):
        backends = [name.partition("-")[0] for name in available_kernels(CPU, None).names]
        assert backends == ["sm100"] * 3 + ["portable"] * 4

    def test_gemv_and_16_bit_activations_go_to_the_portable_kernel(self):
        weights = prepare(self.w, CPU)
        assert kernel_for(weights, self.w, [2, 30]).startswith("sm100")
        assert kernel_for(weights, self.w, [1, 1]).startswith("portable")
        for dtype in (torch.float16, torch.bfloat16):
            assert kernel_for(weights, self.w, [2, 30], dtype).startswith("portable")

    def test_a_batch_of_both_kinds_takes_a_launch_for_each(self):
        weights = prepare(self.w, CPU)
        rows = [random_rows(9, 64, kind) for kind in (FP4, torch.bfloat16, FP4)]
        calls = [gemm.GemmCall(a, weights, [9], torch.bfloat16, expert=1) for a in rows]
        launched = selector.run_gemms([call.problem for call in calls])
        assert [name.partition("-")[0] for name in launched] == ["sm100", "portable"]
        for a, out in zip(rows, gemm_batch([(a, (weights, 1)) for a in rows]), strict=True):
            Product(a, self.w[1], [9]).check(out)

    def test_a_forced_kernel_takes_every_call_that_it_can(self):
        weights = prepare(self.w, CPU, kernel=PAIR)
        assert kernel_for(weights, self.w, [1, 1]) == kernel_for(weights, self.w, [9, 0]) == PAIR
        assert kernel_for(weights, self.w, [9, 0], torch.float16).startswith("portable")
        with pytest.raises(ValueError, match=f"'sm90' is not one.*choose from sm100.*{NARROW}"):
            prepare(self.w, CPU, kernel="sm90")

    def test_untuned_each_design_gets_the_shapes_that_it_is_known_to_win(self, b200):
        b200.multiprocessors = 148
        expected = {"G1": PAIR, "G2": PAIR, "G3": SQUARE, "G4": SQUARE, "D16": NARROW}
        for shape, name in expected.items():
            sizes, n, _ = SHAPES[shape]
            work = GemmWorkload(sum(sizes), len(sizes), n)
            assert (
                selector.choose(selector.LaunchKey(CPU, None, PACKED), work, True, None).name
                == name
            )

    def test_autotuned_the_fastest_serves_each_bucket(self, monkeypatch):
        times = {
            Bucket(True, 1, 2): {NARROW: 1, "portable-16x64": 2, "portable-8x32": 3},
            Bucket(True, 8, 1): {NARROW: 2, SQUARE: 1},
            Bucket(True, 8, 2): {NARROW: 2, "portable-16x128": 1},
            Bucket(True, 16, 2): {NARROW: 1.02, PAIR: 1},
            Bucket(True, 32, 2): {NARROW: 1.1, PAIR: 1},
        }
        monkeypatch.setattr(autotune, "measure", lambda *_: times)
        selector.tune(weights := prepare(self.w, CPU))
        assert kernel_for(weights, self.w, [1, 1]) == "portable-16x64"
        assert kernel_for(weights, self.w, [0, 7]) == SQUARE
        assert kernel_for(weights, self.w, [3, 9]) == "portable-16x128"
        assert kernel_for(weights, self.w, [15, 15]) == NARROW  # The heuristic breaks a tie.
        assert kernel_for(weights, self.w, [20, 48]) == PAIR
        assert kernel_for(weights, self.w, [50, 50]) == NARROW  # This bucket was not timed.

    def test_the_doctor_shows_the_selected_kernel_and_the_next_best(self, monkeypatch, capsys):
        times = {
            Bucket(True, 16, 2): {SQUARE: 3e-6, NARROW: 1.02e-6, PAIR: 1e-6},
            Bucket(True, 16, 1): {SQUARE: 1e-6},
            Bucket(False, 4, 1): {"portable-8x32": 5e-6},
        }
        monkeypatch.setattr(autotune, "measure", lambda *_: times)
        report._show_times(CPU, None, (2, 40, 64))
        rows = [line.replace("|", " ").split() for line in capsys.readouterr().out.splitlines()]
        assert [" ".join(row) for row in rows if row[:1] in (["FP4"], ["16-bit"])] == [
            "16-bit 1 x 4 portable-8x32 5.0",
            f"FP4 2 x 16 {NARROW} 1.0 {PAIR} 1.0",
        ]


@pytest.mark.slow
def test_cutlass_competes_only_for_calls_like_those_that_it_was_timed_on(b200, monkeypatch):
    b200.with_cutlass, w = True, random_nvfp4(1, 40, 64)
    times = {Bucket(True, 8, 1): {NARROW: 2, "cutlass-128x128": 1}}
    monkeypatch.setattr(autotune, "measure", lambda *_: times)
    selector.tune(weights := prepare(w, CPU))
    assert kernel_for(weights, w, [8]) == "cutlass-128x128"
    assert kernel_for(prepare(w, CPU, bias=torch.zeros(1, 40)), w, [8]) == NARROW


def test_times_count_only_once_they_repeat():
    assert autotune.stable_times(iter([[9, 2], [1, 2.01], [5, 7], [1.02, 3]]).__next__) == [1, 2]
    with pytest.raises(autotune.GpuBusyError):
        autotune.stable_times(([1, 0.9 * 2**i] for i in range(100)).__next__)
    with pytest.raises(autotune.GpuBusyError):
        autotune.stable_times(([2**i, 3 * 2**i] for i in range(100)).__next__)


def test_a_kernel_far_behind_gets_time_to_catch_up_but_need_not_repeat_itself():
    assert autotune.stable_times(([1, 2 * 2**i] for i in range(100)).__next__) == [1, 2]
    assert autotune.stable_times(iter([[2, 9], [2, 5], [2, 1], [2, 1]]).__next__) == [2, 1]


def test_the_launch_delay_grows_until_the_host_keeps_ahead_and_then_decays():
    delay = autotune.LaunchDelay()

    def tries(host_cycles):
        given = []
        delay.run(lambda cycles: given.append(cycles) or cycles >= host_cycles)
        return given

    (least,) = tries(0)
    assert tries(5 * least) == [least, 2 * least, 4 * least, 8 * least]
    assert len(tries(5 * least)) == 1
    assert len(tries(math.inf)) < 5  # This happens with CUDA_LAUNCH_BLOCKING=1.
    assert len(tries(math.inf)) == 1
    assert [tries(0) for _ in range(50)][-1] == [least]


def test_a_few_unstable_buckets_cost_only_themselves(monkeypatch):
    def timed_rows(unstable_rows):
        def run(bucket, kernels):
            if bucket.rows in unstable_rows:
                raise autotune.GpuBusyError
            return {"cpu": 1.0}

        monkeypatch.setattr(autotune, "_BenchInputs", lambda *_: types.SimpleNamespace(run=run))
        return {each.rows for each, _ in autotune._benchmark(prepare(random_nvfp4(8, 16), CPU), [])}

    assert timed_rows([]) - timed_rows([8, 64, 96]) == {8, 64, 96}
    with pytest.raises(autotune.GpuBusyError):
        timed_rows(range(8, 100))


@pytest.mark.parametrize(
    ("shapes", "tile"),
    [
        ("G1 D32 qwen3-up-1024", (144, 256)),
        ("D1 D16 D128x4 V2 V3 gpt-oss-up-1", (32, 256)),
        ("G2", (176, 256)),
        ("G3 G4 qwen3-up-1 nemotron-up-1", (128, 128)),
    ],
)
def test_hopper_s_heuristic_agrees_with_measured_times(shapes, tile):
    """The heuristic breaks ties, and most short launches tie."""
    backend = Sm90()
    variants = [
        KernelConfig(backend, "", Layout.FRAGMENTS, torch.bfloat16, *each, multiprocessors=132)
        for each in [(144, 256), (176, 256), (128, 128), (32, 256)]
    ]
    for shape in shapes.split():
        sizes, n, _ = gemm_shape(shape)
        work = GemmWorkload(sum(sizes), min(len(sizes), sum(sizes)), n)
        best = min(variants, key=lambda variant: backend.heuristic_cost(variant, work))
        assert (best.tile_rows, best.tile_columns) == tile, shape


def test_short_groups_get_the_shortest_tile_if_hopper_s_first_choice_is_ruled_out():
    backend, work = Sm90(), GemmWorkload(rows=8, groups=8, n=2048)
    variants = [
        KernelConfig(backend, "", Layout.FRAGMENTS, torch.bfloat16, rows, multiprocessors=132)
        for rows in (144, 176, 128, 32)
    ]
    variants.sort(key=lambda variant: backend.heuristic_cost(variant, work))
    assert [variant.tile_rows for variant in variants] == [128, 32, 144, 176]


@pytest.mark.nvcc
def test_the_pdl_allowance_lets_sm90_win_a_short_launch(monkeypatch, no_selftest):
    """These are an H100's times on Nemotron-3-Nano. Under PDL they become 10.9 and 13.2 µs."""
    H100(multiprocessors=132).install(monkeypatch.setattr)
    times = {"sm90-128x128": 20.5e-6, "portable-hopper-16x64": 16.9e-6}
    shape, kind = (128, 1856, 2688), selector.LaunchKey(CPU, None, torch.bfloat16)
    monkeypatch.setitem(selector._times, (CPU, None, shape), {Bucket(False, 1, 8): times})
    assert selector.choose(kind, GemmWorkload(6, 6, 1856), False, shape).name == "sm90-128x128"


@pytest.mark.nvcc
def test_a_kernel_that_fuses_the_activation_is_credited_with_the_launch_it_saves(
    monkeypatch, no_selftest
):
    """These are an H200's times on one token of Qwen3-30B, whose layer is 5% faster that way."""
    H100(multiprocessors=132).install(monkeypatch.setattr)
    times = {"sm90-128x128": 18e-6, "sm90-32x256": 19.2e-6, "portable-hopper-8x32": 14.1e-6}
    shape, kind = (128, 1536, 2048), selector.LaunchKey(CPU, None, torch.bfloat16)
    monkeypatch.setitem(selector._times, (CPU, None, shape), {Bucket(False, 1, 8): times})
    chosen = [
        selector.choose(kind, GemmWorkload(8, 8, 1536), False, shape, it) for it in (False, True)
    ]
    assert [each.name for each in chosen] == ["sm90-128x128", "sm90-32x256"]


def test_a_kernel_s_name_must_be_text():
    with pytest.raises(TypeError, match="kernel must be a name, not int"):
        prepare(random_nvfp4(8, 16), CPU, kernel=5)


@pytest.mark.gpu
def test_prepare_times_a_shape_once_and_leaves_no_trace(fresh_choices, monkeypatch, caplog):
    w = random_nvfp4(3, 1040, 512, device="cuda")
    random_state = torch.cuda.get_rng_state()
    times = selector.tune(weights := prepare(w))
    assert torch.equal(torch.cuda.get_rng_state(), random_state)

    if not times and "no time to spare" in caplog.text:
        pytest.skip("needs an idle GPU")
    assert {each.groups for each in times} == {1, 2, 3}
    for rows in (4, 256):
        measured = times[Bucket(True, rows, 3)]
        allowed = 1.03 * min(measured.values()) + Sm90.pdl_allowance_seconds
        assert 1e-6 < measured[kernel_for(weights, w, [rows] * 3)] <= allowed

    selector._times.clear()
    monkeypatch.setattr(
        autotune, "_benchmark", lambda *_: pytest.fail("the cached times were not used")
    )
    assert selector.tune(prepare(w)) == times


@pytest.mark.gpu
def test_without_memory_for_autotuning_the_heuristic_serves(fresh_choices, monkeypatch):
    monkeypatch.setattr(autotune, "_BenchInputs", lambda *_: torch.empty(1 << 50, device="cuda"))
    a, w = random_rows(9, 528, device="cuda"), random_nvfp4(1, 1000, 528, device="cuda")
    Product(a, w, [9]).check(grouped_gemm(a, weights := prepare(w), [9]))
    assert selector.tune(weights) == {}
