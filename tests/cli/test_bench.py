"""The method of `fp4serve bench`: its shapes, cold weights, checks and failures."""

import json
import weakref
import zlib

import pytest
import torch
from typer.testing import CliRunner

import fp4serve_kernels as kernels
from fp4serve_kernels._operands.sample import check_roughly
from fp4serve_kernels._utils.devices import resolve_device
from fp4serve_kernels.runtime import HOPPER
from fp4serve_server import cli
from fp4serve_server.cli.bench import cold_l2, comparisons, config, suite
from fp4serve_server.cli.bench.roofline import nvfp4_bytes, roofline_microseconds
from fp4serve_server.cli.bench.shapes import (
    MODEL_SHAPES,
    SHAPES,
    GemmShape,
    ModelShape,
    gemm_shape,
    zipf_sizes,
)
from fp4serve_server.cli.bench.timing import Candidate, time_on_device, time_on_host

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setitem(SHAPES, "G4", GemmShape([3, 5], 32, 64))
    monkeypatch.setitem(MODEL_SHAPES, "glm-up-1", ModelShape(1, 8, 2, 32, 64))
    monkeypatch.setitem(MODEL_SHAPES, "glm-up-64", ModelShape(9, 8, 2, 32, 64))
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(cold_l2._COLD_BYTES, device, 12 * nvfp4_bytes(32, 64))


def test_a_token_goes_to_distinct_experts():
    assert sorted(zipf_sizes(1, 128, 8)) == [0] * 120 + [1] * 8
    assert zipf_sizes(5, 8, 8) == (5,) * 8


def test_popularity_falls_as_one_over_rank_and_ignores_the_id():
    sizes = zipf_sizes(40_000, 16, 1)
    ranked = sorted(sizes, reverse=True)
    assert [ranked[0] / ranked[rank - 1] for rank in (2, 4, 8)] == pytest.approx([2, 4, 8], rel=0.1)
    assert list(sizes) != ranked


def test_the_routing_behind_published_figures_stays_the_same():
    assert (
        zlib.crc32(repr([gemm_shape(name).group_sizes for name in MODEL_SHAPES]).encode())
        == 1403169503
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [("G1", 75.9), ("D1", 165.6), ("D32", 172.6), ("P", 606.9), ("deepseek-up-1", 41.4)],
)
def test_the_roofline(name, expected):
    assert roofline_microseconds(gemm_shape(name), H100) == pytest.approx(expected, rel=0.003)
    assert roofline_microseconds(gemm_shape(name), "NVIDIA H100 PCIe") is None


def test_an_h200_s_roofline_is_lower_only_where_memory_sets_it():
    decode, prefill = (
        roofline_microseconds(gemm_shape(name), "NVIDIA H200") for name in ("D1", "P")
    )
    assert (decode, prefill) == pytest.approx((123.1, 610.5), rel=0.003)


@pytest.mark.parametrize("name", [*SHAPES, *MODEL_SHAPES])
def test_a_rotation_reads_enough_and_nothing_twice(name):
    sizes, n, k = gemm_shape(name)
    slots = cold_l2.rotation(sizes, nvfp4_bytes(n, k), torch.device("cuda"))
    read = [(p.copy, expert) for p in slots for expert, size in enumerate(p.sizes) if size]
    assert len(set(read)) == len(read) >= (256 << 20) / nvfp4_bytes(n, k)
    assert all([*filter(None, p.sizes)] == [*filter(None, sizes)] for p in slots)
    assert (slots[-1].copy, slots[-1].sizes) == (0, sizes)
    assert name in SHAPES or max(slot.copy for slot in slots) <= 1


def test_candidates_take_turns():
    calls = []

    def candidate(name):
        return Candidate(lambda: [lambda: calls.append(name) or torch.zeros(1)], None)

    time_on_device({name: candidate(name) for name in "ab"}, torch.device("cpu"))
    assert "".join(calls) == "ab" * 4


