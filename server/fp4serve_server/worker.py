"""Keeping the device fed from the queue, and ending calls as their batches finish.

It runs on the event loop: handing a batch to a thread would cost more than a small kernel does.
So while a GPU has work, the loop polls it between reading sockets. Only a batch whose launch would
hold the loop up goes to a thread, and on the CPU that is every one.
"""

import asyncio
import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from fp4serve_server.batcher import Batcher
from fp4serve_server.batches.device import Device
from fp4serve_server.batches.rows import Launched
from fp4serve_server.calls import Call, Part
from fp4serve_server.lanes import Lane
from fp4serve_server.limits import Limits, Tuning
from fp4serve_server.metrics import Metrics
from fp4serve_server.statuses import EXPIRED, Status, status_of
from fp4serve_server.tasks import LayerTask

_MOST_COMPUTING = 2  # one running, and one queued behind it with its rows being copied in


@dataclass(slots=True, eq=False)
class _Flight:
    parts: list[Part]
    lane: Lane
    launched: Launched | None = None
    failure: Status | None = None
    computing: bool = True


class Worker:
    def __init__(self, device: Device, limits: Limits, tuning: Tuning, metrics: Metrics) -> None:
        self._device, self._tuning, self._metrics = device, tuning, metrics
        self._batcher = Batcher(limits, tuning.batching)
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "worker", initializer=device.attach)
        self._free_lanes = list(device.lanes)
        self._polled: list[_Flight] = []
        self._computing = 0
        self._thread_is_busy = self._tick_is_due = False
        self._free_since = self._awake_until = 0.0
        device.attach()
        metrics.follow_queue(self._batcher.queue)

    def submit(self, call: Call) -> None:
        self._batcher.add(call)
        if not call.parts:  # it has no rows
            call.finished = call.queued
            call.end_if_idle()
            return
        self._launch_what_is_due()
        self._keep_ticking()

    def cancel(self, call: Call, status: Status) -> None:
        """What is queued is dropped. The call ends once what is running has finished."""
        if not call.ended:
            call.failure = call.failure or status
            self._batcher.remove(call)
            call.end_if_idle()

    def close(self) -> None:
        self._thread.shutdown()

    def _launch_what_is_due(self) -> None:
        queue, max_wait = self._batcher.queue, self._tuning.max_wait
        while queue and self._free_lanes and not self._thread_is_busy:
            if self._computing >= _MOST_COMPUTING:
                return
            now = time.perf_counter()
            # Until the device is free more calls may join, so only a full batch goes ahead.
            early = self._computing > 0 or (
                max_wait > 0 and now < max(self._free_since, next(iter(queue)).queued) + max_wait
            )
            if not (taken := self._batcher.take(early)):
                return
            if parts := [part for part in taken if now < part.call.deadline]:
                self._launch(parts)
            if len(parts) < len(taken):
                for part in taken:
                    if now >= part.call.deadline:
                        self.cancel(part.call, EXPIRED)

    def _launch(self, parts: list[Part]) -> None:
        flight = _Flight(parts, self._free_lanes.pop())
        flight.lane.begin(device_is_idle=not self._computing)
        self._computing += 1
        for part in parts:
            part.call.running += 1
        if self._device.is_quick(parts):
            self._run(flight, wait=False)
            self._polled.append(flight)
            self._metrics.catch_up()
        else:
            self._thread_is_busy = True
            running = self._loop.run_in_executor(self._thread, self._run, flight, True)
            running.add_done_callback(lambda _: self._after_thread(flight))

    def _run(self, flight: _Flight, wait: bool) -> None:
        try:
            flight.launched = self._device.launch(flight.parts, flight.lane)
            if wait:
                flight.lane.wait()
        except Exception as error:
            flight.failure = status_of(error)
            with contextlib.suppress(RuntimeError):  # a broken GPU copies nothing more
                flight.lane.wait()

    def _after_thread(self, flight: _Flight) -> None:
        self._thread_is_busy = False
        self._land(flight)
        self._launch_what_is_due()
        self._keep_ticking()

    def _keep_ticking(self) -> None:
        if self._tick_is_due:
            return
        # With nothing to poll, it would only take the GIL from the thread.
        waits = self._batcher.queue or time.perf_counter() < self._awake_until
        if self._polled or (waits and not self._thread_is_busy):
            self._tick_is_due = True
            self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        self._tick_is_due = False
        computing, done = self._computing, [each for each in self._polled if self._poll(each)]
        if self._batcher.queue and (self._computing < computing or not self._computing):
            self._launch_what_is_due()  # first, since answering takes time too
        for flight in done:
            self._polled.remove(flight)
            self._land(flight)
        if not done:
            os.sched_yield()
        elif self._batcher.queue:
            self._launch_what_is_due()
        self._keep_ticking()

    def _poll(self, flight: _Flight) -> bool:
        """Whether it is done."""
        try:
            done = flight.failure is not None or flight.lane.is_done()
            if flight.computing and (done or flight.lane.has_computed()):
                self._free_device(flight)
        except RuntimeError as error:
            flight.failure = status_of(error)
            return True
        return done

    def _free_device(self, flight: _Flight) -> None:
        flight.computing = False
        self._computing -= 1
        self._free_since = time.perf_counter()

    def _land(self, flight: _Flight) -> None:
        if flight.computing:
            self._free_device(flight)
        if flight.launched and not flight.failure:
            self._record(flight.parts, flight.launched, flight.lane)
        flight.lane.clear()
        self._free_lanes.append(flight.lane)
        for part in flight.parts:
            call = part.call
            call.running -= 1
            if flight.failure and len(flight.parts) > 1 and not call.failure:
                call.alone = True  # so that only the call that is at fault fails
                self._batcher.put_back(part)
            elif flight.failure:
                self.cancel(call, flight.failure)
            else:
                call.end_if_idle()
        self._awake_until = time.perf_counter() + self._tuning.busy_poll

    def _record(self, parts: list[Part], launched: Launched, lane: Lane) -> None:
        (copy_in, kernel, copy_out), (kernels, shape, clipped) = lane.seconds(), launched
        now, requests, rows, metrics = time.perf_counter(), len(parts), 0, self._metrics
        for part in parts:
            call = part.call
            rows += part.rows
            call.copy_in, call.copy_out, call.finished = call.copy_in or copy_in, copy_out, now
            call.kernel += kernel
            call.kernels += tuple(kernels)
            call.batch_requests = max(call.batch_requests, requests)
        operation, task = parts[0].call.operation, parts[0].tasks[0]
        metrics.later(metrics.count_batch, operation, requests, rows, kernels, shape, kernel)
        if clipped is not None and isinstance(task, LayerTask):
            counts = clipped.tolist()
            metrics.later(metrics.layers.count_clipped, task.name, task.layer.experts, counts)
