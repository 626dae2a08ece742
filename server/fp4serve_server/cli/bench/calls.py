"""The end-to-end benchmark: one client, calling a server back to back over loopback."""

import torch

from fp4serve_client import Client
from fp4serve_server.cli.bench import load, workloads
from fp4serve_server.cli.bench.shapes import SHAPES
from fp4serve_server.cli.local import NO_CREDENTIALS

_SECONDS = 1.0


def measure(shape: str, address: str, dtype: torch.dtype) -> dict[str, float]:
    """Packed FP4 in host memory to results in host memory."""
    with (
        Client(address, credentials=NO_CREDENTIALS) as client,
        workloads.uploaded(client, SHAPES[shape], dtype) as work,
    ):
        return time_calls(address, work)


def time_calls(address: str, work: workloads.Workload) -> dict[str, float]:
    """Median microseconds in each of the server's stages, and for the whole round trip."""
    found = load.summary([load.drive(load.Job(address, work), _SECONDS)])
    stages = {stage: found["stages"][stage] for stage in load.STAGES}
    return stages | {"round_trip": found["round_trip"]["p50"]}
