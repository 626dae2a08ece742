"""An interpreted B200: the real libraries and the real Python, with CPU tensors as GPU memory."""

import dataclasses
import functools
import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from fp4serve_kernels import DeviceError, devices
from fp4serve_kernels.layers import gpu
from fp4serve_kernels.native import abi, build, library, recipes, toolkit
from fp4serve_kernels.qualification import supervisor
from tests.interpreter import build as interpreter
from tests.support.planting import run_in_children


def headers_of(source, root):
    """Our headers that a file includes, however indirectly."""
    found, pending = set(), [source]
    while pending:
        named = {root / name for name in re.findall(r'#include "(.+)"', pending.pop().read_text())}
        pending += named - found
        found |= named
    return found


def compile_unit(recipe, unit, source=None):
    """With the product's flags, but stopping at PTX."""
    target = "compute_100a" if recipes.BLACKWELL in unit.flags else "compute_90a"
    flags = re.sub(r"-gencode \S+", "", f"{recipes.FLAGS} {unit.flags}")
    flags = [f"-I{build.SOURCES}" if flag == "-I." else flag for flag in shlex.split(flags)]
    if recipe.cutlass:
        headers = toolkit.find_cutlass(recipe.cutlass)
        flags = [flag.replace("$cutlass", str(headers)) for flag in flags]
    source = source or build.SOURCES / unit.source
    flags += ["-gencode", f"arch={target},code={target}"]
    return interpreter.compile_cuda(source, flags, headers_of(source, build.SOURCES))


@functools.cache
def interpreted_library(recipe, sm100_source=None):
    def compile_one(unit):
        is_sm100 = unit.source == "kernels/sm100.cu"
        return compile_unit(recipe, unit, sm100_source if is_sm100 else None)

    units = [unit for unit in recipe.units if unit.source != "host/lane.cu"]  # all is on the host
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        loaded = interpreter.link(list(pool.map(compile_one, units)))
    loaded.ptx_tolerate_cutlass(bool(recipe.cutlass))
    return abi.declare(loaded)


@dataclasses.dataclass
class B200:
    multiprocessors: int = 4
    seed: int = 0
    tmem_base: int = 96
    with_cutlass: bool = False
    sm100_source: Path | None = None  # in place of the real one

    def install(self, patch):
        """`patch` is setattr, or pytest's."""
        self._libraries, self._allowed = {}, []
        patch(devices, "gpu_of", self._gpu_of)
        patch(build, "is_wanted", lambda recipe: self.with_cutlass or not recipe.cutlass)
        patch(supervisor, "KERNEL_SECONDS", 300)
        patch(library, "open_device", library.open_device.__wrapped__)
        for name in ("load", "_call", "_scratch"):
            patch(library, name, getattr(self, name))
        for owner, name, allow in [
            (library, "describe", self._allow_descriptors),
            (library.Gemm, "__init__", self._allow_problems),
            (gpu, "_arguments", self._allow_layer),
        ]:
            patch(owner, name, _preceded(getattr(owner, name), allow))
        return self

    def in_children(self, monkeypatch, folder):
        """Servers and commands started from now on find this B200, and have no verdicts for it."""
        (objects := build.cache_folder() / "interpreter").mkdir(parents=True, exist_ok=True)
        (cache := folder / "cache").mkdir()
        (cache / objects.name).symlink_to(objects)
        monkeypatch.setenv("FP4SERVE_CACHE_DIR", str(cache))
        imports = "from pathlib import PosixPath; from tests.support.b200 import B200"
        run_in_children(monkeypatch, folder, f"{imports}; {self!r}.install(setattr)")

    def _gpu_of(self, device):
        return devices.Gpu("Interpreted B200", (10, 0), self.multiprocessors, "none")

    def load(self, recipe):
        self._libraries[recipe] = loaded = interpreted_library(recipe, self.sm100_source)
        loaded.ptx_configure(self.seed, self.multiprocessors, self.tmem_base)
        return loaded

    def _allow_descriptors(self, weights, descriptors):
        self._allow(descriptors, writable=True)

    def _allow_problems(self, gemm, recipe, variant, workers, problems):
        for problem in problems:
            given = (problem.a, problem.a_scales, problem.row_scales, problem.group_sizes)
            self._allow(*given, writable=problem.skips_uncovered)  # a layer's workspace
            self._allow(*problem.weights.sections)
            self._allow(problem.out, writable=True)

    def _allow_layer(self, call, slot_rows):
        self.load(recipes.MAIN)
        given = (call.x, call.x_scales, call.x_global_scale, call.ids, call.weights)
        self._allow(*given, call.token_scales, call.layer.input_scales)
        self._allow(call.out, call.clipped, slot_rows, writable=True)

    def _call(self, device, function):
        """Kernels may touch exactly the call's tensors, and write only its outputs."""
        allowed, self._allowed = self._allowed, []
        for loaded in self._libraries.values():
            loaded.ptx_forget()
            for tensor, writable in allowed:
                loaded.ptx_allow(tensor.data_ptr(), tensor.nbytes, writable)
        if message := function(0, None):
            raise DeviceError(message.decode())

    def _scratch(self, size, device):
        """Full of NaNs, and aligned as torch aligns it on a GPU."""
        spare = torch.full((size + 512,), 0xFF, dtype=torch.uint8)
        scratch = spare[-spare.data_ptr() % 512 :][:size]
        self._allow(scratch, writable=True)
        return scratch

    def _allow(self, *given, writable=False):
        tensors = [each for each in given if isinstance(each, torch.Tensor) and each.numel()]
        self._allowed += [(tensor, writable) for tensor in tensors]


def _preceded(function, first):
    def both(*arguments):
        first(*arguments)
        return function(*arguments)

    return both
