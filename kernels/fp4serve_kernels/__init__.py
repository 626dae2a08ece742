"""NVFP4 tensors and grouped GEMMs, in this process. Importing compiles nothing."""

from fp4serve_kernels.errors import DeviceError
from fp4serve_kernels.ops import gemm_batch, grouped_gemm, quantize
from fp4serve_kernels.resident import prepare
from fp4serve_kernels.tensor import NVFP4Tensor
from fp4serve_kernels.weights import PreparedWeights

__all__ = [
    "DeviceError",
    "NVFP4Tensor",
    "PreparedWeights",
    "gemm_batch",
    "grouped_gemm",
    "prepare",
    "quantize",
]
