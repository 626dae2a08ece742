"""Checks the machine code in the libraries as users build them."""

import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from fp4serve_kernels._native import build, build_config
from tests.support.kernels import SM90

pytestmark = pytest.mark.slow

BLOCK_SCALED_MMA, TMA_LOAD, SCALE_COPY, TMEM_LOAD = "UTCOMMA", "UTMALDG", "UTCCP", "LDTM"


def functions_of(library, architecture="sm_100a"):
    """Yield each kernel's name, and its opcodes with their modifiers."""
    wheels = ":".join(str(Path(folder, "nvidia/cu13/bin")) for folder in sys.path)
    cuobjdump = Path(shutil.which("cuobjdump", path=wheels) or shutil.which("cuobjdump"))
    command = [cuobjdump, "-sass", "-arch", architecture, library]
    listing = subprocess.check_output(command, text=True, env={"PATH": str(cuobjdump.parent)})
    for function in listing.split("Function : ")[1:]:
        yield function.split()[0], re.findall(r"\*/\s+(?:@!?U?P\d )?([A-Z][\w.]+)", function)


def test_hopper_keeps_its_descriptors_in_uniform_registers():
    """Small changes far from the loops make ptxas give that up, silently, at a cost of 5%."""
    functions = functions_of(build.build_library(), "sm_90a")
    found = [opcodes for name, opcodes in functions if "sm90" in name]
    assert len(found) == 2 * len(SM90)
    for opcodes in found:
        after_wgmma = {b for a, b in pairwise(opcodes) if a.startswith("HGMMA")}
        assert after_wgmma
        assert "R2UR" not in after_wgmma


def test_on_hopper_only_group_sizes_are_read_before_the_pdl_wait():
    """The compiler is free to move a read-only load above the wait."""
    for name, opcodes in functions_of(build.build_library(), "sm_90a"):
        if re.search("gemm|moe|dequantize", name):
            before = opcodes[: len(opcodes) - opcodes[::-1].index("ACQBULK")]
            assert not [op for op in before if re.match("STG|LDG.*CONSTANT", op)], name


@pytest.mark.parametrize(
    ("lib", "gemms", "count", "pairs"),
    [(build_config.MAIN, "sm100", 3, 1), (build_config.CUTLASS, "GemmUniversal", 5, 2)],
    ids=["sm100", "cutlass"],
)
def test_gemms_use_the_block_scaled_tensor_cores_and_tma(lib, gemms, count, pairs):
    """The build would have failed on a spill. Local memory is also where an array could end up."""
    found = [opcodes for name, opcodes in functions_of(build.build_library(lib)) if gemms in name]
    assert len(found) == count
    for opcodes in found:
        stems = {opcode.partition(".")[0] for opcode in opcodes}
        assert stems >= {BLOCK_SCALED_MMA, TMA_LOAD, SCALE_COPY, TMEM_LOAD}
        assert not stems & {"STL", "LDL", "HMMA"}
    assert sum(any(op.startswith("UTCOMMA.2CTA") for op in opcodes) for opcodes in found) == pairs
