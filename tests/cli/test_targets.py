"""Judging the speed targets from saved results, as `make bench` does."""

import json
import math
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from fp4serve_kernels._utils.devices import resolve_device
from fp4serve_server.cli.bench.config import PARTS, plan
from fp4serve_server.cli.bench.shapes import MODEL_SHAPES, SHAPES
from tests.support import bench_steps
from tests.support.bench_steps import BENCHMARKS
from tests.support.manual import Terminal, example

PASSING = {
    "kernels": {"ours": 100.0, "ours_fp4": 110.0, "humming": 130.0, "cublas": 200.0, "floor": 70.0},
    "models": {"ours": 100.0, "humming": 115.0, "floor": 70.0},
    "layers": {"ours": 100.0, "ours_gemms": 90.0, "humming": 101.0},
    "host": {"ours": 15.0, "ours_fp4": 15.0, "ours_list": 15.0, "humming": 40.0},
}
G, D = ("G1", "G2", "G3", "G4"), ("D1", "D4", "D16", "D32", "D128x4")


def saved(path, part="", shapes=(), card="Some GPU", failures=None, **changes):
    """Save a run that meets every target, but change these float16 steps. None removes a time."""
    steps = []
    for step in plan(PARTS, ["bfloat16", "float16"]):
        is_changed = step[:2] == (part, "float16") and step.shape in shapes
        times = PASSING[step.part] | (changes if is_changed else {})
        times = {name: taken for name, taken in times.items() if taken is not None}
        steps.append(step._asdict() | {"times": times, "failures": (is_changed and failures) or {}})
    path.write_text(json.dumps({"device": card, "steps": steps}))
    return path


def missed(module, *paths):
    figures = module("goals").figures(module("results").SavedRun.load(paths))
    return [figure.name.removeprefix("float16: ") for figure in figures if figure.is_missed]


