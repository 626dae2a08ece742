"""A MoE layer made of a peer's grouped GEMMs, with torch.compile fusing the stages around them."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4serve_server.cli.bench.shapes import LayerShape

Gemm = Callable[[Tensor, Tensor], Tensor]  # of sorted rows, and the E + 1 offsets of their groups


def layer(gemms: Sequence[Gemm], experts: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    sorted_ids, slots = ids.flatten().sort()
    rows, slot_rows, offsets = _gather(x, sorted_ids, slots, experts)
    gate_up, down = gemms
    return _combine(down(_activate(gate_up(rows, offsets)), offsets), slot_rows, weights)


def compile_into_cache(shape: LayerShape, dtypes: Sequence[torch.dtype], device: str) -> None:
    """For a process of its own, since one process compiles only one thing at a time."""
    from torch._inductor import config

    config.compile_threads = 1  # or each of these processes would start a pool of its own
    if device != "cpu":
        torch.cuda.set_device(device)

    def stand_in(n: int) -> Gemm:
        return lambda a, _: a.new_zeros(len(a), n)

    gemms = [stand_in(n) for _, n, _ in shape.projections]
    weights, ids = torch.rand(shape.tokens, shape.experts, device=device).topk(shape.top_k)
    for dtype in dtypes:
        torch.compiler.reset()
        x = torch.zeros(shape.tokens, shape.hidden, dtype=dtype, device=device)
        layer(gemms, shape.experts, x, ids.int(), weights)


@torch.compile(dynamic=False, fullgraph=True)
def _gather(x: Tensor, ids: Tensor, slots: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    slot_rows = torch.empty_like(slots).index_put([slots], torch.arange(len(ids), device=x.device))
    starts = torch.arange(experts + 1, dtype=ids.dtype, device=x.device)
    offsets = torch.searchsorted(ids, starts, out_int32=True)
    return x[slots // (len(ids) // len(x))], slot_rows, offsets


@torch.compile(dynamic=False, fullgraph=True)
def _activate(sums: Tensor) -> Tensor:
    gate, up = sums.chunk(2, dim=1)
    return F.silu(gate) * up


@torch.compile(dynamic=False, fullgraph=True)
def _combine(results: Tensor, slot_rows: Tensor, weights: Tensor) -> Tensor:
    terms = results[slot_rows.view(weights.shape)] * weights[..., None]
    return terms.sum(1).to(results.dtype)
