"""A layer on the CPU. It quantises and rounds where the kernels in csrc/moe/ do."""

import torch
from torch import Tensor

from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._moe.call import PADDING, MoECall, RouterWeightMode
from fp4serve_kernels._moe.prepared import PreparedLayer
from fp4serve_kernels._nvfp4 import quantizer
from fp4serve_kernels._operands.problem import Problem


@torch.no_grad()
def run(call: MoECall) -> list[str]:
    layer = call.layer
    ids = call.ids.flatten()
    (slots,) = torch.nonzero(ids != PADDING, as_tuple=True)
    experts, order = (ids[slots] - layer.config.first_expert).sort(stable=True)
    slots = slots[order]  # of each row
    sizes = experts.bincount(minlength=len(layer.experts)).tolist()

    first = _gather(call, slots, sizes)
    kernels = selector.run_gemms([first])
    second = _activate(call, first.out, experts, sizes)
    kernels += selector.run_gemms([second])
    _combine(call, second.out, slots)
    return kernels


def slot_bytes(layer: PreparedLayer) -> int:
    """About the most memory that a slot takes, counting torch's float32 temporaries and indices."""
    _, inner, hidden = layer.shape
    return 20 * hidden + 32 * inner + 128


def _gather(call: MoECall, slots: Tensor, sizes: list[int]) -> Problem:
    layer, x, scales = call.layer, call.x, call.x_scales
    row_scales = torch.ones(len(slots), dtype=torch.float32, device="cpu")
    tokens = slots // call.ids.shape[1]
    if (scale := call.device_scale) is not None:
        row_scales *= scale.flatten()[0] if call.token_scales is None else scale[tokens]
        if call.quantizes_x:
            routed, tokens = tokens.unique(return_inverse=True)
            x = x[routed]
            if call.router_weight_mode == RouterWeightMode.X:
                x = x * call.weights[routed].float()
            x, scales = _quantize(call, 0, x, scale[0].expand(len(routed)))
    if call.router_weight_mode == RouterWeightMode.SUMS:
        row_scales *= call.weights.flatten()[slots]
    sums = row_scales.new_empty((len(slots), layer.gate_up.spec.n))
    scales = None if scales is None else scales[tokens]
    return Problem(x[tokens], scales, layer.gate_up, sizes, sums, 0, call.host_scale, row_scales)


def _activate(call: MoECall, sums: Tensor, experts: Tensor, sizes: list[int]) -> Problem:
    layer = call.layer
    # torch's exp and erf round differently in a vectorised loop's tail, wherever that falls.
    pieces = sums.split(1) if layer.batch_invariant else [sums]
    with torch.autocast("cpu", enabled=False):  # under which cat refuses the other 16-bit dtype
        values = torch.cat([layer.config.activation.apply(each).to(call.dtype) for each in pieces])
    out = values.new_empty((len(values), layer.down.spec.n))
    if layer.input_scales is None:
        return Problem(values, None, layer.down, sizes, out)
    row_scales = layer.input_scales[1:][experts]
    codes, scales = _quantize(call, 1, values, row_scales)
    return Problem(codes, scales, layer.down, sizes, out, row_scales=row_scales)


def _quantize(call: MoECall, stage: int, rows: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    if call.clipped is not None:
        call.clipped[stage] += quantizer.count_clipped(rows, scales)
    codes, block_scales = quantizer.encode(rows[:, None], scales)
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
