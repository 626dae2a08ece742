"""The Prometheus metrics of the server as a whole. No label here holds a caller's text."""

from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from typing import TypeVar

import numpy as np
import torch
from grpc import StatusCode
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Gauge, Info

from fp4serve_kernels import PreparedLayer
from fp4serve_kernels.runtime import BLOCK, PADDING
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.framing import STAGES
from fp4serve_server.calls.batch import Launched
from fp4serve_server.calls.tasks import LayerTask, Task
from fp4serve_server.models.loader import LoadedWeights
from fp4serve_server.observability.layers import LayerMetrics
from fp4serve_server.observability.series import Counters, Histogram, Histograms
from fp4serve_server.observability.slow_launch import Pace

# 10 µs to a minute. Fine steps where calls usually fall, since percentiles are interpolated.
_SECONDS = (
    *(float(f"{step}e{power}") for power in range(-5, 0) for step in (1, 1.5, 2, 3, 5, 7)),
    *(1, 2, 5, 10, 30, 60),
)
_ROWS, _REQUESTS = ([2**power for power in range(powers)] for powers in (15, 9))
_FEW_IDS = 256  # up to which a set is quicker than numpy
_FAILURES = (
    *(StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND, StatusCode.FAILED_PRECONDITION),
    *(StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED),
    *(StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED),
    *(StatusCode.RESOURCE_EXHAUSTED, StatusCode.UNAVAILABLE, StatusCode.INTERNAL),
)

