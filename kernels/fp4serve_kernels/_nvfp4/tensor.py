"""Defines the NVFP4 tensor, and checks its values."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from numbers import Integral, Real
from typing import SupportsIndex

import numpy as np
import torch
from torch import Tensor

from fp4serve_kernels._nvfp4 import formats

_SMALLEST_FLOAT32 = 2.0**-149
MAX_GROUPS = 1024
MAX_EXTENT = 2**31 - 1  # The kernels index rows, N and K with 32 bits.


class NVFP4Tensor:
    """A stack of matrices whose value at [..., r, k] is code x block scale x global scale.

    Args:
        data: uint8 or float4_e2m1fn_x2, [..., rows, K/2], with even k in the low nibble.
        scales: float8_e4m3fn, its bytes as uint8, or float32 holding e4m3 values,
            [..., rows, K/16].
        global_scale: a multiplier; one number, or a tensor with one value per matrix.

    The tensors are shared, not copied. Values on a GPU are not read here, so that building
    activations never synchronises: `prepare` checks weights wherever they are.
    """

    def __init__(self, data: Tensor, scales: Tensor, global_scale: float | Tensor = 1.0) -> None:
        self.data = _as_codes(data)
        self.scales = _as_scales(scales, "scales")
        if self.scales.shape != _scales_shape(self.data):
            raise ValueError(
                f"scales has shape {list(scales.shape)}, but data of shape {list(data.shape)} "
                f"needs {list(_scales_shape(self.data))}: one scale for each 16 values"
            )
        if scales.device != data.device:
            raise ValueError(f"data is on {data.device}, but scales is on {scales.device}")
        if _readable(self.scales):
            check_block_scales(self.scales, "scales", allow_nan=True)
        self.global_scale = as_global_scale(global_scale, self.data)

    @classmethod
    def from_blocked(
        cls, data: Tensor, blocked_scales: Tensor, global_scale: float | Tensor = 1.0
    ) -> NVFP4Tensor:
        """Take scales in the 128x4 layout, of any shape, with each matrix padded by itself."""
        shape = _scales_shape(_as_codes(data))
        blocked = _as_scales(blocked_scales, "blocked_scales").view(torch.uint8)
        expected = math.prod((*shape[:-2], *formats.blocked_shape(*shape[-2:])))
        if blocked.numel() != expected:
            raise ValueError(
                f"blocked_scales has {blocked.numel()} values, but data of shape "
                f"{list(data.shape)} needs {expected}: whole tiles of 128 rows by 4 scales"
            )
        return cls(data, formats.from_blocked(blocked, *shape), global_scale)

    def blocked_scales(self) -> Tensor:
        """Return the scales in the 128x4 layout: float8_e4m3fn [..., padded rows, padded K/16]."""
        return formats.to_blocked(self.scales.view(torch.uint8)).view(torch.float8_e4m3fn)

    @property
    def shape(self) -> torch.Size:
        """The shape is [..., rows, K], counted in values."""
        shape = [*self.data.shape]
        shape[-1] *= 2
        return torch.Size(shape)

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str) -> NVFP4Tensor:
        return NVFP4Tensor(self.data.to(device), self.scales.to(device), self.global_scale)

    def __getitem__(self, index: SupportsIndex | slice) -> NVFP4Tensor:
        """Index the first dimension: experts of a weight set, or a slice of a matrix's rows."""
        if not isinstance(index, int | slice):
            index = _as_integer(index)
        scale = self.global_scale
        if isinstance(scale, Tensor) and scale.ndim:
            scale = scale[index]
        return NVFP4Tensor(self.data[index], self.scales[index], scale)

    def dequantize(self) -> Tensor:
        """Return the values as float32, rounded as the checkpoint exporters round them."""
        return formats.dequantize(self.data, self.scales, self.global_scale)

    def __repr__(self) -> str:
        return f"NVFP4Tensor(shape={list(self.shape)}, device={self.device})"


