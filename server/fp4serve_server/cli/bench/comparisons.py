"""The candidates that are timed on a GEMM shape or a MoE shape, and the inputs that they share."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels import (
    MoELayer,
    NVFP4Tensor,
    PreparedLayer,
    PreparedWeights,
    grouped_gemm,
    moe,
    prepare,
)
from fp4serve_kernels.runtime import (
    HOPPER,
    Reference,
    check_roughly,
    device_name,
    gpu_of,
    random_nvfp4,
)
from fp4serve_server.cli.bench.cold_l2 import WeightPool, WeightSlot, rotation
from fp4serve_server.cli.bench.reference import gemm_reference, random_tokens, token_reference
from fp4serve_server.cli.bench.roofline import nvfp4_bytes, roofline_microseconds
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, SHAPES, gemm_shape
from fp4serve_server.cli.bench.timing import Candidate, Launch, Measurement, time_on_device

_CHECKED_TOKENS = 3
_LAYER_REPLAYS = 15  # A layer's time differs from its GEMMs' by as little as 1%.

Candidates = Iterator[tuple[str, Candidate]]
HostCandidates = Iterator[tuple[str, Callable[[], Launch]]]


def is_hopper(device: torch.device) -> bool:
    gpu = gpu_of(device)
    return gpu is not None and gpu.capability == HOPPER


class RotatedCall(NamedTuple):
    """One call of a rotation, with its int32 routing on the device."""

    copy: int
    stand_ins: Tensor  # [E]
    sizes: Tensor  # [E]
    offsets: Tensor  # [E + 1]


def _rotated_calls(sizes: list[int], expert_bytes: int, device: torch.device) -> list[RotatedCall]:
    def on_device(slot: WeightSlot) -> RotatedCall:
        moved = slot.sizes(sizes)
        stand_ins = [slot.experts.get(expert, expert) for expert in range(len(sizes))]
        lists = (stand_ins, moved, [0, *accumulate(moved)])
        return RotatedCall(slot.copy, *(torch.tensor(x, device=device).int() for x in lists))

    return [on_device(slot) for slot in rotation(sizes, expert_bytes, device)]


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
        self.calls = _rotated_calls(sizes, nvfp4_bytes(n, k), pool.device)

    def measure(self) -> Measurement:
        measurement = time_on_device(dict(self.candidates()), self.pool.device)
        if roofline := roofline_microseconds(self.shape, device_name(self.pool.device)):
            measurement.times["floor"] = roofline
        return measurement

    def candidates(self) -> Candidates:
        yield "ours", self.ours(self.a, self.kernel)
        if self.kernel is None and is_hopper(self.pool.device):
            yield "ours_invariant", self.ours(self.a, None, batch_invariant=True)
        if self.name in SHAPES:  # A model's weights are too large to time in every form.
            yield "ours_fp4", self.ours(self.packed, self.kernel)

    def host_candidates(self) -> HostCandidates:
        """Only a name that ends in `_out` is given an output. The others allocate theirs."""

        def ours(a: Tensor | NVFP4Tensor, sizes: Tensor | list[int], **options: object) -> Launch:
            call: Callable[..., Tensor] = grouped_gemm
            return partial(call, a, self._prepared(0, self.kernel, False), sizes, **options)

        sizes = self.calls[-1].sizes
        yield "ours", partial(ours, self.a, sizes)
        yield "ours_out", partial(ours, self.a, sizes, out=self.out)
        yield "ours_list", partial(ours, self.a, self.shape.group_sizes)
        yield "ours_fp4", partial(ours, self.packed, sizes, out_dtype=self.a.dtype)

    def ours(
        self, a: Tensor | NVFP4Tensor, kernel: str | None, batch_invariant: bool = False
    ) -> Candidate:
        def launch(call: RotatedCall) -> Launch:
            weights = self._prepared(call.copy, kernel, batch_invariant)
            return partial(grouped_gemm, a, weights, call.sizes, out=self.out)

        def check(out: Tensor, name: str) -> None:
            sizes = self.shape.group_sizes
            (self.reference if a is self.a else Reference(a, self.w, sizes)).check(out, name)

        return Candidate(lambda: [launch(call) for call in self.calls], check)

    @cached_property
    def packed(self) -> NVFP4Tensor:
        return random_nvfp4(*self.a.shape, device=self.pool.device)

    @cached_property
    def reference(self) -> Reference:
        return gemm_reference(self.a, self.w, self.shape.group_sizes)

    def _prepared(self, copy: int, kernel: str | None, batch_invariant: bool) -> PreparedWeights:
        def make() -> PreparedWeights:
            return prepare(self.w, self.pool.device, kernel=kernel, batch_invariant=batch_invariant)

        return self.pool.get(("ours", kernel, batch_invariant, copy), make)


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
        self.calls = _rotated_calls(sizes, expert_bytes, pool.device)

        gate_up, down = pool.weights
        halves = zip(gate_up.data.chunk(2, dim=1), gate_up.scales.chunk(2, dim=1), strict=True)
        gate, up = (NVFP4Tensor(*half, gate_up.global_scale) for half in halves)
        self._layer = MoELayer(gate=gate, up=up, down=down)

    def measure(self) -> Measurement:
        return time_on_device(dict(self.candidates()), self.pool.device, _LAYER_REPLAYS)

    def candidates(self) -> Candidates:
        yield "ours", Candidate(lambda: [self._our_layer(call) for call in self.calls], self.check)
        yield "ours_gemms", Candidate(lambda: [self._our_gemms(call) for call in self.calls], None)

    def host_candidates(self) -> HostCandidates:
        yield "ours", lambda: self._our_layer(self.calls[-1])

    def check(self, out: Tensor, name: str) -> None:
        tokens = torch.linspace(0, len(self.x) - 1, _CHECKED_TOKENS).long().unique().tolist()
        expected = [
            token_reference(self._layer, self.x[t], self.ids[t], self.weights[t]) for t in tokens
        ]
        check_roughly(out[tokens], torch.stack(expected), name)

    def _our_layer(self, call: RotatedCall) -> Launch:
        ids = call.stand_ins[self.ids]
        return partial(moe, self._prepared(call.copy), self.x, ids, self.weights)

    def _our_gemms(self, call: RotatedCall) -> Launch:
        """Both results are 16-bit, while the layer's first GEMM writes half or twice as much."""
        layer = self._prepared(call.copy)

        def launch() -> Tensor:
            grouped_gemm(self.gemm_inputs[0], layer.gate_up, call.sizes)
            return grouped_gemm(self.gemm_inputs[1], layer.down, call.sizes)

        return launch

    def _prepared(self, copy: int) -> PreparedLayer:
        return self.pool.get(
            ("ours", copy), lambda: prepare(self._layer, self.pool.device, kernel=self.kernel)
        )
