"""The one thread that computes. Jobs take turns, in the order that they came."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor, chooser
from fp4serve_kernels.layers.call import LayerCall
from fp4serve_kernels.layers.run import run_in_slices
from fp4serve_kernels.problem import Problem
from fp4serve_kernels.resident import WeightSet, make_resident
from fp4serve_server.decode import LayerTask, Task
from fp4serve_server.limits import Limits
from fp4serve_server.metrics import Metrics
from fp4serve_server.placement import Placement
from fp4serve_server.staging import GpuStaging, Staging

_Job = Callable[[], tuple[list[bytes], list[str]]]  # returns results, and kernels


class Outcome(NamedTuple):
    results: list[bytes]
    kernels: list[str]
    seconds: dict[str, float]  # by stage


class Worker:
    """If a caller is cancelled, a job still queued is dropped, and one begun is finished."""

    def __init__(self, placement: Placement, limits: Limits, metrics: Metrics) -> None:
        self._placement, self._limits, self._metrics = placement, limits, metrics
        self._device = placement.device
        self._thread = ThreadPoolExecutor(1, "worker")
        self._staging = (
            self._thread.submit(GpuStaging, self._device, limits.max_message_bytes).result()
            if self._device.type == "cuda"
            else Staging()
        )

    async def grouped_gemm(self, tasks: Sequence[Task]) -> Outcome:
        return await self._submit(partial(self._grouped_gemm, tasks))

    async def moe(self, task: LayerTask) -> Outcome:
        return await self._submit(partial(self._moe, task))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _submit(self, job: _Job) -> Outcome:
        return await asyncio.wrap_future(self._thread.submit(self._run, job, time.perf_counter()))

    def _run(self, job: _Job, queued: float) -> Outcome:
        began = time.perf_counter()
        self._staging.begin()
        results, kernels = job()
        copy_in, kernel = self._staging.seconds()
        seconds = {
            "queue": began - queued,
            "copy_in": copy_in,
            "kernel": kernel,
            "copy_out": max(0.0, time.perf_counter() - began - copy_in - kernel),
        }
        self._metrics.count_launches(kernels)
        return Outcome(results, kernels, seconds)

    def _grouped_gemm(self, tasks: Sequence[Task]) -> tuple[list[bytes], list[str]]:
        problems = [self._place(task) for task in tasks]
        kernels = self._staging.launch(partial(chooser.run, problems))
        results = self._staging.fetch([problem.out for problem in problems])
        self._metrics.count_problems(problems)
        return results, kernels

    def _moe(self, task: LayerTask) -> tuple[list[bytes], list[str]]:
        send = self._staging.send
        x, scales, scale = self._send_rows(task.x)
        routing = (send(task.ids), send(task.weights))
        clipped = torch.zeros(2, dtype=torch.int64, device=self._device)
        call = LayerCall(task.layer, x, *routing, self._new_out(task), scales, scale, clipped)
        kernels = self._staging.launch(partial(run_in_slices, call, self._limits.workspace_bytes))
        result, counts = self._staging.fetch([call.out, clipped])
        self._metrics.count_layer(task.name, call, task.ids, memoryview(counts).cast("q"))
        return [result], kernels

    def _place(self, task: Task) -> Problem:
        send, weights = self._staging.send, task.weights
        if isinstance(weights, WeightSet):
            (part,) = weights.parts
            sent = WeightSet((part._replace(codes=send(part.codes), scales=send(part.scales)),))
            weights = make_resident(sent, self._device, self._placement.kernel)
        a, scales, scale = self._send_rows(task.a)
        out = self._new_out(task)
        return Problem(a, scales, weights, task.group_sizes, out, task.first_expert, scale)

    def _send_rows(self, a: Tensor | NVFP4Tensor) -> tuple[Tensor, Tensor | None, float]:
        if isinstance(a, NVFP4Tensor):
            return self._staging.send(a.data), self._staging.send(a.scales), float(a.global_scale)
        return self._staging.send(a), None, 1.0

    def _new_out(self, task: Task | LayerTask) -> Tensor:
        return torch.empty(task.out_shape, dtype=task.out_dtype, device=self._device)
