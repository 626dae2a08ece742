"""Tests whole layers against the CPU's, which shares no kernel with them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from typing import Any, Literal

import torch
from torch import Tensor

from fp4serve_kernels._backends.base import KernelConfig
from fp4serve_kernels._dispatch.resident import repack
from fp4serve_kernels._dispatch.selftest.cases import GuardedOutput
from fp4serve_kernels._moe import cpu, gpu
from fp4serve_kernels._moe.call import PADDING, MoECall
from fp4serve_kernels._moe.layer import (
    ACTIVATIONS,
    LayerSource,
    MoELayer,
    PreparedLayer,
    check_layer,
)
from fp4serve_kernels._moe.run import place
from fp4serve_kernels._nvfp4.tensor import MAX_GROUPS, NVFP4Tensor
from fp4serve_kernels._operands.problem import FP4, OPERAND_DTYPES, OUT_DTYPES
from fp4serve_kernels._operands.sample import WrongResultError, random_nvfp4
from fp4serve_kernels._operands.weights import Layout
from fp4serve_kernels._utils.devices import CPU

_WIDER_THAN_A_CTA = 2064
_FIRST_EXPERT = 5
# Each of the first three tokens has something odd about it.
_IDLE, _NAN, _STRAY = range(3)


@dataclass(frozen=True)
class LayerSpec:
    name: str
    fp4: bool = False
    activation: str = "swiglu"
    limit: float | None = None
    biases: bool = True
    router_weight_on_input: bool = False
    packed: Literal["host", "device", "tokens"] | None = None  # It says where x's global scale is.
    dtype: torch.dtype = torch.bfloat16
    ids_dtype: torch.dtype = torch.int32
    weights_dtype: torch.dtype = torch.float32
    out_dtype: torch.dtype = torch.float32
    tokens: int = 20
    top_k: int = 2
    experts: int = 3
    hidden: int = 80
    inner: int = 48
    padding: float = 0.1  # This share of the slots is padding.


def layer_cases(device: torch.device, layouts: Collection[Layout]) -> Sequence["LayerCase"]:
    torch.manual_seed(0)
    return [LayerCase(spec, device, layouts) for spec in _specs()]


def _specs() -> list[LayerSpec]:
    """Together these take every branch of the kernels in csrc/moe/."""
    types = cycle(product((torch.int32, torch.int64), OUT_DTYPES, OUT_DTYPES))
    specs = [
        LayerSpec(
            f"{activation} in {str(dtype).removeprefix('torch.')}",
            fp4,
            activation,
            dtype=dtype,
            ids_dtype=ids,
            weights_dtype=weights,
            out_dtype=out,
        )
        for (fp4, activation, dtype), (ids, weights, out) in zip(
            product((False, True), ACTIVATIONS, OPERAND_DTYPES), types, strict=False
        )
    ]
    for fp4 in (False, True):
        specs += [
            LayerSpec("a limit and no bias", fp4, limit=0.75, biases=False),
            LayerSpec("one router weight on the input", fp4, router_weight_on_input=True, top_k=1),
            LayerSpec("router weights on the input", fp4, router_weight_on_input=True),
            LayerSpec("packed x", fp4, packed="host" if fp4 else "device"),
            LayerSpec("a scale for each token", fp4, packed="tokens", router_weight_on_input=True),
        ]
    wide = _WIDER_THAN_A_CTA
    return [
        *specs,
        LayerSpec("wide tokens", fp4=True, tokens=10, top_k=1, hidden=wide, inner=16),
        LayerSpec("wide experts", fp4=True, tokens=10, top_k=1, hidden=16, inner=wide),
        # The sort takes 8,192 slots at once, and has a thread for each expert.
        LayerSpec(
            "many slots and experts",
            fp4=True,
            tokens=10,
            top_k=1000,
            experts=MAX_GROUPS,
            hidden=16,
            inner=16,
            padding=0.995,
        ),
    ]


class LayerCase:
    def __init__(self, spec: LayerSpec, device: torch.device, layouts: Collection[Layout]) -> None:
        self.name = f"{spec.name}, with {'FP4' if spec.fp4 else '16-bit'} activations"
        self._spec = spec
        source = _random_layer(spec)
        self._layers = {layout: repack_layer(source, device, layout) for layout in layouts}
        self._x = _random_tokens(spec)
        self._token_scales = (1 + torch.rand(spec.tokens)) / 8
        self._ids, self._weights = _random_routing(spec)

        self._expected = self._call(repack_layer(source, CPU, Layout.BLOCKED))
        cpu.run(self._expected)
        # The CPU never meets an id that the layer does not hold, which makes its token NaN.
        self._ids[_STRAY, 0] = _FIRST_EXPERT + spec.experts
        self._expected.out[_STRAY] = torch.nan

    def run(self, variant: KernelConfig) -> None:
        spec = self._spec
        operands = (FP4, torch.bfloat16) if spec.fp4 else (spec.dtype,)
        if variant.operand_dtype not in operands:
            return
        call = self._call(self._layers[variant.layout])
        output = GuardedOutput(spec.tokens, spec.hidden, spec.out_dtype, call.layer.device)
        call.out = output.out
        gpu.run(call, forced=variant)
        self.check(call.out.cpu())
        output.check_guard(self.name)
        counted, expected = call.clipped, self._expected.clipped
        if counted is not None and expected is not None and not counted.cpu().equal(expected):
            raise WrongResultError(
                f"{self.name}: it counted {counted.tolist()} clipped blocks for {expected.tolist()}"
            )

    def check(self, out: Tensor) -> None:
        """A sum may round the other way, so a token may be off by a 16-bit ulp in relative L2.

        With FP4 activations that now and then changes a code, so one in ten may be off by 10%.
        """
        got, expected = out.double(), self._expected.out.double()
        distance = (got - expected).masked_fill(got.isnan() & expected.isnan(), 0).norm(dim=1)
        size = expected.nan_to_num(0).norm(dim=1)
        ulp = max(torch.finfo(dtype).eps for dtype in (self._spec.dtype, out.dtype))
        wrong = int((~(distance <= ulp * size)).sum())
        allowed = len(out) // 10 if self._spec.fp4 else 0
        if wrong > allowed or not (distance <= size / 10).all():
            raise WrongResultError(f"{self.name}: {wrong} of {len(out)} tokens are wrong")

    def _call(self, layer: PreparedLayer) -> MoECall:
        spec, device = self._spec, layer.device
        call = place(layer, self._x, self._ids, self._weights, spec.out_dtype)
        if spec.packed == "device":
            call.x_global_scale = torch.tensor(call.x_global_scale, device=device)
        elif spec.packed == "tokens":
            call.x_global_scale, call.token_scales = 1.0, self._token_scales.to(device)
        if spec.biases:  # The counters are optional, so some cases go without.
            call.clipped = torch.zeros(2, dtype=torch.int64, device=device)
        return call


def _random_layer(spec: LayerSpec) -> LayerSource:
    """Values stay near 1, and the input scales are small enough to clip a few blocks."""
    shapes = {"up": (spec.inner, spec.hidden), "down": (spec.hidden, spec.inner)}
    if spec.activation != "relu2":
        shapes["gate"] = shapes["up"]
    parts: dict[str, Any] = {}
    for name, (n, k) in shapes.items():
        w = random_nvfp4(spec.experts, n, k)
        parts[name] = NVFP4Tensor(w.data, w.scales, w.global_scale / math.sqrt(k))
        parts[f"{name}_bias"] = torch.randn(spec.experts, n) / 2 if spec.biases else None
    layer = MoELayer(
        **parts,
        activation=spec.activation,
        limit=spec.limit,
        input_scale=2.0**-10,
        down_input_scale=(1 + torch.rand(spec.experts)) / 1024,
        router_weight_on_input=spec.router_weight_on_input,
        first_expert=_FIRST_EXPERT,
    )
    return check_layer(layer, "fp4" if spec.fp4 else "16bit")


def _random_tokens(spec: LayerSpec) -> Tensor | NVFP4Tensor:
    if spec.packed:
        return random_nvfp4(spec.tokens, spec.hidden)
    x = torch.randn(spec.tokens, spec.hidden).to(spec.dtype)
    x[_IDLE] = 1000  # This would count as clipped if the token were not padding.
    x[_NAN, 3] = torch.nan
    return x


def _random_routing(spec: LayerSpec) -> tuple[Tensor, Tensor]:
    shape = spec.tokens, spec.top_k
    ids = torch.randint(spec.experts, shape, dtype=spec.ids_dtype) + _FIRST_EXPERT
    ids[torch.rand(shape) < spec.padding] = PADDING
    ids[[_IDLE, _STRAY]] = PADDING
    ids[[_NAN, -1], -1] = _FIRST_EXPERT + spec.experts - 1
    weights = (torch.rand(shape) + 0.25).masked_fill(ids == PADDING, torch.nan)
    return ids, weights.to(spec.weights_dtype)


def repack_layer(source: LayerSource, device: torch.device, layout: Layout) -> PreparedLayer:
    gate_up, down = (repack(weights, device, layout) for weights in (source.gate_up, source.down))
    scales = None if source.input_scales is None else source.input_scales.to(device)
    return PreparedLayer(gate_up, down, scales, source.config)
