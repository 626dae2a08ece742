"""Running the benchmarks over a list of shapes."""

from collections.abc import Sequence
from typing import Any

import torch

from fp4serve_kernels.devices import device_name
from fp4serve_server import __version__
from fp4serve_server.cli.bench import calls, kernels
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES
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
    layer_shapes = [shape for shape in shapes if shape in LAYER_SHAPES]
    shapes = [shape for shape in shapes if shape not in LAYER_SHAPES]
    with progress_bar() as bar:
        if "kernels" in parts and shapes:
            results["kernels"] = {
                shape: kernels.measure(shape, device, dtype, kernel)
                for shape in bar.track(shapes, description="Timing kernels")
            }
        if "layers" in parts and layer_shapes:
            from fp4serve_server.cli.bench import layers  # which imports torch's compiler

            results["layers"] = {
                shape: layers.measure(shape, device, dtype, kernel)
                for shape in bar.track(layer_shapes, description="Timing layers")
            }
        if "calls" in parts and shapes:
            torch.cuda.empty_cache()
            with LocalServer(str(device), kernel) as server:
                results["calls"] = {
                    shape: calls.measure(shape, server.address, dtype)
                    for shape in bar.track(shapes, description="Timing calls")
                }
    return results
