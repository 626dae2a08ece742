"""What the benchmarks' layers, which are plain SwiGLU, should give."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4serve_kernels import MoELayer


def layer_output(layer: MoELayer, token: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """For one token, in float64."""
    assert layer.gate is not None
    total = torch.zeros_like(x := token.double())
    for expert, weight in zip(ids.tolist(), weights, strict=True):
        gate, up = (w[expert].dequantize().double() @ x for w in (layer.gate, layer.up))
        total += weight * (layer.down[expert].dequantize().double() @ (F.silu(gate) * up))
    return total
