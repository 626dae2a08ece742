"""Checks of a call's shapes, dtypes and group sizes. The server shares them."""

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels._nvfp4.checks import MAX_EXTENT, describe
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor
from fp4serve_kernels._operands.problem import OPERAND_DTYPES, OUT_DTYPES
from fp4serve_kernels._operands.weights import WeightSpec

PACKED = "NVFP4Tensor"


class TensorDesc(NamedTuple):
    """Most checks need only this, which a server knows before it builds a tensor."""

    dtype: torch.dtype | str  # Anything but a tensor has its class name here.
    shape: Sequence[int]


def desc_of(value: object) -> TensorDesc:
    if isinstance(value, NVFP4Tensor):
        return TensorDesc(PACKED, value.shape)
    if isinstance(value, Tensor):
        return TensorDesc(value.dtype, value.shape)
    return TensorDesc(describe(value), ())


def check_call(
    spec: WeightSpec,
    a: TensorDesc,
    out_dtype: torch.dtype | None,
    out: tuple[torch.dtype, Sequence[int]] | None,
) -> torch.dtype:
    """Check everything but the group sizes, and return the result's dtype."""
    check_rows(a, spec.k)
    shape = [a.shape[0], spec.n]
    dtype = result_dtype(a, out[0] if out and out_dtype is None else out_dtype)
    if out and (out[0] != dtype or list(out[1]) != shape):
        raise ValueError(f"out is {out[0]} {list(out[1])}, but the result is {dtype} {shape}")
    return dtype


def check_activations(a: Tensor | NVFP4Tensor, k: int, name: str = "a") -> None:
    check_rows(desc_of(a), k, name)


def check_rows(a: TensorDesc, k: int, name: str = "a") -> None:
    dtype, shape = a
    if dtype not in OPERAND_DTYPES and dtype != PACKED:
        raise TypeError(f"{name} must be an NVFP4Tensor, float16 or bfloat16, not {dtype}")
    if len(shape) != 2 or shape[0] > MAX_EXTENT:
        raise ValueError(f"{name} must be [rows, K], with under 2**31 rows, not {list(shape)}")
    if shape[1] != k:
        raise ValueError(f"{name} has K = {shape[1]}, but the weights have K = {k}")


def check_expert(expert: int, experts: int) -> None:
    if not 0 <= expert < experts:
        raise ValueError(f"expert is {expert}, but the weights hold experts 0 to {experts - 1}")


def check_group_sizes(group_sizes: Iterable[int], rows: int, experts: int) -> list[int]:
    try:
        sizes = list(map(operator.index, group_sizes))
    except TypeError as error:
        raise TypeError(f"group_sizes must be a sequence of integers: {error}") from None
    check_group_count(len(sizes), experts)
    smallest = min(sizes)
    if smallest < 0:
        raise ValueError(f"group_sizes[{sizes.index(smallest)}] is {smallest}, which is negative")
    if sum(sizes) != rows:
        raise ValueError(f"group_sizes add up to {sum(sizes)}, but a has {rows} rows")
    return sizes


def check_group_count(groups: int, experts: int) -> None:
    if groups != experts:
        hint = ": to use one expert alone, give its number" if groups == 1 else ""
        raise ValueError(f"group_sizes has {groups} entries, for {experts} experts{hint}")


def result_dtype(
    a: Tensor | NVFP4Tensor | TensorDesc, out_dtype: torch.dtype | None
) -> torch.dtype:
    if out_dtype is None:
        dtype = PACKED if isinstance(a, NVFP4Tensor) else a.dtype
        return torch.bfloat16 if isinstance(dtype, str) else dtype
    if out_dtype not in OUT_DTYPES:
        raise TypeError(f"out_dtype must be float16, bfloat16 or float32, not {out_dtype!r}")
    return out_dtype