def test_host_timing_frees_each_result_before_the_next_call():
    """A result that is kept would make the allocator alternate between two blocks."""
    live, counts = weakref.WeakSet(), []

    def launch():
        counts.append(len(live))
        result = torch.zeros(1)
        live.add(result)
        return result

    assert time_on_host({"it": lambda: launch}, torch.device("cpu")).times["it"] > 0
    assert counts[:3] == [0, 0, 0]


def test_a_candidate_that_fails_loses_only_its_own_time(device):
    ones = torch.ones(4, device=device)
    out = ones.clone()

    def check(result, name):
        check_roughly(result, ones.double(), name)

    def unsupported():
        raise ValueError("N is too odd")

    launches = {
        "refuses": unsupported,
        "right": lambda: out.copy_(ones),
        "keeps the last result": lambda: out.mul_(1),
        "wrong": lambda: ones * 2,
    }
    candidates = {name: Candidate(lambda it=it: [it], check) for name, it in launches.items()}
    measurement = time_on_device(candidates, resolve_device(device))
    assert list(measurement.times) == ["right"]
    assert list(measurement.failures) == ["refuses", "keeps the last result", "wrong"]
    assert measurement.failures["refuses"].startswith("ValueError: N is too odd")


def test_shapes_that_share_weights_follow_each_other():
    planned = config.plan(["kernels", "layers"], ["float16"], ["G1", "G2", "P", "glm-up-1"])
    assert [step.shape for step in planned] == ["G1", "P", "G2"]


@pytest.mark.usefixtures("small")
def test_a_models_weights_are_prepared_once_for_its_shapes(device, monkeypatch):
    prepared, prepare = [], kernels.prepare
    monkeypatch.setattr(kernels, "prepare", lambda *a, **k: prepared.append(k) or prepare(*a, **k))
    names = ["glm-up-1", "glm-up-64"]
    results = suite.run_local(names, ["models"], resolve_device(device), "float16", None)
    assert not results["failures"]
    assert all(results["models"][name]["ours"] > 0 for name in names)
    assert prepared.count(prepared[0]) == 2  # Two copies hold 12 experts' bytes.


@pytest.mark.usefixtures("small")
def test_hopper_is_timed_with_and_without_batch_invariance(monkeypatch):
    asked, prepare = [], kernels.prepare

    def noting(w, device, *, kernel, batch_invariant):
        asked.append(batch_invariant)
        return prepare(w, device)

    monkeypatch.setattr(kernels, "prepare", noting)
    monkeypatch.setattr(comparisons, "capability", lambda _: HOPPER)
    results = suite.run_local(["glm-up-1"], ["models"], torch.device("cpu"), "float16", None)
    timed = zip(results["models"]["glm-up-1"], dict.fromkeys(asked), strict=True)
    assert dict(timed) == {"ours": False, "ours_invariant": True}


@pytest.mark.usefixtures("small")
def test_host_time(device):
    results = suite.run_local(["G4", "G1"], ["host"], resolve_device(device), "bfloat16", None)
    assert {shape: list(times) for shape, times in results["host"].items()} == {
        "G4": ["ours", "ours_out", "ours_list", "ours_fp4"]
    }


@pytest.mark.usefixtures("small")
def test_a_wrong_result_fails_the_command_and_spares_the_rest(monkeypatch):
    right = kernels.grouped_gemm

    def wrong_if_packed(a, *arguments, out):
        return right(a, *arguments, out=out).mul_(1 if isinstance(a, torch.Tensor) else 2)

    monkeypatch.setattr(kernels, "grouped_gemm", wrong_if_packed)
    asked = "bench --device cpu --only kernels --shapes G4 --json"
    done = CliRunner().invoke(cli.app, asked.split())
    results, _ = json.JSONDecoder().raw_decode(done.stdout)
    assert done.exit_code == 1
    assert "ours" in results["kernels"]["G4"]
    assert "ours_fp4" not in results["kernels"]["G4"]
    (failure,) = results["failures"]
    assert failure.startswith("kernels, bfloat16, G4: ours_fp4 failed: WrongResultError")
