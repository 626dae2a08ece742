"""Runs a MoE layer on its device."""

from itertools import pairwise

import torch
from torch import Tensor

from fp4serve_kernels._moe import cpu, gpu
from fp4serve_kernels._moe.call import MoECall, check_ids
from fp4serve_kernels._moe.layer import PreparedLayer
from fp4serve_kernels._native.library import EventTimer
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor
from fp4serve_kernels._utils.devices import CPU
from fp4serve_kernels._utils.dynamo import disable_dynamo
from fp4serve_kernels._utils.memory import placed


@disable_dynamo
def place_and_run(
    layer: PreparedLayer, x: Tensor | NVFP4Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype
) -> Tensor:
    """The arguments must have passed `check_moe_call`."""
    if ids.is_cpu or layer.device == CPU:
        check_ids(ids, layer.experts)
    call = place(layer, x, ids, weights, dtype)
    run_moe(call)
    return call.out if x.device == layer.device else call.out.to(x.device)


def place(
    layer: PreparedLayer, x: Tensor | NVFP4Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype
) -> MoECall:
    device = layer.device
    routing = placed(ids, device), placed(weights, device)
    out = torch.empty(*x.shape, dtype=dtype, device=device)
    if not isinstance(x, NVFP4Tensor):
        return MoECall(layer, placed(x, device), *routing, out)
    scale = x.global_scale
    scale = placed(scale, device) if isinstance(scale, Tensor) else scale
    return MoECall(layer, placed(x.data, device), *routing, out, placed(x.scales, device), scale)


def run_moe(call: MoECall, timer: EventTimer | None = None) -> list[str]:
    """Fill `call.out`, and return the name of each GEMM's kernel."""
    if not call.x.numel():
        return []
    return gpu.run(call, timer) if call.layer.on_gpu else cpu.run(call)


def moe_slot_bytes(layer: PreparedLayer) -> int:
    return gpu.slot_bytes(layer) if layer.on_gpu else cpu.slot_bytes(layer)


def run_moe_in_slices(
    call: MoECall, workspace_bytes: int, timer: EventTimer | None = None
) -> list[str]:
    """Run in as few equal slices of tokens as fit the workspace, which must hold one token."""
    tokens, top_k = call.ids.shape
    slices = -(-tokens // (workspace_bytes // (top_k * moe_slot_bytes(call.layer))))
    if slices <= 1:
        return run_moe(call, timer)
    cuts = pairwise(tokens * i // slices for i in range(slices + 1))
    return [kernel for cut in cuts for kernel in run_moe(call.part(slice(*cut)), timer)]
