"""`fp4serve demo`, which uses the client as any program would."""

from rich.console import Console
from rich.table import Column, Table

from fp4serve_server.cli.bench.shapes import GemmShape
from fp4serve_server.cli.options import Device, Kernel

# N and K are those of a gate projection in Qwen3-30B-A3B.
_SHAPE = GemmShape([40, 0, 7, 96, 1, 64, 16, 32], 768, 2048)
_SHOWN_METRICS = ("fp4serve_requests_total", "fp4serve_kernel_launches_total", "fp4serve_resident")


def demo(device: Device = "auto", kernel: Kernel = None) -> None:
    """Start a server, upload experts, call it, check the result and show the timings."""
    import torch

    from fp4serve_client import quantize
    from fp4serve_kernels.runtime import Reference
    from fp4serve_server.cli.bench import load, workloads
    from fp4serve_server.cli.local import LocalServer
    from fp4serve_server.cli.startup import open_device

    opened = open_device(device, kernel)
    console = Console(highlight=False, markup=False, soft_wrap=True)
    torch.manual_seed(0)
    with console.status("Starting a server"):
        server = LocalServer(str(opened), kernel)
    with server, server.client() as client:
        console.print(f"Serving on {server.address} with {client.info().device_name}.")

        w = quantize(torch.randn(_SHAPE.weights))
        stored = client.put_weights("experts", w)
        console.print(f"Uploaded experts {list(w.shape)}: {stored.resident_bytes / 1e6:.1f} MB.")

        sizes = _SHAPE.group_sizes
        a = quantize(torch.randn(sum(sizes), _SHAPE.k))
        out = client.grouped_gemm(a, "experts", sizes)
        console.print(f"Multiplied packed FP4 {list(a.shape)}, in groups of {sizes}.")
        Reference(a, w, sizes).check(out, "the server")
        console.print(f"All {out.numel():,} values match the float64 product.", style="green")

        with console.status("Timing calls"):
            times = load.time_stages(server.address, workloads.Workload("experts", _SHAPE))
        table = Table("Stage", Column("Median µs", justify="right"))
        for stage, microseconds in times.items():
            table.add_row(stage.replace("_", " "), f"{microseconds:,.0f}")
        console.print(table)

        console.print(f"From {server.metrics_url}:")
        for line in server.scrape().splitlines():
            if line.startswith(_SHOWN_METRICS) and not line.endswith(" 0.0"):
                console.print(f"  {line}")
