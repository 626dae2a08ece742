"""The Prometheus metrics of the server as a whole. No label here holds a caller's text."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from typing import Any, ParamSpec

import numpy as np
from grpc import StatusCode
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info
from torch import Tensor

from fp4serve_kernels import PreparedLayer, PreparedWeights
from fp4serve_kernels.formats import BLOCK
from fp4serve_kernels.layers.call import PADDING, LayerCall
from fp4serve_kernels.problem import Problem
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.layer_metrics import LayerMetrics
from fp4serve_server.pace import Pace
from fp4serve_server.placement import Resident

# 10 µs to a minute. Fine steps where calls usually fall, since percentiles are interpolated.
_BUCKETS = (
    *(float(f"{step}e{power}") for power in range(-5, 0) for step in (1, 1.5, 2, 3, 5, 7)),
    *(1, 2, 5, 10, 30, 60),
)
_STAGES = ("decode", "queue", "copy_in", "kernel", "copy_out", "encode")
_MOST_BACKLOG = 64

_P = ParamSpec("_P")


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"fp4serve_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"fp4serve_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            name = f"fp4serve_{name}_duration_seconds"
            return Histogram(name, meaning, labels, registry=registry, buckets=_BUCKETS)

        def sizes(name: str, meaning: str, powers: int) -> Histogram:
            name, buckets = f"fp4serve_{name}", [2**power for power in range(powers)]
            return Histogram(name, meaning, ["operation"], registry=registry, buckets=buckets)

        self._info = Info("fp4serve_server", "The version and the device.", registry=registry)
        self._requests = counter("requests", "Calls that have ended.", "operation", "status")
        self._latency = histogram("request", "Whole calls that succeeded.", "operation")
        self._stages = histogram("stage", "Each stage of compute calls.", "operation", "stage")
        self._received = counter(
            "received_bytes", "Size of requests, with their payloads.", "operation"
        )
        self._sent = counter("sent_bytes", "Size of replies, with their results.", "operation")
        self._launches = counter("kernel_launches", "GEMM launches.", "kernel")
        self._slow = counter("slow_launches", "Far slower than usual for a shape.", "operation")
        self._batch_rows = sizes("batch_rows", "Rows or tokens in each batch.", 15)
        self._batch_requests = sizes("batch_requests", "Calls in each batch.", 9)
        self._queue_depth = gauge("queue_depth", "Calls that are waiting for the device.")
        self._regions = gauge("shared_regions", "Clients on the same-host path.")
        self._excluded = gauge("kernel_excluded", "1 if it did not pass on this GPU.", "kernel")
        self._rows = counter("rows", "Rows of activations multiplied.")
        self._flops = counter("flops", "Floating-point operations: 2 x rows x N x K.")
        self._touched = counter("kernel_bytes", "The least that kernels could read and write.")
        self._resident_bytes = gauge("resident_bytes", "Device memory that named weights occupy.")
        self._resident_sets = gauge("resident_weight_sets", "Named weight sets and layers.")
        self.layers = LayerMetrics()
        registry.register(self.layers)
        self._pace, self._catching_up = Pace(), threading.Lock()
        self._backlog: deque[tuple[Callable[..., None], tuple[object, ...]]] = deque()

    # Declared series start at zero, so that rate() sees their first increase.
    def declare_server(self, server: pb.InfoResponse) -> None:
        self._info.info({key: getattr(server, key) for key in ("version", "device", "device_name")})
        for kernel in server.kernels:
            self._launches.labels(kernel)
            self._excluded.labels(kernel).set(0)
        for excluded in server.excluded_kernels:
            self._excluded.labels(excluded.name).set(1)

    def declare_operation(self, operation: str) -> None:
        self._latency.labels(operation)
        self._requests.labels(operation, StatusCode.OK.name)

    def follow_queue(self, calls: Sized) -> None:
        self._queue_depth.set_function(calls.__len__)

    def follow_regions(self, clients: Sized) -> None:
        self._regions.set_function(clients.__len__)

    def later(self, count: Callable[_P, None], *arguments: _P.args, **_: _P.kwargs) -> None:
        """Counting a call takes 30 µs, which is better spent while the next one's kernel runs."""
        self._backlog.append((count, arguments))
        if len(self._backlog) > _MOST_BACKLOG:
            self.catch_up()

    def catch_up(self) -> None:
        with self._catching_up:
            while self._backlog:
                count, arguments = self._backlog.popleft()
                count(*arguments)

    def count_call(
        self, operation: str, status: StatusCode, seconds: float, received: int, sent: int
    ) -> None:
        _series(self._requests, operation, status.name).inc()
        _series(self._received, operation).inc(received)
        _series(self._sent, operation).inc(sent)
        if status is StatusCode.OK:  # quick refusals would flatter the percentiles
            _series(self._latency, operation).observe(seconds)

    def time_stages(self, operation: str, seconds: Sequence[float]) -> None:
        for stage, taken in zip(_STAGES, seconds, strict=True):
            _series(self._stages, operation, stage).observe(taken)

    def count_batch(
        self,
        operation: str,
        requests: int,
        rows: int,
        kernels: Sequence[str],
        shape: Hashable,
        seconds: float,
    ) -> None:
        _series(self._batch_requests, operation).observe(requests)
        _series(self._batch_rows, operation).observe(rows)
        for kernel in kernels:
            _series(self._launches, kernel).inc()
        _series(self._slow, operation).inc(self._pace.is_slow((*kernels, shape), seconds))

    def count_problems(self, problems: Sequence[Problem]) -> Hashable:
        """Returns the launch's shape, in round figures."""
        products, nbytes = [], 0
        for each in problems:
            sizes = each.group_sizes
            experts = len(sizes) - (sizes.count(0) if isinstance(sizes, list) else 0)
            products.append((each.weights, each.rows, experts))
            nbytes += _bytes_of(each.a, each.a_scales, each.out)
        return self._count_work(products, nbytes)

    def count_layer(self, name: str, call: LayerCall, ids: NDArray[np.int32]) -> Hashable:
        """`ids` are the call's, in host memory. Returns as `count_problems` does."""
        layer, routed = call.layer, ids != PADDING
        held, hidden, inner = layer.experts, layer.down.spec.n, layer.down.spec.k
        counts = np.bincount(ids[routed] - held.start, None, len(held))
        rows, experts = int(np.count_nonzero(routed)), int(np.count_nonzero(counts))
        quantised = (
            int(np.count_nonzero(routed.any(axis=1))) * hidden // BLOCK if call.quantises_x else 0,
            rows * inner // BLOCK if layer.activations == "fp4" else 0,
        )
        self.layers.count(name, held, counts, quantised)
        products = [(weights, rows, experts) for weights in (layer.gate_up, layer.down)]
        return self._count_work(products, _bytes_of(call.x, call.x_scales, call.out))

    def set_resident(self, residents: Mapping[str, Resident]) -> None:
        self.catch_up()  # or a new layer could be given the counts of one that had its name
        held = {name: resident.weights for name, resident in residents.items()}
        self._resident_bytes.set(sum(each.nbytes for each in held.values()))
        self._resident_sets.set(len(held))
        self.layers.follow(
            {name: each.experts for name, each in held.items() if isinstance(each, PreparedLayer)}
        )

    def _count_work(
        self, products: Sequence[tuple[PreparedWeights, int, int]], tensor_bytes: int
    ) -> Hashable:
        """Each product has its rows, and the number of experts that they meet."""
        all_rows, flops, touched = 0, 0, tensor_bytes
        for weights, rows, experts in products:
            n, k = weights.spec.n, weights.spec.k
            all_rows += rows
            flops += 2 * rows * n * k
            touched += experts * n * (k // 2 + k // BLOCK)
        self._rows.inc(all_rows)
        self._flops.inc(flops)
        self._touched.inc(touched)
        return products[0][0].spec, flops.bit_length(), touched.bit_length()


_series: Callable[..., Any] = functools.cache(lambda metric, *labels: metric.labels(*labels))


def _bytes_of(values: Tensor, scales: Tensor | None, out: Tensor) -> int:
    return values.nbytes + out.nbytes + (0 if scales is None else scales.nbytes)
