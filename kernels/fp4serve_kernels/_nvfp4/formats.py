"""Encodes and decodes NVFP4: e2m1 codes, e4m3 block scales, and the 128x4 scale layout.

Encoding follows the rule that serving engines use for activations. The order of its float32
operations decides ties, so it is part of the result.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 16  # values per block scale
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # These are codes 0 to 7. Bit 3 is the sign.
MAX_CODE = 6.0
MAX_SCALE = 448.0
NAN_SCALE = 0x7F  # Every byte above this is negative.
# Below this, the reciprocal of the smallest block scale times the global scale overflows.
MIN_GLOBAL_SCALE = 2.0**-117
LARGEST_FLOAT32 = torch.finfo(torch.float32).max

TILE_ROWS = 128
TILE_COLUMNS = 4

_CLIPPED_SCALE = 464  # Scales up to this round to MAX_SCALE, and are not clipped.
_HEADROOM = 2.0**32  # This is far more than the range of a block scale.
_SLICE_VALUES = 1 << 22  # This bounds the float32 temporaries.

_VALUES = (*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES))
_BYTE_VALUES = torch.tensor(
    [(low, high) for high in _VALUES for low in _VALUES], dtype=torch.float32, device="cpu"
)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def decode_nvfp4(codes: Tensor, scales: Tensor) -> Tensor:
    """Multiply packed codes [..., K/2] by float32 scales [..., K/16], giving float32 [..., K]."""
    values = F.embedding(codes.int(), _BYTE_VALUES.to(codes.device))
    return values.reshape(*scales.shape, BLOCK).mul_(scales.unsqueeze(-1)).flatten(-2)


def dequantize(codes: Tensor, scales: Tensor, global_scale: float | Tensor) -> Tensor:
    """Multiply each code by the float32 product of its block scale and its global scale.

    That product could overflow or underflow although the value does not. So a power of two is taken
    out of an extreme global scale and applied last, which changes no other rounding.
    """
    one = scales.new_ones((), dtype=torch.float32)
    scale = (one * global_scale)[..., None, None]
    power = torch.where(scale > LARGEST_FLOAT32 / _HEADROOM, _HEADROOM, one)
    power = torch.where(scale < MIN_GLOBAL_SCALE, 1 / _HEADROOM, power)
    return decode_nvfp4(codes, scales.float() * (scale / power)).mul_(power)


def blocked_shape(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, TILE_ROWS), round_up(columns, TILE_COLUMNS)


def to_blocked(scales: Tensor) -> Tensor:
    """Swizzle bytes [..., rows, columns] into 128x4 tiles, zero-padding each matrix separately.

    Within a tile, the four scales of row r start at byte 16 * (r % 32) + 4 * (r // 32).
    """
    *matrices, rows, columns = scales.shape
    height, width = blocked_shape(rows, columns)
    padded = F.pad(scales, (0, width - columns, 0, height - rows))
    tiles = padded.reshape(*matrices, height // TILE_ROWS, 4, 32, width // TILE_COLUMNS, 4)
    return tiles.transpose(-4, -2).reshape(*matrices, height, width)


def from_blocked(blocked: Tensor, *shape: int) -> Tensor:
    """Undo `to_blocked`, giving row-major scales of `shape`. The padding is never read."""
    *matrices, rows, columns = shape
    height, width = blocked_shape(rows, columns)
    tiles = blocked.reshape(*matrices, height // TILE_ROWS, width // TILE_COLUMNS, 32, 4, 4)
    return tiles.transpose(-4, -2).reshape(*matrices, height, width)[..., :rows, :columns]


def check_multiplier(smallest: float) -> None:
    if not smallest >= MIN_GLOBAL_SCALE:
        raise ValueError(f"global_scale is {smallest}: quantising needs at least 2**-117")


def fit_global_scale(x: Tensor) -> Tensor:
    """Return the multiplier that maps each matrix's largest finite magnitude to 2688."""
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
    """Return codes [..., K/2] and scale bytes [..., K/16]."""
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
        # The largest global scales have a subnormal gain, whose reciprocal rounds up to infinity.
        multiplier = gain.reciprocal().clamp(max=LARGEST_FLOAT32)
        factor = (step * multiplier).reciprocal().masked_fill(step == 0, 0.0)
        nibbles = _nearest_codes(blocks * factor[..., None]).masked_fill(~finite[..., None], 0)
        row_codes.copy_((nibbles[..., 0::2] | nibbles[..., 1::2] << 4).flatten(1))
    return codes, scales


def count_clipped(x: Tensor, global_scales: Tensor) -> int:
    """Count the finite blocks of [rows, K] whose scale overflows, given a multiplier per row."""
    largest = x.unflatten(-1, (-1, BLOCK)).abs().amax(-1).float()
    wanted = global_scales.reciprocal()[:, None] * (largest * (1 / MAX_CODE))
    return int(((wanted > _CLIPPED_SCALE) & largest.isfinite()).sum())


def _nearest_codes(values: Tensor) -> Tensor:
    magnitudes = values.abs()
    codes = values.signbit().to(torch.uint8) << 3
    for code, (below, above) in enumerate(pairwise(MAGNITUDES)):
        middle = (below + above) / 2
        codes += magnitudes >= middle if code % 2 else magnitudes > middle  # Ties round to even.
    return codes


def _slices(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    rows = max(1, _SLICE_VALUES // tensors[0].shape[-1])
    return list(zip(*(tensor.flatten(0, -2).split(rows) for tensor in tensors), strict=True))
