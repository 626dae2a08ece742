"""Runs the Hopper kernels' PTX in the interpreter, under schedules that provoke races.

`make test-slow` also gives them the tests of every kernel, under one schedule.
"""

from typing import NamedTuple

import pytest
import torch

from fp4serve_kernels import DeviceError
from fp4serve_kernels._gemm import gemm
from tests.support.injection import sources_with
from tests.support.inputs import FP4, random_nvfp4, random_rows
from tests.support.interpreted import H100
from tests.support.kernels import SM90, Kernel
from tests.support.reference import WRONG, Product

pytestmark = pytest.mark.nvcc

SQUARE, SPLIT = "sm90-128x128", "sm90-split-16x64"

SEEDS = (3, 4, 5)  # These run one, two and three CTAs at a time.

# The cases are sized for three CTAs.
CASES = {
    "one wave": ([0, 21, 0], 70, 144),
    "stream-K": ([60, 0, 9, 1, 7], 56, 2112),
    "whole tiles, then stream-K": ([1 + 7 * group % 70 for group in range(29)], 40, 80),
}
WORKSPACE_USED = {
    "one wave": [],
    "stream-K": ["partials"],
    "whole tiles, then stream-K": ["counter"],
}


class Rig:
    def __init__(self, monkeypatch, name, sizes, n, k, kind=torch.bfloat16, **options):
        self.gpu = H100(multiprocessors=3, **options).install(monkeypatch.setattr)
        self.kernel = Kernel(name.rpartition("-")[0], interpreted=True, only=name)
        a, w = random_rows(sum(sizes), k, kind), random_nvfp4(len(sizes), n, k)
        self.product = Product(a, w, sizes)
        self.problem = gemm.GemmCall(a, self.kernel.prepare(w), sizes, torch.float32).problem
        self.problem.group_sizes = torch.tensor(
            sizes, dtype=torch.int32
        )  # They count as on the device.

    def make_sizes_stale(self, old_sizes):
        self.gpu.make_stale(self.problem.group_sizes, torch.tensor(old_sizes, dtype=torch.int32))

    def check(self):
        (variant,) = self.kernel.launches([self.problem])
        self.product.check(self.problem.out, variant)
        return variant

    def workspace_used(self):
        """Name the parts of the workspace that were written. workspace.cuh has their layout."""
        written = self.gpu.last_scratch != 0xFF
        parts = {"counter": written[:128], "partials": written[128:]}
        return [name for name, part in parts.items() if part.any()]


def test_a_cached_tensor_map_serves_only_its_own_address_and_shape(monkeypatch):
    """Each case differs from the one before in ways that leave it the same slot."""
    H100().install(monkeypatch.setattr)
    kernel, flat = Kernel("sm90", interpreted=True, only=SQUARE), random_rows(1, 1 << 16)[0]
    for start, rows, k in [(0, 17, 64), (0, 1, 80), (0, 62, 80), (8 * 61, 62, 80)]:
        a = flat[start : start + rows * k].view(rows, k)
        kernel.check(a, random_nvfp4(1, 8, k), [rows])


