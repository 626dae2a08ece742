"""The interpreter passes small kernels that are right, and reports each mistake made in them."""

import ctypes
import re
from pathlib import Path

import pytest
import torch

from tools.ptxsim import build

pytestmark = pytest.mark.nvcc

SOURCE = Path(__file__).with_name("faulty_kernels.cu")
MISTAKES = re.findall(r"^  k(\w+),$", SOURCE.read_text(), re.MULTILINE)
SEEDS = range(8)
SHAPES = {
    "exchange": {"threads": 64, "shared": 512},
    "multiply": {"threads": 192},
    "greet": {"ctas": 2, "cluster": 2},
}

# Where timing decides which of two accesses comes second, the pattern fits either.
REPORTS = {
    "exchange": {
        "NoCopyWait": "race: .*ld.shared.*after the write.*cp.async",
        "NoCtaBarrier": "race: ",
        "NoWarpBarrier": "race: .*st.shared",
        "CopyAtExit": "unfinished work: .*cp.async",
        "PastGlobal": "out of bounds: .*no allowed range",
        "PastShared": "out of bounds: .*shared memory ends",
        "PastLocal": "out of bounds: .*local memory ends",
        "PastParameters": "out of bounds: .*parameter memory ends",
        "ReadOnly": "out of bounds: .*no writable range",
        "OddAddress": "misaligned: ",
        "EndlessLoop": "deadlock: .*still running",
    },
    "multiply": {
        "TooManyBytes": "deadlock: .*warp 4.*lacks 0 of 1 arrivals and 16 bytes",
        "TooFewBytes": "deadlock: .*warp 4.*lacks 0 of 1 arrivals and -16 bytes",
        "NoLoadWait": "race: .*tcgen05.cp.*after the write.*cp.async.bulk",
        "NoResultWait": "race: .*tensor memory",
        "EarlyRelease": "race: .*tensor memory",
        "IdleWatcher": "deadlock: .*warp 5",
        "NoMapFence": "missing fence: .*has not acquired the tensor map",
        "JunkMap": "illegal descriptor: .*not encoded",
        "TileOffPeriod": "misaligned: .*multiple of 1024",
        "MatrixOffPeriod": "illegal descriptor: .*swizzle pattern",
        "MatrixVersion": "illegal descriptor: .*version",
        "WrongType": "illegal descriptor: .*not e2m1",
        "OddScaleColumn": "illegal descriptor: .*odd column",
        "AssumeBaseZero": "out of bounds: .*has not allocated",
        "LanePast127": "out of bounds: .*has no lane",
        "WrongQuarter": "illegal instruction: .*lanes start at",
        "HalfWarpLoad": "illegal instruction: .*diverged",
        "NoWaitLd": "missing fence: .*wait::ld",
        "NoLastWaitLd": "missing fence: .*tcgen05.dealloc.*wait::ld",
        "NoFenceBefore": "missing fence: .*before_thread_sync",
        "NoFenceAfter": "missing fence: .*tcgen05.ld.*after_thread_sync",
        "NoIssuerFence": "missing fence: .*tcgen05.mma.*after_thread_sync",
        "NoProxyFence": "missing fence: .*fence.proxy.async",
        "WriteUnderLoad": "missing fence: .*complete_tx.*fence.proxy.async",
        "NoStoreWait": "unfinished work: .*bulk_group",
        "LastCommit": "unfinished work: .*tcgen05.commit",
        "EarlyDealloc": "race: .*tcgen05.dealloc",
        "NoDealloc": "unfinished work: .*tensor memory allocated",
    },
    "count": {"NoZeroBarrier": "race: ", "NoCountBarrier": "race: .*atom.shared"},
    "greet": {
        "NoStartBarrier": "race: .*mbarrier",
        "NoInitFence": "missing fence: .*fence.mbarrier_init",
        "RelaxedStart": "race: .*ld.shared",
        "EarlyExit": "unfinished work: .*mbarrier.arrive",
    },
}
CASES = [(kernel, mistake) for kernel in REPORTS for mistake in REPORTS[kernel]]
WAIVED = {
    "NoFenceBefore",
    "NoFenceAfter",
    "NoIssuerFence",
    "NoInitFence",
    "NoLastWaitLd",
    "NoStoreWait",
}


@pytest.fixture(scope="module")
def library():
    flags = ["-std=c++17", "-gencode", "arch=compute_100a,code=compute_100a"]
    library = build.link([build.compile_cuda(SOURCE, flags, [])])
    pointer, number = ctypes.c_void_p, ctypes.c_int
    library.encode.argtypes = [pointer, pointer, number]
    library.launch.argtypes = [pointer, *[number] * 4, *[pointer] * 3, number]
    library.launch.restype = ctypes.c_char_p
    return library