def as_global_scale(scale: float | Tensor, matrices: Tensor) -> float | Tensor:
    """Return a float, or float32 on the matrices' device."""
    if isinstance(scale, Tensor):
        leading = matrices.shape[:-2]
        if scale.numel() == 1:
            scale = scale.reshape(())
        elif scale.shape in ((*leading, 1), (*leading, 1, 1)):  # compressed-tensors gives these.
            scale = scale.reshape(leading)
        elif scale.shape != leading:
            raise ValueError(
                f"global_scale has shape {list(scale.shape)}: it needs one value, "
                f"or one for each matrix, {list(leading)}"
            )
        if scale.ndim or not _readable(scale):
            scale = scale.detach().float()
            if _readable(scale):
                check_global_scales(scale, "global_scale")
            return scale.to(matrices.device)
        scale = scale.item()
    return as_number_scale(scale)


def as_number_scale(scale: float) -> float:
    if not isinstance(scale, int | float | Real):
        raise TypeError(f"global_scale must be a number or a tensor, not {describe(scale)}")
    if not 0 <= scale <= formats.LARGEST_FLOAT32:
        raise ValueError(f"global_scale is {scale}: a global scale must be finite and not negative")
    if 0 < scale < _SMALLEST_FLOAT32:
        raise ValueError(f"global_scale is {scale}, which would be 0 as a float32")
    return float(scale)


def _as_integer(index: object) -> int:
    """A loop over expert ids yields numpy integers or 0-d tensors."""
    number = index.item() if isinstance(index, Tensor) and not index.ndim else index
    if isinstance(number, bool) or not isinstance(number, Integral):
        raise TypeError(f"an NVFP4Tensor takes one integer or slice as index, not {index!r}")
    return int(number)


def _readable(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()


def _scales_shape(codes: Tensor) -> tuple[int, ...]:
    return (*codes.shape[:-1], 2 * codes.shape[-1] // formats.BLOCK)


def _as_codes(data: Tensor) -> Tensor:
    if not isinstance(data, Tensor) or data.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        raise TypeError(f"data must be uint8 or float4_e2m1fn_x2, not {describe(data)}")
    if data.ndim < 2:
        raise ValueError(f"data must be [..., rows, K/2], not {list(data.shape)}")
    k = 2 * data.shape[-1]
    if k % formats.BLOCK or k == 0:
        raise ValueError(f"data holds K = {k}, which is not a positive multiple of 16")
    return data if data.dtype == torch.uint8 else data.view(torch.uint8)


def _as_scales(scales: Tensor, name: str) -> Tensor:
    dtype = scales.dtype if isinstance(scales, Tensor) else None
    if dtype == torch.float8_e4m3fn:
        return scales
    if dtype == torch.uint8:
        return scales.view(torch.float8_e4m3fn)
    if dtype != torch.float32:
        raise TypeError(f"{name} must be float8_e4m3fn, uint8 or float32, not {describe(scales)}")
    narrow = scales.detach().to(torch.float8_e4m3fn)
    refuse_any((narrow.float() != scales) & ~scales.isnan(), scales, name, "not an e4m3 value")
    # A NaN's sign means nothing, and must not pass for a negative scale.
    stored = narrow.view(torch.uint8).masked_fill(scales.isnan(), formats.NAN_SCALE)
    return stored.view(torch.float8_e4m3fn)


def describe(value: object) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Prefix a failed check's message with `name`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def refuse_any(bad: Tensor, values: Tensor, name: str, rule: str) -> None:
    if bad.any():
        flat = int(bad.reshape(-1).view(torch.uint8).argmax())
        # torch.unravel_index imports sympy, which would stall a server for a second.
        index = [int(i) for i in np.unravel_index(flat, bad.shape)]
        raise ValueError(f"{name}{index or ''} is {values[tuple(index)].item()}: {rule}")


def check_block_scales(scales: Tensor, name: str, *, allow_nan: bool) -> None:
    stored = scales.view(torch.uint8)
    if stored.numel() == 0 or stored.max() < formats.NAN_SCALE + allow_nan:
        return
    refuse_any(
        stored > formats.NAN_SCALE, scales, name, "a block scale cannot have its sign bit set"
    )
    refuse_any(stored == formats.NAN_SCALE, scales, name, "weights cannot have NaN scales")


def check_global_scales(scales: Tensor, name: str) -> None:
    good = scales.isfinite() & (scales >= 0)
    refuse_any(~good, scales, name, "a global scale must be finite and not negative")
