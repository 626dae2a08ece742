"""A MoE layer made of a baseline's grouped GEMMs, with torch.compile fusing the other stages."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4serve_server.cli.bench.reference import random_tokens
from fp4serve_server.cli.bench.shapes import MoEShape

Gemm = Callable[[Tensor, Tensor], Tensor]  # It takes sorted rows and their groups' E + 1 offsets.


def layer(gemms: Sequence[Gemm], experts: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    sorted_ids, slots = ids.flatten().sort()
    rows, slot_rows, offsets = _compiled(_gather)(x, sorted_ids, slots, experts)
    gate_up, down = gemms
    results = down(_compiled(_activate)(gate_up(rows, offsets)), offsets)
    out: Tensor = _compiled(_combine)(results, slot_rows, weights)
    return out


def precompile(shape: MoEShape, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    """Fill torch's disk cache. Run each shape in its own process, since one compiles serially."""
    from torch._inductor import config

    config.compile_threads = 1  # Otherwise each process would start a pool of its own.
    if device.type == "cuda":
        torch.cuda.set_device(device)
    gemms = [lambda a, _, n=n: a.new_zeros(len(a), n) for _, n, _ in shape.projections]
    for dtype in dtypes:
        torch.compiler.reset()
        layer(gemms, shape.experts, *random_tokens(shape, dtype, device))


@functools.cache
def _compiled(stage: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler is loaded on first use, so that it cannot disturb the earlier steps."""
    return torch.compile(stage, dynamic=False, fullgraph=True)


def _gather(x: Tensor, ids: Tensor, slots: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    slot_rows = torch.empty_like(slots).index_put([slots], torch.arange(len(ids), device=x.device))
    starts = torch.arange(experts + 1, dtype=ids.dtype, device=x.device)
    offsets = torch.searchsorted(ids, starts, out_int32=True)
    return x[slots // (len(ids) // len(x))], slot_rows, offsets


def _activate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up


def _combine(results: Tensor, slot_rows: Tensor, weights: Tensor) -> Tensor:
    terms = results[slot_rows.view(weights.shape)] * weights[..., None]
    return terms.sum(1).to(results.dtype)
