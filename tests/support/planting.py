"""Copies of the kernels' sources with faults in them, and Python that runs in child processes."""

import os
import shutil

from fp4serve_kernels._native.build import SOURCES

_SM100_CONFIGS = "variant<Pair>(), variant<Square>(), variant<Narrow>()"


def edited(text, edits):
    for right, wrong in edits.items():
        assert text.count(right) == 1, f"{right!r} is not in the source exactly once"
        text = text.replace(right, wrong)
    return text


def sm100_with(folder, edits, configs=None):
    """One file, with the tcgen05 wrappers pasted in so that they can be edited too."""
    wrappers = (SOURCES / "ptx/tcgen05.cuh").read_text().replace("#pragma once", "")
    first = {'#include "ptx/tcgen05.cuh"': wrappers}
    if configs:
        first[_SM100_CONFIGS] = ", ".join(f"variant<{config}>()" for config in configs)
    path = folder / "sm100.cu"
    path.write_text(edited((SOURCES / "kernels/sm100.cu").read_text(), first | edits))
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
