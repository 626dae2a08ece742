"""A layer on a GPU: the workspace and the two GEMMs that one native call is given."""

import ctypes
import functools
from typing import NamedTuple

import torch

from fp4serve_kernels._backends import KernelConfig
from fp4serve_kernels._backends.cuda import CudaBackend
from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._moe.activation import NAMES
from fp4serve_kernels._moe.call import MoECall, RouterWeightMode
from fp4serve_kernels._moe.prepared import PreparedLayer
from fp4serve_kernels._native import abi, library
from fp4serve_kernels._native.build_config import MAIN
from fp4serve_kernels._native.gemm import Block, NativeGemm
from fp4serve_kernels._native.library import address
from fp4serve_kernels._nvfp4.formats import BLOCK, round_up
from fp4serve_kernels._operands.problem import FP4, GemmDesc, Swiglu
from fp4serve_kernels._operands.weights import PreparedWeights, WeightDesc
from fp4serve_kernels._utils.timer import EventTimer, handles_of

_ALIGNMENT = 512  # as torch aligns a tensor


class WorkspaceSpan(NamedTuple):
    """A part of the workspace. One that is empty has a null address."""

    offset: int
    nbytes: int


class GemmStage(NamedTuple):
    """One of the GEMMs. Its kernel may be in another library than the rest of the layer."""

    kernel: str
    gemm: NativeGemm
    entry: int  # the address of that library's fp4_gemm
    spans: tuple[WorkspaceSpan, ...]  # a, a_scales, row_scales, out, sizes and scratch

    def call(
        self, weights: PreparedWeights, scale: float, index: int, stream: int, workspace: int
    ) -> Block:
        parts = [workspace + offset if nbytes else 0 for offset, nbytes in self.spans]
        return self.gemm.call_at([weights.storage.data_ptr(), *parts], scale, index, stream)


class MoEPlan(NamedTuple):
    gate_up: GemmStage
    down: GemmStage
    slot_rows: WorkspaceSpan
    workspace_bytes: int


def run(call: MoECall, timer: EventTimer | None = None) -> list[str]:
    layer, (tokens, top_k), dtype = call.layer, call.ids.shape, call.dtype
    (activation, _, first_expert), input_scales = layer.config, layer.input_scales
    x_scale, weighing, fp4 = call.device_scale, call.router_weight_mode, input_scales is not None
    swiglu = activation.swiglu
    plan = _plan(
        (layer.gate_up.desc, layer.down.desc),
        tokens * top_k,
        dtype,
        (fp4 or call.x_scales is not None, fp4),
        (x_scale is not None or weighing == RouterWeightMode.SUMS, fp4),
        swiglu,
        selector.autotune_version(),
    )
    events = handles_of(timer.event_pair()) if timer else (0, 0)

    def launch(index: int, stream: int, workspace: int) -> bytes | None:
        gate_up = plan.gate_up.call(layer.gate_up, call.host_scale, index, stream, workspace)
        down = plan.down.call(layer.down, 1.0, index, stream, workspace)
        arguments = abi.MOE.pack(
            plan.gate_up.entry,
            ctypes.addressof(gate_up),
            plan.down.entry,
            ctypes.addressof(down),
            call.x.data_ptr(),
            address(call.x_scales),
            address(x_scale),
            0 if input_scales is None else input_scales.data_ptr() + input_scales.itemsize,
            call.ids.data_ptr(),
            call.weights.data_ptr(),
            call.out.data_ptr(),
            workspace + plan.slot_rows.offset,
            address(call.clipped),
            *events,
            tokens,
            top_k,
            first_expert,
            NAMES.index(activation.name),
            weighing,
            abi.DTYPES.index(call.weights.dtype),
            abi.DTYPES.index(dtype),
            abi.DTYPES.index(call.out.dtype),
            *(swiglu or (0, 0, 0)),
            call.ids.dtype == torch.int64,
            call.token_scales is not None,
        )
        message: bytes | None = library.load(MAIN).fp4_moe(arguments)
        return message

    library.call(layer.device, launch, plan.workspace_bytes)
    return [plan.gate_up.kernel, plan.down.kernel]


def slot_bytes(layer: PreparedLayer) -> int:
    """The most workspace that a slot takes. The call as a whole may add up to 50 MB."""
    _, inner, hidden = layer.shape
    columns = layer.gate_up.spec.n
    inputs = 2 * (hidden + inner)  # in 16 bits; or packed, and then arranged
    scratch = 4 * (columns + hidden) if layer.down.kernel else 0  # see _backends/cutlass.py
    return inputs + 4 * columns + 2 * hidden + scratch


@functools.lru_cache(maxsize=selector.MOST_PLANS)
def _plan(
    weights: tuple[WeightDesc, WeightDesc],
    rows: int,
    dtype: torch.dtype,
    packed: tuple[bool, bool],
    scaled: tuple[bool, bool],
    swiglu: Swiglu | None,
    autotune_version: int,
) -> MoEPlan:
    """Each pair is for gate and up, then for down: its weights, and what its rows are like."""
    used, experts = 0, weights[0].spec.experts

    def take(nbytes: int) -> WorkspaceSpan:
        nonlocal used
        span = WorkspaceSpan(used, nbytes)
        used += round_up(nbytes, _ALIGNMENT)
        return span

    def choose(i: int, out_dtype: torch.dtype) -> tuple[KernelConfig, GemmDesc]:
        given = None if packed[i] else dtype
        desc = GemmDesc(
            weights[i], rows, given, out_dtype, experts, None, scaled[i], skips_uncovered=True
        )
        variant = selector.select_kernel(desc)
        if variant.operand_dtype != FP4:  # FP4 rows are then unpacked by the stage that writes them
            desc = desc._replace(dtype=desc.operand_dtype)
        return variant, desc

    def inputs_of(desc: GemmDesc) -> tuple[WorkspaceSpan, ...]:
        values = rows * desc.weights.spec.k
        a, scales = (values // 2, values // BLOCK) if desc.packed else (2 * values, 0)
        return take(a), take(scales), take(4 * rows * desc.has_row_scales)

    def stage(
        variant: KernelConfig, desc: GemmDesc, inputs: tuple[WorkspaceSpan, ...], out: WorkspaceSpan
    ) -> GemmStage:
        assert isinstance(variant.backend, CudaBackend)
        gemm = variant.backend.gemm(variant, [desc])
        entry = ctypes.cast(gemm.function, ctypes.c_void_p).value or 0
        return GemmStage(variant.name, gemm, entry, (*inputs, out, sizes, take(gemm.scratch_bytes)))

    sizes, slot_rows = take(4 * experts), take(4 * (rows + 1))
    (first, gate_up), (second, down) = choose(0, torch.float32), choose(1, dtype)
    gathered, activated = inputs_of(gate_up), inputs_of(down)
    if swiglu and first.fuses_swiglu and gate_up.dtype == down.dtype == dtype:
        gate_up, sums = gate_up._replace(out_dtype=dtype, swiglu=swiglu), activated[0]
    else:
        sums = take(4 * rows * weights[0].spec.n)
    # The gathered rows are spent before the experts' outputs are written.
    results = take(2 * rows * weights[1].spec.n) if gate_up.packed else gathered[0]
    stages = stage(first, gate_up, gathered, sums), stage(second, down, activated, results)
    return MoEPlan(*stages, slot_rows, used)
