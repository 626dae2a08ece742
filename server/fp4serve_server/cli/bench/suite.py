"""Running the benchmarks over a list of shapes."""

from collections.abc import Sequence
from typing import Any

import torch

from fp4serve_kernels.devices import device_name
from fp4serve_server import __version__
from fp4serve_server.cli.bench import calls, kernels
from fp4serve_server.cli.local import LocalServer
from fp4serve_server.cli.progress import progress_bar


def run(
    shapes: Sequence[str],
    parts: Sequence[str],
    device: torch.device,
    dtype_name: str,
    kernel: str | None,
) -> dict[str, Any]:
    """Each part maps a shape to its times."""
    torch.manual_seed(0)
    dtype = getattr(torch, dtype_name)
    results: dict[str, Any] = {
        "version": __version__,
        "torch": torch.__version__,
        "device": device_name(device),
        "dtype": dtype_name,
        "unit": "microseconds",
    }
    with progress_bar() as bar:
        if "kernels" in parts:
            results["kernels"] = {
                shape: kernels.measure(shape, device, dtype, kernel)
                for shape in bar.track(shapes, description="Timing kernels")
            }
        if "calls" in parts:
            torch.cuda.empty_cache()
            with LocalServer(str(device), kernel) as server:
                results["calls"] = {
                    shape: calls.measure(shape, server.address, device, dtype)
                    for shape in bar.track(shapes, description="Timing calls")
                }
    return results
