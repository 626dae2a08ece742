"""A batch of grouped GEMMs. Those on the same weights become one problem."""

import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fp4serve_kernels import PreparedWeights
from fp4serve_kernels.runtime import Problem, run_gemms, select_kernel
from fp4serve_server.calls.batch import Launched
from fp4serve_server.calls.call import Call
from fp4serve_server.calls.tasks import GemmTask
from fp4serve_server.engine.buffers import Lane
from fp4serve_server.engine.graph_runner import Graphs, Replay
from fp4serve_server.models.loader import WeightLoader
from fp4serve_server.observability.metrics import Metrics

_Piece = tuple[Call, GemmTask]


@dataclass(slots=True)
class _Merged:
    """Tasks whose rows lie end to end. What is not a count is an address in the lane, or 0."""

    pieces: Sequence[_Piece]
    values: int
    scales: int
    rows: int
    sizes: list[int]
    first_expert: int
    order: int = 0  # int64: the rows by expert, unless they are in that order already
    row_scales: int = 0  # in that order, if the tasks' global scales differ
    out: int = 0


class GemmLauncher:
    def __init__(self, placement: WeightLoader, graphs: Graphs | None, metrics: Metrics) -> None:
        self._placement, self._graphs, self._metrics = placement, graphs, metrics

    def launch(self, pieces: Sequence[_Piece], lane: Lane) -> Launched:
        alike: dict[Hashable, list[_Piece]] = {}
        for piece in pieces:
            alike.setdefault(piece[1].key or len(alike), []).append(piece)
        groups = [_send(each, lane) for each in alike.values()]
        replay = self._replay_for(pieces[0][1], lane) if len(pieces) == 1 else None
        sizes = lane.send_notes(array.array("i", groups[0].sizes).tobytes()) if replay else 0
        lane.copy_in()

        for group in groups:
            group.out = lane.reserve_results(group.rows * group.pieces[0][1].out_width)
        if replay and not replay.handle:
            self._capture(replay, groups[0], sizes, lane)
        if replay and replay.handle:
            replay.lane.replay(replay.handle)
            kernels = replay.kernels
        else:
            kernels = self._run(groups, lane)
        for group in groups:
            lane.receive_results(group.pieces, group.out)
        lane.copy_out()
        work = [(g.pieces[0][1], g.rows, len(g.sizes) - g.sizes.count(0)) for g in groups]
        return Launched(kernels, self._metrics.count_problems(work))

    def _replay_for(self, task: GemmTask, lane: Lane) -> Replay | None:
        if not (self._graphs and task.resident):
            return None
        sizes = task.group_sizes
        groups = task.first_expert, len(sizes), sizes.count(0)  # which the choice of kernel follows
        shape = task.rows, task.dtype, task.out_dtype, task.global_scale, groups
        scratch = task.rows * (2 * task.k + (4 * task.n if self._placement.kernel else 0))
        return self._graphs.find(task.resident, lane, shape, scratch)

    def _capture(self, replay: Replay, group: _Merged, sizes: int, lane: Lane) -> None:
        """With the kernel that a direct launch would choose, and so with the same bits."""
        problem = self._problem(group, lane)
        variant = select_kernel(problem.desc())
        on_device = replace(
            problem, group_sizes=lane.tensor(sizes, (len(group.sizes),), torch.int32)
        )

        def launch() -> list[str]:
            variant.launch([on_device])
            return [variant.name]

        assert self._graphs
        self._graphs.capture(replay, launch)

    def _run(self, groups: Sequence[_Merged], lane: Lane) -> tuple[str, ...]:
        problems, scatters = [self._problem(group, lane) for group in groups], []
        for group, problem in zip(groups, problems, strict=True):
            if group.order:
                order = lane.tensor(group.order, (group.rows,), torch.int64)
                scatters.append((problem.out, order, problem))
                problem.a, problem.out = (
                    problem.a.index_select(0, order),
                    torch.empty_like(problem.out),
                )
                if problem.a_scales is not None:
                    problem.a_scales = problem.a_scales.index_select(0, order)
        kernels = run_gemms(problems, lane.stopwatch)
        for out, order, problem in scatters:
            out.index_copy_(0, order, problem.out)
        return tuple(kernels)

    def _problem(self, group: _Merged, lane: Lane) -> Problem:
        (call, task), rows = group.pieces[0], group.rows
        a, scales = lane.rows(group.values, group.scales, rows, task)
        out = lane.tensor(group.out, (rows, task.n), task.out_dtype)
        if task.resident:
            assert isinstance(weights := task.resident.weights, PreparedWeights)
        else:
            weights = self._placement.load_inline(call.values[task.index])
        problem = Problem(a, scales, weights, group.sizes, out, group.first_expert)
        if group.row_scales:
            problem.row_scales = lane.tensor(group.row_scales, (rows,), torch.float32)
        else:
            problem.a_global_scale = task.global_scale
        return problem


def _send(pieces: Sequence[_Piece], lane: Lane) -> _Merged:
    places, tasks = lane.send_rows(pieces), [task for _, task in pieces]
    if len(tasks) == 1:
        return _Merged(pieces, *places, tasks[0].rows, tasks[0].group_sizes, tasks[0].first_expert)

    experts = np.concatenate(
        [np.arange(len(t.group_sizes)).repeat(t.group_sizes) + t.first_expert for t in tasks]
    )
    first, order = int(experts.min()), experts.argsort(kind="stable")
    merged = _Merged(pieces, *places, len(experts), np.bincount(experts - first).tolist(), first)
    if (experts[1:] < experts[:-1]).any():
        merged.order = lane.send_notes(order.tobytes())
    if len(set(scales := [task.global_scale for task in tasks])) > 1:
        by_row = np.array(scales, np.float32).repeat([task.rows for task in tasks])
        merged.row_scales = lane.send_notes(by_row[order].tobytes())
    return merged
