"""The one way that kernels are timed."""

import contextlib
import math
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

Launch = Callable[[], Tensor]

_REPLAYS, _REPLAYS_ON_CPU = 9, 3
_BURST_SECONDS = 1e-3
_REST_RATIO = 5  # of a rest to the burst before it, so that the power cap never lowers the clock
_LONGEST_REST_SECONDS = 0.02


class Contender(NamedTuple):
    launches: Callable[[], Sequence[Launch]]  # makes one rotation over cold weights
    check: Callable[[Tensor, str], None] | None  # of the last launch's result
    is_hungry: bool = False  # for power, so that the next would pay for a short rest


@dataclass
class Outcome:
    """For one shape. A contender has either a time, in microseconds a call, or a failure."""

    times: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @contextlib.contextmanager
    def attempt(self, who: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.times.pop(who, None)
            self.failures[who] = explain(error)

    def keep_fastest(self, who: str, ways: Sequence[str]) -> str | None:
        """Gives `who` the time of its fastest way, and returns that way."""
        timed = [way for way in ways if way in self.times]
        if fastest := min(timed, key=self.times.__getitem__, default=None):
            self.times[who] = self.times[fastest]
        return fastest


def explain(error: BaseException) -> str:
    """For a caught error. With the place, since a peer's assertions seldom have a message."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    place = f"{frame.f_globals.get('__name__')}, line {line}"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]} ({place})"


def time_in_turns(
    contenders: Mapping[str, Contender], device: torch.device, replays: int = _REPLAYS
) -> Outcome:
    """The median time of each. One that fails, or gives a wrong result, does not stop the others.

    On a GPU, a CUDA graph runs a contender's calls back to back. The graphs take turns, so that a
    drifting clock does not pass for a difference.
    """
    outcome, rounds = Outcome(), 0
    bursts: dict[str, _Graph | _Loop] = {}
    for who, contender in contenders.items():
        with outcome.attempt(who):
            launches = list(contender.launches())
            if device.type == "cpu":
                bursts[who] = _Loop(launches)
                continue
            for launch in launches:  # whatever is loaded on first use cannot be in a capture
                launch()
            rounds = rounds or math.ceil(_BURST_SECONDS / _Graph(launches).run())
            bursts[who] = _Graph(launches * rounds)

    seconds: dict[str, list[float]] = {who: [] for who in bursts}
    rest = _LONGEST_REST_SECONDS
    for _ in range(replays if device.type == "cuda" else _REPLAYS_ON_CPU):
        for who, burst in bursts.items():
            with outcome.attempt(who):
                time.sleep(min(rest, _LONGEST_REST_SECONDS))
                seconds[who].append(taken := burst.run())
                rest = math.inf if contenders[who].is_hungry else _REST_RATIO * taken

    for who, burst in bursts.items():
        if who in outcome.failures:
            continue
        with outcome.attempt(who):
            if check := contenders[who].check:
                burst.result.fill_(torch.nan)
                burst.run()
                check(burst.result, who)
            outcome.times[who] = 1e6 * statistics.median(seconds[who]) / len(burst.launches)
    return outcome


class _Loop:
    result: Tensor

    def __init__(self, launches: list[Launch]) -> None:
        self.launches = launches
        self.run()

    def run(self) -> float:
        start = time.perf_counter()
        for launch in self.launches:
            self.result = launch()
        return time.perf_counter() - start


class _Graph:
    def __init__(self, launches: list[Launch]) -> None:
        self.launches = launches  # which hold the tensors that the graph reads
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for launch in launches[:-1]:
                launch()
            self.result = launches[-1]()
        self._graph.replay()  # the first replay also uploads the graph
        torch.cuda.synchronize()

    def run(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(400_000)  # keeps the GPU busy while the host queues the graph
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3
