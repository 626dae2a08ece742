"""Times a bound layer inside a CUDA graph, beside the in-process call and the eager client.

The caller and the server are two processes on one GPU, under an MPS daemon that this starts.
"""

import argparse
import itertools
import math
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from mps import mps
from torch import Tensor

from fp4serve_client import Client
from fp4serve_kernels import MoELayer, PreparedLayer, moe, prepare
from fp4serve_kernels.runtime import random_nvfp4
from fp4serve_server.cli.local import LocalServer

TOP_K = 8
CALLS = 24  # One graph has this many, each with inputs of its own.
REPLAYS, WARM_REPLAYS = 15, 5
FEW_CALLS, ROUNDS = 2, 3  # These are for the paths that take milliseconds.
LAYERS = {2048: (128, 768), 7168: (32, 256)}  # Each H has its experts and its I.
CASES = [(2048, 1), (2048, 16), (2048, 128), (7168, 8), (7168, 128), (7168, 1024)]
TARGETS = {"device": [30, 30, 35, 30, 45, 100], "host": [35, 40, 80, 45, 150, 800]}  # µs
TAIL_CASE, TAIL_SECONDS, MAX_TAIL = (2048, 16), 5, 2.0

Call = tuple[Tensor, Tensor, Tensor]
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def random_layer(hidden: int, has_input_scales: bool) -> MoELayer:
    experts, inner = LAYERS[hidden]
    gate, up, down = (
        random_nvfp4(experts, n, k, device=torch.device("cuda"))
        for n, k in [(inner, hidden), (inner, hidden), (hidden, inner)]
    )
    scales = {"input_scale": 6 / 2688, "down_input_scale": 1.0} if has_input_scales else {}
    return MoELayer(gate=gate, up=up, down=down, **scales)


def random_call(hidden: int, tokens: int) -> Call:
    weights, ids = torch.rand(tokens, LAYERS[hidden][0], device="cuda").topk(TOP_K)
    return torch.randn(tokens, hidden, device="cuda").bfloat16(), ids.int(), weights


def in_a_graph(experts: Experts, calls: list[Call]) -> tuple[float, list[Tensor]]:
    """Return the median microseconds of a call, and the results."""
    experts(*calls[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [experts(*call) for call in calls]
    times = []
    for _ in range(WARM_REPLAYS + REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / len(calls))
    return statistics.median(times[WARM_REPLAYS:]), [result.clone() for result in results]


def checked_time(experts: Experts, calls: list[Call], expected: list[Tensor]) -> float:
    served, results = in_a_graph(experts, calls)
    if not all(map(torch.equal, results, expected)):
        raise SystemExit(f"{experts} differs from the in-process call")
    return served


def eagerly(experts: Experts, calls: list[Call]) -> float:
    times = []
    for call in (WARM_REPLAYS + REPLAYS) * calls:
        began = time.perf_counter()
        experts(*call)
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - began))
    return statistics.median(times[WARM_REPLAYS * len(calls) :])


def each_call(experts: Experts, calls: list[Call], server: LocalServer) -> list[float]:
    """Time calls one by one, by events inside the graph, while the server is scraped."""
    events = [torch.cuda.Event(enable_timing=True, external=True) for _ in range(len(calls) + 1)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        events[0].record()
        for call, event in zip(calls, events[1:], strict=True):
            experts(*call)
            event.record()
    stopped = threading.Event()

    def scrape() -> None:
        while not stopped.wait(1):
            server.scrape()

    threading.Thread(target=scrape).start()
    times: list[float] = []
    ends_at = time.monotonic() + TAIL_SECONDS + 0.5
    while time.monotonic() < ends_at:
        graph.replay()
        torch.cuda.synchronize()
        times += (1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(events))
    stopped.set()
    return times


def measure(server: LocalServer, activations: str) -> list[str]:
    """Print a row for each case, and return the targets that were missed."""
    missed = []
    prepared: dict[int, PreparedLayer] = {}
    print(f"With {activations} activations, in µs. All but the first figure are overheads.")
    print("H, tokens | In-process | Device | Host | Relay | Eager, shared | Eager, stream")
    with Client(server.address) as shared, Client(server.address, transport="stream") as stream:
        for hidden in LAYERS:
            layer = random_layer(hidden, activations == "fp4")
            prepared[hidden] = prepare(layer, activations=activations)
            shared.put_weights(str(hidden), layer)
        for index, (hidden, tokens) in enumerate(CASES):
            name, calls = str(hidden), [random_call(hidden, tokens) for _ in range(CALLS)]
            alone, expected = in_a_graph(partial(moe, prepared[hidden]), calls)
            overheads = {}
            for memory in ("auto", "host"):
                experts = shared.bind(name, max_tokens=tokens, memory=memory)
                overheads[experts.path] = checked_time(experts, calls, expected) - alone
            # gRPC's times drift, so these take turns.
            relayed, few = stream.bind(name, max_tokens=tokens), calls[:FEW_CALLS]
            timers = {
                "relay": partial(checked_time, relayed, few, expected),
                "shared": partial(eagerly, partial(shared.moe, name), few),
                "stream": partial(eagerly, partial(stream.moe, name), few),
            }
            rounds = [{path: timer() for path, timer in timers.items()} for _ in range(ROUNDS)]
            overheads |= {
                it: statistics.median(each[it] for each in rounds) - alone for it in timers
            }
            figures = " | ".join(f"{each:,.1f}" for each in (alone, *overheads.values()))
            print(f"{hidden}, {tokens:,} | {figures}", flush=True)
            targets = {path: row[index] for path, row in TARGETS.items()}
            for path, target in (targets | {"relay": overheads["stream"]}).items():
                if not overheads.get(path, math.inf) <= target:
                    missed.append(
                        f"{activations}, {path}, {hidden} x {tokens}: over {target:.0f} µs"
                    )

        calls = [random_call(*TAIL_CASE) for _ in range(CALLS)]
        times = each_call(shared.bind(str(TAIL_CASE[0])), calls, server)
    median, tail = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print(f"{len(times):,} calls under scrapes: median {median:.0f} µs, p99 {tail:.0f} µs\n")
    return missed + [f"{activations}: p99 is over {MAX_TAIL:g} medians"] * (
        tail > MAX_TAIL * median
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--activations", nargs="+", choices=["16bit", "fp4"], default=["16bit", "fp4"]
    )
    missed = []
    with tempfile.TemporaryDirectory() as folder, mps(Path(folder)):
        print(torch.cuda.get_device_name())
        for activations in parser.parse_args().activations:
            flags = "--socket", f"{folder}/socket", "--activations", activations
            with LocalServer("cuda", None, *flags) as server:
                missed += measure(server, activations)
    if missed:
        raise SystemExit("Missed:\n" + "\n".join(missed))


if __name__ == "__main__":
    main()
