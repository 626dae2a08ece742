"""The load generator. Each client is a process that keeps one call in flight."""

import contextlib
import dataclasses
import multiprocessing
import operator
import os
import signal
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fp4serve_client import Client, Credentials, Report, Timings, Transport
from fp4serve_server.cli.bench.workloads import Workload
from fp4serve_server.cli.local import NO_CREDENTIALS

STAGES = tuple(field.name for field in dataclasses.fields(Timings))

_WARM_UP_SECONDS = 0.5
_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


class Job(NamedTuple):
    address: str
    workload: Workload
    transport: Transport = "auto"
    rate: float | None = None  # This is in calls a second. Without it, calls run back to back.
    credentials: Credentials = NO_CREDENTIALS
    warm_up_calls: int = 4
    min_calls: int = 5


class Samples(NamedTuple):
    calls: NDArray[np.float64]  # A row holds a call's round trip, its batch's size and its STAGES.
    seconds: float
    rows_per_call: int
    transport: str


def run_client(job: Job, seconds: float, start: float | None = None) -> Samples:
    """Warm up, and then time calls. Clients that share a monotonic `start` also end together."""
    warm_until = start or time.monotonic() + _WARM_UP_SECONDS
    reports: list[Report] = []
    samples: list[float] = []
    stages_of = operator.attrgetter(*STAGES)
    with Client(
        job.address,
        transport=job.transport,
        on_report=reports.append,
        credentials=job.credentials,
        retry_seconds=0,  # A retry would hide a failure.
    ) as client:
        calls = job.workload.calls(client)
        for _ in range(job.warm_up_calls):
            next(calls)()
        while time.monotonic() < warm_until:
            next(calls)()
        reports.clear()
        first = due = time.monotonic()
        end = (start or first) + seconds
        for count, call in enumerate(calls, 1):
            began = time.monotonic()
            if job.rate and began < due:
                time.sleep(due - began)
                began = time.monotonic()
            elif job.rate:  # The last call delayed this one, and a real caller would see that too.
                began = due
            call()
            ended = time.monotonic()
            report = max(reports, key=lambda shard: shard.timings.kernel)
            reports.clear()
            samples += (ended - began, report.batch_requests, *stages_of(report.timings))
            due = first + count / job.rate if job.rate else ended
            if max(ended, due) >= end and count >= job.min_calls:
                break
    table = np.array(samples).reshape(count, -1)
    return Samples(table, max(ended, due) - first, job.workload.rows, report.transport)


def summarize(clients: Sequence[Samples]) -> dict[str, Any]:
    """Times are in microseconds. Overhead is the round trip less the kernel's time."""
    round_trips, batches, *columns = np.concatenate([each.calls for each in clients]).T
    stages = dict(zip(STAGES, columns, strict=True))
    stages["elsewhere"] = round_trips - sum(columns)

    def percentiles(seconds: NDArray[np.float64]) -> dict[str, float]:
        return {name: 1e6 * float(np.percentile(seconds, q)) for name, q in _PERCENTILES.items()}

    return {
        "transport": "+".join(sorted({each.transport for each in clients})),
        "calls": len(round_trips),
        "calls_per_second": sum(len(each.calls) / each.seconds for each in clients),
        "rows_per_second": sum(len(c.calls) * c.rows_per_call / c.seconds for c in clients),
        "batch_requests": float(batches.mean()),
        "round_trip": percentiles(round_trips),
        "overhead": percentiles(round_trips - stages["kernel"]),
        "stages": {name: 1e6 * float(np.median(each)) for name, each in stages.items()},
    }


def time_stages(address: str, workload: Workload) -> dict[str, float]:
    """Return the median microseconds of each stage in the server, and of the round trip."""
    summary = summarize([run_client(Job(address, workload), seconds=1)])
    stages = {stage: summary["stages"][stage] for stage in STAGES}
    return stages | {"round_trip": summary["round_trip"]["p50"]}


class ClientPool(contextlib.AbstractContextManager["ClientPool"]):
    """Client processes, which are started once and serve any number of runs."""

    def __init__(self, size: int) -> None:
        spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork.
        self._workers = [ProcessPoolExecutor(1, spawn, _init_worker) for _ in range(size)]
        starting = [worker.submit(os.getpid) for worker in self._workers]
        self.pids = [future.result() for future in starting]

    def run(self, jobs: Sequence[Job], seconds: float) -> list[Samples]:
        start = time.monotonic() + _WARM_UP_SECONDS
        pairs = zip(self._workers, jobs, strict=False)
        running = [worker.submit(run_client, job, seconds, start) for worker, job in pairs]
        return [future.result() for future in running]

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for worker, pid in zip(self._workers, self.pids, strict=True):
            if error:  # Otherwise the worker would keep loading the server until its run ends.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            worker.shutdown(wait=False)


def _init_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    torch.set_num_threads(1)
    torch.manual_seed(os.getpid())
