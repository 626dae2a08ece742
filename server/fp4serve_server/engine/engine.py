"""Keeps the device fed from the queue, and completes requests as their batches finish.

The engine runs on the event loop, because handing a batch to a thread costs more than a small
kernel does. While a GPU has work, the loop polls it between reading sockets. Only a batch whose
launch would block the loop goes to a thread, which on the CPU is every batch.
"""

import asyncio
import contextlib
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter

from fp4serve_kernels.runtime import Progress
from fp4serve_server.engine.buffers import BatchBuffer
from fp4serve_server.engine.device import Device
from fp4serve_server.engine.express import ExpressLauncher
from fp4serve_server.engine.gemm import GemmRunner
from fp4serve_server.engine.graph_runner import GraphRunner
from fp4serve_server.engine.in_place import InPlaceRunner
from fp4serve_server.engine.lockstep import Lockstep, Pace
from fp4serve_server.engine.moe import MoeRunner
from fp4serve_server.engine.request import (
    Batch,
    Buffer,
    Inputs,
    LaunchInfo,
    Location,
    MoeOp,
    Outcome,
    Request,
    RequestSpec,
)
from fp4serve_server.engine.scheduler import Scheduler
from fp4serve_server.engine.watchdog import Watchdog
from fp4serve_server.limits import Limits, Tuning
from fp4serve_server.models.loader import WeightLoader
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import DEVICE_FAILED, EXPIRED, STALLED, Status, status_of

_MAX_COMPUTING = 2  # One batch runs, while the next one's rows are copied in behind it.
# A larger batch takes milliseconds to launch.
_MAX_OPS_ON_LOOP, _MAX_SLOTS_ON_LOOP = 128, 100_000
_COMPUTING, _DONE = int(Progress.COMPUTING), int(Progress.DONE)
_PAGEABLE = Location.PAGEABLE

_Runner = GemmRunner | MoeRunner | InPlaceRunner


@dataclass(slots=True, eq=False)
class _InflightBatch:
    batch: Batch
    buffer: BatchBuffer
    launch: LaunchInfo | None = None
    failure: Status | None = None
    is_computing: bool = True


