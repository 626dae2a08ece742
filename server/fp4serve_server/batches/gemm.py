"""A batch of grouped GEMMs. Those on the same weights become one problem."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fp4serve_kernels import chooser
from fp4serve_kernels.problem import Problem
from fp4serve_kernels.resident import WeightSet, make_resident
from fp4serve_server.batches.rows import Launched, global_scales, receive_results, send_rows
from fp4serve_server.lanes import Lane
from fp4serve_server.metrics import Metrics
from fp4serve_server.tasks import GemmTask


@dataclass(slots=True)
class _Merged:
    """Tasks whose rows lie end to end."""

    tasks: Sequence[GemmTask]
    a: Tensor
    scales: Tensor | None
    sizes: list[int]
    first_expert: int
    order: Tensor | None = None  # of the rows by expert, unless they are in it already
    row_scales: Tensor | None = None  # in that order, if the tasks' global scales differ


def launch(tasks: Sequence[GemmTask], lane: Lane, kernel: str | None, metrics: Metrics) -> Launched:
    alike: dict[Hashable, list[GemmTask]] = {}
    for task in tasks:
        alike.setdefault(task.key or id(task), []).append(task)
    merged = [_send(group, lane) for group in alike.values()]
    lane.copy_in()

    outs = [receive_results(each.tasks, each.a.shape[0], lane) for each in merged]
    problems = [_problem(each, out, kernel) for each, out in zip(merged, outs, strict=True)]
    kernels = chooser.run(problems, lane.stopwatch)
    for each, out, problem in zip(merged, outs, problems, strict=True):
        if each.order is not None:
            out.index_copy_(0, each.order, problem.out)
    lane.copy_out()
    return Launched(kernels, metrics.count_problems(problems))


def _send(tasks: Sequence[GemmTask], lane: Lane) -> _Merged:
    a, scales = send_rows(tasks, lane)
    if len(tasks) == 1:
        return _Merged(tasks, a, scales, tasks[0].group_sizes, tasks[0].first_expert)

    experts = np.concatenate(
        [np.arange(len(t.group_sizes)).repeat(t.group_sizes) + t.first_expert for t in tasks]
    )
    first, order = int(experts.min()), experts.argsort(kind="stable")
    merged = _Merged(tasks, a, scales, np.bincount(experts - first).tolist(), first)
    if (experts[1:] < experts[:-1]).any():
        (merged.order,) = lane.send_notes([order])
    if len({task.rows.global_scale for task in tasks}) > 1:
        (merged.row_scales,) = lane.send_notes([global_scales(tasks)[order]])
    return merged


def _problem(merged: _Merged, out: Tensor, kernel: str | None) -> Problem:
    first, a, scales = merged.tasks[0], merged.a, merged.scales
    if isinstance(weights := first.weights, WeightSet):
        weights = make_resident(weights, out.device, kernel)
    if (order := merged.order) is not None:
        a, out = a.index_select(0, order), torch.empty_like(out)
        scales = None if scales is None else scales.index_select(0, order)
    common = first.rows.global_scale if merged.row_scales is None else 1.0
    sizes, first_expert = merged.sizes, merged.first_expert
    return Problem(a, scales, weights, sizes, out, first_expert, common, merged.row_scales)
