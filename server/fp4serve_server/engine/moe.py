"""Runs a batch of requests for one MoE layer, as a single call with all their tokens."""

import struct
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from fp4serve_kernels.runtime import BLOCK, PADDING, EventTimer, MoECall, run_moe_in_slices
from fp4serve_server.engine.buffers import COUNTER_BYTES, OP_SLACK_BYTES, BatchBuffer
from fp4serve_server.engine.graph_runner import GraphRunner
from fp4serve_server.engine.request import Batch, LaunchInfo, MoeOp, Request
from fp4serve_server.observability.metrics import Metrics

_ZERO_COUNTERS = bytes(COUNTER_BYTES)
_PADDING_BYTE = b"\xff"  # Four of them make the id -1.
_FLOAT = struct.Struct("<f")
_FEW_IDS = 256  # Up to this many, a set is quicker than numpy.


class MoeRunner:
    """A batch's metadata is its clipping counters, ids, router weights and any global scales."""

    def __init__(self, workspace_bytes: int, graphs: GraphRunner, metrics: Metrics) -> None:
        self._workspace_bytes = workspace_bytes
        self._graphs = graphs
        self._metrics = metrics

    def launch(self, batch: Batch, buffer: BatchBuffer) -> LaunchInfo:
        ops = []
        tokens = 0
        id_parts, weight_parts, scale_parts = [], [], []
        has_device_routing = False
        for request, chunk in batch:
            for op in chunk.ops:
                assert isinstance(op, MoeOp)
                ops.append((request, op))
                tokens += op.rows
                start, size = 4 * op.top_k * op.first_row, 4 * op.top_k * op.rows
                inputs = request.inputs
                if inputs.topk_ids is None or inputs.topk_weights is None:
                    has_device_routing = True
                    id_parts.append(_PADDING_BYTE * size)
                    weight_parts.append(bytes(size))
                else:
                    id_parts.append(inputs.topk_ids[start : start + size])
                    weight_parts.append(inputs.topk_weights[start : start + size])
                if op.format.scale_bytes:  # With a scale for each token, one graph serves any.
                    scale_parts.append(_FLOAT.pack(op.global_scale) * op.rows)
        op = ops[0][1]
        padded = self._graphs.padded_tokens(tokens, op.token_workspace_bytes)
        token_bytes = chunk.nbytes // chunk.rows
        if padded * token_bytes + OP_SLACK_BYTES > buffer.size:
            padded = tokens
        ids = b"".join(id_parts)
        padding = _PADDING_BYTE * (4 * op.top_k * (padded - tokens))  # Its weights are ignored.
        if scale_parts:
            scale_parts.append(bytes(4 * (padded - tokens)))

        buffer.begin(padded * token_bytes + OP_SLACK_BYTES)
        values, scales = buffer.stage_rows(ops, padded)
        metadata = buffer.stage_metadata(
            b"".join([_ZERO_COUNTERS, ids, padding, *weight_parts, padding, *scale_parts])
        )
        if has_device_routing:
            _stage_device_routing(ops, buffer, metadata + COUNTER_BYTES, len(ids) + len(padding))
        out = buffer.allocate(padded * op.format.out_bytes)
        shape = padded, op.top_k, op.format
        captured = self._graphs.find(op.weights, buffer, shape, padded * op.token_workspace_bytes)
        launch = partial(self._launch_kernels, buffer, op, (padded, values, scales, metadata, out))
        kernels = self._graphs.run(captured, buffer, launch)
        buffer.stage_results(ops, out)
        quantizes = op.layer.input_scales is not None
        if quantizes:
            buffer.stage_counters(metadata)
        buffer.copy_out()
        return LaunchInfo(kernels, self._count(op, tokens, ids), op if quantizes else None)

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
        return run_moe_in_slices(call, self._workspace_bytes, timer)

    def _count(self, op: MoeOp, tokens: int, ids: bytes) -> tuple[int, ...]:
        """Count the work of the routing that the host has seen, and return the launch's shape."""
        layer, format = op.layer, op.format
        gate_up, down = layer.gate_up.spec, layer.down.spec
        routed_tokens, rows, experts = _count_routing(ids, tokens, layer.experts)
        quantized_blocks = 0, 0
        if layer.input_scales is not None:
            x_blocks = 0 if format.scale_bytes else routed_tokens * format.k // BLOCK
            quantized_blocks = x_blocks, rows * down.k // BLOCK
        self._metrics.layers.count(op.name, layer.experts, ids, quantized_blocks)
        gemms = (rows, experts, gate_up.n, gate_up.k), (rows, experts, down.n, down.k)
        return self._metrics.count_gemms(gemms, tokens * format.total_bytes)


def _stage_device_routing(
    ops: Sequence[tuple[Request, MoeOp]], buffer: BatchBuffer, ids: int, routing_bytes: int
) -> None:
    """Copy routing that the host has not seen over the padding that stands in for it."""
    for request, op in ops:
        size = 4 * op.top_k * op.rows
        if request.inputs.topk_ids is None:
            source = request.inputs.payload.address + 4 * op.top_k * op.first_row
            buffer.stage_copy(ids, source + op.topk_ids.span.start, size)
            buffer.stage_copy(ids + routing_bytes, source + op.topk_weights.span.start, size)
        ids += size


def _count_routing(id_bytes: bytes, tokens: int, held: range) -> tuple[int, int, int]:
    """Count the tokens that go to any expert, their rows, and the experts that get any."""
    id_view = memoryview(id_bytes).cast("i")
    if len(id_view) <= _FEW_IDS and PADDING not in (experts := set(id_view)):
        return tokens, len(id_view), len(experts)
    ids = np.frombuffer(id_bytes, np.int32)
    is_routed = ids != PADDING
    if not is_routed.all():
        ids = ids[is_routed]
        tokens = int(is_routed.reshape(tokens, -1).any(axis=1).sum())
    return tokens, len(ids), int(np.count_nonzero(np.bincount(ids - held.start)))
