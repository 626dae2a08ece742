"""The kernels that ours are timed beside. Those named for one return its launch."""

import importlib.util
import json
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor, devices
from fp4serve_kernels.lineup import lineup
from fp4serve_server.cli.bench.timing import Launch

# Humming's fastest configuration for each shape on an H100, from a sweep of about 30.
_HUMMING_TUNED = Path(__file__).with_name("humming_h100.json")
HUMMING_GROUPED = json.dumps({"gemm_type": "grouped_contiguous"})

# The best published time for each shape in GPU MODE's NVFP4 contests: µs on a B200, with packed
# activations and float16 results, by the contests' own harness.
_B200_RECORDS = {"G1": 28.7, "G2": 18.8, "G3": 8.5, "G4": 6.6, "V1": 18.4, "V2": 28.0, "V3": 12.6}


def published_record(shape: str, device: torch.device) -> float | None:
    return _B200_RECORDS.get(shape) if _is(devices.B200, device) else None


def cutlass_runs_on(device: torch.device) -> bool:
    serving = lineup(device, None).variants if _is(devices.B200, device) else ()
    return any(variant.backend.name == "cutlass" for variant in serving)


def humming_runs_on(device: torch.device) -> bool:
    return _is(devices.HOPPER, device) and importlib.util.find_spec("humming") is not None


def grouped_mm_runs_on(device: torch.device, dtype: torch.dtype) -> bool:
    """Elsewhere torch reads the offsets on the host, which a CUDA graph cannot hold."""
    fast = _is(devices.HOPPER, device) or _is(devices.B200, device)
    return fast and device.type == "cuda" and dtype == torch.bfloat16


def _is(capability: tuple[int, int], device: torch.device) -> bool:
    gpu = devices.gpu_of(device)
    return gpu is not None and gpu.capability == capability


def humming(shape: str, a: Tensor, w: NVFP4Tensor, sizes: list[int], out: Tensor) -> Launch:
    layer = humming_weights(w, a.dtype)
    options = {
        "expert_layout": torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=a.device),
        "compute_config": HUMMING_GROUPED,
        "tuning_config": json.dumps(json.loads(_HUMMING_TUNED.read_text())[shape]),
    }
    return lambda: layer(a, outputs=out, **options)


def humming_weights(w: NVFP4Tensor, dtype: torch.dtype) -> Any:
    from humming.layer import HummingLayer

    experts, n, k = w.shape
    with w.device:
        layer = HummingLayer(
            shape_n=n,
            shape_k=k,
            num_experts=experts,
            torch_dtype=dtype,
            weight_config={"quant_method": "modelopt", "quant_algo": "nvfp4"},
        )
    scales = torch.as_tensor(w.global_scale).expand(experts)
    layer.load_from_tensors({"weight": w.data, "weight_scale": w.scales, "weight_scale_2": scales})
    layer.transform()
    return layer


def dense_weights(w: NVFP4Tensor, dtype: torch.dtype) -> Tensor:
    dense = torch.empty(w.shape, dtype=dtype, device=w.device)
    for expert, matrix in enumerate(dense):
        matrix.copy_(w[expert].dequantize())
    return dense


def cublas_each(a: Tensor, dense: Tensor, sizes: list[int], out: Tensor) -> Launch:
    groups = list(zip(a.split(sizes), dense.clone().mT, out.split(sizes), strict=True))
    return lambda: [torch.mm(rows, matrix, out=result) for rows, matrix, result in groups]


def cublas_batched(a: Tensor, dense: Tensor, sizes: list[int], out: Tensor) -> Launch:
    """Needs groups of one size."""
    matrices, shape = dense.clone().mT, (len(sizes), sizes[0])
    return lambda: torch.bmm(a.unflatten(0, shape), matrices, out=out.unflatten(0, shape))
