"""The end-to-end benchmark: one client, calling a server back to back over loopback."""

import dataclasses
import statistics
import time
from collections.abc import Sequence

import torch

from fp4serve_client import Client, NVFP4Tensor, Report
from fp4serve_kernels.sample import Reference, random_nvfp4
from fp4serve_server.cli.bench.shapes import SHAPES

_WARM_UP_CALLS = 2
_FEWEST_CALLS = 5
_SECONDS = 1.0


def measure(shape: str, address: str, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Packed FP4 in host memory to results in host memory. `device` computes the reference."""
    sizes, n, k = SHAPES[shape]
    a, w = random_nvfp4(sum(sizes), k, device=device), random_nvfp4(len(sizes), n, k, device=device)
    with Client(address) as client:
        client.put_weights("bench", w)
        out = client.grouped_gemm(a, "bench", sizes, out_dtype=dtype)
    Reference(a, w, sizes).check(out, f"the server on {shape}")
    return time_calls(address, a.to("cpu"), "bench", sizes, dtype)


def time_calls(
    address: str, a: NVFP4Tensor, name: str, sizes: Sequence[int], dtype: torch.dtype | None = None
) -> dict[str, float]:
    """Median microseconds in each of the server's stages, and for the whole round trip."""
    reports: list[Report] = []
    calls: list[dict[str, float]] = []
    with Client(address, on_report=reports.append) as client:
        for _ in range(_WARM_UP_CALLS):
            client.grouped_gemm(a, name, sizes, out_dtype=dtype)
        end = time.perf_counter() + _SECONDS
        while (began := time.perf_counter()) < end or len(calls) < _FEWEST_CALLS:
            client.grouped_gemm(a, name, sizes, out_dtype=dtype)
            seconds = time.perf_counter() - began
            calls.append({**dataclasses.asdict(reports[-1].timings), "round_trip": seconds})
    return {stage: 1e6 * statistics.median(call[stage] for call in calls) for stage in calls[0]}
