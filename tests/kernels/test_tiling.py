"""The scheduler's arithmetic, compiled for the CPU."""

import subprocess
from pathlib import Path

import pytest

from fp4serve_kernels.native.build import SOURCES


@pytest.mark.cxx
def test_each_output_is_in_exactly_one_tile(tmp_path):
    source, program = Path(__file__).with_name("walk_tiles.cpp"), tmp_path / "walk"
    flags = ["-std=c++17", "-O1", "-fsanitize=undefined", "-fno-sanitize-recover", f"-I{SOURCES}"]
    subprocess.run(["g++", *flags, source, "-o", program], check=True)
    done = subprocess.run([program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
