"""The simulated B200 and H100 that tests attach, with optional mutations of their kernels."""

import dataclasses
from pathlib import Path

from fp4serve_kernels._dispatch.selftest import supervisor
from fp4serve_kernels._gemm import fast_path
from fp4serve_kernels._native.build_config import MAIN
from fp4serve_kernels._utils import devices
from tests.support.injection import run_in_children
from tests.support.plans import forget_plans
from tools.ptxsim import build
from tools.ptxsim.gpu import SimulatedGpu


class InterpretedGpu(SimulatedGpu):
    def install(self, patch):
        """`patch` is setattr, or monkeypatch.setattr."""
        patch(devices, "simulator", self)
        patch(supervisor, "KERNEL_SECONDS", 300)  # An interpreted self-test is slow.
        forget_plans()  # A plan holds the library that it was made for.
        return self

    def in_children(self, monkeypatch, folder):
        """Give this GPU, with no cached self-test results, to every process started from now on."""
        objects, cache = build.cache(), folder / "cache"
        cache.mkdir()
        (cache / objects.name).symlink_to(objects)
        monkeypatch.setenv("FP4SERVE_CACHE_DIR", str(cache))
        imports = "from pathlib import PosixPath; from tests.support.interpreted import *"
        run_in_children(monkeypatch, folder, f"{imports}; {self!r}.install(setattr)")

    def enable_fast_path(self, patch):
        """Let CPU tensors take the fast path, which then leaves their group sizes unchecked."""
        patch(fast_path, "CPU", None)
        forget_plans()


@dataclasses.dataclass
class B200(InterpretedGpu):
    capability = 100
    sm100_source: Path | None = None  # This file replaces the sm100 kernel's.
    moe_sources: Path | None = None  # Or this folder replaces csrc/ for a layer's small kernels.

    def mutation(self):
        if self.moe_sources:
            (unit,) = (each for each in MAIN.units if each.source == "moe/moe.cu")
            return build.Mutation(unit, self.moe_sources / unit.source, self.moe_sources)
        (unit,) = (each for each in MAIN.units if each.source == "sm100/gemm.cu")
        return self.sm100_source and build.Mutation(unit, self.sm100_source)


@dataclasses.dataclass
class H100(InterpretedGpu):
    capability = 90
    sources: Path | None = None  # This folder replaces csrc/ for one instance of the sm90 kernel.
    instance: int = 0

    def mutation(self):
        unit = [each for each in MAIN.units if each.source == "sm90/instance.cu"][self.instance]
        return self.sources and build.Mutation(unit, self.sources / unit.source, self.sources)
