"""Each mutation of the Blackwell kernel is reported by the interpreter or gives a wrong result."""

from typing import NamedTuple

import pytest
import torch

from fp4serve_kernels import DeviceError
from tests.support.injection import sm100_with
from tests.support.inputs import random_nvfp4
from tests.support.kernels import Kernel
from tests.support.reference import WRONG

pytestmark = pytest.mark.nvcc


class Mutation(NamedTuple):
    config: str
    original: str
    mutated: str
    report: str


MUTATIONS = {
    "no swizzle in a matrix descriptor": Mutation(
        "Square", "kSwizzle128 = 2", "kSwizzle128 = 0", f"illegal descriptor|{WRONG}"
    ),
    "no version in a matrix descriptor": Mutation(
        "Narrow", "kVersion = 1", "kVersion = 0", "illegal descriptor"
    ),
    "another kind's code for e2m1": Mutation(
        "Pair",
        "n / 8 << 17 | kE2M1 << 10",
        "n / 8 << 17 | (n == 96 ? 5 : kE2M1) << 10",
        "illegal descriptor",
    ),
    "the scale column of the tile's other half": Mutation(
        "Narrow", "tokens.scales += skipped_scales", "tokens.scales += 2 - skipped_scales", WRONG
    ),
    "the peer's tokens from a fixed row": Mutation(
        "Pair", "C::rank() * C::mma_n(tile) / 2", "C::rank() * 64", WRONG
    ),
    "no wait for a full stage": Mutation(
        "Square", "shared.full[stage.index].wait(stage.phase);", "", "race"
    ),
    "no wait for an empty stage": Mutation(
        "Pair", "shared.empty[stage.index].wait(stage.phase ^ 1);", "", "race|illegal instruction"
    ),
    "too many bytes expected": Mutation(
        "Narrow", "expect_tx(C::kStageBytes)", "expect_tx(C::kStageBytes + 16)", "deadlock"
    ),
    "too few bytes expected": Mutation(
        "Pair", "expect_tx(C::kStageBytes)", "expect_tx(C::kStageBytes - 2048)", "race|deadlock"
    ),
    "the accumulator released after its first slice": Mutation(
        "Square", "if (column + kSlice >= columns)", "if (column == 0)", "race"
    ),
    "the accumulator released without the peer": Mutation(
        "Pair",
        "tmem_empty.arrive();",
        "if (C::rank() == 0) tmem_empty.arrive(), tmem_empty.arrive();",
        "race|deadlock",
    ),
    "TMEM assumed to start at 0": Mutation(
        "Narrow", "tmem = shared.tmem;", "tmem = 0;", "out of bounds"
    ),
    "the rank added to the TMEM lane": Mutation(
        "Pair",
        "tmem + warp * kWarpSize *",
        "tmem + (4 * C::rank() + warp) * kWarpSize *",
        "out of bounds",
    ),
    "no fence on a tensor map": Mutation(
        "Square", "ptx::fence_tensormap_acquire(weights.scales_map);", "", "missing fence"
    ),
    "no wait for the swizzled scales": Mutation(
        "Narrow", "ptx::griddepcontrol_wait();", "", "race"
    ),
    "TMEM never freed": Mutation(
        "Pair", "ptx::tcgen05_dealloc<C::kCtas>(tmem, C::kTmemColumns)", "", "unfinished work"
    ),
    "no fence before releasing the accumulator": Mutation(
        "Square",
        "ptx::tcgen05_fence_before_sync();\n        tmem_empty",
        "tmem_empty",
        "missing fence",
    ),
}


def multiply(monkeypatch, source):
    kernel = Kernel("sm100", interpreted=True)
    kernel.require(monkeypatch, multiprocessors=2, sm100_source=source)
    sizes = [96, 0, 130]
    kernel.check(random_nvfp4(226, 1024), random_nvfp4(3, 512, 1024), sizes, torch.bfloat16)


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_is_caught(name, monkeypatch, tmp_path):
    config, original, mutated, report = MUTATIONS[name]
    source = sm100_with(tmp_path, {original: mutated}, configs=[config])
    with pytest.raises((DeviceError, AssertionError), match=report):
        multiply(monkeypatch, source)


def test_with_no_mutation_the_same_call_passes(monkeypatch, tmp_path):
    multiply(monkeypatch, sm100_with(tmp_path, {}))
