"""Keeping the device fed from the queue, and ending calls as their batches finish.

It runs on the event loop: handing a batch to a thread would cost more than a small kernel does.
So while a GPU has work, the loop polls it between reading sockets. Only a batch whose launch would
hold the loop up goes to a thread, and on the CPU that is every one.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter

from fp4serve_kernels.runtime import Progress
from fp4serve_server.calls.batch import Batch, Launched
from fp4serve_server.calls.call import Call
from fp4serve_server.engine.buffers import Lane
from fp4serve_server.engine.executor import Device
from fp4serve_server.engine.scheduler import Batcher
from fp4serve_server.limits import Limits, Tuning
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import BROKEN, EXPIRED, Status, status_of

_MOST_COMPUTING = 2  # one running, and one queued behind it with its rows being copied in
_COMPUTING, _DONE = int(Progress.COMPUTING), int(Progress.DONE)


@dataclass(slots=True, eq=False)
class _Flight:
    batch: Batch
    lane: Lane
    launched: Launched | None = None
    failure: Status | None = None
    computing: bool = True


class Worker:
    def __init__(
        self,
        device: Device,
        is_broken: Callable[[], bool],
        limits: Limits,
        tuning: Tuning,
        metrics: Metrics,
    ) -> None:
        self._device, self._metrics, self._batcher = device, metrics, Batcher(limits)
        self._is_broken, self._has_given_up, self._landed = is_broken, False, 0
        self._queue, self._free_lanes = self._batcher.queue, list(device.lanes)
        self._max_wait, self._busy_poll = tuning.max_wait, tuning.busy_poll
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "worker", initializer=device.attach)
        self._polled: list[_Flight] = []
        self._computing = 0
        self._thread_is_busy = self._tick_is_due = False
        self._free_since = self._waited_until = self._awake_until = 0.0
        device.attach()
        metrics.follow_queue(self._queue)

    def submit(self, call: Call) -> None:
        parts = call.form.parts
        idle = self._free_lanes and not (self._queue or self._computing or self._max_wait)
        if self._has_given_up:
            self.cancel(call, BROKEN)
        elif not parts:  # it has no rows
            call.finished = call.queued
            call.end_if_idle()
        elif idle and len(parts) == 1 and call.queued < call.deadline:  # nothing could join it
            self._launch([(call, parts[0])])
        else:
            self._batcher.add(call, *parts)
            self._launch_what_is_due()
        self._keep_ticking()

    def cancel(self, call: Call, status: Status) -> None:
        """What is queued is dropped. The call ends once what is running has finished."""
        if not call.ended:
            call.failure = call.failure or status
            self._batcher.remove(call)
            call.end_if_idle()

    def give_up(self) -> None:
        """Fails the calls that are queued, and all later ones."""
        self._has_given_up = True
        for call in list(self._queue):
            self.cancel(call, BROKEN)

    def waiting_for(self) -> int | None:
        """The number of the batch that is to finish next, if any is running. Any thread may ask."""
        return self._landed if len(self._free_lanes) < len(self._device.lanes) else None

    def close(self) -> None:
        self._thread.shutdown()

    def _launch_what_is_due(self) -> None:
        while self._queue and self._free_lanes and not self._thread_is_busy:
            if self._computing >= _MOST_COMPUTING:
                return
            now = perf_counter()
            # Until the device is free more calls may join, so only a full batch goes ahead.
            early = self._computing > 0 or not self._wait_is_over(now)
            if not (taken := self._batcher.take(early)):
                return
            if batch := [(call, part) for call, part in taken if now < call.deadline]:
                self._launch(batch)
            for call, _ in taken:
                if now >= call.deadline:
                    self.cancel(call, EXPIRED)

    def _wait_is_over(self, now: float) -> bool:
        """One wait does for all that sat through it, however many batches they make."""
        oldest = next(iter(self._queue)).queued
        if oldest > self._waited_until and now >= max(self._free_since, oldest) + self._max_wait:
            self._waited_until = now
        return oldest <= self._waited_until

    def _launch(self, batch: Batch) -> None:
        flight, is_idle, is_quick = (
            _Flight(batch, self._free_lanes.pop()),
            not self._computing,
            True,
        )
        self._computing += 1
        for call, _ in batch:
            call.running += 1
            is_quick = is_quick and call.pinned and call.form.is_quick
        if is_quick:
            self._run(flight, is_idle, wait=False)
            self._polled.append(flight)
        else:
            self._thread_is_busy = True
            running = self._loop.run_in_executor(self._thread, self._run, flight, is_idle, True)
            running.add_done_callback(lambda _: self._after_thread(flight))

    def _run(self, flight: _Flight, is_idle: bool, wait: bool) -> None:
        try:
            flight.launched = self._device.launch(flight.batch, flight.lane, is_idle)
            if wait:
                flight.lane.wait()
        except Exception as error:
            flight.failure = status_of(error)
            with contextlib.suppress(RuntimeError):  # a broken GPU copies nothing more
                flight.lane.wait()

    def _after_thread(self, flight: _Flight) -> None:
        self._thread_is_busy = False
        self._polled.append(flight)
        self._keep_ticking()

    def _keep_ticking(self) -> None:
        if self._tick_is_due:
            return
        # With nothing to poll, it would only take the GIL from the thread.
        if self._polled or (
            not self._thread_is_busy and (self._queue or perf_counter() < self._awake_until)
        ):
            self._tick_is_due = True
            self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        self._tick_is_due = False
        if not self._polled:
            os.sched_yield()
        for flight in self._polled[:]:
            try:
                progress = _DONE if flight.failure else flight.lane.poll()
            except RuntimeError as error:
                flight.failure, progress = status_of(error), _DONE
            if progress != _COMPUTING and flight.computing:
                self._free_device(flight)
            if progress == _DONE:
                self._polled.remove(flight)
                self._land(flight)
                self._launch_what_is_due()
        if self._queue and not self._computing:
            self._launch_what_is_due()
        self._keep_ticking()

    def _free_device(self, flight: _Flight) -> None:
        flight.computing = False
        self._computing -= 1
        self._free_since = perf_counter()
        for behind in self._polled if self._computing else ():
            if behind.computing:  # until now it was in a queue, though on the device
                behind.lane.began = self._free_since
        if self._queue and not flight.failure:  # first, since answering takes time too
            self._launch_what_is_due()

    def _land(self, flight: _Flight) -> None:
        if flight.failure:
            self._fail(flight.batch, flight.failure)
        elif flight.launched:
            self._succeed(flight.batch, flight.lane, flight.launched)
        flight.lane.end()
        self._landed += 1
        self._free_lanes.append(flight.lane)
        self._awake_until = perf_counter() + self._busy_poll

    def _succeed(self, batch: Batch, lane: Lane, launched: Launched) -> None:
        (copy_in, kernel, copy_out), now, rows = lane.seconds(), perf_counter(), 0
        for call, part in batch:
            call.copy_in, call.copy_out, call.finished = call.copy_in or copy_in, copy_out, now
            call.kernel += kernel
            call.kernels += launched.kernels
            call.batch_requests = max(call.batch_requests, len(batch))
            call.running -= 1
            call.end_if_idle()
            rows += part.rows
        counts = call.operation, len(batch), rows, launched, kernel
        self._loop.call_soon(self._metrics.count_batch, *counts)  # behind a stream's writing
        if launched.counts_clipping:
            self._metrics.count_clipped(part.tasks[0], lane.counters)

    def _fail(self, batch: Batch, failure: Status) -> None:
        if self._is_broken():
            self.give_up()
            failure = BROKEN
        for call, part in batch:
            call.running -= 1
            if len(batch) > 1 and not (call.failure or self._has_given_up):
                call.alone = True  # so that only the call that is at fault fails
                self._batcher.add(call, part)
            else:
                self.cancel(call, failure)
