"""The public operations. Under torch.compile they become the ops in `torch.ops.fp4serve`."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from fp4serve_kernels._dispatch.resident import prepare_and_tune
from fp4serve_kernels._gemm import fast_path, gemm
from fp4serve_kernels._moe.call import check_moe_call
from fp4serve_kernels._moe.layer import (
    MoELayer,
    PreparedLayer,
    activations_on,
    check_layer,
    prepare_layer,
)
from fp4serve_kernels._moe.run import place_and_run
from fp4serve_kernels._nvfp4 import formats
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor, as_global_scale, describe, naming
from fp4serve_kernels._operands.problem import (
    OUT_DTYPES,
    check_activations,
    check_call,
    check_expert,
    desc_of,
    result_dtype,
)
from fp4serve_kernels._operands.weights import PreparedWeights, check_weights
from fp4serve_kernels._torch_ops import as_scalar, traced_gemm, traced_moe
from fp4serve_kernels._utils.devices import resolve_device
from fp4serve_kernels._utils.dynamo import disable_dynamo, tracer

Matrix = NVFP4Tensor | PreparedWeights | tuple[PreparedWeights, int]


def quantize(x: Tensor, global_scale: float | Tensor | None = None) -> NVFP4Tensor:
    """Round floats [..., rows, K] to NVFP4, on their own device.

    Args:
        global_scale: a multiplier, for all matrices or for each. None fits one to each matrix's
            largest finite magnitude. Values beyond 2688 times it are clipped.

    A block that holds a NaN or an infinity gets a NaN scale.
    """
    if not isinstance(x, Tensor) or x.dtype not in (*OUT_DTYPES, torch.float64):
        raise TypeError(f"x must be float16, bfloat16, float32 or float64, not {describe(x)}")
    if x.ndim < 2 or x.shape[-1] % formats.BLOCK or x.shape[-1] == 0:
        raise ValueError(
            f"x must be [..., rows, K] with K a positive multiple of 16, not {list(x.shape)}"
        )
    x = x.detach()
    if global_scale is None:
        scale = multiplier = torch.ops.fp4serve.fit_global_scale(x)
    else:
        scale = multiplier = as_global_scale(global_scale, x)
        if isinstance(scale, float):
            formats.check_multiplier(scale)
            multiplier = as_scalar(scale, x, torch.float64)  # In float64, 1 / (1 / g) is g.
    codes, scales = torch.ops.fp4serve.quantize(x, multiplier)
    return NVFP4Tensor(codes, scales, scale)


@overload
def prepare(
    weights: NVFP4Tensor,
    device: torch.device | str = ...,
    *,
    bias: Tensor | None = ...,
    kernel: str | None = ...,
    batch_invariant: bool = ...,
) -> PreparedWeights: ...
@overload
def prepare(
    weights: MoELayer,
    device: torch.device | str = ...,
    *,
    activations: str = ...,
    kernel: str | None = ...,
    batch_invariant: bool = ...,
) -> PreparedLayer: ...
@disable_dynamo
def prepare(
    weights: NVFP4Tensor | MoELayer,
    device: torch.device | str = "auto",
    *,
    bias: Tensor | None = None,
    activations: str = "auto",
    kernel: str | None = None,
    batch_invariant: bool = False,
) -> PreparedWeights | PreparedLayer:
    """Check weights, or a layer, and copy them into the layout that the device's kernels read.

    On a GPU, the first call self-tests the kernels, and the first with each shape autotunes them.
    Both results are cached on disk.

    Args:
        weights: [E, N, K], [N, K] for one expert, or a layer.
        device: "auto" is the GPU that `weights` is on, else the current GPU, else the CPU.
        bias: for weights: [E, N], added in float32 before the result is rounded.
        activations: for a layer: "fp4", "16bit", or "auto", which is FP4 if it has input scales
            and the device has FP4 tensor cores.
        kernel: the kernel or backend to run calls on, instead of the fastest for each.
        batch_invariant: whether a row's bits, or a token's, must be the same whatever else is in
            its call. That leaves fewer kernels to choose from.
    """
    if not isinstance(kernel, str | None):
        raise TypeError(f"kernel must be a name, not {describe(kernel)}")
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant must be a bool, not {describe(batch_invariant)}")
    if isinstance(weights, MoELayer):
        if bias is not None:
            raise ValueError("bias is for weights: a layer holds its own")
        target = _target(device, weights.up)
        layer = check_layer(weights, activations_on(target, activations))
        return prepare_layer(layer, target, kernel, batch_invariant)
    if activations != "auto":
        raise ValueError("activations is for a layer: weights take whatever they are given")
    source = check_weights(weights, bias)
    return prepare_and_tune(source, _target(device, weights), kernel, batch_invariant)


def _target(device: torch.device | str, weights: object) -> torch.device:
    """The weights need not have been checked."""
    if device == "auto" and isinstance(weights, NVFP4Tensor) and weights.data.is_cuda:
        device = weights.device
    return resolve_device(device)


def grouped_gemm(
    a: Tensor | NVFP4Tensor,
    weights: PreparedWeights | NVFP4Tensor,
    group_sizes: Sequence[int] | Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply each group of rows by its expert's weights, transposed, and return [rows, N].

    Args:
        a: [rows, K] sorted by group; NVFP4, float16 or bfloat16.
        weights: [E, N, K]. An NVFP4Tensor is prepared anew on every call, which synchronises.
        group_sizes: E row counts. A tensor on the GPU is never read by the host, so it cannot be
            refused: negative sizes count as 0, groups stop at the last row, and rows beyond the
            last group are zeros.
        out_dtype: float16, bfloat16 or float32. By default that of `out`, else that of `a`, else
            bfloat16.
        out: where to put the result. Otherwise it is new, on the device of `a`.
    """
    if not isinstance(weights, PreparedWeights):
        weights = gemm.as_prepared(weights, a)
    if not torch.compiler.is_compiling():
        if tracer() is None:  # Checking here is cheaper than `disable_dynamo`.
            result = fast_path.grouped_gemm(a, weights, group_sizes, out_dtype, out)
            if result is not None:
                return result
        return gemm.grouped_gemm(a, weights, group_sizes, out_dtype, None, out)
    dtype = check_call(weights.spec, desc_of(a), out_dtype, out)
    result = traced_gemm(a, weights, group_sizes, None, dtype)
    return result if out is None else out.copy_(result)


