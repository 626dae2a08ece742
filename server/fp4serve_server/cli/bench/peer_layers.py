"""A MoE layer made of a peer's grouped GEMMs, with torch.compile fusing the stages around them."""

import json
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor
from fp4serve_server.cli.bench import peers

Gemm = Callable[[Tensor, Tensor], Tensor]  # of sorted rows, and the E + 1 offsets of their groups
MakeGemm = Callable[[NVFP4Tensor, int, torch.dtype], Gemm]  # for this many rows


def layer(gemms: Sequence[Gemm], experts: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    sorted_ids, slots = ids.flatten().sort()
    rows, slot_rows, offsets = _gather(x, sorted_ids, slots, experts)
    gate_up, down = gemms
    return _combine(down(_activate(gate_up(rows, offsets)), offsets), slot_rows, weights)


def humming(w: NVFP4Tensor, rows: int, dtype: torch.dtype) -> Gemm:
    """With the configuration that its own heuristics choose."""
    from humming.tune import get_heuristics_config

    held = peers.humming_weights(w, dtype)
    config = get_heuristics_config(held.humming_config, rows, gemm_type="grouped_contiguous")
    options = {"compute_config": peers.HUMMING_GROUPED, "tuning_config": json.dumps(config)}
    return lambda a, offsets: held(a, expert_layout=offsets, **options)


def grouped_mm(w: NVFP4Tensor, rows: int, dtype: torch.dtype) -> Gemm:
    dense = peers.dense_weights(w, dtype).mT
    return lambda a, offsets: F.grouped_mm(a, dense, offs=offsets[1:])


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
