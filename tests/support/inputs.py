"""Random operands. conftest.py seeds torch before each test."""

import torch

from fp4serve_kernels import NVFP4Tensor

FP4 = "nvfp4"
INPUT_TYPES = [FP4, torch.float16, torch.bfloat16]
OUTPUT_TYPES = [torch.float16, torch.bfloat16, torch.float32]


def random_nvfp4(*shape, device="cpu"):
    """Every code, scales from 1/8 to 7.5, and a different global scale for each matrix."""
    *leading, k = shape
    data = torch.randint(0, 256, (*leading, k // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(0x20, 0x50, (*leading, k // 16), dtype=torch.uint8, device=device)
    return NVFP4Tensor(data, scales, 0.05 + 0.1 * torch.rand(leading[:-1]))


def random_rows(rows, k, kind=torch.bfloat16, device="cpu"):
    if kind == FP4:
        return random_nvfp4(rows, k, device=device)
    return torch.randn(rows, k, device=device).to(kind)
