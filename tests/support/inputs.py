"""Makes random operands. conftest.py seeds torch before each test."""

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from fp4serve_kernels._operands.sample import random_nvfp4

FP4 = "nvfp4"
INPUT_TYPES = [FP4, torch.float16, torch.bfloat16]
OUTPUT_TYPES = [torch.float16, torch.bfloat16, torch.float32]


def negated_view(tensor):
    """Return the same values, as a view of bytes that hold their negatives."""
    return torch._neg_view(-tensor)


# An engine's collectives return the first, which has no bytes of its own.
DISGUISES = [AsyncCollectiveTensor, negated_view]


def random_rows(rows, k, kind=torch.bfloat16, device="cpu"):
    if kind == FP4:
        return random_nvfp4(rows, k, device=device)
    return torch.randn(rows, k, device=device).to(kind)
