"""The Prometheus metrics of the server as a whole. No label here holds a caller's text."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from grpc import StatusCode
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info
from torch import Tensor

from fp4serve_kernels import PreparedLayer, PreparedWeights
from fp4serve_kernels.formats import BLOCK
from fp4serve_kernels.layers.call import PADDING, LayerCall
from fp4serve_kernels.problem import Problem
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.layer_metrics import LayerMetrics
from fp4serve_server.placement import Resident

# 10 µs to a minute. Fine steps where calls usually fall, since percentiles are interpolated.
_BUCKETS = (
    *(float(f"{step}e{power}") for power in range(-5, 0) for step in (1, 1.5, 2, 3, 5, 7)),
    *(1, 2, 5, 10, 30, 60),
)


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"fp4serve_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"fp4serve_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            name = f"fp4serve_{name}_duration_seconds"
            return Histogram(name, meaning, labels, registry=registry, buckets=_BUCKETS)

        self._info = Info("fp4serve_server", "The version and the device.", registry=registry)
        self._requests = counter("requests", "Calls that have ended.", "operation", "status")
        self._latency = histogram("request", "Whole calls that succeeded.", "operation")
        self._stages = histogram("stage", "Each stage of compute calls.", "operation", "stage")
        self._received = counter("received_bytes", "Size of request messages.", "operation")
        self._sent = counter("sent_bytes", "Size of reply messages.", "operation")
        self._launches = counter("kernel_launches", "GEMM launches.", "kernel")
        self._excluded = gauge("kernel_excluded", "1 if it did not pass on this GPU.", "kernel")
        self._rows = counter("rows", "Rows of activations multiplied.")
        self._flops = counter("flops", "Floating-point operations: 2 x rows x N x K.")
        self._touched = counter("kernel_bytes", "The least that kernels could read and write.")
        self._resident_bytes = gauge("resident_bytes", "Device memory that named weights occupy.")
        self._resident_sets = gauge("resident_weight_sets", "Named weight sets and layers.")
        self.layers = LayerMetrics()
        registry.register(self.layers)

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

    def count_call(
        self, operation: str, status: StatusCode, seconds: float, received: int, sent: int
    ) -> None:
        self._requests.labels(operation, status.name).inc()
        self._received.labels(operation).inc(received)
        self._sent.labels(operation).inc(sent)
        if status == StatusCode.OK:  # quick refusals would flatter the percentiles
            self._latency.labels(operation).observe(seconds)

    def time_stages(self, operation: str, seconds: Mapping[str, float]) -> None:
        for stage, taken in seconds.items():
            self._stages.labels(operation, stage).observe(taken)

    def count_launches(self, kernels: Iterable[str]) -> None:
        for kernel in kernels:
            self._launches.labels(kernel).inc()

    def count_problems(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            experts = sum(size > 0 for size in problem.group_sizes)
            self._count_product(problem.weights, problem.rows, experts)
            self._count_tensors(problem.a, problem.a_scales, problem.out)

    def count_layer(self, name: str, call: LayerCall, ids: Tensor, clipped: Sequence[int]) -> None:
        """`ids` are the call's, in host memory."""
        layer, routed = call.layer, ids.numpy() != PADDING
        counts = np.bincount(ids.numpy()[routed] - layer.experts.start, None, len(layer.experts))
        rows, (_, inner, hidden) = int(counts.sum()), layer.shape
        for weights in (layer.gate_up, layer.down):
            self._count_product(weights, rows, int(np.count_nonzero(counts)))
        self._count_tensors(call.x, call.x_scales, call.out)
        quantised = (
            int(routed.any(axis=1).sum()) * hidden // BLOCK if call.quantises_x else 0,
            rows * inner // BLOCK if layer.activations == "fp4" else 0,
        )
        self.layers.count(name, layer.experts, counts, quantised, clipped)

    def set_resident(self, residents: Mapping[str, Resident]) -> None:
        held = {name: resident.weights for name, resident in residents.items()}
        self._resident_bytes.set(sum(each.nbytes for each in held.values()))
        self._resident_sets.set(len(held))
        self.layers.follow(
            {name: each.experts for name, each in held.items() if isinstance(each, PreparedLayer)}
        )

    def _count_product(self, weights: PreparedWeights, rows: int, experts: int) -> None:
        _, n, k = weights.shape
        self._rows.inc(rows)
        self._flops.inc(2 * rows * n * k)
        self._touched.inc(experts * n * (k // 2 + k // BLOCK))

    def _count_tensors(self, *tensors: Tensor | None) -> None:
        self._touched.inc(sum(tensor.nbytes for tensor in tensors if tensor is not None))
