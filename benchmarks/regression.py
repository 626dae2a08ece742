"""Compare each transport's overhead with another checkout's, and fail if it is over 5% worse."""

import argparse
import contextlib
import itertools
import json
import os
import random
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen
from typing import Any, NamedTuple
from unittest import mock

import arguments
import torch
from goals import Figure, report_and_exit
from transport import CPUS, POLLING, pin, serving

from fp4serve_client import NVFP4Tensor
from fp4serve_server.cli.bench import workloads
from fp4serve_server.cli.bench.shapes import PAYLOAD_SHAPES, GemmShape, MoEShape

MAX_RATIO = 1.05
PACKAGES = ("client", "kernels", "proto", "server")
TRANSPORTS = ("shared", "stream", "unary")
PAYLOADS: dict[str, GemmShape | MoEShape] = {
    "S": MoEShape(1, 8, 2, 256, 64),
    "G": GemmShape([8], 7168, 256),
    "B": GemmShape([2] * 4, 2048, 2048),  # Each group is sent as one pair of a `gemm_batch`.
    **PAYLOAD_SHAPES,
}


class Case(NamedTuple):
    payload: str
    transport: str
    is_async: bool

    def __str__(self) -> str:
        return f"{self.payload} {self.transport}{', async' if self.is_async else ''}"


class Pair(NamedTuple):
    """A client process, which is connected to a server from the same checkout."""

    client: Popen[str]
    clones_shared: bool

    def burst(self, case: Case) -> list[float]:
        assert self.client.stdin
        assert self.client.stdout
        clone = self.clones_shared and case.transport == "shared"
        print(json.dumps([*case, clone]), file=self.client.stdin, flush=True)
        overheads: list[float] = json.loads(self.client.stdout.readline())
        return overheads


def as_batch(a: NVFP4Tensor, name: str, sizes: Sequence[int]) -> tuple[str, tuple[object, ...]]:
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return "gemm_batch", ([(a[slice(*span)], (name, e)) for e, span in enumerate(spans)],)


@contextlib.contextmanager
def started(checkout: Path, device: str, payloads: Sequence[str]) -> Iterator[Popen[str]]:
    """Start a checkout's server with the payloads' weights, and yield that checkout's client."""
    roots = [*(str(checkout / package) for package in PACKAGES), os.environ.get("PYTHONPATH", "")]
    script = Path(__file__).with_name("regression_client.py")
    with contextlib.ExitStack() as held:
        calls_file = held.enter_context(tempfile.NamedTemporaryFile()).name
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(roots)):
            server, uploader = held.enter_context(serving(*POLLING, device=device))
            calls = {}
            for name in payloads:
                work = held.enter_context(workloads.uploaded(uploader, PAYLOADS[name]))
                call: Any = next(work.calls(uploader))
                as_given = call.func.__name__, call.args
                calls[name] = as_batch(*call.args) if name == "B" else as_given
            torch.save(calls, calls_file)
            command = [sys.executable, str(script), server.address, calls_file]
            client = held.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, text=True))
        if not (client.stdout and Path(client.stdout.readline()).is_relative_to(checkout)):
            sys.exit(f"the client did not start from {checkout}")
        pin(server.process.pid, CPUS[-1:])
        pin(client.pid, CPUS[-2:-1])
        yield client


def compare(case: Case, baseline: list[Pair], ours: list[Pair], rounds: int) -> Figure:
    """The pairs take turns in random order, so a host's drift affects them all alike."""
    samples: dict[Pair, list[float]] = {pair: [] for pair in (*baseline, *ours)}
    for pair in samples:
        pair.burst(case)  # This connects, and captures graphs.
    for _ in range(rounds):
        for pair in random.sample(list(samples), len(samples)):
            samples[pair] += pair.burst(case)
    medians = [[median(samples[pair]) for pair in side] for side in (baseline, ours)]
    before, after = (" ".join(f"{each:.0f}" for each in side) for side in medians)
    print(f"{case!s:18} baseline {before}, ours {after}", flush=True)
    ratio = median(medians[1]) / median(medians[0])
    return Figure(f"{case} over baseline", ratio, MAX_RATIO, "at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("baseline", type=Path, help="Compare with the checkout in this folder.")
    add("--device", default="cuda", help="Run the servers on this device.")
    add("--payloads", nargs="+", choices=PAYLOADS, default=list(PAYLOADS))
    add("--transports", nargs="+", choices=TRANSPORTS, default=TRANSPORTS)
    add("--pairs", type=int, default=3, help="Start this many servers and clients of each side.")
    add("--rounds", type=int, default=30, help="Time this many bursts of each pair.")
    add("--clone", action="store_true", help="Clone the baseline's shared-memory results.")
    args = arguments.parse(parser)
    if missing := [name for name in PACKAGES if not (args.baseline / name).is_dir()]:
        parser.error(f"{args.baseline} is not a checkout: it has no {missing[0]}/")
    with contextlib.ExitStack() as held:

        def start(checkout: Path, clones_shared: bool) -> list[Pair]:
            starts = (started(checkout, args.device, args.payloads) for _ in range(args.pairs))
            return [Pair(held.enter_context(each), clones_shared) for each in starts]

        baseline = start(args.baseline.resolve(), args.clone)
        ours = start(Path(__file__).resolve().parents[1], False)
        cases = itertools.product(args.payloads, args.transports, (False, True))
        figures = [compare(Case(*case), baseline, ours, args.rounds) for case in cases]
    report_and_exit(figures)


if __name__ == "__main__":
    main()
