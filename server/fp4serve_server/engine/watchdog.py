"""Noticing that the device can serve no more, and making sure that the process then ends.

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
from fp4serve_server.engine.executor import Device
from fp4serve_server.observability import logs
from fp4serve_server.status import is_out_of_memory

FAULT_STATUS = 1

_TICK_SECONDS = 0.25
_EXIT_SECONDS = 3
_LAST_RESORT_TICKS = 20  # between settings of that alarm, each of which starts a thread

_log = logging.getLogger(__name__)


class Watchdog:
    """It has a thread of its own, since the event loop may be stuck in a CUDA call."""

    def __init__(self, device: Device, hang_seconds: float, on_fault: Callable[[], object]) -> None:
        """`on_fault` is called once, on any thread."""
        self._device, self._hang_seconds, self._on_fault = device, hang_seconds, on_fault
        self._loop, self._turns = asyncio.get_running_loop(), 0
        self._declaring, self._closed = threading.Lock(), threading.Event()
        self.fault = ""

    @contextlib.contextmanager
    def watching(self, waiting_for: Callable[[], int | None]) -> Iterator[None]:
        """The callable gives the number of the oldest running batch."""
        (thread := threading.Thread(target=self._watch, args=[waiting_for], daemon=True)).start()
        try:
            yield
        finally:
            self._closed.set()
            thread.join()

    def is_broken(self) -> bool:
        """Asks the device. For after a failure, which may have been one call's alone."""
        try:
            self._device.check()
        except RuntimeError as error:
            self._blame(error)
        return bool(self.fault)

    def _watch(self, waiting_for: Callable[[], int | None]) -> None:
        """It counts ticks and not the clock, which runs on while the process is suspended."""
        ticks, marks, seen, still = 0, 0, dict[str, int | None](), Counter[str]()
        while not self._closed.wait(_TICK_SECONDS) and not self.fault:
            if self._hang_seconds and ticks % _LAST_RESORT_TICKS == 0:
                self._set_last_resort()
            try:
                self._device.attach()
                self._device.check()
                marks += self._device.uploads_move()
            except RuntimeError as error:
                self._blame(error)
            now = {"a batch": waiting_for(), "an upload": marks, "the event loop": self._turns}
            for what, mark in now.items():
                still[what] = still[what] + 1 if mark is not None and mark == seen.get(what) else 0
                if 0 < self._hang_seconds <= still[what] * _TICK_SECONDS:
                    self._declare(f"{what} is stuck, after {self._hang_seconds:g} s")
            ticks, seen = ticks + 1, now
            self._loop.call_soon_threadsafe(self._count_turn)
        if not self.fault:
            faulthandler.cancel_dump_traceback_later()

    def _count_turn(self) -> None:
        self._turns += 1

    def _set_last_resort(self) -> None:
        """For a CUDA call that hangs with the GIL, or on this thread. It exits with status 1.

        It goes by the clock, so it also ends a process that was suspended for as long.
        """
        seconds = self._hang_seconds + 2 * _LAST_RESORT_TICKS * _TICK_SECONDS
        faulthandler.dump_traceback_later(seconds, exit=True)

    def _blame(self, error: RuntimeError) -> None:
        if not is_out_of_memory(error):
            self._declare(str(error).partition("\n")[0])

    def _declare(self, fault: str) -> None:
        if self._declaring.acquire(blocking=False):
            self.fault = fault or "unknown"
            process.exit_within(_EXIT_SECONDS, FAULT_STATUS)
            _log.critical("the device has failed", extra=logs.fields(error=fault))
            self._on_fault()
