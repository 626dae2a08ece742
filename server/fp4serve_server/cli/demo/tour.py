"""The demo's steps, which use the client as any program would."""

import torch
from rich.console import Console
from rich.table import Column, Table

from fp4serve_client import Client, quantize
from fp4serve_kernels.runtime import Reference
from fp4serve_server.cli.bench.calls import time_calls
from fp4serve_server.cli.bench.shapes import Shape
from fp4serve_server.cli.bench.workloads import Workload
from fp4serve_server.cli.local import NO_CREDENTIALS, LocalServer

_GROUP_SIZES = [40, 0, 7, 96, 1, 64, 16, 32]
_N, _K = 768, 2048  # a gate projection of Qwen3-30B-A3B
_SHOWN_METRICS = ("fp4serve_requests_total", "fp4serve_kernel_launches_total", "fp4serve_resident")


def run(device: torch.device, kernel: str | None) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    torch.manual_seed(0)
    with console.status("Starting a server"):
        server = LocalServer(str(device), kernel)
    with server, Client(server.address, credentials=NO_CREDENTIALS) as client:
        info = client.info()
        console.print(f"Serving on {server.address} with {info.device_name}.")

        w = quantize(torch.randn(len(_GROUP_SIZES), _N, _K))
        stored = client.put_weights("experts", w)
        console.print(f"Uploaded experts {list(w.shape)}: {stored.resident_bytes / 1e6:.1f} MB.")

        a = quantize(torch.randn(sum(_GROUP_SIZES), _K))
        out = client.grouped_gemm(a, "experts", _GROUP_SIZES)
        console.print(f"Multiplied packed FP4 {list(a.shape)}, in groups of {_GROUP_SIZES}.")
        Reference(a, w, _GROUP_SIZES).check(out, "the server")
        console.print(f"All {out.numel():,} values match the float64 product.", style="green")

        with console.status("Timing calls"):
            times = time_calls(server.address, Workload("experts", Shape(_GROUP_SIZES, _N, _K)))
        table = Table("Stage", Column("Median µs", justify="right"))
        for stage, microseconds in times.items():
            table.add_row(stage.replace("_", " "), f"{microseconds:,.0f}")
        console.print(table)

        console.print(f"From {server.metrics_url}:")
        for line in server.scrape().splitlines():
            if line.startswith(_SHOWN_METRICS) and not line.endswith(" 0.0"):
                console.print(f"  {line}")
