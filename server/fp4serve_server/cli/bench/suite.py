"""Running the benchmarks over a list of shapes."""

from collections.abc import Sequence
from typing import Any

import torch

from fp4serve_kernels.runtime import device_name
from fp4serve_server import __version__
from fp4serve_server.cli.bench import calls, steps
from fp4serve_server.cli.bench.runner import Runner
from fp4serve_server.cli.bench.shapes import SHAPES
from fp4serve_server.cli.local import LocalServer
from fp4serve_server.observability.progress import progress_bar


def run(
    shapes: Sequence[str],
    parts: Sequence[str],
    device: torch.device,
    dtype_name: str,
    kernel: str | None,
) -> dict[str, Any]:
    """Each part maps a shape to its times, and "failures" lists whatever has none."""
    torch.manual_seed(0)
    results: dict[str, Any] = {
        "version": __version__,
        "torch": torch.__version__,
        "device": device_name(device),
        "dtype": dtype_name,
        "unit": "microseconds",
        "failures": [],
    }
    with progress_bar() as bar:
        if planned := steps.plan(parts, [dtype_name], shapes):
            runner = Runner(device, kernel)
            task = bar.add_task("Compiling the peers", total=len(planned))
            runner.compile_peers(planned)
            for step in planned:
                bar.update(task, description=f"Timing {step.part}")
                outcome = runner.run(step)
                results.setdefault(step.part, {})[step.shape] = outcome.times
                results["failures"] += step.describe(outcome.failures)
                bar.advance(task)
            del runner  # with its weights, which the server needs room for
        if "calls" in parts and (called := [shape for shape in shapes if shape in SHAPES]):
            torch.cuda.empty_cache()
            with LocalServer(str(device), kernel) as server:
                results["calls"] = {
                    shape: calls.measure(shape, server.address, getattr(torch, dtype_name))
                    for shape in bar.track(called, description="Timing calls")
                }
    return results
