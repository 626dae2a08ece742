"""Whether native code can read a tensor as it lies, and copying it if not."""

import torch
from torch import Tensor

COPY_ALIGNMENT = 16  # of cp.async and TMA
_PLAIN = (Tensor, torch.nn.Parameter)


def is_dense(tensor: Tensor) -> bool:
    """Whether its values lie in order at `data_ptr`, as a wrapper's or a negated view's do not."""
    return type(tensor) in _PLAIN and tensor.is_contiguous() and not tensor.is_neg()


def dense_copy(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Unlike `to`, it gives a plain tensor for a subclass."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    copy.copy_(tensor.detach())
    return copy


def is_placed(tensor: Tensor, device: torch.device) -> bool:
    """Whether the device's kernels can read it as it lies."""
    return is_dense(tensor) and tensor.device == device and not tensor.data_ptr() % COPY_ALIGNMENT


def placed(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if is_placed(tensor, device) else dense_copy(tensor, device)
