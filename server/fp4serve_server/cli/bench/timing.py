"""The one way that kernels are timed."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import chain

import torch

Launch = Callable[[], object]

_COLD_BYTES = 256 << 20  # several times any L2
_REPLAYS = 9
_BURST_SECONDS = 1e-3
_REST_SECONDS = 0.02  # between bursts, so that the power cap never lowers the clock


def time_kernel(
    make_launch: Callable[[], Launch], weight_bytes: int, device: torch.device
) -> float:
    return time_in_turns([make_launch], weight_bytes, device)[0]


def time_in_turns(
    makers: Sequence[Callable[[], Launch]],
    weight_bytes: int,
    device: torch.device,
    replays: int = _REPLAYS,
) -> list[float]:
    """Median seconds a call. Each launch that a maker makes must bring its own copy of the weights.

    On a GPU, a CUDA graph runs calls back to back, rotating over enough copies to keep L2 cold.
    The makers' graphs take turns, so that a drifting clock does not pass for a difference.
    """
    if device.type == "cpu":
        launches = [make() for make in makers]
        return [statistics.median(_time_on_host(each) for _ in range(3)) for each in launches]

    copies = [[make() for _ in range(math.ceil(_COLD_BYTES / weight_bytes))] for make in makers]
    for launch in chain(*copies):
        launch()
    rounds = math.ceil(_BURST_SECONDS / _replay(_capture(copies[0])))
    graphs = [_capture(launches * rounds) for launches in copies]
    turns = [[_replay(graph) for graph in graphs] for _ in range(replays)]
    calls = len(copies[0]) * rounds
    return [statistics.median(times) / calls for times in zip(*turns, strict=True)]


def _time_on_host(launch: Launch) -> float:
    start = time.perf_counter()
    launch()
    return time.perf_counter() - start


def _capture(launches: list[Launch]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch in launches:
            launch()
    graph.replay()  # the first replay also uploads the graph
    torch.cuda.synchronize()
    return graph


def _replay(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    time.sleep(_REST_SECONDS)
    torch.cuda._sleep(200_000)  # keeps the GPU busy while the host queues the graph
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
