"""Runs a batch of grouped GEMMs. Ops on the same weights are merged into one problem."""

import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fp4serve_kernels import PreparedWeights
from fp4serve_kernels.runtime import EventTimer, Problem, run_gemms, select_kernel
from fp4serve_server.engine.buffers import BatchBuffer
from fp4serve_server.engine.graph_runner import GraphRunner
from fp4serve_server.engine.plan import OP_SLACK_BYTES, BatchPlan, CapturedBatch
from fp4serve_server.engine.request import Batch, GemmOp, LaunchInfo
from fp4serve_server.models.loader import WeightLoader
from fp4serve_server.observability.metrics import Metrics

_GemmOps = list[tuple[int, GemmOp]]


@dataclass(slots=True)
class _MergedProblem:
    """Ops whose rows lie end to end in the buffer. An address of 0 means that there is none."""

    ops: _GemmOps
    rows: int
    values_address: int
    scales_address: int
    out_address: int
    group_sizes: list[int]
    first_expert: int
    order_address: int = 0  # It holds int64 row numbers, if the rows are not sorted by expert.
    row_scales_address: int = 0  # It holds sorted rows' global scales, if those differ.
    sizes_address: int = 0  # It holds the group sizes, if a graph is to read them.


class _GemmPlan(BatchPlan):
    problems: list[_MergedProblem]


@dataclass
class GemmRunner:
    loader: WeightLoader
    merges: bool
    graphs: GraphRunner
    metrics: Metrics

    def launch(self, batch: Batch, buffer: BatchBuffer) -> LaunchInfo:
        plan = self.graphs.plan(batch, buffer, self._plan)
        buffer.stage(plan, batch)
        kernels = self.graphs.run(plan, batch, buffer)
        buffer.copy_out(plan, batch)
        work = _work_of(plan.problems)
        return LaunchInfo(kernels, lambda _: self.metrics.count_gemms(*work))

    def _plan(self, batch: Batch, buffer: BatchBuffer) -> _GemmPlan:
        ops_by_key: dict[Hashable, _GemmOps] = {}
        nbytes = 0
        for index, (_, chunk) in enumerate(batch):
            nbytes += chunk.nbytes + len(chunk.ops) * OP_SLACK_BYTES
            for op in chunk.ops:
                assert isinstance(op, GemmOp)
                key = op.batch_key if self.merges else None
                ops_by_key.setdefault(key or len(ops_by_key), []).append((index, op))
        plan = _GemmPlan(buffer.reserve(nbytes), nbytes)
        plan.problems = problems = []
        for ops in ops_by_key.values():
            rows = sum(op.rows for _, op in ops)
            addresses = plan.add_rows(ops, rows)
            op = ops[0][1]
            problems.append(_MergedProblem(ops, rows, *addresses, op.group_sizes, op.first_expert))
        for problem in problems:
            if len(problem.ops) > 1:
                _sort_by_expert(problem, plan)
        plan.launch = partial(self._launch_kernels, buffer, problems)
        plan.is_capturable = len(plan.outputs) == 1
        if plan.is_capturable:
            plan.captured = self._find_graph(problems[0].ops[0][1], buffer)
        if plan.captured:
            sizes = array.array("i", problems[0].group_sizes)
            problems[0].sizes_address = plan.add_metadata(sizes.tobytes())
        return plan

    def _find_graph(self, op: GemmOp, buffer: BatchBuffer) -> CapturedBatch | None:
        sizes = op.group_sizes
        # The choice of kernel depends on how many groups there are, and how many are empty.
        shape = op.rows, op.format, op.global_scale, op.first_expert, len(sizes), sizes.count(0)
        scratch_row_bytes = 2 * op.format.k + (4 * op.format.n if self.loader.kernel else 0)
        return self.graphs.find(op.weights, buffer, shape, op.rows * scratch_row_bytes)

    def _launch_kernels(
        self,
        buffer: BatchBuffer,
        merged: list[_MergedProblem],
        batch: Batch,
        timer: EventTimer | None,
    ) -> list[str]:
        problems = [self._kernel_problem(each, buffer, batch) for each in merged]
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

    def _kernel_problem(self, merged: _MergedProblem, buffer: BatchBuffer, batch: Batch) -> Problem:
        index, op = merged.ops[0]
        if op.weights:
            weights = op.weights.weights
            assert isinstance(weights, PreparedWeights)
        else:
            inline_weights = batch[index][0].inputs.inline_weights
            assert inline_weights
            weights = self.loader.load_inline(inline_weights[op.index])
        rows = merged.rows
        a, scales = buffer.activations(
            merged.values_address, merged.scales_address, rows, op.format
        )
        out = buffer.tensor(merged.out_address, (rows, op.format.n), op.format.out_dtype)
        problem = Problem(a, scales, weights, merged.group_sizes, out, merged.first_expert)
        if merged.row_scales_address:
            problem.row_scales = buffer.tensor(merged.row_scales_address, (rows,), torch.float64)
        else:
            problem.a_global_scale = op.global_scale
        return problem


def _work_of(problems: Sequence[_MergedProblem]) -> tuple[list[tuple[int, int, int, int]], int]:
    """Return the arguments of `Metrics.count_gemms`."""
    gemms = []
    nbytes = 0
    for problem in problems:
        format = problem.ops[0][1].format
        experts = len(problem.group_sizes) - problem.group_sizes.count(0)
        gemms.append((problem.rows, experts, format.n, format.k))
        nbytes += problem.rows * format.total_bytes
    return gemms, nbytes


def _sort_by_expert(merged: _MergedProblem, plan: BatchPlan) -> None:
    """Give several ops their joint group sizes, and the order and scales of their sorted rows."""
    ops = [op for _, op in merged.ops]
    experts = np.concatenate(
        [np.arange(len(op.group_sizes)).repeat(op.group_sizes) + op.first_expert for op in ops]
    )
    merged.first_expert = int(experts.min())
    merged.group_sizes = np.bincount(experts - merged.first_expert).tolist()
    order = experts.argsort(kind="stable")
    if (experts[1:] < experts[:-1]).any():
        merged.order_address = plan.add_metadata(order.tobytes())
    global_scales = [op.global_scale for op in ops]
    if len(set(global_scales)) > 1:
        row_scales = np.array(global_scales, np.float64).repeat([op.rows for op in ops])
        merged.row_scales_address = plan.add_metadata(row_scales[order].tobytes())
