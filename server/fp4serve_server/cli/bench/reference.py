"""Random tokens for the benchmarks' SwiGLU layers, and float64 references for their results."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4serve_kernels import MoELayer
from fp4serve_server.cli.bench.shapes import MoEShape


def random_tokens(
    shape: MoEShape, dtype: torch.dtype, device: torch.device | str = "cpu"
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the x, topk_ids and topk_weights of a call with uniform routing."""
    weights, ids = torch.rand(shape.tokens, shape.experts, device=device).topk(shape.top_k)
    x = torch.randn(shape.tokens, shape.hidden, device=device) / shape.hidden**0.5
    return x.to(dtype), ids.int(), weights / weights.sum(1, keepdim=True)


def token_reference(layer: MoELayer, token: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    assert layer.gate is not None
    x = token.double()
    total = torch.zeros_like(x)
    for expert, weight in zip(ids.tolist(), weights, strict=True):
        gate, up = (w[expert].dequantize().double() @ x for w in (layer.gate, layer.up))
        total += weight * (layer.down[expert].dequantize().double() @ (F.silu(gate) * up))
    return total
