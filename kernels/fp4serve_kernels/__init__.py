"""NVFP4 tensors, grouped GEMMs and MoE layers, in this process. Importing compiles nothing."""

import torch

from fp4serve_kernels._api import gemm_batch, grouped_gemm, moe, prepare, quantize
from fp4serve_kernels._moe.layer import MoELayer, PreparedLayer
from fp4serve_kernels._nvfp4.tensor import NVFP4Tensor
from fp4serve_kernels._operands.weights import PreparedWeights
from fp4serve_kernels._utils.devices import DeviceError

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

# Pickles and tracebacks then name these by this package, wherever they are defined.
for _class in (DeviceError, MoELayer, NVFP4Tensor):
    _class.__module__ = __name__
torch.serialization.add_safe_globals([MoELayer, NVFP4Tensor])  # weights_only loads need this.
