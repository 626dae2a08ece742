"""A batch of calls of one layer, which is one call with all their tokens."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp4serve_kernels.runtime import MoECall, run_moe, run_moe_in_slices
from fp4serve_server.calls.batch import Launched
from fp4serve_server.calls.call import Call
from fp4serve_server.calls.tasks import LayerTask
from fp4serve_server.engine.buffers import COUNTER_BYTES, Lane, Plan
from fp4serve_server.engine.graph_runner import Graphs, Replay
from fp4serve_server.observability.metrics import Metrics

_NONE_CLIPPED = bytes(COUNTER_BYTES)
_FLOAT = struct.Struct("<f")


class Routine(NamedTuple):
    """How a whole call was launched alone by a graph, so that the next of its form can be too."""

    task: LayerTask
    replay: Replay
    plan: Plan
    token_scales: bytes


class LayerLauncher:
    """Its notes are the counters of clipped blocks, ids, weights, and packed tokens' scales."""

    def __init__(self, workspace_bytes: int, graphs: Graphs | None, metrics: Metrics) -> None:
        self._workspace_bytes, self._graphs, self._metrics = workspace_bytes, graphs, metrics

    def launch(self, pieces: Sequence[tuple[Call, LayerTask]], lane: Lane) -> Launched:
        tokens, ids, weights, token_scales = 0, [], [], []
        for call, task in pieces:
            width, routing = 4 * task.top_k, call.values[0]
            span = slice(task.first_row * width, (task.first_row + task.rows) * width)
            tokens += task.rows
            ids.append(routing.ids[span])
            weights.append(routing.weights[span])
            if task.scale_width:  # even for a lone call, so that one graph serves for any scale
                token_scales.append(_FLOAT.pack(task.global_scale) * task.rows)
        values, scales = lane.send_rows(pieces)
        notes = lane.send_notes(b"".join([_NONE_CLIPPED, *ids, *weights, *token_scales]))
        lane.copy_in()

        out = lane.reserve_results(tokens * task.out_width)
        places, graphs, replay = (values, scales, notes, out), self._graphs, None
        if graphs and task.resident:
            shape = tokens, task.top_k, task.dtype, task.out_dtype
            replay = graphs.find(task.resident, lane, shape, tokens * task.token_workspace)
            if replay and not replay.handle:
                graphs.capture(replay, lambda: run_moe(_call(task, tokens, lane, *places)))
        if replay and replay.handle:
            replay.lane.replay(replay.handle)
            kernels = replay.kernels
        else:
            whole = _call(task, tokens, lane, *places)
            kernels = tuple(run_moe_in_slices(whole, self._workspace_bytes, lane.stopwatch))
        lane.receive_results(pieces, out)
        if task.layer.input_scales is not None:
            lane.receive_counters(notes)
        lane.copy_out()
        is_whole_and_alone = len(pieces) == 1 and task is call.form.tasks[0]
        if is_whole_and_alone and replay and replay.handle and (plan := lane.plan_of(call)):
            call.form.routines[lane] = Routine(task, replay, plan, b"".join(token_scales))
        return self._count(task, tokens, b"".join(ids), kernels)

    def repeat(self, routine: Routine, call: Call, is_idle: bool) -> Launched:
        (task, replay, plan, token_scales), (ids, weights) = routine, call.values[0]
        lane = replay.lane
        lane.follow(plan, call, b"".join((_NONE_CLIPPED, ids, weights, token_scales)), is_idle)
        lane.copy_in()
        lane.replay(replay.handle)
        lane.copy_out()
        return self._count(task, task.rows, ids, replay.kernels)

    def _count(
        self, task: LayerTask, tokens: int, ids: bytes, kernels: tuple[str, ...]
    ) -> Launched:
        shape = self._metrics.count_layer(task, tokens, ids)
        return Launched(kernels, shape, task.layer.input_scales is not None)


def _call(
    task: LayerTask, tokens: int, lane: Lane, values: int, scales: int, notes: int, out: int
) -> MoECall:
    x, x_scales = lane.rows(values, scales, tokens, task)
    slots, ids, size = (tokens, task.top_k), notes + COUNTER_BYTES, 4 * tokens * task.top_k
    return MoECall(
        task.layer,
        x,
        lane.tensor(ids, slots, torch.int32),
        lane.tensor(ids + size, slots, torch.float32),
        lane.tensor(out, (tokens, task.n), task.out_dtype),
        x_scales,
        clipped=lane.tensor(notes, (2,), torch.int64),
        token_scales=lane.tensor(ids + 2 * size, (tokens,), torch.float32)
        if task.scale_width
        else None,
    )
