"""The candidates that are timed on a GEMM shape or a MoE shape, and the inputs that they share."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import fp4serve_kernels as kernels
from fp4serve_kernels import MoELayer, NVFP4Tensor, runtime
from fp4serve_server.cli.bench import timing
from fp4serve_server.cli.bench.cold_l2 import WeightPool, WeightSlot, rotation
from fp4serve_server.cli.bench.reference import random_tokens, token_reference
from fp4serve_server.cli.bench.roofline import nvfp4_bytes, roofline_microseconds
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, SHAPES, gemm_shape
from fp4serve_server.cli.bench.timing import Candidate, Launch, Measurement

_CHECKED_TOKENS = 3
_LAYER_REPLAYS = 15  # A layer's time differs from its GEMMs' by as little as 1%.

Candidates = Iterator[tuple[str, Candidate]]
HostCandidates = Iterator[tuple[str, Callable[[], Launch]]]


def capability(device: torch.device) -> tuple[int, int] | None:
    gpu = runtime.gpu_of(device)
    return gpu.capability if gpu else None


class GemmComparison:
    def __init__(self, name: str, pool: WeightPool, dtype: torch.dtype, kernel: str | None) -> None:
        self.name = name
        self.pool = pool
        self.kernel = kernel
        self.shape = gemm_shape(name)
        sizes, n, k = self.shape
        (self.w,) = pool.weights
        self.a = torch.randn(sum(sizes), k, device=pool.device).to(dtype)
        self.out = self.a.new_empty(sum(sizes), n)
        self.slots = rotation(sizes, nvfp4_bytes(n, k), pool.device)

    def measure(self) -> Measurement:
        measurement = timing.time_on_device(dict(self.candidates()), self.pool.device)
        if roofline := roofline_microseconds(self.shape, runtime.device_name(self.pool.device)):
            measurement.times["floor"] = roofline
        return measurement

    def candidates(self) -> Candidates:
        yield "ours", self.ours(self.a, self.kernel)
        if self.kernel is None and capability(self.pool.device) == runtime.HOPPER:
            yield "ours_invariant", self.ours(self.a, None, batch_invariant=True)
        if self.name in SHAPES:  # A model's weights are too large to time with both input formats.
            yield "ours_fp4", self.ours(self.packed, self.kernel)

    def host_candidates(self) -> HostCandidates:
        """Only a name that ends in `_out` is given an output. The others allocate theirs."""

        def ours(a: Tensor | NVFP4Tensor, sizes: Tensor | list[int], **options: Any) -> Launch:
            weights = self._prepared(0, self.kernel, False)
            return partial(kernels.grouped_gemm, a, weights, sizes, **options)

        sizes = self.pool.int32(self.slots[-1].sizes)
        yield "ours", partial(ours, self.a, sizes)
        yield "ours_out", partial(ours, self.a, sizes, out=self.out)
        yield "ours_list", partial(ours, self.a, self.shape.group_sizes)
        yield "ours_fp4", partial(ours, self.packed, sizes, out_dtype=self.a.dtype)

    def ours(
        self, a: Tensor | NVFP4Tensor, kernel: str | None, batch_invariant: bool = False
    ) -> Candidate:
        def launch(slot: WeightSlot) -> Launch:
            weights = self._prepared(slot.copy, kernel, batch_invariant)
            sizes = self.pool.int32(slot.sizes)
            return partial(kernels.grouped_gemm, a, weights, sizes, out=self.out)

        def check(out: Tensor, name: str) -> None:
            sizes = self.shape.group_sizes
            reference = self.reference if a is self.a else runtime.Reference(a, self.w, sizes)
            reference.check(out, name)

        return Candidate(lambda: [launch(slot) for slot in self.slots], check)

    @cached_property
    def packed(self) -> NVFP4Tensor:
        return runtime.random_nvfp4(*self.a.shape, device=self.pool.device)

    @cached_property
    def reference(self) -> runtime.Reference:
        return runtime.Reference(self.a, self.w, self.shape.group_sizes)

    def _prepared(self, copy: int, kernel: str | None, invariant: bool) -> kernels.PreparedWeights:
        def make() -> kernels.PreparedWeights:
            return kernels.prepare(self.w, self.w.device, kernel=kernel, batch_invariant=invariant)

        return self.pool.get(("ours", kernel, invariant, copy), make)


class MoEComparison:
    """A name that ends in `_gemms` is that candidate's two GEMMs alone."""

    def __init__(self, name: str, pool: WeightPool, dtype: torch.dtype, kernel: str | None) -> None:
        self.name = name
        self.pool = pool
        self.kernel = kernel
        self.shape = shape = LAYER_SHAPES[name]
        self.x, self.ids, self.weights = random_tokens(shape, dtype, pool.device)
        self.gemm_inputs = [
            self.x.new_empty(self.ids.numel(), k).normal_() for *_, k in shape.projections
        ]
        sizes = self.ids.flatten().bincount(minlength=shape.experts).tolist()
        expert_bytes = 3 * nvfp4_bytes(shape.intermediate, shape.hidden)
        self.slots = rotation(sizes, expert_bytes, pool.device)

        gate_up, down = pool.weights
        halves = zip(gate_up.data.chunk(2, dim=1), gate_up.scales.chunk(2, dim=1), strict=True)
        gate, up = (NVFP4Tensor(*half, gate_up.global_scale) for half in halves)
        self._layer = MoELayer(gate=gate, up=up, down=down)

    def measure(self) -> Measurement:
        return timing.time_on_device(dict(self.candidates()), self.pool.device, _LAYER_REPLAYS)

    def candidates(self) -> Candidates:
        yield "ours", Candidate(lambda: [self._our_layer(slot) for slot in self.slots], self.check)
        yield "ours_gemms", Candidate(lambda: [self._our_gemms(slot) for slot in self.slots], None)

    def host_candidates(self) -> HostCandidates:
        yield "ours", lambda: self._our_layer(self.slots[-1])

    def check(self, out: Tensor, name: str) -> None:
        tokens = torch.linspace(0, len(self.x) - 1, _CHECKED_TOKENS).long().unique().tolist()
        expected = [
            token_reference(self._layer, self.x[t], self.ids[t], self.weights[t]) for t in tokens
        ]
        runtime.check_roughly(out[tokens], torch.stack(expected), name)

    def _our_layer(self, slot: WeightSlot) -> Launch:
        ids = self.pool.int32(slot.stand_ins)[self.ids]
        return partial(kernels.moe, self._prepared(slot.copy), self.x, ids, self.weights)

    def _our_gemms(self, slot: WeightSlot) -> Launch:
        """Both results are 16-bit, while the layer's first GEMM writes half or twice as much."""
        layer = self._prepared(slot.copy)
        pairs = zip(self.gemm_inputs, (layer.gate_up, layer.down), strict=True)
        gemms = [partial(kernels.grouped_gemm, a, w, self.pool.int32(slot.sizes)) for a, w in pairs]
        return partial(timing.run_all, gemms)

    def _prepared(self, copy: int) -> kernels.PreparedLayer:
        def make() -> kernels.PreparedLayer:
            return kernels.prepare(self._layer, self.pool.device, kernel=self.kernel)

        return self.pool.get(("ours", copy), make)
