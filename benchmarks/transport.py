"""Measure the transports' targets on a Hopper GPU, and fail if one is missed."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import arguments
from goals import Figure, report_and_exit

from fp4serve_client import Client
from fp4serve_kernels.runtime import random_nvfp4
from fp4serve_server.cli.bench import workloads
from fp4serve_server.cli.bench.load import ClientPool, Job, summarize
from fp4serve_server.cli.bench.roofline import nvfp4_bytes
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, PAYLOAD_SHAPES, GemmShape, MoEShape
from fp4serve_server.cli.local import LocalServer

SHARED_MICROSECONDS = {"M": 150, "L": 220, "XL": 1500}
OVER_TRITON = {
    "shared": {"M": 1 / 2.5, "L": 1 / 3, "XL": 1 / 2.5},
    "stream": {"M": 1.3, "L": 1.3, "XL": 1 / 1.3},
}
BATCHING_GAINS = {"no wait": 1.5, "wait": 2}
SCRAPED_P99_RATIO = 2
CROWDED_P99_MICROSECONDS = 3000

GRAPH_SHAPES: dict[str, GemmShape | MoEShape] = {
    **{name: LAYER_SHAPES[name] for name in ("qwen3-1", "qwen3-128")},
    "GEMM of M's size": GemmShape([1] * 8, 7168, 7168),
}

CLIENTS = 8
PACED_RATE = 500
POLLING = ("--busy-poll-us", "5000")
WAITING = ("--max-wait-us", "500")
CPUS = sorted(os.sched_getaffinity(0))


@dataclass
class TransportBenchmark:
    pool: ClientPool
    seconds: float
    triton: Path | None
    server_cpus: list[int]
    client_cpus: list[int]

    def latency(self) -> Iterator[Figure]:
        """The targets apply with both ends pinned and the server polling."""
        if self.triton:
            triton = self._time_triton(self.triton, pinned=True)
            self._time_triton(self.triton, pinned=False)
        for flags in (POLLING, ()):
            with serving(*flags) as (server, client), contextlib.ExitStack() as held:
                for name, shape in PAYLOAD_SHAPES.items():
                    work = held.enter_context(workloads.uploaded(client, shape))
                    for transport in ("shared", "stream"):
                        job = Job(server.address, work, transport)
                        ours = self._one_client(f"{name} {' '.join(flags)}", server, job)
                        if flags and self.triton:
                            ratio = ours / triton[transport][name]
                            limit = OVER_TRITON[transport][name]
                            yield Figure(f"{name} {transport} over Triton", ratio, limit)
                        if flags and transport == "shared":
                            yield Figure(f"{name} shared, µs", ours, SHARED_MICROSECONDS[name])
                    if not flags:
                        self._measure(name, [Job(server.address, work, "unary")])

    def batching(self) -> Iterator[Figure]:
        rates = {}
        for name, flags in {"off": ["--no-batching"], "no wait": [], "wait": WAITING}.items():
            with (
                serving(*POLLING, *flags) as (server, client),
                workloads.uploaded(client, LAYER_SHAPES["deepseek-16"]) as work,
            ):
                for transport in ("shared", "stream"):
                    jobs = [Job(server.address, work, transport)] * CLIENTS
                    summary = self._measure(f"deepseek-16 x{CLIENTS}, {name}", jobs, 2)
                    rates[name, transport] = summary["rows_per_second"]
        for name, gain in BATCHING_GAINS.items():
            ratio = rates["off", "shared"] / rates[name, "shared"]
            yield Figure(f"batching off over {name}", ratio, 1 / gain)

    def isolation(self) -> Iterator[Figure]:
        with (
            serving(*POLLING) as (server, client),
            workloads.uploaded(client, PAYLOAD_SHAPES["M"]) as small,
            workloads.uploaded(client, PAYLOAD_SHAPES["XL"]) as large,
        ):
            job = Job(server.address, small, "shared")
            weights = random_nvfp4(8, 4096, 7168)

            def p99(label: str, *jobs: Job) -> float:
                return float(self._measure(f"M, {label}", jobs, 4, 1)["round_trip"]["p99"])

            quiet = p99("alone", job)
            with repeating(server.scrape, 1):
                scraped = p99("scraped", job)
            yield Figure("p99 scraped over quiet", scraped / quiet, SCRAPED_P99_RATIO)
            beside = p99("beside XL", job, job._replace(workload=large))
            yield Figure("p99 beside XL, µs", beside, CROWDED_P99_MICROSECONDS)
            with repeating(lambda: client.put_weights("uploading", weights), 0):
                beside = p99("beside uploads", job)
            yield Figure("p99 beside uploads, µs", beside, CROWDED_P99_MICROSECONDS)

    def graphs(self) -> Iterator[Figure]:
        medians = {}
        for flags in ((), ("--no-graphs",)):
            with serving(*POLLING, *flags) as (server, client):
                for name, shape in GRAPH_SHAPES.items():
                    with workloads.uploaded(client, shape) as work:
                        job = Job(server.address, work._replace(reroutes=True))
                        summary = self._measure(f"{name} {' '.join(flags)}", [job])
                    medians[name, bool(flags)] = summary["round_trip"]["p50"]
        for name in GRAPH_SHAPES:
            ratio = medians[name, False] / medians[name, True]
            yield Figure(f"{name} with graphs over without", ratio, 1)

    def _one_client(self, label: str, server: LocalServer, job: Job) -> float:
        """Measure pinned and unpinned, and return the median overhead when pinned."""
        pin(server.process.pid, self.server_cpus)
        pin(self.pool.pids[0], self.client_cpus)
        overhead = self._measure(f"{label}, pinned", [job])["overhead"]["p50"]
        if job.workload.shape == PAYLOAD_SHAPES["M"]:
            self._measure(f"{label}, pinned, paced", [job._replace(rate=PACED_RATE)])
        for pid in (server.process.pid, self.pool.pids[0]):
            pin(pid, CPUS)
        self._measure(f"{label}, unpinned", [job])
        return float(overhead)

    def _measure(
        self, label: str, jobs: Sequence[Job], lengths: float = 1, counted: int | None = None
    ) -> dict[str, Any]:
        summary = summarize(self.pool.run(jobs, lengths * self.seconds)[:counted])
        trip = summary["round_trip"]
        stages = summary["stages"]
        print(
            f"{label:42} {summary['transport']:6} overhead {summary['overhead']['p50']:6.0f}",
            f"trip {trip['p50']:.0f} p99 {trip['p99']:.0f} max {trip['max']:.0f}",
            f"rows/s {summary['rows_per_second']:.0f} batch {summary['batch_requests']:.1f}",
            f"stages {'/'.join(f'{each:.0f}' for each in stages.values())}",
            flush=True,
        )
        return summary

    def _time_triton(self, packages: Path, pinned: bool) -> dict[str, Any]:
        settings = {
            "payloads": [(name, *payload_bytes(shape)) for name, shape in PAYLOAD_SHAPES.items()],
            "seconds": self.seconds,
            "server_cpus": self.server_cpus if pinned else CPUS,
            "client_cpus": self.client_cpus if pinned else CPUS,
        }
        script = Path(__file__).with_name("triton_baseline.py")
        environment = os.environ | {"PYTHONPATH": str(packages.absolute())}
        command = [sys.executable, str(script), json.dumps(settings)]
        times: dict[str, Any] = json.loads(subprocess.check_output(command, env=environment))
        for transport in OVER_TRITON:
            medians = (f"{name} {median:.0f}" for name, median in times[transport].items())
            print(f"Triton {times['version']}, pinned {pinned}, {transport}:", *medians, flush=True)
        return times


@contextlib.contextmanager
def serving(*flags: str, device: str = "cuda") -> Iterator[tuple[LocalServer, Client]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalServer(device, None, "--socket", f"{folder}/socket", *flags) as server,
        server.client() as client,
    ):
        yield server, client


@contextlib.contextmanager
def repeating(action: Callable[[], object], pause_seconds: float) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(pause_seconds):
            action()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        running.result()


def payload_bytes(shape: GemmShape | MoEShape) -> tuple[int, int]:
    """Return the bytes of a request, and of its response."""
    if isinstance(shape, GemmShape):
        rows = sum(shape.group_sizes)
        return nvfp4_bytes(rows, shape.k), rows * shape.n * 2
    token = nvfp4_bytes(1, shape.hidden) if shape.packed else shape.hidden * 2
    return shape.tokens * (token + 8 * shape.top_k), shape.tokens * shape.hidden * 2


def pin(pid: int, cpus: list[int]) -> None:
    """Pin every thread of a process. Threads that it starts later inherit that."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)


def main() -> None:
    sections = ("latency", "batching", "isolation", "graphs")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"Run only these: {', '.join(sections)}.")
    parser.add_argument("--triton", type=Path, help="Also time Triton, installed in this folder.")
    parser.add_argument("--seconds", type=float, default=1.5, help="Measure each case this long.")
    parser.add_argument("--cores", type=int, default=1, help="Pin each end to this many cores.")
    args = arguments.parse(parser)
    cpus = (CPUS[-args.cores :], CPUS[-2 * args.cores : -args.cores])
    with ClientPool(CLIENTS) as pool:
        bench = TransportBenchmark(pool, args.seconds, args.triton, *cpus)
        report_and_exit([f for name in args.sections or sections for f in getattr(bench, name)()])


if __name__ == "__main__":
    main()
