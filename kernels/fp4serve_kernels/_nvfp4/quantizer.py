"""Floats to NVFP4, by the rule that serving engines use for activations.

The order of the float32 operations below decides ties, so it is part of the result.
"""

from itertools import pairwise

import torch
from torch import Tensor

from fp4serve_kernels._nvfp4.checks import describe
from fp4serve_kernels._nvfp4.formats import BLOCK, MAGNITUDES, MAX_CODE, MAX_SCALE, NAN_SCALE

# Below this, the reciprocal of the smallest block scale times the global scale overflows.
MIN_GLOBAL_SCALE = 2.0**-117

_CLIPPED_SCALE = 464  # up to here, MAX_SCALE is only the nearest scale
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SLICE_VALUES = 1 << 22  # bounds the float32 temporaries


def check_floats(x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dtype not in _FLOATS:
        raise TypeError(f"x must be float16, bfloat16, float32 or float64, not {describe(x)}")
    if x.ndim < 2 or x.shape[-1] % BLOCK or x.shape[-1] == 0:
        raise ValueError(
            f"x must be [..., rows, K] with K a positive multiple of 16, not {list(x.shape)}"
        )


def check_multiplier(smallest: float) -> None:
    if not smallest >= MIN_GLOBAL_SCALE:
        raise ValueError(f"global_scale is {smallest}: quantising needs at least 2**-117")


def fit_global_scale(x: Tensor) -> Tensor:
    """For each matrix, the multiplier that puts its largest finite magnitude at the format's."""
    largest = x.new_zeros(x.shape[:-1], dtype=torch.float32)
    if largest.numel() == 0:
        return x.new_ones(x.shape[:-2], dtype=torch.float32)
    for rows, found in _slices(x, largest.unsqueeze(-1)):
        found.copy_(rows.float().abs().nan_to_num(0.0, 0.0).amax(-1, keepdim=True))
    largest = largest.amax(-1)
    # A GPU divides by a Python number through its reciprocal, which differs in the last bit.
    scale = largest / torch.full_like(largest, MAX_CODE * MAX_SCALE)
    return scale.clamp(min=MIN_GLOBAL_SCALE).masked_fill(largest == 0, 1.0)


def encode(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [..., K/2] and scale bytes [..., K/16], given a multiplier for all or each matrix."""
    if global_scale.is_cpu and global_scale.numel():
        check_multiplier(float(global_scale.min()))
    codes = x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=torch.uint8)
    scales = x.new_empty((*x.shape[:-1], x.shape[-1] // BLOCK), dtype=torch.uint8)
    gains = global_scale.reciprocal().float()[..., None, None].expand(*x.shape[:-1], 1)
    for rows, gain, row_codes, row_scales in _slices(x, gains, codes, scales):
        blocks = rows.float().reshape(len(rows), x.shape[-1] // BLOCK, BLOCK)
        largest = blocks.abs().amax(-1)
        finite = largest.isfinite()
        scale = (gain * (largest * (1 / MAX_CODE))).clamp(max=MAX_SCALE).to(torch.float8_e4m3fn)
        row_scales.copy_(scale.view(torch.uint8).masked_fill(~finite, NAN_SCALE))

        step = scale.float()
        factor = (step * gain.reciprocal()).reciprocal().masked_fill(step == 0, 0.0)
        nibbles = _nearest_codes(blocks * factor[..., None]).masked_fill(~finite[..., None], 0)
        row_codes.copy_((nibbles[..., 0::2] | nibbles[..., 1::2] << 4).flatten(1))
    return codes, scales


def count_clipped(x: Tensor, global_scales: Tensor) -> int:
    """The finite blocks of [rows, K] that need a larger scale than there is, given one a row."""
    largest = x.unflatten(-1, (-1, BLOCK)).abs().amax(-1).float()
    wanted = global_scales.reciprocal()[:, None] * (largest * (1 / MAX_CODE))
    return int(((wanted > _CLIPPED_SCALE) & largest.isfinite()).sum())


def _nearest_codes(values: Tensor) -> Tensor:
    magnitudes = values.abs()
    codes = values.signbit().to(torch.uint8) << 3
    for code, (below, above) in enumerate(pairwise(MAGNITUDES)):
        middle = (below + above) / 2
        codes += magnitudes >= middle if code % 2 else magnitudes > middle  # ties go to even codes
    return codes


def _slices(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """The same runs of rows from each tensor. Those of a contiguous tensor are views."""
    rows = max(1, _SLICE_VALUES // tensors[0].shape[-1])
    return list(zip(*(tensor.flatten(0, -2).split(rows) for tensor in tensors), strict=True))
