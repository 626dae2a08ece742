"""Makes mutated copies of the kernels' sources, and injects Python into child processes."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from fp4serve_kernels._native.build import SOURCES

_SM100_CONFIGS = "kernel_entry<Pair>(), kernel_entry<Square>(), kernel_entry<Narrow>()"


def edited(text, edits):
    for original, mutated in edits.items():
        assert text.count(original) == 1, f"{original!r} is not in the source exactly once"
        text = text.replace(original, mutated)
    return text


def sm100_with(folder, edits, configs=None):
    """Write the sm100 kernel as one file, with the tcgen05 wrappers pasted in to be edited too."""
    wrappers = (SOURCES / "ptx/tcgen05.cuh").read_text().replace("#pragma once", "")
    first = {'#include "ptx/tcgen05.cuh"': wrappers}
    if configs:
        first[_SM100_CONFIGS] = ", ".join(f"kernel_entry<{config}>()" for config in configs)
    path = folder / "gemm.cu"
    path.write_text(edited((SOURCES / "sm100/gemm.cu").read_text(), first | edits))
    return path


def sources_with(folder, name, edits):
    copy = shutil.copytree(SOURCES, folder / "csrc")
    (copy / name).write_text(edited((copy / name).read_text(), edits))
    return copy


def run_in_children(monkeypatch, folder, code):
    """Every Python started from now on runs `code` first, and so do those that it starts."""
    (site := folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", f"{site}{os.pathsep}{os.environ['PYTHONPATH']}")
    monkeypatch.syspath_prepend(site)


@contextlib.contextmanager
def with_fp4_by_default(start_server):
    """Start a server whose `--activations auto` is a B200's, so that it can hold both kinds."""
    code = (
        "from fp4serve_kernels._utils import devices as d; d.has_fp4_tensor_cores = lambda _: True"
    )
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with pytest.MonkeyPatch.context() as patch:
            run_in_children(patch, folder, code)
            server = stack.enter_context(start_server)
        yield server
