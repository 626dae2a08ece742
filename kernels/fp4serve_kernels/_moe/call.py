"""Describes and checks one call of a MoE layer."""

import enum
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fp4serve_kernels._moe.layer import PreparedLayer
from fp4serve_kernels._nvfp4.tensor import MAX_EXTENT, MAX_GROUPS, NVFP4Tensor, refuse_any
from fp4serve_kernels._operands.problem import (
    OUT_DTYPES,
    TensorDesc,
    check_activations,
    desc_of,
    result_dtype,
)

PADDING = -1

_BY_TOKEN = ("x", "ids", "weights", "out", "x_scales", "token_scales", "token_rows")


class RouterWeightMode(enum.IntEnum):
    X = 0  # Weighting x before it is quantised matches calibration, but needs top-1.
    SUMS = 1  # Weighting gate and up before their bias equals X, apart from quantisation.
    RESULTS = 2


@dataclass(slots=True)
class MoECall:
    """Every tensor is contiguous and on the layer's device, and rows are aligned to 8 values.

    Everything is checked, except the values of ids that were already on a GPU.
    """

    layer: PreparedLayer
    x: Tensor  # [T, H] 16-bit, or [T, H/2] codes
    ids: Tensor  # [T, k]. Each entry is a slot, and each slot but padding becomes a GEMM row.
    weights: Tensor  # [T, k]
    out: Tensor  # [T, H]
    x_scales: Tensor | None = None  # [T, H/16] for codes
    x_global_scale: float | Tensor = 1.0
    clipped: Tensor | None = None  # int64 [2]. It counts the clipped blocks of each GEMM's input.
    token_scales: Tensor | None = None  # float32 [T], in place of x_global_scale
    # int64 [T, 3], on a GPU. It has the addresses of each token's x, scales and result, and those
    # three tensors then give only their dtypes.
    token_rows: Tensor | None = None
    pipeline: Tensor | None = None  # It holds an Fp4Pipeline. Such a call cannot be sliced.

    def part(self, tokens: slice) -> Self:
        given = {name: getattr(self, name) for name in _BY_TOKEN}
        return replace(self, **{name: t[tokens] for name, t in given.items() if t is not None})

    @property
    def dtype(self) -> torch.dtype:
        """The activation's result and each expert's output are rounded to this type."""
        return self.x.dtype if self.x_scales is None else torch.bfloat16

    @property
    def quantizes_x(self) -> bool:
        return self.x_scales is None and self.layer.input_scales is not None

    @property
    def router_weight_mode(self) -> RouterWeightMode:
        if not self.layer.config.router_weight_on_input:
            return RouterWeightMode.RESULTS
        if self.quantizes_x and self.ids.shape[1] == 1:
            return RouterWeightMode.X
        return RouterWeightMode.SUMS

    @property
    def host_scale(self) -> float:
        """The global scale of the first GEMM's input is this times `device_scale`."""
        return 1.0 if isinstance(self.x_global_scale, Tensor) else self.x_global_scale

    @property
    def device_scale(self) -> Tensor | None:
        """`token_scales` has a value for each token. Of any other, the first serves them all."""
        if self.token_scales is not None:
            return self.token_scales
        if self.quantizes_x:
            return self.layer.input_scales
        return self.x_global_scale if isinstance(self.x_global_scale, Tensor) else None


def check_moe_call(
    hidden: int, x: Tensor | NVFP4Tensor, ids: object, weights: object, out_dtype: object
) -> torch.dtype:
    """Check everything but the values of the ids, and return the result's dtype."""
    check_activations(desc_of(x), hidden, "x")
    check_slots(x.shape[0], desc_of(ids), desc_of(weights))
    return result_dtype(x, out_dtype)


def check_slots(tokens: int, ids: TensorDesc, weights: TensorDesc) -> None:
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"topk_ids must be int32 or int64, not {ids.dtype}")
    if weights.dtype not in OUT_DTYPES:
        raise TypeError(f"topk_weights must be float16, bfloat16 or float32, not {weights.dtype}")
    if len(ids.shape) != 2 or ids.shape[0] != tokens or not 0 < ids.shape[1] <= MAX_GROUPS:
        raise ValueError(
            f"topk_ids has shape {list(ids.shape)}, but x has {tokens} tokens: it must be "
            f"[{tokens}, k], with k from 1 to {MAX_GROUPS}"
        )
    if weights.shape != ids.shape:
        raise ValueError(
            f"topk_weights has shape {list(weights.shape)}, but topk_ids has {list(ids.shape)}"
        )
    if tokens * ids.shape[1] > MAX_EXTENT:
        raise ValueError(f"topk_ids has shape {list(ids.shape)}: a call takes under 2**31 ids")


def check_ids(ids: Tensor, held: range) -> None:
    bad = ((ids < held.start) | (ids >= held.stop)) & (ids != PADDING)
    rule = f"the layer holds experts {held.start} to {held.stop - 1}, and only -1 is padding"
    refuse_any(bad, ids, "topk_ids", rule)
