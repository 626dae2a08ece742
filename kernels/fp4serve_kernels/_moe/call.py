"""One call of a layer, and the checks that a caller's arguments pass first."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp4serve_kernels._moe.prepared import PreparedLayer
from fp4serve_kernels._nvfp4.checks import MAX_EXTENT, MAX_GROUPS, refuse_any
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor
from fp4serve_kernels._operands.arguments import TensorDesc, check_activations, desc_of
from fp4serve_kernels._operands.problem import OUT_DTYPES

PADDING = -1

_BY_TOKEN = ("x", "ids", "weights", "out", "x_scales", "token_scales")


class RouterWeightMode(enum.IntEnum):
    """What the router weights multiply."""

    X = 0  # before it is quantised, as in calibration. With several slots, once would not do
    SUMS = 1  # of gate and up, before the bias: the same thing, but for the quantising
    RESULTS = 2


@dataclass(slots=True)
class MoECall:
    """Every tensor is contiguous and on the layer's device, and rows are aligned to 8 values.

    All is checked, but for ids that were on a GPU already.
    """

    layer: PreparedLayer
    x: Tensor  # [T, H] 16-bit, or [T, H/2] codes
    ids: Tensor  # [T, k]. Each of its entries is a slot, and each slot but padding becomes a row
    weights: Tensor  # [T, k]
    out: Tensor  # [T, H]
    x_scales: Tensor | None = None  # [T, H/16] beside codes
    x_global_scale: float | Tensor = 1.0  # beside codes
    clipped: Tensor | None = None  # int64 [2]: gains the blocks clipped in x, and before down
    token_scales: Tensor | None = None  # float32 [T], in place of x_global_scale

    def part(self, tokens: slice) -> MoECall:
        given = {name: getattr(self, name) for name in _BY_TOKEN}
        return replace(self, **{name: t[tokens] for name, t in given.items() if t is not None})

    @property
    def dtype(self) -> torch.dtype:
        """What the activation's result and each expert's output are rounded to."""
        return self.x.dtype if self.x_scales is None else torch.bfloat16

    @property
    def quantizes_x(self) -> bool:
        return self.x_scales is None and self.layer.input_scales is not None

    @property
    def router_weight_mode(self) -> RouterWeightMode:
        if not self.layer.config.router_weight_on_input:
            return RouterWeightMode.RESULTS
        return (
            RouterWeightMode.X
            if self.quantizes_x and self.ids.shape[1] == 1
            else RouterWeightMode.SUMS
        )

    @property
    def host_scale(self) -> float:
        """With `device_scale`, the global scale of the codes that gate and up are given."""
        return 1.0 if isinstance(self.x_global_scale, Tensor) else self.x_global_scale

    @property
    def device_scale(self) -> Tensor | None:
        """It is the first value of the tensor, unless that is `token_scales`."""
        if self.token_scales is not None:
            return self.token_scales
        if self.quantizes_x:
            return self.layer.input_scales
        return self.x_global_scale if isinstance(self.x_global_scale, Tensor) else None


def check_routing(
    layer: PreparedLayer, x: Tensor | NVFP4Tensor, ids: object, weights: object
) -> None:
    """All but the values of the ids."""
    check_activations(x, layer.gate_up.spec.k, "x")
    check_slots(x.shape[0], desc_of(ids), desc_of(weights))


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
