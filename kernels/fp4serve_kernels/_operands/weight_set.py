"""Weights as a caller gives them, and the checks that they must pass."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels._nvfp4.checks import (
    MAX_EXTENT,
    MAX_GROUPS,
    check_block_scales,
    check_global_scales,
    describe,
    refuse_any,
)
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor
from fp4serve_kernels._operands.weights import Layout, WeightSpec


class WeightPart(NamedTuple):
    codes: Tensor  # uint8 [E, N, K/2]
    scales: Tensor  # uint8 [E, N, K/16]
    global_scales: Tensor  # float32 [E]
    bias: Tensor | None  # float32 [E, N]


@dataclass(frozen=True)
class WeightSet:
    """Checked weights, row-major, wherever the caller keeps them."""

    parts: tuple[
        WeightPart, ...
    ]  # one; or two, such as gate and up, that follow each other along N

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, _, half_k = self.parts[0].codes.shape
        return experts, sum(part.codes.shape[1] for part in self.parts), 2 * half_k

    def spec(self, layout: Layout) -> WeightSpec:
        has_bias = any(part.bias is not None for part in self.parts)
        return WeightSpec(*self.shape, self.parts[0].codes.shape[1], int(has_bias), int(layout))


def check_weight_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """[E, N, K] of a weight set, or of one matrix."""
    if len(shape) not in (2, 3) or not all(0 < extent <= MAX_EXTENT for extent in shape):
        raise ValueError(f"weights must be a non-empty [E, N, K] or [N, K], not {list(shape)}")
    experts, n, k = (1, *shape)[-3:]
    if experts > MAX_GROUPS:
        raise ValueError(f"weights have {experts} experts, and the limit is {MAX_GROUPS}")
    return experts, n, k


def check_weights(w: object, bias: object = None) -> WeightSet:
    if not isinstance(w, NVFP4Tensor):
        raise TypeError(f"weights must be an NVFP4Tensor, not {describe(w)}: see quantize()")
    experts, n, _ = check_weight_shape(w.shape)
    check_block_scales(w.scales, "weights.scales", allow_nan=False)
    global_scales = torch.as_tensor(w.global_scale, dtype=torch.float32)
    check_global_scales(global_scales, "weights.global_scale")
    if bias is not None:
        if not isinstance(bias, Tensor) or not bias.is_floating_point():
            raise TypeError(f"bias must be a floating-point tensor, not {describe(bias)}")
        if bias.shape != w.shape[:-1]:
            raise ValueError(f"bias has shape {list(bias.shape)}, not {list(w.shape[:-1])}")
        bias = bias.detach().float()
        refuse_any(~bias.isfinite(), bias, "bias", "a bias must be finite")
        bias = bias.reshape(experts, n)
    part = WeightPart(
        codes=w.data.reshape(experts, n, -1),
        scales=w.scales.view(torch.uint8).reshape(experts, n, -1),
        global_scales=global_scales.reshape(-1).expand(experts),
        bias=bias,
    )
    return WeightSet((part,))
