"""The rows of several tasks as one matrix, and their results as another."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp4serve_server.lanes import Lane
from fp4serve_server.tasks import Task


class Launched(NamedTuple):
    kernels: Sequence[str]
    shape: Hashable  # launches with the same one should take about as long
    clipped: NDArray[np.int64] | None = None  # filled in by the time that the lane is done


def send_rows(tasks: Sequence[Task], lane: Lane) -> tuple[Tensor, Tensor | None]:
    """Values, and scales if they are packed."""
    first, count, values, scales = tasks[0].rows, 0, [], []
    value_bytes, scale_bytes = first.widths
    for task in tasks:
        rows = task.rows
        count += rows.count
        values.append((rows.values, rows.count * value_bytes))
        scales.append((rows.scales, rows.count * scale_bytes))
    if not scale_bytes:
        return lane.send(values, (count, first.k), first.dtype), None
    codes = lane.send(values, (count, value_bytes), torch.uint8)
    return codes, lane.send(scales, (count, scale_bytes), torch.float8_e4m3fn)


def receive_results(tasks: Sequence[Task], count: int, lane: Lane) -> Tensor:
    runs = [(task.out, task.out_bytes) for task in tasks]
    return lane.receive(runs, (count, tasks[0].n), tasks[0].out_dtype)


def global_scales(tasks: Sequence[Task]) -> NDArray[np.float32]:
    """One for each row."""
    scales = np.array([task.rows.global_scale for task in tasks], np.float32)
    return scales.repeat([task.rows.count for task in tasks])
