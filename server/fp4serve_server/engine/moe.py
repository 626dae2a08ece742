"""Runs a batch of requests for one MoE layer, as a single call with all their tokens."""

import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from fp4serve_kernels.runtime import (
    BLOCK,
    HOST_MEMORY,
    PADDING,
    EventTimer,
    MoECall,
    run_moe_in_slices,
)
from fp4serve_server.engine.buffers import COUNTER_BYTES, BatchBuffer
from fp4serve_server.engine.graph_runner import GraphRunner
from fp4serve_server.engine.plan import OP_SLACK_BYTES, BatchPlan
from fp4serve_server.engine.request import Batch, LaunchInfo, MoeOp
from fp4serve_server.observability.layers import Routing
from fp4serve_server.observability.metrics import Metrics

_PADDING_BYTE = b"\xff"  # Four of them make the id -1.
_FLOAT = struct.Struct("<f")
_FEW_IDS = 256  # Up to this many, a set is quicker than numpy.


class RoutingSummary(NamedTuple):
    tokens: int  # that go to any expert
    rows: int
    experts: int  # that get any token
    routing: Routing


class _MoePlan(BatchPlan):
    """Its metadata is the clipping counters, the ids, the router weights and any global scales."""

    op: MoeOp  # Every op of a batch has the same layer and format.
    tokens: int
    # Each op has its request's index, its slice of that request's routing, and its two in here.
    routing: list[tuple[int, MoeOp, slice, slice, slice]]
    ids: slice


@dataclass
class MoeRunner:
    workspace_bytes: int
    graphs: GraphRunner
    metrics: Metrics

    def launch(self, batch: Batch, buffer: BatchBuffer) -> LaunchInfo:
        plan = self.graphs.plan(batch, buffer, self._plan)
        metadata = buffer.stage(plan, batch)
        for index, op, source, ids, weights in plan.routing:
            inputs = batch[index][0].inputs
            all_ids, all_weights = inputs.topk_ids, inputs.topk_weights
            if all_ids is None or all_weights is None:
                all_ids, all_weights = _read_routing(op, inputs.payload.address)
            metadata[ids] = all_ids[source]
            metadata[weights] = all_weights[source]
        kernels = self.graphs.run(plan, batch, buffer)
        buffer.copy_out(plan, batch)
        op, tokens = plan.op, plan.tokens
        routed = _summarize_routing(metadata[plan.ids].tobytes(), tokens, op.layer.experts)

        def count_work(counters: bytes) -> Hashable:
            clipped = memoryview(counters).cast("q") if counters else (0, 0)
            return count_layer(self.metrics, op, tokens, routed, clipped)

        return LaunchInfo(kernels, count_work, COUNTER_BYTES * plan.has_counters)

    def _plan(self, batch: Batch, buffer: BatchBuffer) -> _MoePlan:
        ops = [
            (index, op)
            for index, (_, chunk) in enumerate(batch)
            for op in chunk.ops
            if isinstance(op, MoeOp)
        ]
        first = ops[0][1]
        tokens = sum(op.rows for _, op in ops)
        padded = self.graphs.padded_tokens(tokens, first.token_workspace_bytes)
        if padded * first.device_row_bytes + OP_SLACK_BYTES > buffer.size:
            padded = tokens
        nbytes = padded * first.device_row_bytes + OP_SLACK_BYTES
        plan = _MoePlan(buffer.reserve(nbytes), nbytes)
        plan.op = first
        plan.tokens = tokens
        plan.has_counters = first.layer.input_scales is not None
        values, scales, out = plan.add_rows(ops, padded)

        token_bytes = 4 * first.top_k  # of ids, and of router weights
        plan.routing = []
        start = COUNTER_BYTES
        for index, op in ops:
            size = op.rows * token_bytes
            source = slice(op.first_row * token_bytes, op.first_row * token_bytes + size)
            weights = slice(start + padded * token_bytes, start + padded * token_bytes + size)
            plan.routing.append((index, op, source, slice(start, start + size), weights))
            start += size
        plan.ids = slice(COUNTER_BYTES, start)
        metadata = bytes(COUNTER_BYTES) + _PADDING_BYTE * (2 * padded * token_bytes)
        if first.format.scale_bytes:  # With a scale for each token, one graph serves any scales.
            token_scales = b"".join(_FLOAT.pack(op.global_scale) * op.rows for _, op in ops)
            metadata += token_scales.ljust(4 * padded, b"\0")
        layout = padded, values, scales, plan.add_metadata(metadata), out

        plan.launch = lambda _, timer: self._launch_kernels(buffer, first, layout, timer)
        shape = padded, first.top_k, first.format
        workspace = padded * first.token_workspace_bytes
        plan.captured = self.graphs.find(first.weights, buffer, shape, workspace)
        return plan

    def _launch_kernels(
        self, buffer: BatchBuffer, op: MoeOp, layout: tuple[int, ...], timer: EventTimer | None
    ) -> list[str]:
        tokens, values, scales, metadata, out = layout
        x, x_scales = buffer.activations(values, scales, tokens, op.format)
        ids = metadata + COUNTER_BYTES
        routing_bytes = 4 * tokens * op.top_k
        call = MoECall(
            op.layer,
            x,
            buffer.tensor(ids, (tokens, op.top_k), torch.int32),
            buffer.tensor(ids + routing_bytes, (tokens, op.top_k), torch.float32),
            buffer.tensor(out, (tokens, op.format.n), op.format.out_dtype),
            x_scales,
            clipped=buffer.tensor(metadata, (2,), torch.int64),
        )
        if x_scales is not None:
            call.token_scales = buffer.tensor(ids + 2 * routing_bytes, (tokens,), torch.float32)
        return run_moe_in_slices(call, self.workspace_bytes, timer)