def gemm_batch(
    pairs: Sequence[tuple[Tensor | NVFP4Tensor, Matrix]], *, out_dtype: torch.dtype | None = None
) -> list[Tensor]:
    """Compute a @ b.T for pairs that each have their own M, N and K, in one launch.

    Each b is one matrix [N, K], prepared or not, or (prepared weights, expert). A launch holds up
    to 1,024 pairs. Those with float16 activations launch separately, as do packed ones on a B200.
    """
    calls, traced = [], []
    for index, (a, b) in enumerate(pairs):
        with naming(f"pairs[{index}]"):
            weights, expert = _one_expert(b, a)
            check_activations(desc_of(a), weights.spec.k)
        dtype = result_dtype(a, out_dtype)
        if torch.compiler.is_compiling():
            traced.append(traced_gemm(a, weights, [a.shape[0]], expert, dtype))
        else:
            calls.append(gemm.GemmCall(a, weights, [a.shape[0]], dtype, expert=expert))
    return traced or gemm.run(calls)


def moe(
    layer: PreparedLayer,
    x: Tensor | NVFP4Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return the weighted sum of each token's experts' outputs: [T, H], on the device of `x`.

    Args:
        x: [T, H]; NVFP4, float16 or bfloat16.
        topk_ids: [T, k], int32 or int64. -1 is padding, and adds nothing. Any other id that the
            layer does not hold is refused; on a GPU, where the host never reads them, it makes
            its token NaN.
        topk_weights: [T, k], float16, bfloat16 or float32. They are used as they are.
        out_dtype: float16, bfloat16 or float32. By default that of `x`, else bfloat16.
    """
    if not isinstance(layer, PreparedLayer):
        raise TypeError(f"layer must be what prepare() makes of a MoELayer, not {describe(layer)}")
    dtype = check_moe_call(layer.gate_up.spec.k, x, topk_ids, topk_weights, out_dtype)
    run = traced_moe if torch.compiler.is_compiling() else place_and_run
    return run(layer, x, topk_ids, topk_weights, dtype)


def _one_expert(b: Matrix, a: object) -> tuple[PreparedWeights, int]:
    matrices, expert = b if isinstance(b, tuple) else (b, None)
    weights = gemm.as_prepared(matrices, a)
    if expert is None and weights.spec.experts != 1:
        raise ValueError(f"b holds {weights.spec.experts} experts: pass (weights, expert)")
    check_expert(expert or 0, weights.spec.experts)
    return weights, expert or 0
