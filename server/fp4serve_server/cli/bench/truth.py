"""What the benchmarks' GEMMs and layers, which are plain SwiGLU, should give."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4serve_kernels import MoELayer, NVFP4Tensor
from fp4serve_kernels.runtime import Reference


def gemm_reference(a: Tensor, w: NVFP4Tensor, sizes: Sequence[int]) -> Reference:
    """Decodes only the experts that have rows."""
    active = [expert for expert, size in enumerate(sizes) if size]
    if len(active) < len(sizes):
        global_scales = torch.as_tensor(w.global_scale).expand(len(sizes))
        parts = (w.data, w.scales.view(torch.uint8), global_scales)
        data, scales, global_scales = (torch.stack([part[e] for e in active]) for part in parts)
        w = NVFP4Tensor(data, scales, global_scales)
    return Reference(a, w, [sizes[expert] for expert in active])


def layer_output(layer: MoELayer, token: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """For one token, in float64."""
    assert layer.gate is not None
    total = torch.zeros_like(x := token.double())
    for expert, weight in zip(ids.tolist(), weights, strict=True):
        gate, up = (w[expert].dequantize().double() @ x for w in (layer.gate, layer.up))
        total += weight * (layer.down[expert].dequantize().double() @ (F.silu(gate) * up))
    return total