_Series = TypeVar("_Series", Counters, Histograms)
_Product = tuple[int, int, int, int]  # rows, the experts that they meet, N and K


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def registered(series: _Series) -> _Series:
            registry.register(series)
            return series

        def counter(name: str, meaning: str, *labels: str) -> Counters:
            return registered(Counters(f"fp4serve_{name}", meaning, labels))

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"fp4serve_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, bounds: Sequence[float], *more: str) -> Histograms:
            return registered(Histograms(f"fp4serve_{name}", meaning, ("operation", *more), bounds))

        self._info = Info("fp4serve_server", "The version and the device.", registry=registry)
        self._requests = counter("requests", "Calls that have ended.", "operation", "status")
        self._latency = histogram("request_duration_seconds", "Calls that succeeded.", _SECONDS)
        self._stages = histogram("stage_duration_seconds", "Of compute calls.", _SECONDS, "stage")
        self._received = counter("received_bytes", "Requests, with their payloads.", "operation")
        self._sent = counter("sent_bytes", "Replies, with their results.", "operation")
        self._batch_rows = histogram("batch_rows", "Rows or tokens in each batch.", _ROWS)
        self._batch_requests = histogram("batch_requests", "Calls in each batch.", _REQUESTS)
        self._queue_depth = gauge("queue_depth", "Calls that are waiting for the device.")
        self._regions = gauge("shared_regions", "Clients on the same-host path.")
        self._used = gauge("admission_used", "Of what admission bounds.", "resource")
        self._allowed = gauge("admission_limit", "Beyond it, callers are told to wait.", "resource")
        self._refusals = counter("admission_refusals", "Calls that were told to wait.", "resource")
        self._gpu_memory = gauge("gpu_memory_bytes", "In torch's allocator.", "state")
        self._skipped = gauge("store_skipped_files", "Files in the store that were not loaded.")
        self._launches = counter("kernel_launches", "GEMM launches.", "kernel")
        self._slow = counter("slow_launches", "Far slower than usual for the shape.", "operation")
        self._excluded = gauge("kernel_excluded", "1 if it did not pass on this GPU.", "kernel")
        self._rows = counter("rows", "Rows of activations multiplied.")
        self._flops = counter("flops", "Floating-point operations: 2 x rows x N x K.")
        self._touched = counter("kernel_bytes", "The least that kernels could read and write.")
        self._busy = counter("kernel_seconds", "Time in kernels, counted once for each batch.")
        self._resident_bytes = gauge("resident_bytes", "Device memory that named weights occupy.")
        self._resident_sets = gauge("resident_weight_sets", "Named weight sets and layers.")
        self.layers, self._pace = LayerMetrics(), Pace()
        registry.register(self.layers)
        self._stages_of: dict[str, list[Histogram]] = {}

    # Declared series start at zero, so that rate() sees their first increase.
    def declare_server(self, server: pb.InfoResponse) -> None:
        self._info.info({key: getattr(server, key) for key in ("version", "device", "device_name")})
        for kernel in server.kernels:
            self._launches[kernel,] = 0
            self._excluded.labels(kernel).set(0)
        for excluded in server.excluded_kernels:
            self._excluded.labels(excluded.name).set(1)
        for operation in ("grouped_gemm", "moe"):
            self._slow[operation,] = 0
            self._batch_rows[operation,] = Histogram(_ROWS)
            self._batch_requests[operation,] = Histogram(_REQUESTS)
            self._stages_of[operation] = [self._stages[operation, s] for s in (*STAGES, "encode")]
        self.declare_failures("socket")

    def declare_operation(self, operation: str) -> None:
        self._latency[operation,] = Histogram(_SECONDS)
        self._requests[operation, StatusCode.OK.name] = 0
        self.declare_failures(operation)

    def declare_failures(self, operation: str) -> None:
        self._received[operation,] = self._sent[operation,] = 0
        for status in _FAILURES:
            self._requests[operation, status.name] = 0

    def follow_queue(self, calls: Sized) -> None:
        self._queue_depth.set_function(calls.__len__)

    def follow_regions(self, clients: Sized) -> None:
        self._regions.set_function(clients.__len__)

    def follow_admission(self, resource: str, limit: int, used: Callable[[], int]) -> None:
        self._used.labels(resource).set_function(used)
        self._allowed.labels(resource).set(limit)
        self._refusals[resource,] = 0

    def follow_memory(self, device: torch.device) -> None:
        allocated, reserved = map(self._gpu_memory.labels, ("allocated", "reserved"))
        if device.type == "cuda":
            allocated.set_function(lambda: torch.cuda.memory_allocated(device))
            reserved.set_function(lambda: torch.cuda.memory_reserved(device))

    def follow_skipped(self, files: Sized) -> None:
        self._skipped.set_function(files.__len__)

    def count_refusal(self, resource: str) -> None:
        self._refusals[resource,] += 1

    def count_call(
        self, operation: str, status: StatusCode, seconds: float, received: int, sent: int
    ) -> None:
        labels = (operation,)
        self._requests[operation, status._name_] += 1
        self._received[labels] += received
        self._sent[labels] += sent
        if status is StatusCode.OK:  # quick refusals would flatter the percentiles
            self._latency[labels].observe(seconds)

    def time_stages(self, operation: str, seconds: Sequence[float]) -> None:
        for stage, taken in zip(self._stages_of[operation], seconds, strict=True):
            stage.observe(taken)

    def count_batch(
        self, operation: str, requests: int, rows: int, launched: Launched, seconds: float
    ) -> None:
        labels = (operation,)
        self._batch_requests[labels].observe(requests)
        self._batch_rows[labels].observe(rows)
        self._busy[()] += seconds
        for kernel in launched.kernels:
            self._launches[kernel,] += 1
        if self._pace.is_slow(launched, seconds):
            self._slow[labels] += 1

    def count_problems(self, problems: Sequence[tuple[Task, int, int]]) -> Hashable:
        """Each is one of its tasks, its rows and their experts. Returns the launch's shape."""
        products = [(rows, experts, task.n, task.k) for task, rows, experts in problems]
        return self._count_work(products, sum(rows * task.widths for task, rows, _ in problems))

    def count_layer(self, task: LayerTask, tokens: int, id_bytes: bytes) -> Hashable:
        """For a batch that has this task in it. Returns the launch's shape."""
        layer, held = task.layer, task.layer.experts
        gate_up, down, fp4 = layer.gate_up.spec, layer.down.spec, layer.input_scales is not None
        routed_tokens, rows, experts = _routed(id_bytes, tokens, held)
        of_x = routed_tokens * task.k // BLOCK if fp4 and not task.scale_width else 0
        self.layers.count(task.name, held, id_bytes, (of_x, rows * down.k // BLOCK if fp4 else 0))
        products = [(rows, experts, each.n, each.k) for each in (gate_up, down)]
        return self._count_work(products, tokens * task.widths)

    def count_clipped(self, task: Task, clipped: NDArray[np.int64]) -> None:
        assert isinstance(task, LayerTask)
        self.layers.count_clipped(task.name, task.layer.experts, clipped.tolist())

    def set_resident(self, residents: Mapping[str, LoadedWeights]) -> None:
        held = {name: resident.weights for name, resident in residents.items()}
        self._resident_bytes.set(sum(each.nbytes for each in held.values()))
        self._resident_sets.set(len(held))
        self.layers.follow(
            {name: each.experts for name, each in held.items() if isinstance(each, PreparedLayer)}
        )

    def _count_work(self, products: Sequence[_Product], touched: int) -> Hashable:
        """The shape is in round figures."""
        flops = 0
        for rows, experts, n, k in products:
            self._rows[()] += rows
            flops += 2 * rows * n * k
            touched += experts * n * (k // 2 + k // BLOCK)
        self._flops[()] += flops
        self._touched[()] += touched
        return n, k, flops.bit_length(), touched.bit_length()


def _routed(id_bytes: bytes, tokens: int, held: range) -> tuple[int, int, int]:
    """The tokens that go to any expert, their rows, and the experts that get any."""
    few = memoryview(id_bytes).cast("i")
    if len(few) <= _FEW_IDS and PADDING not in (experts := set(few)):
        return tokens, len(few), len(experts)
    ids = np.frombuffer(id_bytes, np.int32)
    if not (routed := ids != PADDING).all():
        ids, tokens = ids[routed], int(routed.reshape(tokens, -1).any(axis=1).sum())
    return tokens, len(ids), int(np.count_nonzero(np.bincount(ids - held.start)))
