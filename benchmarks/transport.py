"""Measures the data path's targets on a Hopper GPU, and fails if one is missed.

Run by `make bench-transport`. Name sections to run only those.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from figures import Figure, judge

from fp4serve_client import Client
from fp4serve_kernels.runtime import random_nvfp4
from fp4serve_server.cli.bench import workloads
from fp4serve_server.cli.bench.floor import matrix_bytes
from fp4serve_server.cli.bench.load import Crowd, Job, summary
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, PAYLOAD_SHAPES, LayerShape, Shape
from fp4serve_server.cli.local import NO_CREDENTIALS, LocalServer

SHARED_MICROSECONDS = {"M": 150, "L": 220, "XL": 1500}
OVER_TRITON = {
    "shared": {"M": 1 / 2.5, "L": 1 / 3, "XL": 1 / 2.5},
    "stream": {"M": 1.3, "L": 1.3, "XL": 1 / 1.3},
}
BATCHING_GAINS = {"no wait": 1.5, "wait": 2}
SCRAPED_P99_RATIO, CROWDED_P99_MICROSECONDS = 2, 3000

GRAPH_SHAPES = {
    **{name: LAYER_SHAPES[name] for name in ("qwen3-1", "qwen3-128")},
    "GEMM of M's size": Shape([1] * 8, 7168, 7168),
}

CLIENTS, PACED_RATE = 8, 500
POLLING = ("--busy-poll-us", "5000")
WAITING = ("--max-wait-us", "500")
CPUS = sorted(os.sched_getaffinity(0))


class Bench:
    def __init__(self, crowd: Crowd, seconds: float, triton: Path, cores: int) -> None:
        self.crowd, self.seconds, self.triton = crowd, seconds, triton
        self.server_cpus, self.client_cpus = CPUS[-cores:], CPUS[-2 * cores : -cores]

    def latency(self) -> Iterator[Figure]:
        """The targets are judged with both ends pinned, and polling."""
        peer = {pinned: self._triton(pinned) for pinned in (True, False)}
        for flags in (POLLING, ()):
            with serving(*flags) as (server, client), contextlib.ExitStack() as held:
                for name, shape in PAYLOAD_SHAPES.items():
                    work = held.enter_context(workloads.uploaded(client, shape))
                    for transport in ("shared", "stream"):
                        job = Job(server.address, work, transport)
                        ours = self._one_client(f"{name} {' '.join(flags)}", server, job)
                        if flags:
                            ratio = ours / peer[True][transport][name]["p50"]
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
                    found = self._measure(f"deepseek-16 x{CLIENTS}, {name}", jobs, 2)
                    rates[name, transport] = found["rows_per_second"]
        for name, gain in BATCHING_GAINS.items():
            ratio = rates["off", "shared"] / rates[name, "shared"]
            yield Figure(f"batching off over {name}", ratio, 1 / gain)

    def isolation(self) -> Iterator[Figure]:
        with (
            serving(*POLLING) as (server, client),
            workloads.uploaded(client, PAYLOAD_SHAPES["M"]) as small,
            workloads.uploaded(client, PAYLOAD_SHAPES["XL"]) as large,
        ):
            job, weights = Job(server.address, small, "shared"), random_nvfp4(8, 4096, 7168)

            def p99(label: str, *jobs: Job) -> float:
                return float(self._measure(f"M, {label}", jobs, 4, 1)["round_trip"]["p99"])

            quiet = p99("alone", job)
            with repeating(server.scrape, 1):
                yield Figure(
                    "p99 scraped over quiet", p99("scraped", job) / quiet, SCRAPED_P99_RATIO
                )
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
                        found = self._measure(f"{name} {' '.join(flags)}", [job])
                    medians[name, bool(flags)] = found["round_trip"]["p50"]
        for name in GRAPH_SHAPES:
            ratio = medians[name, False] / medians[name, True]
            yield Figure(f"{name} with graphs over without", ratio, 1)

    def _one_client(self, label: str, server: LocalServer, job: Job) -> float:
        """Returns the median overhead when pinned."""
        pin(server.process.pid, self.server_cpus)
        pin(self.crowd.pids[0], self.client_cpus)
        overhead = self._measure(f"{label}, pinned", [job])["overhead"]["p50"]
        if job.workload.shape == PAYLOAD_SHAPES["M"]:
            self._measure(f"{label}, pinned, paced", [job._replace(rate=PACED_RATE)])
        for pid in (server.process.pid, self.crowd.pids[0]):
            pin(pid, CPUS)
        self._measure(f"{label}, unpinned", [job])
        return float(overhead)

    def _measure(
        self, label: str, jobs: Any, lengths: float = 1, counted: int | None = None
    ) -> dict[str, Any]:
        found = summary(self.crowd.run(jobs, lengths * self.seconds)[:counted])
        trip, stages = found["round_trip"], found["stages"]
        print(
            f"{label:42} {found['transport']:6} overhead {found['overhead']['p50']:6.0f}",
            f"trip {trip['p50']:.0f} p99 {trip['p99']:.0f} max {trip['max']:.0f}",
            f"rows/s {found['rows_per_second']:.0f} batch {found['batch_requests']:.1f}",
            f"stages {'/'.join(f'{each:.0f}' for each in stages.values())}",
            flush=True,
        )
        return found

    def _triton(self, pinned: bool) -> dict[str, Any]:
        command = [sys.executable, str(Path(__file__).with_name("triton_peer.py"))]
        command += ["--seconds", str(self.seconds)]
        for name, shape in PAYLOAD_SHAPES.items():
            out, back = payload_bytes(shape)
            command += ["--payload", f"{name}={out}:{back}"]
        if pinned:
            command += ["--server-cpus", ",".join(map(str, self.server_cpus))]
            command += ["--client-cpus", ",".join(map(str, self.client_cpus))]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(self.triton)})
        found: dict[str, Any] = json.loads(output)
        for transport in OVER_TRITON:
            medians = (f"{name} {each['p50']:.0f}" for name, each in found[transport].items())
            print(f"Triton {found['version']}, pinned {pinned}, {transport}:", *medians, flush=True)
        return found


@contextlib.contextmanager
def serving(*flags: str) -> Iterator[tuple[LocalServer, Client]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalServer("cuda", None, "--socket", f"{folder}/socket", *flags) as server,
        Client(server.address, credentials=NO_CREDENTIALS) as client,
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


def payload_bytes(shape: Shape | LayerShape) -> tuple[int, int]:
    """Of a call: out, and back."""
    if isinstance(shape, Shape):
        rows = sum(shape.group_sizes)
        return matrix_bytes(rows, shape.k), rows * shape.n * 2
    token = matrix_bytes(1, shape.hidden) if shape.packed else shape.hidden * 2
    return shape.tokens * (token + 8 * shape.top_k), shape.tokens * shape.hidden * 2


def pin(pid: int, cpus: list[int]) -> None:
    """Every thread of a process, and so those that it starts later."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)


def main() -> None:
    sections = ("latency", "batching", "isolation", "graphs")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}")
    parser.add_argument("--triton", type=Path, default=".tools/triton", help="its packages")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each measurement")
    parser.add_argument("--cores", type=int, default=1, help="that each end is pinned to")
    given = parser.parse_args()
    with Crowd(CLIENTS) as crowd:
        bench = Bench(crowd, given.seconds, given.triton.absolute(), given.cores)
        judge([each for name in given.sections or sections for each in getattr(bench, name)()])


if __name__ == "__main__":
    main()
