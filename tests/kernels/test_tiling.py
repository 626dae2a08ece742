"""Runs the tile scheduler's and stream-K's arithmetic on the CPU."""

import subprocess
from pathlib import Path

import pytest

from fp4serve_kernels._native.build import SOURCES


@pytest.mark.cxx
@pytest.mark.parametrize("name", ["check_tiling.cpp", "check_stream_k.cpp"])
def test_all_work_is_done_exactly_once(tmp_path, name):
    source, program = Path(__file__).with_name(name), tmp_path / "check"
    flags = ["-std=c++17", "-O1", "-fsanitize=undefined", "-fno-sanitize-recover", f"-I{SOURCES}"]
    subprocess.run(["g++", *flags, source, "-o", program], check=True)
    done = subprocess.run([program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
