"""Run `fp4serve bench` with every baseline that this machine can run. It takes the same flags."""

import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any

import compiled_moe
import humming_baseline as humming
import torch
import torch.nn.functional as F
from compiled_moe import Gemm
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels.runtime import B200, HOPPER, available_kernels, check_roughly
from fp4serve_server import cli
from fp4serve_server.cli.bench import comparisons, suite, tables
from fp4serve_server.cli.bench.cold_l2 import WeightPool, WeightSlot, rotation
from fp4serve_server.cli.bench.comparisons import Candidates, capability
from fp4serve_server.cli.bench.config import Step
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, SHAPES
from fp4serve_server.cli.bench.timing import Candidate, Launch, Measurement, run_all

# These are the best published times in GPU MODE's NVFP4 contests, in µs on a B200, with packed
# activations and float16 results.
_B200_RECORDS = {"G1": 28.7, "G2": 18.8, "G3": 8.5, "G4": 6.6, "V1": 18.4, "V2": 28.0, "V3": 12.6}

# A baseline's slower configurations have no heading, so they appear only in the JSON.
HEADINGS = tables.HEADINGS | {
    "cutlass": "CUTLASS, FP4 in",
    "record": "Published record",
    "humming": "Humming",
    "humming_gemms": "Its GEMMs",
    "humming_out": "With an output",
    "cublas": "cuBLAS, 16-bit weights",
    "torch": "torch, 16-bit weights",
    "torch_gemms": "Its GEMMs",
}
HEADINGS["floor"] = HEADINGS.pop("floor")  # The roofline stays in the last column.


class GemmBaselines(comparisons.GemmComparison):
    def measure(self) -> Measurement:
        measurement = super().measure()
        keep_fastest(measurement, "humming", [config.name for config in humming.CONFIGS])
        keep_fastest(measurement, "cublas", ["cublas_each", "cublas_batched"])
        if self.name in _B200_RECORDS and capability(self.pool.device) == B200:
            measurement.times["record"] = _B200_RECORDS[self.name]
        return measurement

    def candidates(self) -> Candidates:
        yield from super().candidates()
        device = self.pool.device
        if self.name in SHAPES and _has_cutlass(device):
            yield "cutlass", self.ours(self.packed, "cutlass")
        if humming.runs_on(device):
            for config in humming.configs_for(self.shape.weights):
                yield config.name, Candidate(partial(self._humming_rotation, config), self._check)
        if self.name in SHAPES and device.type == "cuda":
            yield "cublas_each", Candidate(partial(self._cublas, _mm_each), self._check, True)
            if len(set(self.shape.group_sizes)) == 1:
                yield "cublas_batched", Candidate(partial(self._cublas, _bmm), self._check, True)

    def host_candidates(self) -> comparisons.HostCandidates:
        yield from super().host_candidates()
        if humming.runs_on(self.pool.device):
            make = partial(self._humming, humming.CONFIGS[0], self.slots[-1])
            yield "humming", make
            yield "humming_out", partial(make, outputs=self.out)

    def _humming_rotation(self, config: humming.HummingConfig) -> list[Launch]:
        return [self._humming(config, slot, outputs=self.out) for slot in self.slots]

    def _humming(self, config: humming.HummingConfig, slot: WeightSlot, **out: Tensor) -> Launch:
        (gemm,) = humming.gemms(self.pool, slot.copy, self.name, self.a, config)
        return partial(gemm, self.a, expert_layout=_offsets(self.pool, slot), **out)

    def _cublas(self, multiply: Callable[..., Tensor]) -> list[Launch]:
        first = self.pool.get(("dense", 0), partial(_dequantize, self.w, self.a.dtype))
        sizes = self.shape.group_sizes
        slots = rotation(sizes, first[0].nbytes, self.pool.device)
        copies = [self.pool.get(("dense", slot.copy), first.clone) for slot in slots]
        return [partial(multiply, self.a, dense, sizes, self.out) for dense in copies]

    def _check(self, out: Tensor, name: str) -> None:
        check_roughly(out, self.reference.product, name)


