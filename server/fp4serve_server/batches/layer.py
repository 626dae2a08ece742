"""A batch of calls of one layer, which is one call with all their tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp4serve_kernels.layers.call import LayerCall
from fp4serve_kernels.layers.run import run_in_slices
from fp4serve_server.batches.graphs import Graphs
from fp4serve_server.batches.rows import Launched, global_scales, receive_results, send_rows
from fp4serve_server.lanes import Lane
from fp4serve_server.metrics import Metrics
from fp4serve_server.tasks import LayerTask

_NONE_CLIPPED = np.zeros(2, np.int64)


def launch(
    tasks: Sequence[LayerTask],
    lane: Lane,
    workspace_bytes: int,
    graphs: Graphs | None,
    metrics: Metrics,
) -> Launched:
    first = tasks[0]
    ids, weights = _joined([task.ids for task in tasks]), _joined([task.weights for task in tasks])
    # On the device even for a lone call, so that one graph serves for any scale.
    scales = [global_scales(tasks)] if first.rows.packed else []
    x, x_scales = send_rows(tasks, lane)
    notes = lane.send_notes([_NONE_CLIPPED, ids, weights, *scales])
    lane.copy_in()

    out = receive_results(tasks, len(ids), lane)
    clipped, token_scales = notes[0], notes[3] if scales else None
    call = LayerCall(first.layer, x, notes[1], notes[2], out, x_scales, 1.0, clipped, token_scales)
    replayed = graphs.replay(call, lane) if graphs else None
    kernels = replayed or run_in_slices(call, workspace_bytes, lane.stopwatch)
    counters = None if first.layer.input_scales is None else lane.receive_counters(clipped)
    lane.copy_out()
    return Launched(kernels, metrics.count_layer(first.name, call, ids), counters)


def _joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
