"""The kernel benchmark: ours and the peers', in one process, each checked against float64."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor, grouped_gemm, prepare
from fp4serve_kernels.sample import Reference, random_nvfp4
from fp4serve_server.cli.bench import peers
from fp4serve_server.cli.bench.shapes import SHAPES
from fp4serve_server.cli.bench.timing import Launch, time_kernel


def measure(
    shape: str, device: torch.device, dtype: torch.dtype, kernel: str | None
) -> dict[str, float]:
    """Microseconds a call, for each contender that can run here, and any published record."""
    sizes, n, k = SHAPES[shape]
    w = random_nvfp4(len(sizes), n, k, device=device)
    a = torch.randn(sum(sizes), k, device=device).to(dtype)
    packed = random_nvfp4(sum(sizes), k, device=device)
    on_device = torch.tensor(sizes, dtype=torch.int32, device=device)
    out = torch.empty(sum(sizes), n, dtype=dtype, device=device)
    reference, packed_reference = Reference(a, w, sizes), Reference(packed, w, sizes)

    def ours(rows: Tensor | NVFP4Tensor, kernel: str | None = kernel) -> Launch:
        return partial(grouped_gemm, rows, prepare(w, device, kernel=kernel), on_device, out=out)

    def timed(who: str, make: Callable[[], Launch], check: Callable[[Tensor, str], None]) -> float:
        out.fill_(torch.nan)
        weight_bytes = w.data.nbytes * (4 if who == "cublas" else 1)
        seconds = time_kernel(make, weight_bytes, device)
        check(out, f"{who} on {shape}")
        return seconds * 1e6

    times = {
        "ours": timed("ours", partial(ours, a), reference.check),
        "ours_fp4": timed("ours_fp4", partial(ours, packed), packed_reference.check),
    }
    if peers.cutlass_runs_on(device):
        times["cutlass"] = timed(
            "cutlass", partial(ours, packed, "cutlass"), packed_reference.check
        )
    if record := peers.published_record(shape, device):
        times["record"] = record
    if device.type == "cuda":
        if peers.humming_runs_on(device):
            make = partial(peers.humming, shape, a, w, sizes, out)
            times["humming"] = timed("humming", make, reference.check_roughly)
        dense = peers.dense_weights(w, dtype)
        ways = [peers.cublas_each, *([peers.cublas_batched] if len(set(sizes)) == 1 else [])]
        times["cublas"] = min(
            timed("cublas", partial(way, a, dense, sizes, out), reference.check_roughly)
            for way in ways
        )
    return times
