"""`fp4serve bench ADDRESS`: loading a server that is running."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp4serve_client import Client, Credentials, Transport
from fp4serve_server import __version__
from fp4serve_server.cli.bench import load, workloads
from fp4serve_server.cli.bench.shapes import EVERY_SHAPE
from fp4serve_server.errors import as_startup_error
from fp4serve_server.observability.progress import progress_bar


class Resident(NamedTuple):
    name: str
    rows: int
    top_k: int


class Pressure(NamedTuple):
    clients: int
    seconds: float
    rate: float | None
    transport: Transport


def run(
    address: str, targets: Sequence[str | Resident], pressure: Pressure, dtype_name: str
) -> dict[str, Any]:
    """A target is the name of a shape, for which weights are uploaded and then deleted."""
    dtype, loads = getattr(torch, dtype_name), {}
    with as_startup_error():
        credentials = Credentials.from_environment()
        client = Client(address, credentials=credentials, retry_seconds=0)
    with client:
        info = client.info()
        with progress_bar() as bar, load.Crowd(pressure.clients) as crowd:
            for target in bar.track(targets, description="Loading the server"):
                with (
                    workloads.uploaded(client, EVERY_SHAPE[target], dtype)
                    if isinstance(target, str)
                    else contextlib.nullcontext(workloads.resident(client, *target, dtype))
                ) as work:
                    job = load.Job(address, work, pressure.transport, pressure.rate, credentials)
                    samples = crowd.run([job] * pressure.clients, pressure.seconds)
                loads[target if isinstance(target, str) else target.name] = load.summary(samples)
    return {
        "version": __version__,
        "device": info.device_name,
        "dtype": dtype_name,
        "unit": "microseconds",
        "clients": pressure.clients,
        "rate": pressure.rate,
        "load": loads,
    }
