"""Value checks and size limits. Each error names the argument and its value."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fp4serve_kernels._nvfp4.formats import NAN_SCALE

MAX_GROUPS = 1024
MAX_EXTENT = 2**31 - 1  # The kernels index rows, N and K with 32 bits.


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
    if stored.numel() == 0 or stored.max() < NAN_SCALE + allow_nan:
        return
    refuse_any(stored > NAN_SCALE, scales, name, "a block scale cannot have its sign bit set")
    refuse_any(stored == NAN_SCALE, scales, name, "weights cannot have NaN scales")


def check_global_scales(scales: Tensor, name: str) -> None:
    good = scales.isfinite() & (scales >= 0)
    refuse_any(~good, scales, name, "a global scale must be finite and not negative")
