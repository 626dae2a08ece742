"""Checks of values and group sizes. Each error names the argument and what it held."""

import contextlib
import operator
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from fp4serve_kernels.formats import NAN_SCALE

MAX_GROUPS = 1024
MAX_EXTENT = 2**31 - 1  # of rows, N and K: the kernels index each with 32 bits


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Says what a failed check was looking at."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def refuse_any(bad: Tensor, values: Tensor, name: str, rule: str) -> None:
    """Raise for the first of `values` at which `bad` is true."""
    if bad.any():
        flat = int(bad.reshape(-1).view(torch.uint8).argmax())
        # torch's own would import sympy, which holds up a server for a second.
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


def check_group_sizes(group_sizes: Iterable[int], rows: int, experts: int) -> list[int]:
    try:
        sizes = list(map(operator.index, group_sizes))
    except TypeError as error:
        raise TypeError(f"group_sizes must be a sequence of integers: {error}") from None
    check_group_count(len(sizes), experts)
    if (smallest := min(sizes)) < 0:
        raise ValueError(f"group_sizes[{sizes.index(smallest)}] is {smallest}, which is negative")
    if sum(sizes) != rows:
        raise ValueError(f"group_sizes add up to {sum(sizes)}, but a has {rows} rows")
    return sizes


def check_group_count(groups: int, experts: int) -> None:
    if groups != experts:
        hint = ": to use one expert alone, give its number" if groups == 1 else ""
        raise ValueError(f"group_sizes has {groups} entries, for {experts} experts{hint}")
