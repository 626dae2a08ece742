"""Runs a layer on the CPU, quantising and rounding where the kernels in csrc/moe/ do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4serve_kernels._backends.cpu import Cpu, grouped_gemm
from fp4serve_kernels._moe.call import PADDING, MoECall, RouterWeightMode
from fp4serve_kernels._moe.layer import SWIGLU_OFFSETS, Activation, PreparedLayer
from fp4serve_kernels._nvfp4 import formats
from fp4serve_kernels._operands.problem import Problem


@torch.no_grad()
def run(call: MoECall) -> list[str]:
    layer = call.layer
    ids = call.ids.flatten()
    (slots,) = torch.nonzero(ids != PADDING, as_tuple=True)
    experts, order = (ids[slots] - layer.config.first_expert).sort(stable=True)
    slots = slots[order]  # Row r computes slots[r].
    sizes = experts.bincount(minlength=layer.down.spec.experts).tolist()

    with torch.autocast("cpu", enabled=False):
        gate_up = _gather(call, slots, sizes)
        grouped_gemm(gate_up)
        down = _activate(call, gate_up.out, experts, sizes)
        grouped_gemm(down)
        _combine(call, down.out, slots)
    return [Cpu.name] * 2 if len(slots) else []


def slot_bytes(layer: PreparedLayer) -> int:
    """Estimate a slot's peak memory, including torch's temporaries."""
    hidden, inner = layer.down.spec.n, layer.down.spec.k
    return 20 * hidden + 32 * inner + 128


def _gather(call: MoECall, slots: Tensor, sizes: list[int]) -> Problem:
    layer, x, scales = call.layer, call.x, call.x_scales
    row_scales = torch.ones(len(slots), dtype=torch.float64, device="cpu")
    tokens = slots // call.ids.shape[1]
    scale = call.device_scale
    if scale is not None:
        row_scales *= scale.flatten()[0] if call.token_scales is None else scale[tokens]
        if call.quantizes_x:
            routed, tokens = tokens.unique(return_inverse=True)
            x = x[routed]
            if call.router_weight_mode == RouterWeightMode.X:
                x = x * call.weights[routed].float()
            x, scales = _quantize(call, 0, x, scale[0].expand(len(routed)))
    if call.router_weight_mode == RouterWeightMode.SUMS:
        row_scales *= call.weights.flatten()[slots]
    sums = row_scales.new_empty((len(slots), layer.gate_up.spec.n), dtype=torch.float32)
    scales = None if scales is None else scales[tokens]
    return Problem(x[tokens], scales, layer.gate_up, sizes, sums, 0, call.host_scale, row_scales)


def _activate(call: MoECall, sums: Tensor, experts: Tensor, sizes: list[int]) -> Problem:
    layer = call.layer
    # torch's exp and erf round differently in a vectorised loop's tail, wherever that falls.
    pieces = sums.split(1) if layer.down.batch_invariant else [sums]
    activation = layer.config.activation
    values = torch.cat([apply_activation(activation, each).to(call.dtype) for each in pieces])
    out = values.new_empty((len(values), layer.down.spec.n))
    if layer.input_scales is None:
        return Problem(values, None, layer.down, sizes, out)
    row_scales = layer.input_scales[1:][experts]
    codes, scales = _quantize(call, 1, values, row_scales)
    return Problem(codes, scales, layer.down, sizes, out, row_scales=row_scales.double())


def apply_activation(activation: Activation, sums: Tensor) -> Tensor:
    """Turn float32 [rows, gate then up] into [rows, I]."""
    name, limit, alpha = activation
    if name == "relu2":
        return sums.clamp(min=0).square()
    gate, up = sums.chunk(2, dim=-1)
    if name not in SWIGLU_OFFSETS:
        return F.gelu(gate, approximate={"geglu": "none", "geglu_tanh": "tanh"}[name]) * up
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + SWIGLU_OFFSETS[name])


def _quantize(call: MoECall, stage: int, rows: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    if call.clipped is not None:
        call.clipped[stage] += formats.count_clipped(rows, scales)
    codes, block_scales = formats.encode(rows[:, None], scales)
    return codes[:, 0], block_scales[:, 0].view(torch.float8_e4m3fn)


def _combine(call: MoECall, results: Tensor, slots: Tensor) -> None:
    slot_rows = torch.full_like(call.ids, PADDING, dtype=torch.int64)
    slot_rows.view(-1)[slots] = torch.arange(len(slots), device="cpu")
    total = torch.zeros_like(call.out, dtype=torch.float32)
    for rows, weights in zip(slot_rows.T, call.weights.T, strict=True):
        routed = rows != PADDING
        terms = results[rows[routed]].float()
        if call.router_weight_mode == RouterWeightMode.RESULTS:
            terms *= weights[routed, None]
        total[routed] += terms
    call.out.copy_(total)