class Engine:
    """Runs requests on one device, and knows no transport. It belongs to the event loop."""

    def __init__(
        self, loader: WeightLoader, limits: Limits, tuning: Tuning, metrics: Metrics
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._tuning = tuning
        self._metrics = metrics
        self._device = Device(loader.device, limits.batch_bytes)
        self._device.attach()
        self.watchdog = Watchdog(self._device, tuning.hang_seconds, self._oldest_running_batch)
        graphs = GraphRunner(limits.workspace_bytes, self._device.is_gpu and tuning.graphs)
        self._runners: dict[str, _Runner] = {
            "grouped_gemm": GemmRunner(loader, tuning.batching, graphs, metrics),
            "moe": MoeRunner(limits.workspace_bytes, graphs, metrics),
        }
        self._in_place = InPlaceRunner(limits.workspace_bytes, graphs, metrics)
        self.lockstep = Lockstep()
        has_express = self._device.is_gpu and tuning.graphs and not tuning.max_wait
        self.express = (
            ExpressLauncher(self._device, self._in_place, self.lockstep, metrics)
            if has_express
            else None
        )
        self._scheduler = Scheduler(limits, tuning.batching)
        self._queue = self._scheduler.queue
        metrics.queue_depth.set_function(self._queue.__len__)

        self._free_buffers = list(self._device.buffers)
        self._polled: list[_InflightBatch] = []
        self._computing = 0  # batches
        self._completed = 0  # batches
        self._thread = ThreadPoolExecutor(1, "engine", initializer=self._device.attach)
        self.thread_is_busy = False
        self._poll_is_scheduled = False
        self._has_failed = False
        self._idle_since = self._waited_until = self._busy_poll_until = 0.0

    def submit(
        self,
        spec: RequestSpec,
        inputs: Inputs,
        output: Buffer,
        on_done: Callable[[Outcome], None],
        deadline: float = math.inf,
        pace: Pace | None = None,
    ) -> Request:
        """Compute `spec` from `inputs` into `output`, each in host or in device memory.

        `on_done` is called exactly once, perhaps before this returns, and only when the device has
        finished with both buffers. A request that is still queued at its deadline, which goes by
        `perf_counter`, is never launched. With a `pace` from `lockstep`, it may be held for the
        other callers that have one.
        """
        now = perf_counter()
        op = spec.ops[0]
        in_place = isinstance(op, MoeOp) and op.is_unchecked and self._device.is_gpu
        is_pageable = inputs.payload.location is _PAGEABLE or output.location is _PAGEABLE
        request = Request(
            spec, inputs, output, on_done, deadline, now, Outcome(), in_place, is_pageable, pace
        )
        request.runs_unbatched = bool(output.pipeline.request_progress)
        chunks = spec.chunks or spec.split()
        if pace and isinstance(op, MoeOp):
            held_until = self.lockstep.arrive(pace, op.lockstep_key, now)
            request.held_until = held_until * self._tuning.batching
        is_idle = not (
            self._queue or self._computing or self._tuning.max_wait or request.held_until
        )
        if self._has_failed:
            self.cancel(request, DEVICE_FAILED)
        elif not chunks:  # It has no rows.
            self._finish_if_idle(request)
        elif is_idle and self._free_buffers and len(chunks) == 1 and now < deadline:
            self._launch([(request, chunks[0])])  # Nothing could join it.
        else:
            self._scheduler.add(request, *chunks)
            self._launch_due_batches()
            if request in self._queue and deadline < math.inf:
                request.timer = self._loop.call_later(deadline - now, self.cancel, request, EXPIRED)
        self._schedule_poll()
        return request

    def is_idle(self) -> bool:
        return not (self._queue or self._polled or self.thread_is_busy or self._has_failed)

    def can_start_early(self, spec: RequestSpec, output: Buffer) -> bool:
        """Say whether a request may be submitted while its caller is still writing it."""
        launches_at_once = self._device.is_gpu and not self._tuning.max_wait
        is_followed = output.pipeline.request_progress and self._in_place.pipelines(spec, output)
        return bool(launches_at_once and is_followed)

    def cancel(self, request: Request, status: Status) -> None:
        """Drop a request's queued chunks. It ends with `status` once its running ones finish."""
        if request.on_done:
            request.outcome.failure = request.outcome.failure or status
            self._queue.pop(request, None)
            if request.pace:
                request.pace.finish(perf_counter(), request.pace.launch_seconds)
            self._finish_if_idle(request)

    def fail_all(self) -> None:
        """Fail the queued requests and all later ones, because the device has failed."""
        self._has_failed = True
        for request in list(self._queue):
            self.cancel(request, DEVICE_FAILED)

    def close(self) -> None:
        self._thread.shutdown()

    def _oldest_running_batch(self) -> int | None:
        is_running = len(self._free_buffers) < len(self._device.buffers)
        if not is_running and self.express and self.express.running:
            return -self.express.launches
        return self._completed if is_running else None

    def _launch_due_batches(self) -> None:
        while self._queue and self._free_buffers and not self.thread_is_busy:
            if self._computing >= _MAX_COMPUTING:
                return
            now = perf_counter()
            # More requests may join until the device is free, so only a full batch goes ahead.
            only_if_full = self._computing > 0 or not self._max_wait_is_over(now)
            batch = self._scheduler.next_batch(only_if_full, now)
            if not batch:
                return
            unexpired = [(request, chunk) for request, chunk in batch if now < request.deadline]
            if unexpired:
                self._launch(unexpired)
            for request, _ in batch:
                if now >= request.deadline:
                    self.cancel(request, EXPIRED)

    def _max_wait_is_over(self, now: float) -> bool:
        """One wait serves every request that sat through it, however many batches they make."""
        oldest = next(iter(self._queue)).submitted
        wait_ends = max(self._idle_since, oldest) + self._tuning.max_wait
        if oldest > self._waited_until and now >= wait_ends:
            self._waited_until = now
        return oldest <= self._waited_until

    def _launch(self, batch: Batch) -> None:
        inflight = _InflightBatch(batch, self._free_buffers.pop())
        inflight.buffer.device_was_idle = not self._computing
        self._computing += 1
        may_block = not self._device.is_gpu
        runner: _Runner = self._runners[batch[0][0].spec.operation]
        ops = slots = 0
        for request, chunk in batch:
            request.running_chunks += 1
            ops += len(chunk.ops)
            slots += chunk.slots
            if request.runs_in_place:
                runner = self._in_place
            elif request.is_pageable or request.inputs.inline_weights:
                may_block = True
        if not may_block and ops <= _MAX_OPS_ON_LOOP and slots <= _MAX_SLOTS_ON_LOOP:
            self._run(runner, inflight, False)
            self._polled.append(inflight)
            if self.express and runner is self._in_place and not inflight.failure:
                self.express.follow(batch)
        else:
            self.thread_is_busy = True
            running = self._loop.run_in_executor(self._thread, self._run, runner, inflight, True)
            running.add_done_callback(lambda _: self._return_from_thread(inflight))

    def _run(self, runner: _Runner, inflight: _InflightBatch, synchronize: bool) -> None:
        batch, buffer = inflight.batch, inflight.buffer
        buffer.began = perf_counter()
        try:
            inflight.launch = runner.launch(batch, buffer)
            if synchronize:
                buffer.synchronize()
        except Exception as error:
            inflight.failure = status_of(error)
            with contextlib.suppress(RuntimeError):  # A GPU that has failed copies nothing more.
                buffer.synchronize()

    def _return_from_thread(self, inflight: _InflightBatch) -> None:
        self.thread_is_busy = False
        self._polled.append(inflight)
        self._schedule_poll()

    def _schedule_poll(self) -> None:
        if self._poll_is_scheduled:
            return
        # With no batch to poll, spinning would only take the GIL from a busy thread.
        if self._polled or (
            not self.thread_is_busy and (self._queue or perf_counter() < self._busy_poll_until)
        ):
            self._poll_is_scheduled = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        self._poll_is_scheduled = False
        if not self._polled:
            os.sched_yield()
        for inflight in self._polled[:]:
            try:
                progress = _DONE if inflight.failure else inflight.buffer.poll()
            except RuntimeError as error:
                inflight.failure = status_of(error)
                progress = _DONE
            if progress != _COMPUTING and inflight.is_computing:
                self._on_computed(inflight)
            if progress == _DONE:
                self._polled.remove(inflight)
                self._complete(inflight)
                self._launch_due_batches()
        if self._queue and not self._computing:
            self._launch_due_batches()
        self._schedule_poll()

    def _on_computed(self, inflight: _InflightBatch) -> None:
        inflight.is_computing = False
        self._computing -= 1
        now = self._idle_since = perf_counter()
        for request, _ in inflight.batch:
            if request.pace:
                request.pace.finish(now, now - inflight.buffer.began)
        for behind in self._polled if self._computing else ():
            if behind.is_computing:  # Its time so far was spent queued, though on the device.
                behind.buffer.began = now
        if self._queue and not inflight.failure:  # Launch first, since responding takes time too.
            self._launch_due_batches()

    def _complete(self, inflight: _InflightBatch) -> None:
        if inflight.failure:
            self._fail(inflight.batch, inflight.failure)
        elif inflight.buffer.has_stalled():
            ((request, _),) = inflight.batch
            request.outcome.failure = STALLED  # Its caller cannot hide that by cancelling.
            self._fail(inflight.batch, STALLED)
        elif inflight.launch:
            self._succeed(inflight.batch, inflight.buffer, inflight.launch)
        inflight.buffer.release()
        self._free_buffers.append(inflight.buffer)
        self._completed += 1
        self._busy_poll_until = perf_counter() + self._tuning.busy_poll

    def _succeed(self, batch: Batch, buffer: BatchBuffer, launch: LaunchInfo) -> None:
        copy_in, kernel, copy_out = buffer.stage_seconds()
        now = buffer.began + kernel if buffer.runs_in_place else perf_counter()
        rows = 0
        for request, chunk in batch:
            outcome = request.outcome
            outcome.kernels += launch.kernels
            outcome.batch_requests = max(outcome.batch_requests, len(batch))
            outcome.copy_in = outcome.copy_in or copy_in
            outcome.kernel += kernel
            outcome.copy_out = copy_out
            busy = outcome.copy_in + outcome.kernel + copy_out
            outcome.queue = max(0.0, now - request.submitted - busy)
            request.running_chunks -= 1
            self._finish_if_idle(request)
            rows += chunk.rows
        counters = buffer.read_counters(launch.counter_bytes)
        self._loop.call_soon(self._count, batch, rows, launch, counters, kernel)

    def _count(
        self, batch: Batch, rows: int, launch: LaunchInfo, counters: bytes, seconds: float
    ) -> None:
        """Count a batch after the streams have begun to write its responses.

        Counting at launch would delay them, since gRPC keeps the loop busy during short kernels.
        """
        shape = launch.kernels, launch.count_work(counters)
        self._metrics.count_batch(batch[0][0].spec.operation, len(batch), rows, shape, seconds)

    def _fail(self, batch: Batch, failure: Status) -> None:
        if self.watchdog.device_has_failed():
            self.fail_all()
            failure = DEVICE_FAILED
        for request, chunk in batch:
            request.running_chunks -= 1
            request.outcome.was_signalled = False
            if len(batch) > 1 and not (request.outcome.failure or self._has_failed):
                request.runs_unbatched = True  # Only the request at fault should fail.
                self._scheduler.add(request, chunk)
            else:
                self.cancel(request, failure)

    def _finish_if_idle(self, request: Request) -> None:
        on_done = request.on_done
        if on_done and not request.running_chunks and request not in self._queue:
            request.on_done = None
            if request.timer:
                request.timer.cancel()
                request.timer = None
            on_done(request.outcome)
