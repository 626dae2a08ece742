"""The general path takes tensors of any device and strides, and copies them where needed."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._dispatch.resident import prepare_weights
from fp4serve_kernels._nvfp4.tensor import MAX_EXTENT, NVFP4Tensor
from fp4serve_kernels._operands.problem import (
    Problem,
    check_call,
    check_group_count,
    check_group_sizes,
    desc_of,
)
from fp4serve_kernels._operands.weights import PreparedWeights, check_weights
from fp4serve_kernels._utils.devices import CPU, resolve_device
from fp4serve_kernels._utils.dynamo import disable_dynamo
from fp4serve_kernels._utils.memory import is_dense, placed


@disable_dynamo
def grouped_gemm(
    a: Tensor | NVFP4Tensor,
    weights: PreparedWeights,
    group_sizes: Sequence[int] | Tensor,
    out_dtype: torch.dtype | None,
    expert: int | None,
    out: Tensor | None,
) -> Tensor:
    dtype = check_call(weights.spec, desc_of(a), out_dtype, out)
    return run([GemmCall(a, weights, group_sizes, dtype, expert=expert, out=out)])[0]


class GemmCall:
    """The activations must already have been checked against the weights."""

    def __init__(
        self,
        a: Tensor | NVFP4Tensor,
        weights: PreparedWeights,
        group_sizes: Sequence[int] | Tensor,
        dtype: torch.dtype,
        *,
        expert: int | None = None,
        out: Tensor | None = None,
    ) -> None:
        device, spec = weights.device, weights.spec
        rows = a.shape[0]
        a_scales = row_scales = None
        scale = 1.0
        if isinstance(a, NVFP4Tensor):
            a_scales = placed(a.scales, device)
            if isinstance(a.global_scale, Tensor):
                row_scales = placed(a.global_scale.to(device).expand(rows).double(), device)
            else:
                scale = a.global_scale
            a = a.data
        values = placed(a, device)
        sizes = _group_sizes(group_sizes, rows, spec.experts if expert is None else 1, device)
        if out is not None and _can_write(out, values):
            increment_version(result := out)  # Autograd cannot see a kernel's writes.
        else:
            result = torch.empty(rows, spec.n, dtype=dtype, device=device)
        self.problem = Problem(
            values, a_scales, weights, sizes, result, expert or 0, scale, row_scales
        )
        self._out = out
        self._input_device = a.device

    def result(self) -> Tensor:
        if self._out is None:
            return self.problem.out.to(self._input_device)
        return self._out if self._out is self.problem.out else self._out.copy_(self.problem.out)


@disable_dynamo
def run(calls: Sequence[GemmCall]) -> list[Tensor]:
    selector.run_gemms([call.problem for call in calls])
    return [call.result() for call in calls]


def as_prepared(weights: PreparedWeights | NVFP4Tensor, a: object) -> PreparedWeights:
    """Prepare raw weights for one call, on either operand's GPU if there is one."""
    if isinstance(weights, PreparedWeights):
        return weights
    if torch.compiler.is_compiling():
        raise TypeError("under torch.compile, weights must come from prepare()")
    return _prepare_once(weights, a)


@disable_dynamo
def _prepare_once(weights: NVFP4Tensor, a: object) -> PreparedWeights:
    checked = check_weights(weights)
    operand = a if isinstance(a, Tensor | NVFP4Tensor) and a.device.type == "cuda" else weights
    return prepare_weights(checked, resolve_device(operand.device))


def _can_write(out: Tensor, a: Tensor) -> bool:
    if out.device != a.device or not is_dense(out):
        return False
    overlaps = -out.nbytes < out.data_ptr() - a.data_ptr() < a.nbytes
    return not overlaps


def _group_sizes(
    sizes: Sequence[int] | Tensor, rows: int, experts: int, device: torch.device
) -> list[int] | Tensor:
    if not isinstance(sizes, Tensor):
        return check_group_sizes(sizes, rows, experts)
    dtype, shape = sizes.dtype, sizes.shape
    if len(shape) != 1 or dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"group_sizes must be a vector of int32 or int64, not {dtype} {list(shape)}"
        )
    if sizes.is_cpu or device == CPU:
        return check_group_sizes(sizes.tolist(), rows, experts)
    check_group_count(shape[0], experts)
    return placed(sizes if dtype == torch.int32 else sizes.clamp(0, MAX_EXTENT).int(), device)
