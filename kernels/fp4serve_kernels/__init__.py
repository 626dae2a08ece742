"""NVFP4 tensors, grouped GEMMs and MoE layers, in this process. Importing compiles nothing."""

from fp4serve_kernels.errors import DeviceError
from fp4serve_kernels.layers.layer import MoELayer
from fp4serve_kernels.layers.prepared import PreparedLayer
from fp4serve_kernels.ops import gemm_batch, grouped_gemm, moe, prepare, quantize
from fp4serve_kernels.tensor import NVFP4Tensor
from fp4serve_kernels.weights import PreparedWeights

__all__ = [
    "DeviceError",
    "MoELayer",
    "NVFP4Tensor",
    "PreparedLayer",
    "PreparedWeights",
    "gemm_batch",
    "grouped_gemm",
    "moe",
    "prepare",
    "quantize",
]
