"""The ops under `torch.ops.fp4serve`. They have no gradients.

They are defined through `Library`, whose calls cost a fraction of `custom_op`'s.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4serve_kernels import gemm, quantizer
from fp4serve_kernels.formats import BLOCK
from fp4serve_kernels.problem import check_activations, check_expert, result_dtype
from fp4serve_kernels.tensor import NVFP4Tensor
from fp4serve_kernels.weights import PreparedWeights, WeightSpec, storage_bytes

_library = torch.library.Library("fp4serve", "DEF")


def as_scalar(value: float, beside: Tensor, dtype: torch.dtype) -> Tensor:
    """With `new_full`, torch.compile would compile again for each value."""
    return beside.new_ones((), dtype=dtype) * value


def traced_gemm(
    a: Tensor | NVFP4Tensor,
    weights: PreparedWeights,
    group_sizes: Sequence[int] | Tensor,
    expert: int | None,
    dtype: torch.dtype,
) -> Tensor:
    """A checked call, spelled as the op."""
    operand: tuple[Tensor, Tensor | None, Tensor | None] = (a, None, None)  # type: ignore[assignment]
    if isinstance(a, NVFP4Tensor):
        scale = a.global_scale
        if not isinstance(scale, Tensor):
            scale = as_scalar(scale, a.data, torch.float32)
        operand = (a.data, a.scales, scale)
    elif a.requires_grad:
        operand = (a.detach(), None, None)
    on_device, listed = (
        (group_sizes, []) if isinstance(group_sizes, Tensor) else (None, group_sizes)
    )
    result: Tensor = torch.ops.fp4serve.grouped_gemm(
        *operand,
        weights.storage,
        list(weights.spec),
        on_device,
        dtype,
        listed,
        expert,
        weights.kernel,
    )
    return result


def _grouped_gemm(
    a: Tensor,
    a_scales: Tensor | None,
    a_global_scale: Tensor | None,
    storage: Tensor,
    spec: Sequence[int],
    group_sizes: Tensor | None,
    out_dtype: torch.dtype,
    listed_sizes: Sequence[int] = (),
    expert: int | None = None,
    backend: str | None = None,  # Inductor cannot pass an argument called `kernel`
) -> Tensor:
    weights = PreparedWeights(storage, WeightSpec(*spec), backend)
    if storage.nbytes != (expected := storage_bytes(weights.spec)):
        raise ValueError(f"storage has {storage.nbytes} bytes, but its spec needs {expected}")
    scale = 1.0 if a_global_scale is None else a_global_scale
    operand = a if a_scales is None else NVFP4Tensor(a, a_scales, scale)
    check_activations(operand, weights.spec.k)
    check_expert(expert or 0, weights.spec.experts)
    sizes = listed_sizes if group_sizes is None else group_sizes
    call = gemm.Call(operand, weights, sizes, result_dtype(operand, out_dtype), expert=expert)
    return gemm.run([call])[0]


def _grouped_gemm_shape(*arguments: Any) -> Tensor:
    a, _, _, _, spec, _, out_dtype = arguments[:7]
    result: Tensor = a.new_empty((a.shape[0], WeightSpec(*spec).n), dtype=out_dtype)
    return result


def _quantize_shape(x: Tensor, global_scale: Tensor) -> tuple[Tensor, ...]:
    *leading, k = x.shape
    return tuple(
        x.new_empty((*leading, k // per_byte), dtype=torch.uint8) for per_byte in (2, BLOCK)
    )


def _fit_global_scale_shape(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-2], dtype=torch.float32)


def _register(schema: str, real: Callable[..., object], fake: Callable[..., object]) -> None:
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp4serve::{name}", fake, lib=_library)


_register(
    "grouped_gemm(Tensor a, Tensor? a_scales, Tensor? a_global_scale, Tensor storage, "
    "SymInt[] spec, Tensor? group_sizes, ScalarType out_dtype, SymInt[] listed_sizes=[], "
    "SymInt? expert=None, str? backend=None) -> Tensor",
    _grouped_gemm,
    _grouped_gemm_shape,
)
_register(
    "quantize(Tensor x, Tensor global_scale) -> (Tensor, Tensor)", quantizer.encode, _quantize_shape
)
_register(
    "fit_global_scale(Tensor x) -> Tensor", quantizer.fit_global_scale, _fit_global_scale_shape
)
