"""The self-test runs in real child processes, on copies of the CPU kernel with injected faults."""

import json
import time

import pytest
import torch

from fp4serve_kernels import DeviceError
from fp4serve_kernels._backends import BACKENDS
from fp4serve_kernels._backends.base import KernelConfig
from fp4serve_kernels._backends.cpu import Cpu
from fp4serve_kernels._dispatch.available import select
from fp4serve_kernels._dispatch.cache import DiskCache
from fp4serve_kernels._dispatch.selftest import child, supervisor
from fp4serve_kernels._dispatch.selftest.supervisor import Outcome, SelfTestResult
from fp4serve_kernels._moe.selftest.gate_up import kernel_cases
from fp4serve_kernels._native import build
from fp4serve_kernels._operands.problem import FP4
from fp4serve_kernels._operands.weights import Layout
from fp4serve_kernels._utils import devices
from tests.support.injection import run_in_children, sm100_with, sources_with
from tests.support.kernels import Kernel

CPU = torch.device("cpu")
PASSED, WRONG, UNTESTED = map(SelfTestResult, (Outcome.PASSED, Outcome.WRONG, Outcome.UNTESTED))


@pytest.fixture
def faulty(monkeypatch, tmp_path):
    run_in_children(monkeypatch, tmp_path, "import tests.support.faulty_backends")


def selftests_of(names):
    """Only the children know these kernels."""
    variants = [KernelConfig(Cpu(), name, Layout.BLOCKED, torch.bfloat16) for name in names]
    return supervisor.run_selftests(CPU, variants, {})


def test_each_faulty_kernel_gets_its_result_and_the_next_is_still_tried(faulty):
    expected = {
        "cpu": "passed",
        "loses_a_product": r"wrong (ragged groups: ",
        "flushes_subnormals": "wrong (every scale: ",
        "overruns": "wrong (ragged groups: it wrote beyond the output)",
        "raises": "crashed (ragged groups: CUDA error: an illegal memory access)",
        "segfaults": "crashed (the child was killed: Segmentation fault",
        "prints": "passed",
        "underflows_on_the_way": "wrong (extreme global scales: ",
        "mistakes_up_s_scale": "wrong (gate and up: ",
    }
    found = selftests_of(list(expected))
    assert {name: str(found[name])[: len(said)] for name, said in expected.items()} == expected


@pytest.mark.parametrize("name", ["sleeps", "sleeps_through_the_alarm"])
def test_a_kernel_that_never_returns_is_stopped(name, faulty, monkeypatch):
    monkeypatch.setattr(supervisor, "KERNEL_SECONDS", 3)
    monkeypatch.setattr(supervisor, "START_SECONDS", 600 if name == "sleeps" else 15)
    began = time.monotonic()
    assert selftests_of([name]) == {name: ("hung", "no result within 3 s")}
    assert time.monotonic() - began < 300  # It sleeps for an hour.


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("runs_out_of_memory", "out of memory"),
        ("meets_bad_memory", "ECC"),
        ("does_not_load", "no room"),
        ("is_killed", "Killed"),
    ],
)
def test_what_is_the_machine_s_fault_is_not_the_kernel_s(name, said, faulty):
    found = selftests_of(["cpu", name, "prints"])
    assert [result.outcome for result in found.values()] == ["passed", "untested", "untested"]
    assert said in found[name].detail


@pytest.mark.parametrize(
    ("command", "said"),
    [(("/no/python",), "no child process could start"), (("sh", "-c", "echo no >&2"), "0. no")],
)
def test_a_child_that_cannot_start_leaves_kernels_untested(command, said, monkeypatch):
    monkeypatch.setattr(supervisor, "CHILD", command)
    ((outcome, detail),) = set(selftests_of(["a", "b"]).values())
    assert outcome == "untested"
    assert said in detail


def test_sound_kernels_pass(native_kernel):
    cases = kernel_cases(native_kernel.device, [native_kernel.layout])
    assert child.check_kernel(native_kernel.variants, cases) == PASSED


@pytest.mark.nvcc
@pytest.mark.parametrize(
    "when", ["C::mma_n(tile) == 112", "launch.spilled_table", "problem.a_scales_blocked"]
)
def test_the_self_test_finds_a_fault_that_few_calls_meet(when, monkeypatch, tmp_path):
    source = sm100_with(tmp_path, {"{byte, row, 0}": f"{{byte, row + bool({when}), 0}}"}, ["Pair"])
    kernel = Kernel("sm100", interpreted=True).require(monkeypatch, sm100_source=source)
    assert (
        child.check_kernel(kernel.variants, kernel_cases(CPU, [Layout.BLOCKED])).outcome == "wrong"
    )


def variant(name, layout=Layout.BLOCKED, **fields):
    (backend,) = (each for each in BACKENDS if each.name == name.rpartition("-")[0])
    return KernelConfig(backend, name, layout, FP4 if "sm100" in name else torch.bfloat16, **fields)


B200 = [variant("sm100-a"), variant("sm100-b"), variant("portable-c")]
HOPPER = [variant(name, Layout.FRAGMENTS) for name in ("sm90-a", "portable-hopper-b")] + B200[2:]


def serving(offered, results, kernel=None):
    return select(offered, dict(zip([v.name for v in offered], results, strict=True)), kernel).names


def test_the_next_kernel_serves_even_if_it_needs_another_layout(caplog):
    assert serving(B200, [WRONG, PASSED, PASSED]) == ["sm100-b", "portable-c"]
    assert "kernel sm100-a is excluded: wrong" in caplog.text
    assert serving(HOPPER, [WRONG, PASSED, PASSED]) == ["portable-hopper-b"]
    assert serving(HOPPER, [WRONG, WRONG, PASSED]) == ["portable-c"]


