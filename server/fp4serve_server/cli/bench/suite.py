"""Benchmark runs on this machine and against a server. Each returns what --json prints."""

from collections.abc import Sequence
from typing import Any

import torch

from fp4serve_client import Client, Credentials
from fp4serve_kernels.runtime import device_name
from fp4serve_server import __version__
from fp4serve_server.cli.bench import load, tables, workloads
from fp4serve_server.cli.bench.cold_l2 import WeightPool
from fp4serve_server.cli.bench.comparisons import GemmComparison, MoEComparison
from fp4serve_server.cli.bench.config import LoadConfig, Step, plan
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, LOAD_SHAPES, SHAPES
from fp4serve_server.cli.bench.timing import Measurement, time_on_host
from fp4serve_server.cli.local import LocalServer
from fp4serve_server.errors import as_startup_error
from fp4serve_server.observability.progress import progress_bar


class Runner:
    """Runs steps on a device, and keeps their weights for as long as the next step can use them."""

    gemm_comparison = GemmComparison
    moe_comparison = MoEComparison
    show = staticmethod(tables.show)

    def __init__(self, device: torch.device, kernel: str | None) -> None:
        self.device = device
        self._kernel = kernel
        self._pools: dict[object, WeightPool] = {}  # It holds one pool at most.

    def precompile(self, steps: Sequence[Step]) -> None:
        """A subclass compiles its baselines here. Our own kernels are already built."""

    def run(self, step: Step) -> Measurement:
        torch.manual_seed(0)
        failed = Measurement()
        with failed.attempt("every candidate"):
            key = (step.dtype, step.weights)
            if key not in self._pools:
                self._pools.clear()
                self._pools[key] = WeightPool(step.weights, self.device)
            make = self.moe_comparison if step.shape in LAYER_SHAPES else self.gemm_comparison
            dtype = getattr(torch, step.dtype)
            comparison = make(step.shape, self._pools[key], dtype, self._kernel)
            if step.part == "host":
                return time_on_host(dict(comparison.host_candidates()), self.device)
            return comparison.measure()
        return failed


def run_local(
    shapes: Sequence[str],
    parts: Sequence[str],
    device: torch.device,
    dtype: str,
    kernel: str | None,
    runner_type: type[Runner] = Runner,
) -> dict[str, Any]:
    results = _header(device_name(device), dtype, torch=torch.__version__, failures=[])
    with progress_bar() as bar:
        if steps := plan(parts, [dtype], shapes):
            runner = runner_type(device, kernel)
            task = bar.add_task("Preparing", total=len(steps))
            runner.precompile(steps)
            for step in bar.track(steps, task_id=task):
                bar.update(task, description=f"Timing {step.part}")
                measurement = runner.run(step)
                results.setdefault(step.part, {})[step.shape] = measurement.times
                results["failures"] += step.describe(measurement.failures)
            del runner  # The server needs the memory that its weights take.
        gemms = [shape for shape in shapes if shape in SHAPES]
        if "calls" in parts and gemms:
            torch.cuda.empty_cache()
            with LocalServer(str(device), kernel) as server, server.client() as client:
                results["calls"] = {}
                for shape in bar.track(gemms, description="Timing calls"):
                    with workloads.uploaded(client, SHAPES[shape], getattr(torch, dtype)) as work:
                        results["calls"][shape] = load.time_stages(server.address, work)
    return results


def run_remote(
    address: str, shapes: Sequence[str], config: LoadConfig, dtype: str
) -> dict[str, Any]:
    torch_dtype = getattr(torch, dtype)
    with as_startup_error():
        credentials = Credentials.from_environment()
        client = Client(address, credentials=credentials, retry_seconds=0)
    with client:
        device = client.info().device_name
        results = _header(device, dtype, clients=config.clients, rate=config.rate, load={})
        with progress_bar() as bar, load.ClientPool(config.clients) as pool:

            def measure(work: workloads.Workload) -> dict[str, Any]:
                job = load.Job(address, work, config.transport, config.rate, credentials)
                return load.summarize(pool.run([job] * config.clients, config.seconds))

            names = [config.weights] if config.weights else shapes
            for name in bar.track(names, description="Loading the server"):
                if config.weights:
                    work = workloads.resident(client, name, config.rows, config.top_k, torch_dtype)
                    results["load"][name] = measure(work)
                else:
                    workloads.delete_expired(client)
                    shape = LOAD_SHAPES[name]
                    with workloads.uploaded(client, shape, torch_dtype, config.seconds) as work:
                        results["load"][name] = measure(work)
    return results


def _header(device: str, dtype: str, **more: object) -> dict[str, Any]:
    return {"version": __version__, "device": device, "dtype": dtype, "unit": "microseconds"} | more
