"""From a caller's tensors, wherever and however they lie, to a layer's output."""

from itertools import pairwise

import torch
from torch import Tensor

from fp4serve_kernels._layers import cpu, gpu
from fp4serve_kernels._layers.call import LayerCall, check_ids
from fp4serve_kernels._layers.prepared import PreparedLayer
from fp4serve_kernels._machine import devices
from fp4serve_kernels._machine.memory import placed
from fp4serve_kernels._machine.stopwatch import Stopwatch
from fp4serve_kernels._machine.untraced import untraced
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor


@untraced
def place_and_run(
    layer: PreparedLayer, x: Tensor | NVFP4Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype
) -> Tensor:
    """For arguments that have passed `check_routing`."""
    if ids.is_cpu or layer.device == devices.CPU:
        check_ids(ids, layer.experts)
    call = place(layer, x, ids, weights, dtype)
    run(call)
    return call.out if x.device == layer.device else call.out.to(x.device)


def place(
    layer: PreparedLayer, x: Tensor | NVFP4Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype
) -> LayerCall:
    device = layer.device
    routing = placed(ids, device), placed(weights, device)
    out = torch.empty(*x.shape, dtype=dtype, device=device)
    if not isinstance(x, NVFP4Tensor):
        return LayerCall(layer, placed(x, device), *routing, out)
    scale = x.global_scale
    scale = placed(scale, device) if isinstance(scale, Tensor) else scale
    return LayerCall(layer, placed(x.data, device), *routing, out, placed(x.scales, device), scale)


def run(call: LayerCall, stopwatch: Stopwatch | None = None) -> list[str]:
    """Fills `out`. Returns the kernel of each GEMM."""
    if not call.x.numel():
        return []
    return gpu.run(call, stopwatch) if devices.gpu_of(call.layer.device) else cpu.run(call)


def slot_bytes(layer: PreparedLayer) -> int:
    return gpu.slot_bytes(layer) if devices.gpu_of(layer.device) else cpu.slot_bytes(layer)


def run_in_slices(
    call: LayerCall, workspace_bytes: int, stopwatch: Stopwatch | None = None
) -> list[str]:
    """In as few even runs of tokens as the workspace allows. It must have room for one token."""
    tokens, top_k = call.ids.shape
    slices = -(-tokens // (workspace_bytes // (top_k * slot_bytes(call.layer))))
    if slices <= 1:
        return run(call, stopwatch)
    cuts = pairwise(tokens * i // slices for i in range(slices + 1))
    return [kernel for cut in cuts for kernel in run(call.part(slice(*cut)), stopwatch)]