def count_layer(
    metrics: Metrics, op: MoeOp, tokens: int, routed: RoutingSummary, clipped: Sequence[int]
) -> tuple[int, ...]:
    """Count the work of a batch, and return the launch's shape."""
    layer, format = op.layer, op.format
    gate_up, down = layer.gate_up.spec, layer.down.spec
    routed_tokens, rows, experts, routing = routed
    metrics.layers.count(op.name, layer.experts, routing)
    if layer.input_scales is not None:
        x_blocks = 0 if format.scale_bytes else routed_tokens * format.k // BLOCK
        quantized = x_blocks, rows * down.k // BLOCK
        metrics.layers.count_blocks(op.name, layer.experts, quantized, clipped)
    gemms = (rows, experts, gate_up.n, gate_up.k), (rows, experts, down.n, down.k)
    return metrics.count_gemms(gemms, tokens * format.total_bytes)


def _read_routing(op: MoeOp, payload: int) -> tuple[bytes, bytes]:
    """Copy an unchecked op's routing on the CPU, as csrc/moe/in_place.cu does on a GPU."""
    id_bytes, weights = (
        HOST_MEMORY[payload + span.start : payload + span.stop].tobytes()
        for _, span in (op.topk_ids, op.topk_weights)
    )
    ids, held = np.frombuffer(id_bytes, np.int32), op.layer.experts
    return np.where((ids >= held.start) & (ids < held.stop), ids, PADDING).tobytes(), weights


def _summarize_routing(id_bytes: bytes, tokens: int, held: range) -> RoutingSummary:
    """Do the counting that grows with the batch, so that a huge one does it off the event loop."""
    id_view = memoryview(id_bytes).cast("i")
    are_few = len(id_view) <= _FEW_IDS
    if are_few and PADDING not in (experts := set(id_view)):
        return RoutingSummary(tokens, len(id_view), len(experts), id_bytes)
    ids = np.frombuffer(id_bytes, np.int32)
    is_routed = ids != PADDING
    if not is_routed.all():
        ids = ids[is_routed]
        tokens = int(is_routed.reshape(tokens, -1).any(axis=1).sum())
    expert_tokens = np.bincount(ids - held.start, minlength=len(held))
    routing = id_bytes if are_few else expert_tokens
    return RoutingSummary(tokens, len(ids), int(np.count_nonzero(expert_tokens)), routing)
