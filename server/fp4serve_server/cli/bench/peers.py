"""Which peers can run here, and those that multiply weights already decoded to 16 bits."""

import importlib.util

import torch
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels.runtime import B200, HOPPER, available_kernels, gpu_of

# The best published time for each shape in GPU MODE's NVFP4 contests: µs on a B200, with packed
# activations and float16 results, by the contests' own harness.
_B200_RECORDS = {"G1": 28.7, "G2": 18.8, "G3": 8.5, "G4": 6.6, "V1": 18.4, "V2": 28.0, "V3": 12.6}


def published_record(shape: str, device: torch.device) -> float | None:
    return _B200_RECORDS.get(shape) if _is(B200, device) else None


def cutlass_runs_on(device: torch.device) -> bool:
    serving = available_kernels(device, None).variants if _is(B200, device) else ()
    return any(variant.backend.name == "cutlass" for variant in serving)


def is_hopper(device: torch.device) -> bool:
    return _is(HOPPER, device)


def humming_runs_on(device: torch.device) -> bool:
    return is_hopper(device) and importlib.util.find_spec("humming") is not None


def layers_run_on(device: torch.device) -> bool:
    """Without Triton, as in our image, the stages around their GEMMs cannot be compiled."""
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def grouped_mm_runs_on(device: torch.device, dtype: torch.dtype) -> bool:
    """Elsewhere torch reads the offsets on the host, which a CUDA graph cannot hold."""
    fast = is_hopper(device) or _is(B200, device)
    return fast and device.type == "cuda" and dtype == torch.bfloat16


def _is(capability: tuple[int, int], device: torch.device) -> bool:
    gpu = gpu_of(device)
    return gpu is not None and gpu.capability == capability


def dense_weights(w: NVFP4Tensor, dtype: torch.dtype) -> Tensor:
    dense = torch.empty(w.shape, dtype=dtype, device=w.device)
    for expert, matrix in enumerate(dense):
        matrix.copy_(w[expert].dequantize())
    return dense


def cublas_each(a: Tensor, dense: Tensor, sizes: list[int], out: Tensor) -> Tensor:
    for rows, matrix, result in zip(a.split(sizes), dense.mT, out.split(sizes), strict=True):
        torch.mm(rows, matrix, out=result)
    return out


def cublas_batched(a: Tensor, dense: Tensor, sizes: list[int], out: Tensor) -> Tensor:
    """Needs groups of one size."""
    shape = (len(sizes), sizes[0])
    torch.bmm(a.unflatten(0, shape), dense.mT, out=out.unflatten(0, shape))
    return out
