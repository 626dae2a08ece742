"""A layer on a GPU: the workspace and the two GEMMs that one native call is given."""

from functools import partial

import torch
from torch import Tensor

from fp4serve_kernels import chooser
from fp4serve_kernels.backends import Variant
from fp4serve_kernels.backends.cuda import CudaBackend
from fp4serve_kernels.formats import BLOCK
from fp4serve_kernels.layers.activation import NAMES
from fp4serve_kernels.layers.call import LayerCall, Weighing
from fp4serve_kernels.layers.prepared import PreparedLayer
from fp4serve_kernels.native import abi, library
from fp4serve_kernels.native.library import address
from fp4serve_kernels.problem import Problem
from fp4serve_kernels.stopwatch import Stopwatch
from fp4serve_kernels.weights import PreparedWeights


def run(call: LayerCall, stopwatch: Stopwatch | None = None) -> list[str]:
    layer, rows, dtype = call.layer, call.ids.numel(), call.dtype
    new = partial(torch.empty, device=layer.device)
    sizes = new(len(layer.experts), dtype=torch.int32)

    def problem(weights: PreparedWeights, out: Tensor, packed: bool, scaled: bool) -> Problem:
        k = weights.spec.k
        return Problem(
            new((rows, k // 2), dtype=torch.uint8) if packed else new((rows, k), dtype=dtype),
            new((rows, k // BLOCK), dtype=torch.uint8) if packed else None,
            weights,
            sizes,
            out,
            row_scales=new(rows, dtype=torch.float32) if scaled else None,
            skips_uncovered=True,
        )

    fp4, packed = layer.input_scales is not None, call.x_scales is not None
    sums = new((rows, layer.gate_up.spec.n), dtype=torch.float32)
    scaled = call.device_scale is not None or call.weighing == Weighing.SUMS
    gate_up = problem(layer.gate_up, sums, fp4 or packed, scaled)
    gate_up.a_global_scale = call.host_scale
    # The gathered rows are spent before the experts' outputs are written.
    results = new((rows, layer.down.spec.n), dtype=dtype) if fp4 or packed else gate_up.a
    problems = (gate_up, problem(layer.down, results, fp4, fp4))

    variants = [chooser.variant_for(each) for each in problems]
    first, second = map(_plan, variants, problems)
    slot_rows = new(rows + 1, dtype=torch.int32)
    library.moe(_arguments(call, slot_rows), first, second, stopwatch.lap() if stopwatch else None)
    return [variant.name for variant in variants]


def slot_bytes(layer: PreparedLayer) -> int:
    """The most workspace that a slot takes. The call as a whole may pad it by some megabytes."""
    _, inner, hidden = layer.shape
    columns = layer.gate_up.spec.n
    inputs = 3 * (hidden + inner)  # packed, and then unpacked or arranged
    scratch = 4 * (columns + hidden) if layer.down.kernel else 0  # see backends/cutlass.py
    return inputs + 4 * columns + 2 * hidden + scratch


def _plan(variant: Variant, problem: Problem) -> library.Gemm:
    assert isinstance(variant.backend, CudaBackend)
    return variant.backend.plan(variant, [problem])


def _arguments(call: LayerCall, slot_rows: Tensor) -> abi.Moe:
    (activation, _, first_expert), scales = call.layer.rules, call.layer.input_scales
    return abi.Moe(
        x=address(call.x),
        x_scales=address(call.x_scales),
        x_global_scale=address(call.device_scale),
        down_input_scales=None if scales is None else scales.data_ptr() + scales.itemsize,
        ids=address(call.ids),
        weights=address(call.weights),
        out=address(call.out),
        slot_rows=address(slot_rows),
        clipped=address(call.clipped),
        tokens=call.ids.shape[0],
        top_k=call.ids.shape[1],
        first_expert=first_expert,
        activation=NAMES.index(activation.name),
        weights_type=abi.DTYPES.index(call.weights.dtype),
        value_type=abi.DTYPES.index(call.dtype),
        out_type=abi.DTYPES.index(call.out.dtype),
        limit=activation.limit,
        alpha=activation.alpha,
        wide_ids=call.ids.dtype == torch.int64,
        scale_per_token=call.token_scales is not None,
        weighing=call.weighing,
    )
