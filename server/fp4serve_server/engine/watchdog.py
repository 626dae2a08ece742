"""Detects that the device can serve no more, and makes sure that the process then ends.

Only a new process recovers from a sticky CUDA error, or from a kernel that never finishes.
"""

import asyncio
import contextlib
import faulthandler
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator

from fp4serve_server import process
from fp4serve_server.engine.device import Device
from fp4serve_server.observability import logs
from fp4serve_server.status import is_out_of_memory

FAULT_EXIT_STATUS = 1

_TICK_SECONDS = 0.25
_EXIT_SECONDS = 3
_TICKS_PER_ALARM = 20  # Setting faulthandler's alarm starts a thread, so it is done seldom.

_log = logging.getLogger(__name__)


class Watchdog:
    """Runs on a thread of its own, since the event loop may be stuck in a CUDA call."""

    def __init__(
        self, device: Device, hang_seconds: float, oldest_batch: Callable[[], int | None]
    ) -> None:
        """`oldest_batch` gives the number of the oldest running batch, if there is one."""
        self._device = device
        self._hang_seconds = hang_seconds
        self._oldest_batch = oldest_batch
        self._on_fault: Callable[[], object] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._loop_turns = 0
        self._reporting = threading.Lock()
        self._stopped = threading.Event()
        self.fault = ""

    @contextlib.contextmanager
    def running(self, on_fault: Callable[[], object]) -> Iterator[None]:
        """Watch while the block lasts. `on_fault` is called at most once, on any thread."""
        self._on_fault = on_fault
        thread = threading.Thread(target=self._watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopped.set()
            thread.join()

    def device_has_failed(self) -> bool:
        """Ask the device whether a failure was its own, and not only one request's."""
        try:
            self._device.check()
        except RuntimeError as error:
            self._report_error(error)
        return bool(self.fault)

    def _watch(self) -> None:
        # It counts ticks, because the clock runs on while the process is suspended.
        ticks = upload_progress = 0
        last_progress: dict[str, int | None] = {}
        stuck_ticks = Counter[str]()
        while not self._stopped.wait(_TICK_SECONDS) and not self.fault:
            if self._hang_seconds and ticks % _TICKS_PER_ALARM == 0:
                self._set_alarm()
            try:
                self._device.attach()
                self._device.check()
                upload_progress += self._device.uploads_have_progressed()
            except RuntimeError as error:
                self._report_error(error)
            progress = {
                "a batch": self._oldest_batch(),
                "an upload": upload_progress,
                "the event loop": self._loop_turns,
            }
            for what, mark in progress.items():
                is_stuck = mark is not None and mark == last_progress.get(what)
                stuck_ticks[what] = stuck_ticks[what] + 1 if is_stuck else 0
                if 0 < self._hang_seconds <= stuck_ticks[what] * _TICK_SECONDS:
                    self._report(f"{what} is stuck, after {self._hang_seconds:g} s")
            ticks += 1
            last_progress = progress
            self._loop.call_soon_threadsafe(self._count_loop_turn)
        if not self.fault:
            faulthandler.cancel_dump_traceback_later()

    def _count_loop_turn(self) -> None:
        self._loop_turns += 1

    def _set_alarm(self) -> None:
        """Exit with status 1 if a CUDA call hangs on this thread, or while it holds the GIL.

        The alarm goes by the clock, so it also ends a process that was suspended for as long.
        """
        seconds = self._hang_seconds + 2 * _TICKS_PER_ALARM * _TICK_SECONDS
        faulthandler.dump_traceback_later(seconds, exit=True)

    def _report_error(self, error: RuntimeError) -> None:
        if not is_out_of_memory(error):
            self._report(str(error).partition("\n")[0])

    def _report(self, fault: str) -> None:
        if self._reporting.acquire(blocking=False):
            self.fault = fault or "unknown"
            process.exit_within(_EXIT_SECONDS, FAULT_EXIT_STATUS)
            _log.critical("the device has failed", extra=logs.fields(error=fault))
            self._on_fault()