def test_untested_only_kernels_validated_on_hardware_serve():
    assert serving(B200, [UNTESTED] * 3) == ["portable-c"]
    assert serving(HOPPER, [UNTESTED] * 3) == ["sm90-a", "portable-hopper-b"]


def test_with_no_kernel_left_for_some_input_or_a_forced_one_excluded_nothing_serves():
    with pytest.raises(DeviceError, match=r"(?s)no kernel can serve.*portable-c: wrong"):
        serving(B200, [PASSED, PASSED, WRONG])
    with pytest.raises(DeviceError, match=r"(?s)kernel 'sm100' cannot serve.*sm100-b: wrong"):
        serving(B200, [WRONG, WRONG, PASSED], "sm100")


def test_layers_are_refused_only_for_a_test_of_the_kernels_that_serve():
    def check_layers(offered, **layers):
        results = {v.name: PASSED for v in offered}
        results |= {f"moe-{backend}": result for backend, result in layers.items()}
        available = select(offered, results, None)
        assert available.names[0] == offered[0].name
        available.check_layers()

    check_layers(HOPPER, sm90=PASSED, portable=WRONG)
    check_layers(HOPPER, sm90=UNTESTED)
    for offered, layers in [
        (HOPPER, {"sm90": WRONG}),
        (B200, {"sm100": PASSED, "portable": WRONG}),
        (B200, {"portable": PASSED, "sm100": UNTESTED}),
    ]:
        backend, result = list(layers.items())[-1]
        with pytest.raises(DeviceError, match=rf"(?s)only GEMMs.*moe-{backend}: {result}"):
            check_layers(offered, **layers)


class TestTheCache:
    @pytest.fixture(autouse=True)
    def _pretend(self, monkeypatch, tmp_path, fresh_choices):
        self.gpu, self.result = devices.GpuInfo("B200", (10, 0), 148, "580.1"), WRONG
        self.layer_result, self.tried = PASSED, []

        def run_child(device, tests):
            self.tried.append(tests[0])
            if tests[0].startswith(supervisor.LAYER_ON):
                return [self.layer_result]
            return [self.result]

        monkeypatch.setenv("FP4SERVE_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setattr(devices, "gpu_of", lambda device: self.gpu)
        monkeypatch.setattr(supervisor, "_run_child", run_child)

    def start(self, variants=B200, **options):
        """Return how many tests a new process runs."""
        supervisor._in_this_process.clear()
        self.tried.clear()
        self.found = supervisor.results(CPU, variants, **options)
        return len(self.tried)

    def test_only_kernels_without_a_result_are_tried(self):
        assert [self.start(B200[:1]), self.start(), self.start()] == [1, 2, 0]
        assert self.found == {"sm100-a": WRONG, "sm100-b": WRONG, "portable-c": WRONG}

    def test_the_doctor_s_results_replace_the_old_ones(self):
        self.start()
        self.result = PASSED
        assert [self.start(rerun=True), self.start()] == [5, 0]
        assert set(self.found.values()) == {PASSED}

    def test_layers_are_tested_once_for_each_backend_on_a_kernel_that_passed(self):
        self.start(B200[:1])
        self.result, self.layer_result = PASSED, WRONG
        self.start()
        assert self.tried == ["sm100-b", "portable-c", "layer-on:sm100-b", "layer-on:portable-c"]
        assert [self.start(), self.start(B200[2:])] == [0, 0]
        assert self.found == {"portable-c": PASSED, "moe-portable": WRONG}

    def test_layers_that_could_not_be_tested_are_tried_at_the_next_start(self):
        self.result, self.layer_result = PASSED, UNTESTED
        assert [self.start(), self.start()] == [4, 1]
        assert self.found["moe-sm100"] == self.found["moe-portable"] == UNTESTED

    def test_another_model_driver_or_library_is_tried_anew(self, monkeypatch, tmp_path):
        self.start()
        for change in ({"name": "GB200"}, {"driver": "580.2"}, {"multiprocessors": 18}):
            self.gpu = self.gpu._replace(**change)
            assert self.start() == 3
        changed = sources_with(tmp_path, "common/pipeline.cuh", {"#pragma once": "#pragma once\n"})
        monkeypatch.setattr(build, "SOURCES", changed)
        assert self.start() == 3

    def test_self_tests_that_could_not_run_and_loads_that_failed_are_not_remembered(self):
        self.result = UNTESTED
        assert [self.start(), self.start()] == [1, 1]
        assert set(self.found.values()) == {UNTESTED}
        self.result = PASSED
        assert self.start([variant("sm100-a", failure="no room")]) == 0
        assert self.found == {"sm100-a": ("unloadable", "no room")}
        assert self.start() == 5

    def test_a_cache_that_cannot_be_written_is_no_error(self, tmp_path):
        (tmp_path / "cache").touch()
        assert [self.start(), self.start()] == [3, 3]
        assert supervisor.results(CPU, B200) == self.found
        assert len(self.tried) == 3

    @pytest.mark.parametrize("text", ["", "[]", "\xff", '{"sm100-a": 1}', '{"a": ["fine", ""]}'])
    def test_a_damaged_record_is_replaced(self, text):
        self.start()
        (record := DiskCache(self.gpu).folder / "verdicts.json").write_text(text, "latin-1")
        assert self.start() == 3
        assert len(json.loads(record.read_text())) == 3