class MoEBaselines(comparisons.MoEComparison):
    def measure(self) -> Measurement:
        measurement = super().measure()
        if fastest := keep_fastest(measurement, "humming", [c.name for c in humming.CONFIGS]):
            keep_fastest(measurement, "humming_gemms", [f"{fastest}_gemms"])
        return measurement

    def candidates(self) -> Candidates:
        yield from super().candidates()
        device = self.pool.device
        if not _can_compile(device):
            return
        torch.compiler.reset()  # The stages around the GEMMs are compiled for each shape.
        if humming.runs_on(device):
            for config in humming.configs_for(*self.shape.projections):
                yield from self._baseline(config.name, partial(self._humming, config), False)
        # In other cases torch reads the offsets on the host, which a CUDA graph cannot capture.
        if capability(device) in (HOPPER, B200) and self.x.dtype == torch.bfloat16:
            yield from self._baseline("torch", self._grouped_mm, True)

    def _baseline(
        self, name: str, gemms_of: Callable[[int], list[Gemm]], is_power_hungry: bool
    ) -> Candidates:
        def layer(slot: WeightSlot) -> Launch:
            inputs = (self.x, self.pool.int32(slot.stand_ins)[self.ids], self.weights)
            return partial(compiled_moe.layer, gemms_of(slot.copy), self.shape.experts, *inputs)

        def gemms_alone(slot: WeightSlot) -> Launch:
            pairs = zip(gemms_of(slot.copy), self.gemm_inputs, strict=True)
            offsets = _offsets(self.pool, slot)
            return partial(run_all, [partial(gemm, a, offsets) for gemm, a in pairs])

        yield name, Candidate(lambda: [*map(layer, self.slots)], self.check, is_power_hungry)
        alone = Candidate(lambda: [*map(gemms_alone, self.slots)], None, is_power_hungry)
        yield f"{name}_gemms", alone

    def _humming(self, config: humming.HummingConfig, copy: int) -> list[Gemm]:
        def multiply(gemm: Callable[..., Tensor], a: Tensor, offsets: Tensor) -> Tensor:
            return gemm(a, expert_layout=offsets)

        gemms = humming.gemms(self.pool, copy, self.name, self.gemm_inputs[0], config)
        return [partial(multiply, gemm) for gemm in gemms]

    def _grouped_mm(self, copy: int) -> list[Gemm]:
        def multiply(w: Tensor, a: Tensor, offsets: Tensor) -> Tensor:
            return F.grouped_mm(a, w.mT, offs=offsets[1:])

        dense = self.pool.get(
            ("dense", copy), lambda: [_dequantize(w, self.x.dtype) for w in self.pool.weights]
        )
        return [partial(multiply, w) for w in dense]


class BaselineRunner(suite.Runner):
    gemm_comparison = GemmBaselines
    moe_comparison = MoEBaselines

    def precompile(self, steps: Sequence[Step]) -> None:
        """Compile on every core. Whatever is left out, or fails, is compiled at first use."""
        dtypes: dict[str, list[torch.dtype]] = {}
        for step in steps:
            if step.part == "layers" and _can_compile(self.device):
                dtypes.setdefault(step.shape, []).append(getattr(torch, step.dtype))
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(len(os.sched_getaffinity(0)), spawn) as pool:
            if len(dtypes) > 1:  # For one shape, another process would gain nothing.
                for name, used in dtypes.items():
                    pool.submit(compiled_moe.precompile, LAYER_SHAPES[name], used, self.device)
            if humming.runs_on(self.device):
                humming.precompile(steps, self.device)

    @staticmethod
    def show(results: dict[str, Any], headings: Mapping[str, str] = HEADINGS) -> None:
        tables.show(results, headings)
        if any("record" in times for times in results.get("kernels", {}).values()):
            print("Records are not measured here: they are GPU MODE's best, by its own harness.")


def keep_fastest(measurement: Measurement, name: str, configs: Sequence[str]) -> str | None:
    """Give a baseline the time of its fastest configuration, and return that configuration."""
    times = measurement.times
    fastest = min((each for each in configs if each in times), key=times.__getitem__, default=None)
    if fastest:
        times[name] = times[fastest]
    return fastest


def _offsets(pool: WeightPool, slot: WeightSlot) -> Tensor:
    return pool.int32([0, *accumulate(slot.sizes)])


def _has_cutlass(device: torch.device) -> bool:
    kernels = available_kernels(device, None).variants if capability(device) == B200 else ()
    return any(kernel.backend.name == "cutlass" for kernel in kernels)


def _can_compile(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def _dequantize(w: NVFP4Tensor, dtype: torch.dtype) -> Tensor:
    dense = torch.empty(w.shape, dtype=dtype, device=w.device)
    for expert, matrix in enumerate(dense):
        matrix.copy_(w[expert].dequantize())
    return dense


def _mm_each(a: Tensor, dense: Tensor, sizes: list[int], out: Tensor) -> Tensor:
    for rows, matrix, result in zip(a.split(sizes), dense.mT, out.split(sizes), strict=True):
        torch.mm(rows, matrix, out=result)
    return out


def _bmm(a: Tensor, dense: Tensor, sizes: list[int], out: Tensor) -> Tensor:
    shape = (len(sizes), sizes[0])
    torch.bmm(a.unflatten(0, shape), dense.mT, out=out.unflatten(0, shape))
    return out


if __name__ == "__main__":
    cli.main(["bench", *sys.argv[1:]], BaselineRunner)
