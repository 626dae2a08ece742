"""Runs a batch of grouped GEMMs. Ops on the same weights are merged into one problem."""

import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fp4serve_kernels import PreparedWeights
from fp4serve_kernels.runtime import EventTimer, Problem, run_gemms, select_kernel
from fp4serve_server.engine.buffers import OP_SLACK_BYTES, BatchBuffer
from fp4serve_server.engine.graph_runner import CapturedBatch, GraphRunner
from fp4serve_server.engine.request import Batch, GemmOp, LaunchInfo, Request
from fp4serve_server.models.loader import WeightLoader
from fp4serve_server.observability.metrics import Metrics

_GemmOps = list[tuple[Request, GemmOp]]


@dataclass(slots=True)
class _MergedProblem:
    """Ops whose rows lie end to end in the buffer. An address of 0 means that there is none."""

    ops: _GemmOps
    values_address: int
    scales_address: int
    rows: int
    group_sizes: list[int]
    first_expert: int
    order_address: int = 0  # It holds int64 row numbers, if the rows are not sorted by expert.
    row_scales_address: int = 0  # It holds sorted rows' global scales, if those differ.
    sizes_address: int = 0  # It holds the group sizes, if a graph is to read them.
    out_address: int = 0


class GemmRunner:
    def __init__(self, loader: WeightLoader, graphs: GraphRunner, metrics: Metrics) -> None:
        self._loader = loader
        self._graphs = graphs
        self._metrics = metrics

    def launch(self, batch: Batch, buffer: BatchBuffer) -> LaunchInfo:
        ops_by_key: dict[Hashable, _GemmOps] = {}
        nbytes = 0
        for request, chunk in batch:
            nbytes += chunk.nbytes + len(chunk.ops) * OP_SLACK_BYTES
            for op in chunk.ops:
                assert isinstance(op, GemmOp)
                ops_by_key.setdefault(op.batch_key or len(ops_by_key), []).append((request, op))
        buffer.begin(nbytes)
        problems = [_stage(ops, buffer) for ops in ops_by_key.values()]
        first = problems[0]
        is_one_op = len(problems) == len(first.ops) == 1
        captured = self._find_graph(first.ops[0][1], buffer) if is_one_op else None
        if captured:
            sizes = array.array("i", first.group_sizes)
            first.sizes_address = buffer.stage_metadata(sizes.tobytes())
        for problem in problems:
            problem.out_address = buffer.allocate(problem.rows * problem.ops[0][1].format.out_bytes)
        kernels = self._graphs.run(
            captured, buffer, partial(self._launch_kernels, buffer, problems)
        )
        for problem in problems:
            buffer.stage_results(problem.ops, problem.out_address)
        buffer.copy_out()
        return LaunchInfo(kernels, self._count(problems))

    def _find_graph(self, op: GemmOp, buffer: BatchBuffer) -> CapturedBatch | None:
        sizes = op.group_sizes
        # The choice of kernel depends on how many groups there are, and how many are empty.
        shape = op.rows, op.format, op.global_scale, op.first_expert, len(sizes), sizes.count(0)
        scratch_row_bytes = 2 * op.format.k + (4 * op.format.n if self._loader.kernel else 0)
        return self._graphs.find(op.weights, buffer, shape, op.rows * scratch_row_bytes)

    def _launch_kernels(
        self, buffer: BatchBuffer, merged: Sequence[_MergedProblem], timer: EventTimer | None
    ) -> list[str]:
        problems = [self._kernel_problem(each, buffer) for each in merged]
        if sizes_address := merged[0].sizes_address:
            # The kernel is selected by the sizes on the host, so a graph gives an eager run's bits.
            kernel = select_kernel(problems[0].desc())
            groups = len(merged[0].group_sizes)
            problems[0].group_sizes = buffer.tensor(sizes_address, (groups,), torch.int32)
            kernel.launch(problems, timer.event_pair() if timer else None)
            return [kernel.name]

        scatters = []
        for each, problem in zip(merged, problems, strict=True):
            if each.order_address:
                order = buffer.tensor(each.order_address, (each.rows,), torch.int64)
                scatters.append((problem.out, order, problem))
                problem.out = torch.empty_like(problem.out)
                problem.a = problem.a.index_select(0, order)
                if problem.a_scales is not None:
                    problem.a_scales = problem.a_scales.index_select(0, order)
        kernels = run_gemms(problems, timer)
        for out, order, problem in scatters:
            out.index_copy_(0, order, problem.out)
        return kernels

    def _kernel_problem(self, merged: _MergedProblem, buffer: BatchBuffer) -> Problem:
        request, op = merged.ops[0]
        if op.weights:
            weights = op.weights.weights
            assert isinstance(weights, PreparedWeights)
        else:
            assert request.inputs.inline_weights
            weights = self._loader.load_inline(request.inputs.inline_weights[op.index])
        rows = merged.rows
        a, scales = buffer.activations(
            merged.values_address, merged.scales_address, rows, op.format
        )
        out = buffer.tensor(merged.out_address, (rows, op.format.n), op.format.out_dtype)
        problem = Problem(a, scales, weights, merged.group_sizes, out, merged.first_expert)
        if merged.row_scales_address:
            problem.row_scales = buffer.tensor(merged.row_scales_address, (rows,), torch.float32)
        else:
            problem.a_global_scale = op.global_scale
        return problem

    def _count(self, problems: Sequence[_MergedProblem]) -> tuple[int, ...]:
        gemms = []
        nbytes = 0
        for problem in problems:
            format = problem.ops[0][1].format
            experts = len(problem.group_sizes) - problem.group_sizes.count(0)
            gemms.append((problem.rows, experts, format.n, format.k))
            nbytes += problem.rows * format.total_bytes
        return self._metrics.count_gemms(gemms, nbytes)


def _stage(ops: _GemmOps, buffer: BatchBuffer) -> _MergedProblem:
    if len(ops) == 1:
        op = ops[0][1]
        values, scales = buffer.stage_rows(ops, op.rows)
        return _MergedProblem(ops, values, scales, op.rows, op.group_sizes, op.first_expert)

    experts = np.concatenate(
        [np.arange(len(op.group_sizes)).repeat(op.group_sizes) + op.first_expert for _, op in ops]
    )
    first_expert = int(experts.min())
    group_sizes = np.bincount(experts - first_expert).tolist()
    values, scales = buffer.stage_rows(ops, len(experts))
    merged = _MergedProblem(ops, values, scales, len(experts), group_sizes, first_expert)
    order = experts.argsort(kind="stable")
    if (experts[1:] < experts[:-1]).any():
        merged.order_address = buffer.stage_metadata(order.tobytes())
    global_scales = [op.global_scale for _, op in ops]
    if len(set(global_scales)) > 1:
        row_scales = np.array(global_scales, np.float32).repeat([op.rows for _, op in ops])
        merged.row_scales_address = buffer.stage_metadata(row_scales[order].tobytes())
    return merged
