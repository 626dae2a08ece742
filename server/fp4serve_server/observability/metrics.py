"""The Prometheus metrics of the server as a whole. No label here holds a caller's text.

Counters and histograms are our own, and take one writer at a time. Those of prometheus_client take
a lock and a lookup for each update, which adds up to 30 µs a call.
"""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from grpc import StatusCode
from prometheus_client import CollectorRegistry, Gauge, Info
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from fp4serve_kernels import PreparedLayer, PreparedWeights
from fp4serve_kernels.runtime import BLOCK
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.framing import STAGES
from fp4serve_server.observability.layers import LayerMetrics

# They run from 10 µs to a minute, finely where calls usually fall, since quantiles interpolate.
_SECONDS_BUCKETS = (
    *(float(f"{step}e{power}") for power in range(-5, 0) for step in (1, 1.5, 2, 3, 5, 7)),
    *(1, 2, 5, 10, 30, 60),
)
_ROW_BUCKETS = [2**power for power in range(15)]
_REQUEST_BUCKETS = [2**power for power in range(9)]
_MODEL_LABELS = ("model", "revision", "digest")
_FAILURES = (
    *(StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND, StatusCode.FAILED_PRECONDITION),
    *(StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED),
    *(StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED),
    *(StatusCode.RESOURCE_EXHAUSTED, StatusCode.UNAVAILABLE, StatusCode.INTERNAL),
)

_Labels = tuple[str, ...]
_Launch = tuple[tuple[str, ...], Hashable]  # kernels and shape


class _Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class _LockFreeSeries(Collector):
    """Makes counters and histograms, as dicts by their labels' values, and collects them all."""

    def __init__(self) -> None:
        self._counters: list[tuple[str, str, _Labels, dict[_Labels, float]]] = []
        self._histograms: list[tuple[str, str, _Labels, dict[_Labels, _Histogram]]] = []

    def counter(self, name: str, help: str, *labels: str) -> dict[_Labels, float]:
        series: dict[_Labels, float] = defaultdict(int, {} if labels else {(): 0})
        self._counters.append((f"fp4serve_{name}", help, labels, series))
        return series

    def histogram(
        self, name: str, help: str, bounds: Sequence[float], *labels: str
    ) -> dict[_Labels, _Histogram]:
        series: dict[_Labels, _Histogram] = defaultdict(lambda: _Histogram(bounds))
        self._histograms.append((f"fp4serve_{name}", help, ("operation", *labels), series))
        return series

    def collect(self) -> Iterator[Metric]:
        for name, help, labels, counters in self._counters:
            counter = CounterMetricFamily(name, help, labels=labels)
            for values, count in list(counters.items()):
                counter.add_metric(values, count)
            yield counter
        for name, help, labels, histograms in self._histograms:
            histogram = HistogramMetricFamily(name, help, labels=labels)
            for values, each in list(histograms.items()):
                bounds = [*map(floatToGoString, each.bounds), "+Inf"]
                buckets = list(zip(bounds, accumulate(each.counts[:]), strict=True))
                histogram.add_metric(values, buckets, each.total)
            yield histogram


class SlowLaunchDetector:
    """Notices a launch far slower than others of its shape, as on a throttled or shared GPU."""

    _MIN_LAUNCHES = 8
    _AVERAGED_LAUNCHES = 64
    _MAX_SHAPES = 4096
    # The work behind one shape varies by up to twice, and the shortest kernels jitter.
    _FACTOR, _SLACK_SECONDS = 4, 100e-6

    def __init__(self) -> None:
        self._shapes: OrderedDict[Hashable, tuple[int, float]] = OrderedDict()  # count and mean

    def is_slow(self, shape: Hashable, seconds: float) -> bool:
        count, mean = self._shapes.pop(shape, (0, seconds))
        limit = self._FACTOR * mean + self._SLACK_SECONDS
        # One outlier must not hide the next, but a lasting change becomes the norm.
        mean += (min(seconds, limit) - mean) / min(count + 1, self._AVERAGED_LAUNCHES)
        self._shapes[shape] = count + 1, mean
        if len(self._shapes) > self._MAX_SHAPES:
            self._shapes.popitem(last=False)
        return count >= self._MIN_LAUNCHES and seconds > limit


