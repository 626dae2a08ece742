"""benchmarks/baselines.py, which runs `fp4serve bench` beside other libraries."""

import json
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from fp4serve_kernels.runtime import HOPPER
from fp4serve_server.cli.bench import cold_l2, suite
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, SHAPES, GemmShape, MoEShape
from fp4serve_server.cli.bench.timing import Measurement
from fp4serve_server.cli.startup import open_device
from tests.support.bench_steps import BENCHMARKS


@pytest.fixture
def baselines(module):
    return module("baselines")


@pytest.fixture
def humming(module):
    return module("humming_baseline")


def test_it_takes_the_flags_of_bench(device):
    flags = ["--device", device, "--shapes", "G4", "--only", "kernels", "--dtype", "float16"]
    command = [sys.executable, BENCHMARKS / "baselines.py", *flags, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)["kernels"]["G4"]
    assert min(kernels["ours"], kernels["ours_fp4"]) > 0
    assert ("cublas" in kernels) == (device == "cuda")


def test_a_layer_is_timed_beside_the_baselines(baselines, humming, device, monkeypatch):
    monkeypatch.setitem(LAYER_SHAPES, "tiny", MoEShape(9, 8, 2, 256, 256))
    monkeypatch.setitem(cold_l2._COLD_BYTES, device, 1 << 20)
    monkeypatch.setattr(humming, "runs_on", lambda _: False)  # It takes long to compile.
    opened, runner = open_device(device, None), baselines.BaselineRunner
    results = suite.run_local(["tiny"], ["layers"], opened, "bfloat16", None, runner)
    times = results["layers"]["tiny"]
    assert not results["failures"]
    assert list(times)[:2] == ["ours", "ours_gemms"]
    assert min(times.values()) > 0


class DenseHumming:
    """Stands in for Humming's layer, on a CPU."""

    humming_config = None

    def __init__(self, w, dtype, padding):
        self.dense = w.dequantize()

    def __call__(self, a, *, expert_layout, compute_config, tuning_config, outputs=None):
        groups = a.float().split(expert_layout.diff().tolist())
        out = torch.cat([rows @ w.T for rows, w in zip(groups, self.dense, strict=True)])
        return out.to(a.dtype) if outputs is None else outputs.copy_(out)


def test_hoppers_baselines_get_the_right_inputs(baselines, humming, module, monkeypatch):
    monkeypatch.setitem(SHAPES, "G4", GemmShape([3, 0, 5, 0], 256, 128))
    monkeypatch.setitem(LAYER_SHAPES, "tiny", MoEShape(1, 8, 2, 256, 256))
    monkeypatch.setitem(cold_l2._COLD_BYTES, "cpu", 1 << 19)
    monkeypatch.setattr(baselines, "capability", lambda _: HOPPER)
    monkeypatch.setattr(baselines, "_can_compile", lambda _: True)
    monkeypatch.setattr(module("compiled_moe"), "_compiled", lambda stage: stage)
    monkeypatch.setattr(humming, "runs_on", lambda _: True)
    monkeypatch.setattr(humming, "_prepare", DenseHumming)
    monkeypatch.setattr(humming, "_tuning", lambda *_: "{}")
    monkeypatch.setattr(humming, "precompile", lambda *_: None)
    parts, cpu = ["kernels", "host", "layers"], torch.device("cpu")
    results = suite.run_local(
        ["G4", "tiny"], parts, cpu, "bfloat16", None, baselines.BaselineRunner
    )
    assert not results["failures"]
    assert "humming" in results["kernels"]["G4"]
    assert results["host"]["G4"].keys() >= {"humming", "humming_out"}
    assert results["layers"]["tiny"].keys() >= {"humming", "humming_gemms", "torch", "torch_gemms"}


@pytest.mark.slow
def test_a_b200_shows_cutlass_and_the_records(baselines, b200, monkeypatch, capsys):
    b200.with_cutlass = True
    monkeypatch.setenv("COLUMNS", "120")
    for name in ("G4", "D4"):
        monkeypatch.setitem(SHAPES, name, GemmShape([3, 5], 32, 64))
    cpu, runner = torch.device("cpu"), baselines.BaselineRunner
    results = suite.run_local(["D4", "G4"], ["kernels"], cpu, "float16", None, runner)
    assert list(results["kernels"]["D4"]) == ["ours", "ours_fp4", "cutlass"]
    runner.show(results)
    shown = capsys.readouterr().out
    assert re.search(r"CUTLASS, FP4 in . Published record", shown)
    assert re.search(r"G4 .* 6\.6 .\n", shown)
    assert "not measured here" in shown


def test_a_baseline_gets_its_fastest_configuration(baselines):
    measurement = Measurement({"plain": 3, "pdl": 2, "ours": 1})
    assert baselines.keep_fastest(measurement, "baseline", ["plain", "pdl", "failed"]) == "pdl"
    assert baselines.keep_fastest(measurement, "absent", ["failed"]) is None
    assert measurement.times == {"plain": 3, "pdl": 2, "ours": 1, "baseline": 2}


def test_humming_is_padded_further_only_where_that_changes_the_shape(humming):
    usual = ["humming_plain", "humming_pdl"]
    assert [config.name for config in humming.configs_for((8, 4096, 7168))] == usual
    for weights in ((8, 1856, 2688), (8, 512, 2880)):
        names = [config.name for config in humming.configs_for(weights)]
        assert names == [*usual, "humming_padded_plain", "humming_padded_pdl"]


@pytest.mark.parametrize("index", [0, 1])
def test_hummings_gemm_is_told_whether_to_use_pdl(humming, index):
    layer = Mock()
    config = humming.CONFIGS[index]
    humming.gemm(layer, "G2", 1024, config)()
    tuning = json.loads(layer.call_args.kwargs["tuning_config"])
    assert (tuning["block_shape"], tuning["use_pdl"]) == ([168, 256, 64], config.use_pdl)
