"""Runs a layer on a GPU: plans its workspace and two GEMMs, and makes one native call."""

import ctypes
import functools
from typing import NamedTuple

import torch

from fp4serve_kernels._backends.base import KernelConfig
from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._moe.call import MoECall, RouterWeightMode
from fp4serve_kernels._moe.layer import ACTIVATIONS, SWIGLU_OFFSETS, PreparedLayer
from fp4serve_kernels._native import abi, build_config, library
from fp4serve_kernels._native.gemm import Block, NativeGemm
from fp4serve_kernels._nvfp4.formats import BLOCK, round_up
from fp4serve_kernels._operands.problem import FP4, GemmDesc, Swiglu
from fp4serve_kernels._operands.weights import PreparedWeights, WeightDesc

_ALIGNMENT = 512  # torch's allocator aligns to this too.


class WorkspaceSpan(NamedTuple):
    offset: int
    nbytes: int


class GemmStage(NamedTuple):
    kernel: str
    gemm: NativeGemm
    entry: int  # This is the address of fp4_gemm in the kernel's own library.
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


def run(
    call: MoECall, timer: library.EventTimer | None = None, forced: KernelConfig | None = None
) -> list[str]:
    """The self-test forces a kernel for both GEMMs, because selecting one needs its results."""
    layer = call.layer
    tokens, top_k = call.ids.shape
    dtype = call.dtype
    x_scale = call.device_scale
    mode = call.router_weight_mode
    input_scales = layer.input_scales
    fp4 = input_scales is not None
    name, limit, alpha = layer.config.activation
    swiglu = (limit, alpha, SWIGLU_OFFSETS[name]) if name in SWIGLU_OFFSETS else None
    plan = _plan(
        (layer.gate_up.desc, layer.down.desc),
        tokens * top_k,
        dtype,
        (fp4 or call.x_scales is not None, fp4),
        (x_scale is not None or mode == RouterWeightMode.SUMS, fp4),
        swiglu,
        forced,
        selector.autotune_version,
    )
    events = library.handles_of(timer.event_pair()) if timer else (0, 0)

    def launch(index: int, stream: int, workspace: int) -> bytes | None:
        gate_up = plan.gate_up.call(layer.gate_up, call.host_scale, index, stream, workspace)
        down = plan.down.call(layer.down, 1.0, index, stream, workspace)
        arguments = abi.MOE.pack(
            plan.gate_up.entry,
            ctypes.addressof(gate_up),
            plan.down.entry,
            ctypes.addressof(down),
            call.x.data_ptr(),
            library.address(call.x_scales),
            library.address(x_scale),
            0 if input_scales is None else input_scales.data_ptr() + input_scales.itemsize,
            call.ids.data_ptr(),
            call.weights.data_ptr(),
            call.out.data_ptr(),
            library.address(call.token_rows),
            library.address(call.pipeline),
            workspace + plan.slot_rows.offset,
            library.address(call.clipped),
            *events,
            tokens,
            top_k,
            layer.config.first_expert,
            ACTIVATIONS.index(name),
            mode,
            abi.DTYPES.index(call.weights.dtype),
            abi.DTYPES.index(dtype),
            abi.DTYPES.index(call.out.dtype),
            *(swiglu or (0, 0, 0)),
            call.ids.dtype == torch.int64,
            call.token_scales is not None,
        )
        message: bytes | None = library.load(build_config.MAIN).fp4_moe(arguments)
        return message

    library.call(layer.device, launch, plan.workspace_bytes)
    return [plan.gate_up.kernel, plan.down.kernel]


def slot_bytes(layer: PreparedLayer) -> int:
    """Return a slot's peak workspace. The call as a whole may add up to 50 MB."""
    hidden, inner = layer.down.spec.n, layer.down.spec.k
    columns = layer.gate_up.spec.n
    inputs = 2 * (hidden + inner)  # Packed rows and their swizzled scales take less.
    scratch = 4 * (columns + hidden) if layer.down.kernel else 0  # Forced CUTLASS needs this.
    return inputs + 4 * columns + 2 * hidden + scratch


@functools.lru_cache(maxsize=selector.MAX_PLANS)
def _plan(
    weights: tuple[WeightDesc, WeightDesc],
    rows: int,
    dtype: torch.dtype,
    packed: tuple[bool, bool],
    scaled: tuple[bool, bool],
    swiglu: Swiglu | None,
    forced: KernelConfig | None,
    autotune_version: int,
) -> MoEPlan:
    """In each pair, the first item is for the gate/up GEMM, and the second for the down GEMM."""
    experts = weights[0].spec.experts
    used = 0

    def reserve(nbytes: int) -> WorkspaceSpan:
        nonlocal used
        span = WorkspaceSpan(used, nbytes)
        used += round_up(nbytes, _ALIGNMENT)
        return span

    def choose(i: int, out_dtype: torch.dtype) -> tuple[KernelConfig, GemmDesc]:
        given = None if packed[i] else dtype
        desc = GemmDesc(
            weights[i], rows, given, out_dtype, experts, None, scaled[i], skips_uncovered=True
        )
        variant = forced or selector.select_kernel(
            desc, may_fuse=i == 0 and bool(swiglu) and not packed[1]
        )
        if variant.operand_dtype != FP4:  # The kernel that writes the rows also dequantises them.
            desc = desc._replace(dtype=desc.operand_dtype)
        return variant, desc

    def inputs_of(desc: GemmDesc) -> tuple[WorkspaceSpan, ...]:
        values = rows * desc.weights.spec.k
        a, scales = (values // 2, values // BLOCK) if desc.packed else (2 * values, 0)
        return reserve(a), reserve(scales), reserve(8 * rows * desc.has_row_scales)

    def stage(
        variant: KernelConfig, desc: GemmDesc, inputs: tuple[WorkspaceSpan, ...], out: WorkspaceSpan
    ) -> GemmStage:
        gemm = variant.backend.plan(variant, [desc])
        assert isinstance(gemm, NativeGemm)
        entry = ctypes.cast(gemm.function, ctypes.c_void_p).value or 0
        scratch = reserve(gemm.scratch_bytes)
        return GemmStage(variant.name, gemm, entry, (*inputs, out, sizes, scratch))

    sizes = reserve(4 * experts)
    slot_rows = reserve(4 * (rows + 1))
    first, gate_up = choose(0, torch.float32)
    second, down = choose(1, dtype)
    gathered, activated = inputs_of(gate_up), inputs_of(down)
    if swiglu and first.fuses_swiglu and gate_up.dtype == down.dtype == dtype:
        gate_up = gate_up._replace(out_dtype=dtype, swiglu=swiglu)
        sums = activated[0]
    else:
        sums = reserve(4 * rows * weights[0].spec.n)
    # The gathered rows are dead by the time the experts' outputs overwrite them.
    results = reserve(2 * rows * weights[1].spec.n) if gate_up.packed else gathered[0]
    stages = stage(first, gate_up, gathered, sums), stage(second, down, activated, results)
    return MoEPlan(*stages, slot_rows, used)
