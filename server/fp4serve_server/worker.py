"""The one thread that computes. Jobs take turns, in the order that they came."""

import asyncio
import dataclasses
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels.problem import Problem
from fp4serve_kernels.resident import WeightSet, make_resident
from fp4serve_server.decode import Task
from fp4serve_server.limits import Limits
from fp4serve_server.metrics import Metrics
from fp4serve_server.staging import GpuStaging, Staging


class Outcome(NamedTuple):
    results: list[bytes]
    kernels: list[str]
    seconds: dict[str, float]  # by stage


class Worker:
    def __init__(
        self, device: torch.device, kernel: str | None, limits: Limits, metrics: Metrics
    ) -> None:
        self.device, self.kernel = device, kernel
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1, "worker")
        self._staging = (
            self._thread.submit(GpuStaging, device, limits.max_message_bytes).result()
            if device.type == "cuda"
            else Staging()
        )

    async def run(self, tasks: Sequence[Task]) -> Outcome:
        """If the caller is cancelled, a job still queued is dropped, and one begun is finished."""
        return await asyncio.wrap_future(self._thread.submit(self._run, tasks, time.perf_counter()))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _run(self, tasks: Sequence[Task], queued: float) -> Outcome:
        began = time.perf_counter()
        self._staging.begin()
        problems = [self._place(task) for task in tasks]
        kernels = self._staging.launch(problems)
        results = self._staging.fetch([problem.out for problem in problems])
        copy_in, kernel = self._staging.seconds()
        seconds = {
            "queue": began - queued,
            "copy_in": copy_in,
            "kernel": kernel,
            "copy_out": max(0.0, time.perf_counter() - began - copy_in - kernel),
        }
        self._metrics.count_work(problems, kernels)
        return Outcome(results, kernels, seconds)

    def _place(self, task: Task) -> Problem:
        send, a, weights = self._staging.send, task.a, task.weights
        if isinstance(weights, WeightSet):
            sent = dataclasses.replace(
                weights, codes=send(weights.codes), scales=send(weights.scales)
            )
            weights = make_resident(sent, self.device, self.kernel)
        out = torch.empty(task.out_shape, dtype=task.out_dtype, device=self.device)
        rest = (weights, task.group_sizes, out, task.first_expert)
        if isinstance(a, NVFP4Tensor):
            return Problem(send(a.data), send(a.scales), *rest, float(a.global_scale))
        return Problem(send(a), None, *rest)