def targets(*arguments):
    command = [sys.executable, BENCHMARKS / "targets.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def over(*names):
    return [f"Humming / ours, {name}" for name in names]


@pytest.mark.parametrize(
    ("part", "shapes", "changes", "expected"),
    [
        ("kernels", G, {"humming": 125.1}, []),
        ("kernels", G, {"humming": 124}, over("geomean of G")),
        ("kernels", ["G3"], {"humming": 104}, over("G3", "geomean of G")),
        ("kernels", G, {"ours_fp4": 119}, ["Humming / ours with FP4 in, geomean of G"]),
        ("kernels", D, {"humming": 104}, over("geomean of D")),
        ("kernels", ["D128x4", "P", "V1"], {"humming": 100}, []),
        ("kernels", ["D128x4", "P", "V1"], {"humming": 99}, over("D128x4", "P")),
        ("kernels", ["V1", "V2", "V3"], {"humming": 111}, over("geomean of V")),
        ("kernels", ["G2", "G3", "P"], {"cublas": 100}, ["cuBLAS / ours, G2"]),
        ("models", ["glm-up-64"], {"humming": 94}, over("glm-up-64")),
        ("models", MODEL_SHAPES, {"humming": 109}, over("geomean of models")),
        ("models", ["glm-up-1"], {"humming": None}, over("glm-up-1", "geomean of models")),
        ("models", ["glm-up-1"], {"failures": {"humming_pdl": "no"}}, ["failures"]),
        ("layers", ["qwen3-16"], {"humming": 100}, over("qwen3-16")),
        ("layers", ["qwen3-1"], {"ours_gemms": 84}, ["qwen3-1 less its GEMMs, µs"]),
        ("host", ["V3", "qwen3-1"], {"ours": 15.1}, ["host time of grouped_gemm, V3, µs"]),
        ("host", ["G4"], {"ours_fp4": 16}, ["host time of grouped_gemm with FP4 in, G4, µs"]),
    ],
)
def test_each_target_is_judged(module, tmp_path, part, shapes, changes, expected):
    assert missed(module, saved(tmp_path / "run", part, shapes, **changes)) == expected


def test_the_cost_of_batch_invariance_is_reported_and_not_judged(module, tmp_path):
    path = saved(tmp_path / "run", "kernels", ["G1"], ours_invariant=110, ours=100)
    results = module("results").SavedRun.load([path])
    figures = {figure.name: figure for figure in module("goals").figures(results)}
    assert figures["float16: batch invariant / not, G1"].measured == pytest.approx(1.1)
    assert missed(module, path) == []


def test_no_figure_passes_for_not_being_a_number(module):
    assert module("goals").Figure("time", math.nan, 1).is_missed


def test_a_run_cut_short_fails_and_another_can_complete_it(module, tmp_path):
    short, whole = tmp_path / "short", saved(tmp_path / "whole")
    module("results").SavedRun.planned(plan(["kernels"], ["float16"], ["P"])).save(short)
    assert missed(module, short) == [*over("P"), "failures"]
    assert missed(module, short, whole) == missed(module, whole, short) == []


def test_a_fault_or_a_crash_costs_only_its_step(module):
    steps = ["a", "faults", "b", "crashes", "c"]
    taken = module("worker").run_steps(steps, bench_steps.open_card, bench_steps.run)
    cards, order, (a, faults, b, crashes, c) = zip(*taken, strict=True)
    assert (cards[0], list(order)) == ("card for 5 steps", steps)
    assert a == faults != b != c
    assert "crashed" in crashes.failures["every candidate"]


def test_the_tables_and_the_exit_status(tmp_path):
    assert targets("--saved", saved(tmp_path / "good")).returncode == 0
    failed = saved(tmp_path / "bad", "kernels", ["P"], humming=None, failures={"humming": "no"})
    done = targets("--saved", failed, "--markdown")
    assert done.returncode == 1
    for row in (
        "| P | 8 x 1,024 | 4096 | 7168 | 100.0 | 110.0 | 130.0 | 200.0 | 70.0 | 1.30 |  |",
        "| glm-up-1 | 8 in 8 of 128 | 2816 | 4096 | 100.0 |  | 115.0 |  | 70.0 | 1.15 | 1.15 |",
    ):
        assert row in done.stdout.splitlines()
    assert "| float16: Humming / ours, P | at least 1 | **not measured** |" in done.stdout
    assert "kernels, float16, P: humming failed: no" in done.stderr


def test_mistakes_are_explained(tmp_path):
    cards = [saved(tmp_path / card, card=card) for card in ("H100", "H200")]
    assert "another card" in targets("--saved", *cards).stderr
    assert "'kernel' is not one of" in targets("kernel").stderr
    assert "'G1' is not a shape of layers" in targets("layers", "--shapes", "G1").stderr


def test_the_chart_names_the_card_and_every_shape(tmp_path):
    pytest.importorskip("matplotlib")
    saved(tmp_path / "run.json")
    terminal, chart = Terminal(tmp_path, "cpu"), tmp_path / "chart.svg"
    terminal.swaps["benchmarks"] = BENCHMARKS
    assert "| G1 |" in terminal.run(example("benchmarks/README.md", "--saved"))
    texts = set(ElementTree.parse(chart).getroot().itertext())
    assert texts >= {"Grouped GEMM on Some GPU, bfloat16", "Roofline", *SHAPES, *MODEL_SHAPES}


@pytest.mark.gpu
def test_a_run_saves_its_times(module, tmp_path):
    if not module("humming_baseline").runs_on(resolve_device("cuda")):
        pytest.skip("needs a Hopper GPU and the bench extra")
    terminal = Terminal(tmp_path, "cuda")
    terminal.swaps["benchmarks"] = BENCHMARKS
    command = example("benchmarks/README.md", "--results").strip()
    terminal.run(f"{command} --shapes V3 || test $? = 1")  # It may miss the targets.
    (step,) = json.loads((tmp_path / "run.json").read_text())["steps"]
    assert (step["shape"], step["times"]["ours"] > 0) == ("V3", True)