class Metrics:
    """Series are declared at zero, so that `rate()` sees their first increase."""

    def __init__(self, registry: CollectorRegistry, info: pb.InfoResponse) -> None:
        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(f"fp4serve_{name}", help, labels, registry=registry)

        series = _LockFreeSeries()
        counter, histogram = series.counter, series.histogram
        self._requests = counter("requests", "Calls that have ended.", "operation", "status")
        self._latency = histogram(
            "request_duration_seconds", "How long successful calls took.", _SECONDS_BUCKETS
        )
        self._stages = histogram(
            "stage_duration_seconds", "Compute calls' time by stage.", _SECONDS_BUCKETS, "stage"
        )
        self._received = counter("received_bytes", "Requests, with their payloads.", "operation")
        self._sent = counter("sent_bytes", "Responses, with their results.", "operation")
        self._batch_rows = histogram("batch_rows", "Rows or tokens in each batch.", _ROW_BUCKETS)
        self._batch_requests = histogram("batch_requests", "Calls in each batch.", _REQUEST_BUCKETS)
        self._refusals = counter("admission_refusals", "Calls that were told to wait.", "resource")
        self._launches = counter("kernel_launches", "GEMM launches.", "kernel")
        self._slow = counter("slow_launches", "Launches far slower than usual.", "operation")
        self._rows = counter("rows", "Rows of activations multiplied.")
        self._flops = counter("flops", "Floating-point operations: 2 x rows x N x K.")
        self._kernel_bytes = counter("kernel_bytes", "The least that kernels could read and write.")
        self._kernel_seconds = counter("kernel_seconds", "Time in kernels, once for each batch.")
        self.queue_depth = gauge("queue_depth", "Calls that are waiting for the device.")
        self.shared_regions = gauge("shared_regions", "Clients that use shared memory.")
        self.skipped_files = gauge("store_skipped_files", "Stored files that were not loaded.")
        self._used = gauge("admission_used", "How much of a resource is in use.", "resource")
        self._limit = gauge("admission_limit", "Beyond it, callers are told to wait.", "resource")
        self._resident_bytes = gauge("resident_bytes", "Device memory that named weights occupy.")
        self._resident_sets = gauge("resident_weight_sets", "Named weight sets and layers.")
        self.layers = LayerMetrics()
        self._slow_launches = SlowLaunchDetector()
        registry.register(series)
        registry.register(self.layers)

        server = Info("fp4serve_server", "The version and the device.", registry=registry)
        server.info({key: getattr(info, key) for key in ("version", "device", "device_name")})
        model = Info(
            "fp4serve_model", "The checkpoint of --model.", _MODEL_LABELS, registry=registry
        )
        if info.HasField("model"):
            model.labels(info.model.name, info.model.revision, info.model.digest)
        excluded = gauge("kernel_excluded", "1 if it failed its self-test on this GPU.", "kernel")
        for kernel in info.kernels:
            self._launches[kernel,] = 0
            excluded.labels(kernel).set(0)
        for each in info.excluded_kernels:
            excluded.labels(each.name).set(1)
        memory = gauge("gpu_memory_bytes", "GPU memory in torch's allocator.", "state")
        allocated, reserved = memory.labels("allocated"), memory.labels("reserved")
        if info.device != "cpu":
            allocated.set_function(lambda: torch.cuda.memory_allocated(info.device))
            reserved.set_function(lambda: torch.cuda.memory_reserved(info.device))
        self._stages_of: dict[str, list[_Histogram]] = {}
        for operation in ("grouped_gemm", "moe"):
            self._slow[operation,] = 0
            self._batch_rows[operation,] = _Histogram(_ROW_BUCKETS)
            self._batch_requests[operation,] = _Histogram(_REQUEST_BUCKETS)
            self._stages_of[operation] = [self._stages[operation, s] for s in (*STAGES, "encode")]
        self.declare_failures("socket")

    def declare_operation(self, operation: str) -> None:
        self._latency[operation,] = _Histogram(_SECONDS_BUCKETS)
        self._requests[operation, StatusCode.OK.name] = 0
        self.declare_failures(operation)

    def declare_failures(self, operation: str) -> None:
        self._received[operation,] = self._sent[operation,] = 0
        for status in _FAILURES:
            self._requests[operation, status.name] = 0

    def register_quota(self, resource: str, limit: int, used: Callable[[], int]) -> None:
        self._used.labels(resource).set_function(used)
        self._limit.labels(resource).set(limit)
        self._refusals[resource,] = 0

    def set_resident(self, resident: Mapping[str, PreparedWeights | PreparedLayer]) -> None:
        self._resident_bytes.set(sum(each.nbytes for each in resident.values()))
        self._resident_sets.set(len(resident))
        self.layers.set_layers(
            {name: w.experts for name, w in resident.items() if isinstance(w, PreparedLayer)}
        )

    def count_refusal(self, resource: str) -> None:
        self._refusals[resource,] += 1

    def count_call(
        self, operation: str, status: StatusCode, seconds: float, received: int, sent: int
    ) -> None:
        labels = (operation,)
        self._requests[operation, status._name_] += 1
        self._received[labels] += received
        self._sent[labels] += sent
        if status is StatusCode.OK:  # Quick refusals would flatter the quantiles.
            self._latency[labels].observe(seconds)

    def observe_stages(self, operation: str, seconds: Sequence[float]) -> None:
        for stage, taken in zip(self._stages_of[operation], seconds, strict=True):
            stage.observe(taken)

    def count_batch(
        self, operation: str, requests: int, rows: int, launch: _Launch, seconds: float
    ) -> None:
        labels = (operation,)
        self._batch_requests[labels].observe(requests)
        self._batch_rows[labels].observe(rows)
        self._kernel_seconds[()] += seconds
        for kernel in launch[0]:
            self._launches[kernel,] += 1
        if self._slow_launches.is_slow(launch, seconds):
            self._slow[labels] += 1

    def count_gemms(
        self, gemms: Iterable[tuple[int, int, int, int]], activation_bytes: int
    ) -> tuple[int, ...]:
        """Count a launch's GEMMs, each as its rows, the experts that they meet, N and K.

        Return the launch's shape in round figures.
        """
        flops = 0
        nbytes = activation_bytes
        for rows, experts, n, k in gemms:
            self._rows[()] += rows
            flops += 2 * rows * n * k
            nbytes += experts * n * (k // 2 + k // BLOCK)
        self._flops[()] += flops
        self._kernel_bytes[()] += nbytes
        return n, k, flops.bit_length(), nbytes.bit_length()
