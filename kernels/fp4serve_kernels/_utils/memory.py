"""Copies a tensor if native code cannot read it in place, and copies host memory by address."""

import ctypes

import torch
from torch import Tensor

COPY_ALIGNMENT = 16  # cp.async and TMA need this many bytes.
_PLAIN = (Tensor, torch.nn.Parameter)

# A short copy keeps the GIL, since getting it back could take far longer than the copy.
_SHORT_COPY_BYTES = 256 << 10

# Slicing this by address is the cheapest view of a tensor, which saves a small call about 3%. It
# keeps nothing alive.
HOST_MEMORY = memoryview((ctypes.c_ubyte * (1 << 62)).from_address(0)).cast("B")


def host_copy(target: int, source: int, size: int) -> None:
    if size > _SHORT_COPY_BYTES:
        ctypes.memmove(target, source, size)
    else:
        HOST_MEMORY[target : target + size] = HOST_MEMORY[source : source + size]


def is_dense(tensor: Tensor) -> bool:
    """Check that the values lie in order at `data_ptr`. Subclasses and negated views may not."""
    return type(tensor) in _PLAIN and tensor.is_contiguous() and not tensor.is_neg()


def dense_copy(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Unlike `Tensor.to`, this returns a plain tensor even for a subclass."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    copy.copy_(tensor.detach())
    return copy


def is_placed(tensor: Tensor, device: torch.device) -> bool:
    return is_dense(tensor) and tensor.device == device and not tensor.data_ptr() % COPY_ALIGNMENT


def placed(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if is_placed(tensor, device) else dense_copy(tensor, device)
