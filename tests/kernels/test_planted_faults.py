"""Faults planted in the Blackwell kernel's source. The interpreter, or the product, shows each."""

from typing import NamedTuple

import pytest
import torch

from fp4serve_kernels import DeviceError
from tests.support.inputs import random_nvfp4
from tests.support.kernels import Kernel
from tests.support.planting import sm100_with
from tests.support.reference import WRONG

pytestmark = pytest.mark.nvcc


class Fault(NamedTuple):
    config: str
    right: str
    wrong: str
    report: str


FAULTS = {
    "no swizzle in a matrix descriptor": Fault(
        "Square", "kSwizzle128 = 2", "kSwizzle128 = 0", f"illegal descriptor|{WRONG}"
    ),
    "no version in a matrix descriptor": Fault(
        "Narrow", "kVersion = 1", "kVersion = 0", "illegal descriptor"
    ),
    "another kind's code for e2m1": Fault(
        "Pair",
        "n / 8 << 17 | kE2M1 << 10",
        "n / 8 << 17 | (n == 96 ? 5 : kE2M1) << 10",
        "illegal descriptor",
    ),
    "the scale column of the tile's other half": Fault(
        "Narrow", "tokens.scales += skipped_scales", "tokens.scales += 2 - skipped_scales", WRONG
    ),
    "the peer's tokens from a fixed row": Fault(
        "Pair", "C::rank() * C::mma_n(tile) / 2", "C::rank() * 64", WRONG
    ),
    "no wait for a full stage": Fault(
        "Square", "shared.full[stage.slot].wait(stage.parity);", "", "race"
    ),
    "no wait for an empty stage": Fault(
        "Pair", "shared.empty[stage.slot].wait(stage.parity ^ 1);", "", "race|illegal instruction"
    ),
    "too many bytes expected": Fault(
        "Narrow", "expect_tx(C::kStageBytes)", "expect_tx(C::kStageBytes + 16)", "deadlock"
    ),
    "too few bytes expected": Fault(
        "Pair", "expect_tx(C::kStageBytes)", "expect_tx(C::kStageBytes - 2048)", "race|deadlock"
    ),
    "the accumulator released after its first slice": Fault(
        "Square", "if (column + kSlice >= columns)", "if (column == 0)", "race"
    ),
    "the accumulator released without the peer": Fault(
        "Pair",
        "free.arrive();",
        "if (C::rank() == 0) free.arrive(), free.arrive();",
        "race|deadlock",
    ),
    "TMEM assumed to start at 0": Fault(
        "Narrow", "tmem = shared.tmem;", "tmem = 0;", "out of bounds"
    ),
    "the rank added to the TMEM lane": Fault(
        "Pair",
        "tmem + warp * kWarpSize *",
        "tmem + (4 * C::rank() + warp) * kWarpSize *",
        "out of bounds",
    ),
    "no fence on a tensor map": Fault(
        "Square", "ptx::fence_tensormap_acquire(weights.scales_map);", "", "missing fence"
    ),
    "no wait for the arranged scales": Fault("Narrow", "ptx::griddepcontrol_wait();", "", "race"),
    "TMEM never freed": Fault(
        "Pair", "ptx::tcgen05_dealloc<C::kCtas>(tmem, C::kTmemColumns)", "", "unfinished work"
    ),
    "no fence before releasing the accumulator": Fault(
        "Square", "ptx::tcgen05_fence_before_sync();\n        free", "free", "missing fence"
    ),
}


def multiply(monkeypatch, source):
    kernel = Kernel("sm100", interpreted=True)
    kernel.require(monkeypatch, multiprocessors=2, sm100_source=source)
    sizes = [96, 0, 130]
    kernel.check(random_nvfp4(226, 1024), random_nvfp4(3, 512, 1024), sizes, torch.bfloat16)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch, tmp_path):
    config, right, wrong, report = FAULTS[name]
    source = sm100_with(tmp_path, {right: wrong}, configs=[config])
    with pytest.raises((DeviceError, AssertionError), match=report):
        multiply(monkeypatch, source)


def test_with_nothing_planted_the_same_call_passes(monkeypatch, tmp_path):
    multiply(monkeypatch, sm100_with(tmp_path, {}))
