"""The one way that kernels are timed."""

import math
import statistics
import time
from collections.abc import Callable

import torch

Launch = Callable[[], object]

_COLD_BYTES = 256 << 20  # several times any L2
_REPLAYS = 9
_BURST_SECONDS = 1e-3
_REST_SECONDS = 0.02  # between bursts, so that the power cap never lowers the clock


def time_kernel(
    make_launch: Callable[[], Launch], weight_bytes: int, device: torch.device
) -> float:
    """Median seconds a call. Each `make_launch()` must bring its own copy of the weights.

    On a GPU, a CUDA graph runs calls back to back, rotating over enough copies to keep L2 cold.
    """
    if device.type == "cpu":
        launch = make_launch()
        return statistics.median(_time_on_host(launch) for _ in range(3))

    launches = [make_launch() for _ in range(math.ceil(_COLD_BYTES / weight_bytes))]
    for launch in launches:
        launch()
    rounds = math.ceil(_BURST_SECONDS / _replay(_capture(launches)))
    graph = _capture(launches * rounds)
    return statistics.median(_replay(graph) for _ in range(_REPLAYS)) / (len(launches) * rounds)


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
