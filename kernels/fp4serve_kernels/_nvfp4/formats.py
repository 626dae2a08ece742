"""The bits of NVFP4: e2m1 codes, e4m3 block scales, and the 128x4 scale layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 16  # values under one scale
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of codes 0 to 7; bit 3 is the sign
MAX_CODE = 6.0
MAX_SCALE = 448.0
NAN_SCALE = 0x7F  # every byte above it is negative

TILE_ROWS = 128
TILE_COLUMNS = 4

_VALUES = (*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES))
_BYTE_VALUES = torch.tensor(
    [(low, high) for high in _VALUES for low in _VALUES], dtype=torch.float32, device="cpu"
)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def decode_nvfp4(codes: Tensor, scales: Tensor) -> Tensor:
    """Packed codes [..., K/2] times float32 scales [..., K/16], as float32 [..., K]."""
    values = F.embedding(codes.int(), _BYTE_VALUES.to(codes.device))
    return values.reshape(*scales.shape, BLOCK).mul_(scales.unsqueeze(-1)).flatten(-2)


def blocked_shape(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, TILE_ROWS), round_up(columns, TILE_COLUMNS)


def to_blocked(scales: Tensor) -> Tensor:
    """Bytes [..., rows, columns] to 128x4 tiles, each matrix padded with zeros by itself.

    Within a tile, the four scales of row r start at byte 16 * (r % 32) + 4 * (r // 32).
    """
    *matrices, rows, columns = scales.shape
    height, width = blocked_shape(rows, columns)
    padded = F.pad(scales, (0, width - columns, 0, height - rows))
    tiles = padded.reshape(*matrices, height // TILE_ROWS, 4, 32, width // TILE_COLUMNS, 4)
    return tiles.transpose(-4, -2).reshape(*matrices, height, width)


def from_blocked(blocked: Tensor, *shape: int) -> Tensor:
    """The inverse of `to_blocked`, for row-major scales of `shape`. Padding is dropped unread."""
    *matrices, rows, columns = shape
    height, width = blocked_shape(rows, columns)
    tiles = blocked.reshape(*matrices, height // TILE_ROWS, width // TILE_COLUMNS, 32, 4, 4)
    return tiles.transpose(-4, -2).reshape(*matrices, height, width)[..., :rows, :columns]
