"""The Hopper kernels' compiled PTX, in the interpreter, under schedules that invite races.

`make test-slow` also gives them the tests of every kernel, under one schedule.
"""

from typing import NamedTuple

import pytest
import torch

from fp4serve_kernels import DeviceError
from fp4serve_kernels._gemm import gemm
from tests.support.inputs import FP4, random_nvfp4, random_rows
from tests.support.interpreted import H100
from tests.support.kernels import SM90, Kernel
from tests.support.planting import sources_with
from tests.support.reference import WRONG, Product

pytestmark = pytest.mark.nvcc

SQUARE, SPLIT = "sm90-128x128", "sm90-split-16x64"

SEEDS = (3, 4, 5)  # with one, two and three CTAs running at a time

# For three workers.
CASES = {
    "a tile each": ([0, 21, 0], 70, 144),
    "shares of tiles": ([60, 0, 9, 1, 7], 56, 2112),
    "tickets, then shares": ([1 + 7 * group % 70 for group in range(29)], 40, 80),
}
EXCHANGED = {"a tile each": [], "shares of tiles": ["sums"], "tickets, then shares": ["tickets"]}


class Rig:
    def __init__(self, monkeypatch, name, sizes, n, k, kind=torch.bfloat16, **options):
        self.gpu = H100(multiprocessors=3, **options).install(monkeypatch.setattr)
        self.kernel = Kernel(name.rpartition("-")[0], interpreted=True, only=name)
        a, w = random_rows(sum(sizes), k, kind), random_nvfp4(len(sizes), n, k)
        self.product = Product(a, w, sizes)
        self.problem = gemm.GemmCall(a, self.kernel.prepare(w), sizes, torch.float32).problem
        self.problem.group_sizes = torch.tensor(sizes, dtype=torch.int32)  # as if on the device

    def start_early(self, old_sizes):
        self.gpu.make_stale(self.problem.group_sizes, torch.tensor(old_sizes, dtype=torch.int32))

    def check(self):
        (variant,) = self.kernel.launches([self.problem])
        self.product.check(self.problem.out, variant)
        return variant

    def exchanged(self):
        """What the workers left in scratch memory, as exchange.cuh lays it out."""
        written = self.gpu.last_scratch != 0xFF
        parts = {"tickets": written[:128], "sums": written[128:]}
        return [name for name, part in parts.items() if part.any()]


def test_a_remembered_tensor_map_serves_only_its_own_address_and_shape(monkeypatch):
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
    assert rig.exchanged() == EXCHANGED[case]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_share_may_span_columns_of_tiles(seed, monkeypatch):
    rig = Rig(monkeypatch, SPLIT, [9, 0, 7], 72, 2112, seed=seed)
    rig.check()
    assert rig.exchanged() == ["sums"]


@pytest.mark.parametrize("name", SM90)
def test_where_a_tile_is_cut_changes_no_bit(name, monkeypatch):
    rig = Rig(monkeypatch, name, *CASES["shares of tiles"], seed=2)
    variant, first = rig.check(), rig.problem.out.clone()
    for workers in (1, 2):
        rig.problem.out.fill_(torch.nan)
        variant._replace(max_resident_ctas=workers).launch([rig.problem])
        assert torch.equal(rig.problem.out, first), workers


@pytest.mark.parametrize(
    "old", [[0, 0, 0, 0], [1, 9, 0, 60], [60, 0, 10, 0], [-(2**31), 2**31 - 1, -1, 7]], ids=str
)
@pytest.mark.parametrize("name", SM90)
def test_the_launch_before_may_still_be_writing_the_sizes(name, old, monkeypatch):
    rig = Rig(monkeypatch, name, [60, 0, 9, 1], 136, 144, seed=1)
    rig.start_early(old)
    rig.check()


def test_so_may_the_one_before_the_unpacking(monkeypatch):
    rig = Rig(monkeypatch, SQUARE, [60, 0, 9, 1], 136, 144, FP4, seed=1)
    rig.start_early([1, 9, 0, 60])
    rig.check()


def test_the_portable_kernel_on_hopper_s_layout(monkeypatch):
    H100().install(monkeypatch.setattr)
    Kernel("portable-hopper", True).check(
        random_nvfp4(24, 144), random_nvfp4(3, 70, 144), [0, 3, 21]
    )


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    report: str
    case: str = "shares of tiles"
    kernel: str = SPLIT  # the quickest to compile


FAULTS = {
    "a stage released by one lane, ahead of the others": Fault(
        "sm90/consume.cuh",
        "shared_.empty[slot].arrive();",
        "for (int i = 0; lane() == 0 && i < kWarpSize; ++i) shared_.empty[slot].arrive();",
        "race: .*ld.shared",
    ),
    "a stage released under its wgmmas": Fault(
        "sm90/consume.cuh", "wgmma_wait_group<0>()", "wgmma_wait_group<1>()", "race: .*wgmma"
    ),
    "no fence before the wgmmas": Fault(
        "sm90/consume.cuh", "ptx::wgmma_fence();", "", "missing fence: .*wgmma.fence"
    ),
    "no wait for the rows' scales": Fault(
        "sm90/consume.cuh", "order.described.wait(orders.parity);", "", "race"
    ),
    "a turn never passed": Fault(
        "sm90/consume.cuh",
        "&& group_ == 1) pass_turn();",
        "&& false) {}",
        "deadlock",
        kernel=SQUARE,
    ),
    "an order written over one in use": Fault(
        "sm90/dispatch.cuh",
        "shared_.orders[cursor.slot].retired.wait(cursor.parity ^ 1);",
        "",
        "race|deadlock",
        "tickets, then shares",
    ),
    "one lane counted for a warp": Fault(
        "sm90/gemm.cuh", "described.init(kWarpSize)", "described.init(1)", "race|deadlock"
    ),
    "a stale plan kept": Fault("sm90/gemm.cuh", "!shared.is_stale || again", "true", WRONG),
    "no wait for the launch before": Fault(
        "sm90/gemm.cuh", "follow_launch();", "", "race: .*griddepcontrol.wait"
    ),
    "sums taken before they are given": Fault(
        "sm90/exchange.cuh", "flag(baton).await(password);", "", WRONG
    ),
    "tickets drawn before they are open": Fault(
        "sm90/exchange.cuh",
        "if (first) tickets->open.await(password);",
        "",
        f"{WRONG}|out of bounds",
        "tickets, then shares",
    ),
    "weights read past K": Fault(
        "sm90/copy.cuh", "min(chunk, source.last_chunk)", "chunk", "out of bounds"
    ),
}


def check_planted(monkeypatch, folder, fault, edits):
    sources = sources_with(folder, fault.file, edits)
    options = {"sources": sources, "instance": 2 * SM90.index(fault.kernel) + 1}
    sizes, n, k = CASES[fault.case]
    for seed in range(12):
        with monkeypatch.context() as patch:
            rig = Rig(patch, fault.kernel, sizes, n, k, seed=seed, **options)
            rig.start_early(sizes[::-1])
            rig.check()


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch, tmp_path):
    fault = FAULTS[name]
    with pytest.raises((DeviceError, AssertionError), match=f"(?s){fault.report}"):
        check_planted(monkeypatch, tmp_path, fault, {fault.right: fault.wrong})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a stale plan kept", "tickets drawn before they are open"])
def test_with_nothing_planted_the_same_calls_pass(name, monkeypatch, tmp_path):
    check_planted(monkeypatch, tmp_path, FAULTS[name], {})
