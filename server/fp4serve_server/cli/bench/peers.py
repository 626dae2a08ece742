"""The kernels that ours are timed beside. Each function returns a launch that writes `out`."""

import importlib.util
import json
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor
from fp4serve_server.cli.bench.timing import Launch

# Humming's fastest configuration for each shape on an H100, from a sweep of about 30.
_HUMMING_TUNED = Path(__file__).with_name("humming_h100.json")


def humming_runs_here() -> bool:
    installed = importlib.util.find_spec("humming") is not None
    return installed and torch.cuda.get_device_capability() == (9, 0)


def humming(shape: str, a: Tensor, w: NVFP4Tensor, sizes: list[int], out: Tensor) -> Launch:
    from humming.layer import HummingLayer

    experts, n, k = w.shape
    layer = HummingLayer(
        shape_n=n,
        shape_k=k,
        num_experts=experts,
        torch_dtype=a.dtype,
        weight_config={"quant_method": "modelopt", "quant_algo": "nvfp4"},
    ).cuda()
    scales = torch.as_tensor(w.global_scale).expand(experts)
    layer.load_from_tensors({"weight": w.data, "weight_scale": w.scales, "weight_scale_2": scales})
    layer.transform()
    options = {
        "expert_layout": torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=a.device),
        "compute_config": json.dumps({"gemm_type": "grouped_contiguous"}),
        "tuning_config": json.dumps(json.loads(_HUMMING_TUNED.read_text())[shape]),
    }
    return lambda: layer(a, outputs=out, **options)


def cublas_each(a: Tensor, dense: Tensor, sizes: list[int], out: Tensor) -> Launch:
    groups = list(zip(a.split(sizes), dense.clone().mT, out.split(sizes), strict=True))
    return lambda: [torch.mm(rows, matrix, out=result) for rows, matrix, result in groups]


def cublas_batched(a: Tensor, dense: Tensor, sizes: list[int], out: Tensor) -> Launch:
    """Needs groups of one size."""
    matrices, shape = dense.clone().mT, (len(sizes), sizes[0])
    return lambda: torch.bmm(a.unflatten(0, shape), matrices, out=out.unflatten(0, shape))
