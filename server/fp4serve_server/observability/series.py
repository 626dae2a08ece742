"""Counters and histograms for one writer at a time.

prometheus_client's own take a lock and a lookup for each update, which came to 30 µs a call.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

Labels = tuple[str, ...]


class Counters(defaultdict[Labels, float], Collector):
    """By their labels' values."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, name: str, meaning: str, labels: Labels) -> None:
        super().__init__(int, {} if labels else {(): 0})
        self._name, self._meaning, self._labels = name, meaning, labels

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._meaning, labels=self._labels)
        for values, count in list(self.items()):
            family.add_metric(values, count)
        yield family


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Histograms(defaultdict[Labels, Histogram], Collector):
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, name: str, meaning: str, labels: Labels, bounds: Sequence[float]) -> None:
        super().__init__(lambda: Histogram(bounds))
        self._name, self._meaning, self._labels = name, meaning, labels
        self._bounds = [*map(floatToGoString, bounds), "+Inf"]

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=self._labels)
        for values, each in list(self.items()):
            buckets = list(zip(self._bounds, accumulate(each.counts[:]), strict=True))
            family.add_metric(values, buckets, each.total)
        yield family
