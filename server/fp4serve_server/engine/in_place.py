"""Runs a MoE batch on a GPU without copying it, for callers that count every microsecond.

The kernels read each request's tokens where they lie, write its results where they are wanted, and
tell its caller. So a launch only writes a table and replays a graph.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch

from fp4serve_kernels.runtime import REPORT, SOURCE, InPlaceBatch, InPlaceReport, run_in_place
from fp4serve_server.engine.buffers import BatchBuffer, CudaBatchBuffer
from fp4serve_server.engine.graph_runner import GraphRunner
from fp4serve_server.engine.moe import RoutingSummary, count_layer
from fp4serve_server.engine.plan import CapturedBatch
from fp4serve_server.engine.request import (
    NO_PIPELINE,
    NO_SIGNAL,
    Batch,
    Buffer,
    Inputs,
    LaunchInfo,
    MoeOp,
    RequestSpec,
    Signal,
)
from fp4serve_server.observability.metrics import Metrics


@dataclass
class InPlaceRunner:
    workspace_bytes: int
    graphs: GraphRunner
    metrics: Metrics

    def launch(self, batch: Batch, buffer: BatchBuffer) -> LaunchInfo:
        assert isinstance(buffer, CudaBatchBuffer)
        buffer.begin_in_place()
        tokens = 0
        for index, (request, chunk) in enumerate(batch):
            op = cast("MoeOp", chunk.ops[0])
            # No one chunk of several knows that the others have succeeded.
            signal = request.output.signal if len(request.spec.chunks) == 1 else NO_SIGNAL
            request.outcome.was_signalled = signal is not NO_SIGNAL
            routing = None if op.is_unchecked else _pin_routing(request.inputs, buffer)
            places = request.inputs.payload.address, request.output, routing
            source = describe_source(op, *places, signal, tokens)
            buffer.sources[index * SOURCE.size : (index + 1) * SOURCE.size] = source
            tokens += op.rows

        is_pipelined = len(batch) == 1 and self.pipelines(request.spec, request.output)
        assert is_pipelined or not request.output.pipeline.request_progress
        if captured := self.graph_for(op, tokens, len(batch), is_pipelined, buffer):
            buffer.launch_in_place(captured.handle)
            kernels = captured.kernels
        else:
            kernels = tuple(self._queue(op, tokens, len(batch), is_pipelined, buffer))
        return self.describe_launch(op, tokens, kernels)

    def pipelines(self, spec: RequestSpec, output: Buffer) -> bool:
        """Say whether a request is pipelined when it runs alone. It must run in one piece."""
        op = cast("MoeOp", spec.ops[0])
        if output.pipeline is NO_PIPELINE or len(spec.chunks or spec.split()) != 1:
            return False
        return op.rows * op.token_workspace_bytes <= self.workspace_bytes

    def padded_tokens(self, op: MoeOp, tokens: int) -> int:
        return self.graphs.padded_tokens(tokens, op.token_workspace_bytes, in_place=True)

    def graph_for(
        self, op: MoeOp, tokens: int, sources: int, is_pipelined: bool, buffer: CudaBatchBuffer
    ) -> CapturedBatch | None:
        """Return the graph of such a batch, once its shape has recurred."""
        padded = self.padded_tokens(op, tokens)
        shape = padded, op.top_k, op.format, sources, is_pipelined
        captured = self.graphs.find(op.weights, buffer, shape, padded * op.token_workspace_bytes)
        if captured and not captured.handle:
            queue = partial(self._queue, op, tokens, sources, is_pipelined, buffer)
            self.graphs.capture(captured, queue)
        return captured if captured and captured.handle else None

    def describe_launch(self, op: MoeOp, tokens: int, kernels: tuple[str, ...]) -> LaunchInfo:
        report_bytes = REPORT.size + 4 * len(op.layer.experts)
        return LaunchInfo(kernels, partial(self._count, op, tokens), report_bytes)

    def _queue(
        self, op: MoeOp, tokens: int, sources: int, is_pipelined: bool, buffer: CudaBatchBuffer
    ) -> list[str]:
        dtypes = op.format.dtype, op.format.out_dtype
        pinned = buffer.sources_address, buffer.report_address
        padded = self.padded_tokens(op, tokens)
        batch = InPlaceBatch(op.layer, padded, op.top_k, *dtypes, sources, is_pipelined, *pinned)
        return run_in_place(batch, self.workspace_bytes)

    def _count(self, op: MoeOp, tokens: int, report: bytes) -> Hashable:
        told = InPlaceReport.read(report)
        counts = memoryview(report)[REPORT.size :]
        routed = RoutingSummary(told.routed_tokens, told.rows, told.experts, counts)
        clipped = told.clipped_x, told.clipped_activations
        return count_layer(self.metrics, op, tokens, routed, clipped)


def describe_source(
    op: MoeOp,
    payload: int,
    output: Buffer,
    routing: tuple[int, int] | None,
    signal: Signal,
    first: int,
) -> bytes:
    """`routing` has the addresses of any checked copy, and `first` is the op's first batch row."""
    ids, weights = routing or (payload + it.span.start for it in (op.topk_ids, op.topk_weights))
    skipped = 4 * op.first_row * op.top_k
    return SOURCE.pack(
        payload + op.values_offset,
        payload + op.scales_offset,
        ids + skipped,
        weights + skipped,
        output.address + op.out_offset,
        *signal,
        first,
        op.rows,
        op.global_scale,
        *output.pipeline,
        op.rows,
    )


def _pin_routing(inputs: Inputs, buffer: CudaBatchBuffer) -> tuple[int, int]:
    """Put a checked request's routing where the GPU can read it, and return its two addresses."""
    assert inputs.topk_ids
    assert inputs.topk_weights
    size = len(inputs.topk_ids)
    pinned = torch.empty(2 * size, dtype=torch.uint8, pin_memory=True)
    pinned.numpy().data[:] = inputs.topk_ids + inputs.topk_weights
    buffer.pinned_routing.append(pinned)
    return pinned.data_ptr(), pinned.data_ptr() + size