def test_these_are_all_the_configurations(monkeypatch):
    H100().install(monkeypatch.setattr)
    found = [each.name for name in ("sm90", "sm90-split") for each in Kernel(name, True).variants]
    assert found == [name for name in SM90 for _ in range(2)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", SM90)
def test_shapes(name, seed, case, monkeypatch):
    rig = Rig(monkeypatch, name, *CASES[case], seed=seed)
    rig.check()
    assert rig.workspace_used() == WORKSPACE_USED[case]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stream_k_range_may_span_columns_of_tiles(seed, monkeypatch):
    rig = Rig(monkeypatch, SPLIT, [9, 0, 7], 72, 2112, seed=seed)
    rig.check()
    assert rig.workspace_used() == ["partials"]


@pytest.mark.parametrize("name", SM90)
def test_where_a_tile_is_split_changes_no_bit(name, monkeypatch):
    rig = Rig(monkeypatch, name, *CASES["stream-K"], seed=2)
    variant, first = rig.check(), rig.problem.out.clone()
    for ctas in (1, 2):
        rig.problem.out.fill_(torch.nan)
        variant._replace(max_resident_ctas=ctas).launch([rig.problem])
        assert torch.equal(rig.problem.out, first), ctas


@pytest.mark.parametrize(
    "old", [[0, 0, 0, 0], [1, 9, 0, 60], [60, 0, 10, 0], [-(2**31), 2**31 - 1, -1, 7]], ids=str
)
@pytest.mark.parametrize("name", SM90)
def test_the_previous_launch_may_still_be_writing_the_sizes(name, old, monkeypatch):
    rig = Rig(monkeypatch, name, [60, 0, 9, 1], 136, 144, seed=1)
    rig.make_sizes_stale(old)
    rig.check()


def test_so_may_the_launch_before_the_dequantisation(monkeypatch):
    rig = Rig(monkeypatch, SQUARE, [60, 0, 9, 1], 136, 144, FP4, seed=1)
    rig.make_sizes_stale([1, 9, 0, 60])
    rig.check()


def test_the_portable_kernel_on_hopper_s_layout(monkeypatch):
    H100().install(monkeypatch.setattr)
    Kernel("portable-hopper", True).check(
        random_nvfp4(24, 144), random_nvfp4(3, 70, 144), [0, 3, 21]
    )


class Mutation(NamedTuple):
    file: str
    original: str
    mutated: str
    report: str
    case: str = "stream-K"
    kernel: str = SPLIT  # This is the quickest to compile.


MUTATIONS = {
    "a stage released by one lane, ahead of the others": Mutation(
        "sm90/consumer.cuh",
        "shared_.empty[stage_index].arrive();",
        "for (int i = 0; lane() == 0 && i < kWarpSize; ++i) shared_.empty[stage_index].arrive();",
        "race: .*ld.shared",
    ),
    "a stage released under its wgmmas": Mutation(
        "sm90/consumer.cuh", "wgmma_wait_group<0>()", "wgmma_wait_group<1>()", "race: .*wgmma"
    ),
    "no fence before the wgmmas": Mutation(
        "sm90/consumer.cuh", "ptx::wgmma_fence();", "", "missing fence: .*wgmma.fence"
    ),
    "no wait for the rows' scales": Mutation(
        "sm90/consumer.cuh", "slot.epilogue_full.wait(slot_state.phase);", "", "race"
    ),
    "no first ping-pong arrival": Mutation(
        "sm90/consumer.cuh",
        "&& warpgroup_ == 1) ping_pong_arrive();",
        "&& false) {}",
        "deadlock",
        kernel=SQUARE,
    ),
    "a work slot overwritten while in use": Mutation(
        "sm90/scheduler_warp.cuh",
        "shared_.work_slots[slot_state.index].work_empty.wait(slot_state.phase ^ 1);",
        "",
        "race|deadlock",
        "whole tiles, then stream-K",
    ),
    "one lane counted for a warp": Mutation(
        "sm90/gemm.cuh", "epilogue_full.init(kWarpSize)", "epilogue_full.init(1)", "race|deadlock"
    ),
    "a stale schedule kept": Mutation("sm90/gemm.cuh", "!shared.is_stale || again", "true", WRONG),
    "no PDL wait": Mutation("sm90/gemm.cuh", "pdl_wait();", "", "race: .*griddepcontrol.wait"),
    "a partial accumulator loaded before it is stored": Mutation(
        "sm90/workspace.cuh", "flag(partial).wait(nonce);", "", WRONG
    ),
    "a tile claimed before the counter is set": Mutation(
        "sm90/workspace.cuh",
        "if (first) counter->initialized.wait(nonce);",
        "",
        f"{WRONG}|out of bounds",
        "whole tiles, then stream-K",
    ),
    "weights read past K": Mutation(
        "sm90/producer.cuh", "min(chunk, source.last_chunk)", "chunk", "out of bounds"
    ),
}


def check_mutated(monkeypatch, folder, mutation, edits):
    sources = sources_with(folder, mutation.file, edits)
    options = {"sources": sources, "instance": 2 * SM90.index(mutation.kernel) + 1}
    sizes, n, k = CASES[mutation.case]
    for seed in range(12):
        with monkeypatch.context() as patch:
            rig = Rig(patch, mutation.kernel, sizes, n, k, seed=seed, **options)
            rig.make_sizes_stale(sizes[::-1])
            rig.check()


@pytest.mark.slow
@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_is_caught(name, monkeypatch, tmp_path):
    mutation = MUTATIONS[name]
    with pytest.raises((DeviceError, AssertionError), match=f"(?s){mutation.report}"):
        check_mutated(monkeypatch, tmp_path, mutation, {mutation.original: mutation.mutated})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["a stale schedule kept", "a tile claimed before the counter is set"]
)
def test_with_no_mutation_the_same_calls_pass(name, monkeypatch, tmp_path):
    check_mutated(monkeypatch, tmp_path, MUTATIONS[name], {})
