"""The load generator: client processes that each keep one call in flight."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fp4serve_client import Client, Credentials, Report, Timings, Transport
from fp4serve_server.cli.bench.workloads import Workload
from fp4serve_server.cli.local import NO_CREDENTIALS

STAGES = tuple(field.name for field in dataclasses.fields(Timings))

_WARM_UP_SECONDS, _WARM_UP_CALLS = 0.5, 4
_FEWEST_CALLS = 5
_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


class Job(NamedTuple):
    address: str
    workload: Workload
    transport: Transport = "auto"
    rate: float | None = None  # calls a second; by default each follows the last at once
    credentials: Credentials = NO_CREDENTIALS


class Samples(NamedTuple):
    """One client's calls."""

    calls: NDArray[np.float64]  # for each: its round trip, the calls in its batch, and the STAGES
    seconds: float
    rows: int  # in each
    transport: str


def drive(job: Job, seconds: float, start: float | None = None) -> Samples:
    """Warms up until `start`, by the monotonic clock."""
    reports: deque[Report] = deque(maxlen=1)
    start = start or time.monotonic() + _WARM_UP_SECONDS
    with Client(
        job.address,
        transport=job.transport,
        on_report=reports.append,
        credentials=job.credentials,
        retry_seconds=0,  # a failure is a finding
    ) as client:
        calls, samples = job.workload.calls(client), list[float]()
        for _ in range(_WARM_UP_CALLS):
            next(calls)()
        while time.monotonic() < start:
            next(calls)()
        first = due = time.monotonic()
        for count, call in enumerate(calls, 1):
            began = time.monotonic()
            if job.rate and began < due:
                time.sleep(due - began)
                began = time.monotonic()
            elif job.rate:  # the last call made this one late, and a real caller would feel that
                began = due
            call()
            ended, report = time.monotonic(), reports[0]
            samples += (ended - began, report.batch_requests, *vars(report.timings).values())
            due = first + count / job.rate if job.rate else ended
            if max(ended, due) >= start + seconds and count >= _FEWEST_CALLS:
                break
    table = np.array(samples).reshape(count, -1)
    return Samples(table, max(ended, due) - first, job.workload.rows, report.transport)


def summary(clients: Sequence[Samples]) -> dict[str, Any]:
    """Times are in microseconds. Overhead is the round trip less the kernel."""
    round_trips, batches, *columns = np.concatenate([each.calls for each in clients]).T
    stages = dict(zip(STAGES, columns, strict=True))
    stages["elsewhere"] = round_trips - sum(columns)

    def percentiles(seconds: NDArray[np.float64]) -> dict[str, float]:
        return {name: 1e6 * float(np.percentile(seconds, q)) for name, q in _PERCENTILES.items()}

    return {
        "transport": "+".join(sorted({each.transport for each in clients})),
        "calls": len(round_trips),
        "calls_per_second": sum(len(each.calls) / each.seconds for each in clients),
        "rows_per_second": sum(len(each.calls) * each.rows / each.seconds for each in clients),
        "batch_requests": float(batches.mean()),
        "round_trip": percentiles(round_trips),
        "overhead": percentiles(round_trips - stages["kernel"]),
        "stages": {name: 1e6 * float(np.median(each)) for name, each in stages.items()},
    }


class Crowd:
    """Processes to be clients, kept for as many runs as are wanted."""

    def __init__(self, size: int) -> None:
        spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        self._members = [ProcessPoolExecutor(1, spawn, _settle_in) for _ in range(size)]
        self.pids = [each.result() for each in [m.submit(os.getpid) for m in self._members]]

    def run(self, jobs: Sequence[Job], seconds: float) -> list[Samples]:
        start, pairs = time.monotonic() + _WARM_UP_SECONDS, zip(self._members, jobs, strict=False)
        running = [member.submit(drive, job, seconds, start) for member, job in pairs]
        return [each.result() for each in running]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for member, pid in zip(self._members, self.pids, strict=True):
            if error:  # or its load would go on to the end
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            member.shutdown(wait=False)


def _settle_in() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    torch.set_num_threads(1)
    torch.manual_seed(os.getpid())
