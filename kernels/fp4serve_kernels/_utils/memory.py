"""Copies a tensor if native code cannot read it in place."""

import torch
from torch import Tensor

COPY_ALIGNMENT = 16  # cp.async and TMA need this many bytes.
_PLAIN = (Tensor, torch.nn.Parameter)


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
