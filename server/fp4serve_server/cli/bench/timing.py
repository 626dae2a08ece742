"""Timing of candidates on the device and on the host. A failure costs only its own candidate."""

import contextlib
import math
import statistics
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

Launch = Callable[[], Tensor]

_CPU_REPLAYS = 3
_BURST_SECONDS = 1e-3
_REST_RATIO = 5  # Resting this much longer than a burst keeps the GPU under its power cap.
_MAX_REST_SECONDS = 0.02
_HOST_BURSTS = 31
_HOST_CALLS = 50  # A burst this short never fills the GPU's queue of about 1,000 launches.


class Candidate(NamedTuple):
    launches: Callable[[], Sequence[Launch]]  # This makes one rotation over cold weights.
    check: Callable[[Tensor, str], None] | None  # It is given the last launch's result.
    is_power_hungry: bool = False  # The longest rest follows it, so as not to slow the next.


@dataclass
class Measurement:
    """For one shape, each candidate has either microseconds per call or a failure."""

    times: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.times.pop(name, None)
            # A library's assertions seldom have a message, so say where the error was raised.
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            place = f"{frame.f_globals.get('__name__')}, line {line}"
            message = " ".join(str(error).split())[:300]
            self.failures[name] = f"{type(error).__name__}: {message} ({place})"


def run_all(launches: Sequence[Launch]) -> Tensor:
    """Return the last launch's result. Each of the others is freed before the next launch."""
    for launch in launches[:-1]:
        launch()
    return launches[-1]()


def time_on_device(
    candidates: Mapping[str, Candidate], device: torch.device, replays: int = 9
) -> Measurement:
    """Take each candidate's median time, and check its result.

    On a GPU, a CUDA graph runs a candidate's calls back to back. The graphs take turns, so that
    clock drift does not look like a difference between them.
    """
    measurement = Measurement()
    bursts: dict[str, _GraphBurst | _LoopBurst] = {}
    rounds = 0
    for name, candidate in candidates.items():
        with measurement.attempt(name):
            launches = list(candidate.launches())
            if device.type == "cpu":
                bursts[name] = _LoopBurst(launches)
                continue
            run_all(launches)  # Kernels load on first use, which a capture does not allow.
            rounds = rounds or math.ceil(_BURST_SECONDS / _GraphBurst(launches).run())
            bursts[name] = _GraphBurst(launches * rounds)

    seconds = defaultdict[str, list[float]](list)
    rest = _MAX_REST_SECONDS
    for _ in range(replays if device.type == "cuda" else _CPU_REPLAYS):
        for name, burst in bursts.items():
            with measurement.attempt(name):
                time.sleep(min(rest, _MAX_REST_SECONDS))
                taken = burst.run()
                seconds[name].append(taken)
                rest = math.inf if candidates[name].is_power_hungry else _REST_RATIO * taken

    for name, burst in bursts.items():
        if name in measurement.failures:
            continue
        with measurement.attempt(name):
            if check := candidates[name].check:
                burst.result.fill_(torch.nan)
                burst.run()
                check(burst.result, name)
            measurement.times[name] = 1e6 * statistics.median(seconds[name]) / len(burst.launches)
    return measurement


def time_on_host(makers: Mapping[str, Callable[[], Launch]], device: torch.device) -> Measurement:
    """Take the median time for which a warm call blocks its caller, outside any graph."""
    measurement = Measurement()
    bursts = {}
    for name, make in makers.items():
        with measurement.attempt(name):
            bursts[name] = _LoopBurst([make()] * _HOST_CALLS)
    seconds = defaultdict[str, list[float]](list)
    for _ in range(_HOST_BURSTS):
        for name, burst in bursts.items():
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            seconds[name].append(burst.run())
    for name, taken in seconds.items():
        measurement.times[name] = 1e6 * statistics.median(taken) / _HOST_CALLS
    return measurement


class _LoopBurst:
    def __init__(self, launches: list[Launch]) -> None:
        self.launches = launches
        self.run()

    def run(self) -> float:
        start = time.perf_counter()
        self.result = run_all(self.launches)
        return time.perf_counter() - start


class _GraphBurst:
    def __init__(self, launches: list[Launch]) -> None:
        self.launches = launches  # They keep alive the tensors that the graph reads.
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self.result = run_all(launches)
        self._graph.replay()  # The first replay also uploads the graph.
        torch.cuda.synchronize()

    def run(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(400_000)  # This keeps the GPU busy while the host queues the graph.
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3
