"""The ops under `torch.ops.fp4serve`. They have no gradients.

They are defined through `Library`, whose calls cost a fraction of `custom_op`'s.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4serve_kernels._gemm import fast_path, gemm
from fp4serve_kernels._moe.call import check_moe_call
from fp4serve_kernels._moe.layer import Activation, MoEConfig, PreparedLayer
from fp4serve_kernels._moe.run import place_and_run
from fp4serve_kernels._nvfp4 import formats
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor
from fp4serve_kernels._operands.problem import check_expert
from fp4serve_kernels._operands.weights import PreparedWeights, WeightSpec, storage_bytes
from fp4serve_kernels._utils.dynamo import disable_dynamo

_library = torch.library.Library("fp4serve", "DEF")


def as_scalar(value: float, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Make a 0-d tensor. With `new_full`, torch.compile would recompile for each value."""
    return like.new_ones((), dtype=dtype) * value


def traced_gemm(
    a: Tensor | NVFP4Tensor,
    weights: PreparedWeights,
    group_sizes: Sequence[int] | Tensor,
    expert: int | None,
    dtype: torch.dtype,
) -> Tensor:
    is_tensor = isinstance(group_sizes, Tensor)
    result: Tensor = torch.ops.fp4serve.grouped_gemm(
        *_flatten(a),
        weights.storage,
        list(weights.spec),
        group_sizes if is_tensor else None,
        dtype,
        [] if is_tensor else group_sizes,
        expert,
        weights.kernel,
        weights.batch_invariant,
    )
    return result


def traced_moe(
    layer: PreparedLayer, x: Tensor | NVFP4Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype
) -> Tensor:
    activation, on_input, first_expert = layer.config
    result: Tensor = torch.ops.fp4serve.moe(
        *_flatten(x),
        ids,
        weights.detach(),
        dtype,
        layer.gate_up.storage,
        list(layer.gate_up.spec),
        layer.down.storage,
        list(layer.down.spec),
        layer.input_scales,
        *activation,
        on_input,
        first_expert,
        layer.down.kernel,
        layer.batch_invariant,
    )
    return result


def _flatten(a: Tensor | NVFP4Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if not isinstance(a, NVFP4Tensor):
        return a.detach() if a.requires_grad else a, None, None
    scale = a.global_scale
    if not isinstance(scale, Tensor):
        scale = as_scalar(scale, a.data, torch.float32)
    return a.data, a.scales, scale


def _unflatten(a: Tensor, scales: Tensor | None, scale: Tensor | None) -> Tensor | NVFP4Tensor:
    return a if scales is None else NVFP4Tensor(a, scales, 1.0 if scale is None else scale)


def _weights(
    storage: Tensor, spec: Sequence[int], backend: str | None, batch_invariant: bool
) -> PreparedWeights:
    weights = PreparedWeights(storage, WeightSpec(*spec), backend, batch_invariant)
    if storage.nbytes != (expected := storage_bytes(weights.spec)):
        raise ValueError(f"storage has {storage.nbytes} bytes, but its spec needs {expected}")
    return weights


@disable_dynamo
def _grouped_gemm(
    a: Tensor,
    a_scales: Tensor | None,
    a_global_scale: Tensor | None,
    storage: Tensor,
    spec: Sequence[int],
    group_sizes: Tensor | None,
    out_dtype: torch.dtype,
    listed_sizes: Sequence[int] | None = None,
    expert: int | None = None,
    backend: str | None = None,  # Inductor cannot pass an argument called `kernel`.
    batch_invariant: bool = False,
) -> Tensor:
    weights = _weights(storage, spec, backend, batch_invariant)
    operand = _unflatten(a, a_scales, a_global_scale)
    check_expert(expert or 0, weights.spec.experts)
    sizes = (listed_sizes or []) if group_sizes is None else group_sizes
    if expert is None:
        result = fast_path.grouped_gemm(operand, weights, sizes, out_dtype, None)
        if result is not None:
            return result
    return gemm.grouped_gemm(operand, weights, sizes, out_dtype, expert, None)


def _grouped_gemm_shape(a: Tensor, *rest: Any) -> Tensor:
    _, _, _, spec, _, out_dtype, *_ = rest
    return a.new_empty((a.shape[0], WeightSpec(*spec).n), dtype=out_dtype)


def _moe(
    x: Tensor,
    x_scales: Tensor | None,
    x_global_scale: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    out_dtype: torch.dtype,
    gate_up: Tensor,
    gate_up_spec: Sequence[int],
    down: Tensor,
    down_spec: Sequence[int],
    input_scales: Tensor | None,
    activation: str,
    limit: float,
    alpha: float,
    router_weight_on_input: bool,
    first_expert: int,
    backend: str | None,
    batch_invariant: bool = False,
) -> Tensor:
    layer = PreparedLayer(
        _weights(gate_up, gate_up_spec, backend, batch_invariant),
        _weights(down, down_spec, backend, batch_invariant),
        input_scales,
        MoEConfig(Activation(activation, limit, alpha), router_weight_on_input, first_expert),
    )
    operand = _unflatten(x, x_scales, x_global_scale)
    dtype = check_moe_call(layer.gate_up.spec.k, operand, ids, weights, out_dtype)
    return place_and_run(layer, operand, ids, weights, dtype)


def _moe_shape(x: Tensor, *rest: Any) -> Tensor:
    _, _, _, _, out_dtype, _, _, _, down_spec, *_ = rest
    return x.new_empty((x.shape[0], WeightSpec(*down_spec).n), dtype=out_dtype)


def _quantize_shape(x: Tensor, global_scale: Tensor) -> tuple[Tensor, ...]:
    *leading, k = x.shape
    shapes = (*leading, k // 2), (*leading, k // formats.BLOCK)
    return tuple(x.new_empty(shape, dtype=torch.uint8) for shape in shapes)


def _fit_global_scale_shape(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-2], dtype=torch.float32)


def register_op(
    name: str, real: Callable[..., object], fake: Callable[..., object], *tags: torch.Tag
) -> None:
    _library.define(name + torch.library.infer_schema(real, mutates_args=()), tags=tags)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp4serve::{name}", fake, lib=_library)


register_op("grouped_gemm", _grouped_gemm, _grouped_gemm_shape)
register_op("moe", _moe, _moe_shape)
register_op("quantize", formats.encode, _quantize_shape)
register_op("fit_global_scale", formats.fit_global_scale, _fit_global_scale_shape)
