"""Interpreted GPUs: the real libraries and the real Python, with CPU tensors as GPU memory."""

import dataclasses
import functools
import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch

from fp4serve_kernels import DeviceError, NVFP4Tensor
from fp4serve_kernels._dispatch.selftest import supervisor
from fp4serve_kernels._gemm import fast_path
from fp4serve_kernels._moe import gpu
from fp4serve_kernels._native import abi, build, build_config, library, toolkit
from fp4serve_kernels._native.gemm import NativeGemm
from fp4serve_kernels._utils import devices
from tests.interpreter import build as interpreter
from tests.support.plans import forget_plans
from tests.support.planting import run_in_children


def headers_of(source, root):
    """Our headers that a file includes, however indirectly."""
    found, pending = set(), [source]
    while pending:
        named = {root / name for name in re.findall(r'#include "(.+)"', pending.pop().read_text())}
        pending += named - found
        found |= named
    return found


class Source(NamedTuple):
    path: Path
    headers: Path = build.SOURCES


def compile_unit(lib, unit, source, capability):
    """With the product's flags, but stopping at PTX: this GPU's, if the unit has code for it."""
    targets = re.findall(r"compute_\d+a", unit.flags)
    target = own if (own := f"compute_{capability}a") in targets else targets[0]
    flags = re.sub(r"-gencode \S+", "", f"{build_config.FLAGS} {unit.flags}")
    flags = [f"-I{source.headers}" if flag == "-I." else flag for flag in shlex.split(flags)]
    if lib.cutlass:
        headers = toolkit.find_cutlass(lib.cutlass)
        flags = [flag.replace("$cutlass", str(headers)) for flag in flags]
    flags += ["-gencode", f"arch={target},code={target}"]
    return interpreter.compile_cuda(source.path, flags, headers_of(*source))


@functools.cache
def interpreted_library(lib, capability, replaced_unit=None, replacement=None):
    def compile_one(unit):
        source = replacement if unit == replaced_unit else Source(build.SOURCES / unit.source)
        return compile_unit(lib, unit, source, capability)

    units = [unit for unit in lib.units if unit.source != "host/lane.cu"]  # all is on the host
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        loaded = interpreter.link(list(pool.map(compile_one, units)))
    loaded.ptx_tolerate_cutlass(bool(lib.cutlass))
    return abi.declare(loaded)