class Rig:
    """Holds two tiles of 128 rows by 128 bytes: `data`, which is read-only, and then `out`."""

    def __init__(self, library, seed=0, cutlass=False):
        self.library = library
        self.data, self.out = torch.zeros(2, 128 * 32, dtype=torch.int32)
        self.maps = torch.zeros(2, 128, dtype=torch.uint8)
        assert library.encode(self.maps.data_ptr(), self.data.data_ptr(), 256) == 0
        library.ptx_configure(seed, 100, 148, 64)
        library.ptx_tolerate_cutlass(cutlass)
        library.ptx_forget()
        for tensor in (self.data, self.out, self.maps):
            library.ptx_allow(tensor.data_ptr(), tensor.nbytes, tensor is self.out)

    def launch(self, kernel, mistake="None", **shape):
        """Return the report, or an empty string."""
        shape = (
            {"ctas": 1, "cluster": 1, "threads": 32, "shared": 0} | SHAPES.get(kernel, {}) | shape
        )
        pointers = [tensor.data_ptr() for tensor in (self.maps, self.data, self.out)]
        report = self.library.launch(
            self.library[kernel], *shape.values(), *pointers, MISTAKES.index(mistake)
        )
        return (report or b"").decode()


@pytest.mark.parametrize("seed", SEEDS)
def test_right_kernels_give_right_results(library, seed):
    rig = Rig(library, seed)
    rig.data.random_()
    assert rig.launch("exchange") == ""
    assert torch.equal(rig.out[:64], rig.data[torch.arange(64) ^ 33])
    assert rig.launch("greet") == ""
    assert (rig.out[:64] == rig.data[0]).all()
    assert rig.launch("count") == ""
    assert (rig.out[:32] == rig.data[:32].sum().int()).all()

    rig.data.view(torch.uint8).fill_(0x42)  # These are the values 1 and 2, or the scale 2.5.
    assert rig.launch("multiply") == ""
    assert (rig.out.view(torch.float32) == 2 * 32 * (1 + 4) * 2.5**2).all()


@pytest.mark.parametrize(("kernel", "mistake"), CASES)
def test_a_mistake_is_reported_on_every_schedule(library, kernel, mistake):
    for seed in SEEDS:
        report = Rig(library, seed).launch(kernel, mistake)
        assert re.match(REPORTS[kernel][mistake], report, re.DOTALL), report
        assert re.match(rf"[a-z ]+: kernel {kernel}, CTA \d, warp \d, lane \d+, line \d+ `", report)


def test_only_the_named_rules_are_waived_for_cutlass(library):
    passed = [case for case in CASES if not Rig(library, cutlass=True).launch(*case)]
    assert {mistake for _, mistake in passed} == WAIVED


def test_the_seed_decides_the_schedule(library):
    def reports():
        return [Rig(library, seed).launch("multiply", "NoResultWait") for seed in SEEDS]

    assert reports() == reports()
    assert len(set(reports())) > 1


def test_an_overlapping_launch_must_wait_before_reading_results(library):
    rig = Rig(library)
    assert rig.launch("follow") == ""
    assert re.match("race: .*reads .*griddepcontrol.wait", rig.launch("follow", "NoGridWait"))


def test_an_overlapping_launch_must_wait_before_writing_what_may_be_in_use(library):
    def writing(tensor):
        rig.out = tensor
        library.ptx_allow(tensor.data_ptr(), tensor.nbytes, True)
        return rig.launch("follow", "NoGridWait")

    rig, race = Rig(library), "race: .*writes .*griddepcontrol.wait"
    assert re.match(race, writing(rig.out))  # Nothing is known of the previous launch.

    rig = Rig(library)
    assert rig.launch("exchange") == ""  # It reads the start of `data`.
    assert writing(rig.data[64:]) == ""
    assert re.match(race, writing(rig.data))


@pytest.mark.parametrize(
    ("kernel", "what"), [("unknown_opcode", "this opcode"), ("unknown_modifier", "modifier .wt")]
)
def test_what_is_not_modelled_is_refused_even_if_never_reached(library, kernel, what):
    assert re.match(f"unknown instruction: .*{what}", Rig(library).launch(kernel))


@pytest.mark.parametrize(
    "shape", [{"ctas": 0}, {"ctas": 3, "cluster": 2}, {"threads": 1025}, {"shared": 49153}], ids=str
)
def test_launch_limits_are_enforced_and_errors_do_not_stick(library, shape):
    rig = Rig(library)
    assert rig.launch("follow", **shape).startswith("invalid launch: ")
    assert rig.launch("follow") == ""


@pytest.mark.parametrize(("map_offset", "base", "rows"), [(32, 0, 1), (0, 8, 1), (0, 0, 0)])
def test_the_encoder_refuses_bad_maps(library, map_offset, base, rows):
    maps = torch.zeros(256, dtype=torch.uint8)
    assert library.encode(maps.data_ptr() + map_offset, base, rows) != 0