@dataclasses.dataclass
class InterpretedGpu:
    capability: ClassVar[int]
    multiprocessors: int = 4
    seed: int = 0
    tmem_base: int = 96
    with_cutlass: bool = False

    def install(self, patch):
        """`patch` is setattr, or pytest's."""
        self._libraries, self._allowed, self._plan, self._stale = {}, [], None, None
        patch(devices, "gpu_of", self._gpu_of)
        patch(build, "is_wanted", lambda lib: self.with_cutlass or not lib.cutlass)
        patch(supervisor, "KERNEL_SECONDS", 300)
        patch(library, "open_device", library.open_device.__wrapped__)
        for name in ("load", "call"):
            patch(library, name, getattr(self, name))
        for owner, name, allow in [
            (library, "repack_fragments", self._allow_packing),
            (library, "write_descriptors", self._allow_descriptors),
            (NativeGemm, "launch", self._allow_problems),
            (gpu, "run", self._note_layer),
        ]:
            patch(owner, name, _preceded(getattr(owner, name), allow))
        patch(gpu, "_plan", self._noting(gpu._plan))
        forget_plans()  # which hold the library that they were made for
        return self

    def in_children(self, monkeypatch, folder):
        """Servers and commands started from now on find this GPU, and have no verdicts for it."""
        (objects := build.cache_folder() / "interpreter").mkdir(parents=True, exist_ok=True)
        (cache := folder / "cache").mkdir()
        (cache / objects.name).symlink_to(objects)
        monkeypatch.setenv("FP4SERVE_CACHE_DIR", str(cache))
        imports = "from pathlib import PosixPath; from tests.support.interpreted import *"
        run_in_children(monkeypatch, folder, f"{imports}; {self!r}.install(setattr)")

    def take_short_cuts(self, patch):
        """The fast path takes sizes in a CPU tensor to be on the device, and never checks them."""
        patch(fast_path, "CPU", None)
        patch(library, "empty_matrix", self._empty_matrix)
        patch(fast_path, "grouped_gemm", _preceded(fast_path.grouped_gemm, self._note_direct))
        patch(NativeGemm, "launch_at", _preceded(NativeGemm.launch_at, self._allow_direct))
        forget_plans()

    def make_stale(self, tensor, old):
        """From now on a launch that starts early finds `old` in `tensor`, until it has waited."""
        self._stale = tensor, old

    def _gpu_of(self, device):
        name, capability = f"Interpreted {type(self).__name__}", divmod(self.capability, 10)
        return devices.GpuInfo(name, capability, self.multiprocessors, "none")

    def _replaced(self):
        """A unit, and the Source to compile in its place; or nothing."""
        raise NotImplementedError

    def load(self, lib):
        loaded = interpreted_library(lib, self.capability, *self._replaced())
        self._libraries[lib] = loaded
        loaded.ptx_configure(self.seed, self.capability, self.multiprocessors, self.tmem_base)
        return loaded

    def _allow_packing(self, weights, first_expert, codes, scales):
        self.load(build_config.MAIN)
        self._allow(codes, scales)
        self._allow(weights.sections.codes, writable=True)

    def _allow_descriptors(self, weights, descriptors):
        self._allow(descriptors, writable=True)

    def _allow_problems(self, gemm, problems, events):
        for problem in problems:
            self._allow(problem.a, problem.a_scales, problem.row_scales, problem.group_sizes)
            self._allow(*problem.weights.sections)
            self._allow(problem.out, writable=True)

    def _note_direct(self, *given):
        self._direct_call = given

    def _allow_direct(self, gemm, *addresses):
        a, weights, sizes, _, out = self._direct_call
        parts = (a.data, a.scales) if isinstance(a, NVFP4Tensor) else (a,)
        self._allow(*parts, sizes, *weights.sections)
        self._allow(out, writable=True)

    def _empty_matrix(self, device, shape, strides, dtype):
        self._allow(matrix := torch.empty_strided(shape, strides, dtype=dtype), writable=True)
        return matrix

    def _note_layer(self, call, timer):
        self._layer_call = call

    def _allow_layer(self, call):
        self.load(build_config.MAIN)
        given = (call.x, call.x_scales, call.x_global_scale, call.ids, call.weights)
        self._allow(*given, call.token_scales, call.layer.input_scales)
        self._allow(*call.layer.gate_up.sections, *call.layer.down.sections)
        self._allow(call.out, call.clipped, writable=True)

    def _noting(self, make_plan):
        def noted(*form):
            self._plan = make_plan(*form)  # which may itself call the library
            self._allow_layer(self._layer_call)
            return self._plan

        return noted

    def call(self, device, function, scratch_bytes=0):
        """Kernels may touch exactly the call's tensors, and write only its outputs.

        Scratch memory is full of NaNs, and aligned as torch aligns it on a GPU. Of a layer's, the
        gaps between its parts are out of bounds.
        """
        spare = torch.full((scratch_bytes + 512,), 0xFF, dtype=torch.uint8)
        self.last_scratch = scratch = spare[-spare.data_ptr() % 512 :][:scratch_bytes]
        plan, self._plan, spans = self._plan, None, {(0, scratch_bytes)}
        if plan:
            added = (plan.workspace_bytes, scratch_bytes - plan.workspace_bytes)  # by a test
            spans = {plan.slot_rows, *plan.gate_up.spans, *plan.down.spans, added}
        self._allow(*(scratch[start : start + size] for start, size in spans), writable=True)

        allowed, self._allowed = self._allowed, []
        for loaded in self._libraries.values():
            loaded.ptx_forget()
            for tensor, writable in allowed:
                loaded.ptx_allow(tensor.data_ptr(), tensor.nbytes, writable)
            if self._stale:
                tensor, old = self._stale
                loaded.ptx_make_stale(tensor.data_ptr(), tensor.nbytes, old.data_ptr())
        if message := function(0, 0, library.address(scratch)):
            raise DeviceError(message.decode())

    def _allow(self, *given, writable=False):
        tensors = [each for each in given if isinstance(each, torch.Tensor) and each.numel()]
        self._allowed += [(tensor, writable) for tensor in tensors]


@dataclasses.dataclass
class B200(InterpretedGpu):
    capability = 100
    sm100_source: Path | None = None  # in place of the real one

    def _replaced(self):
        (unit,) = (each for each in build_config.MAIN.units if each.source == "kernels/sm100.cu")
        return (unit, Source(self.sm100_source)) if self.sm100_source else ()


@dataclasses.dataclass
class H100(InterpretedGpu):
    capability = 90
    sources: Path | None = None  # in place of the real ones, for one instance of the sm90 kernel
    instance: int = 0

    def _replaced(self):
        unit = [each for each in build_config.MAIN.units if "sm90" in each.source][self.instance]
        return (unit, Source(self.sources / unit.source, self.sources)) if self.sources else ()


def _preceded(function, first):
    def both(*arguments):
        first(*arguments)
        return function(*arguments)

    return both
