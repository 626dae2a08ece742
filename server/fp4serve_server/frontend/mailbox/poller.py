"""Watches the mailboxes from the event loop, since a GPU that posts a call can wake nobody."""

import asyncio
import os
from collections.abc import Sequence
from time import perf_counter
from typing import Protocol

from fp4serve_kernels.runtime import Found
from fp4serve_proto.wire.mailbox import PART_BITS, pause_when_idle
from fp4serve_server.frontend.handler import RequestHandler

_THREAD_PAUSE_SECONDS = 0.001  # Spinning would take the GIL from the engine's thread.
_NOTHING, _CALL_WITHOUT_ORDER = int(Found.NOTHING), int(Found.CALL_WITHOUT_ORDER)


class Watched(Protocol):
    headers: Sequence[tuple[int, int, int]]  # See `ExpressLauncher.watch`.

    def take_calls(self) -> bool:
        """Start any new calls, and say whether there were some."""


class Poller:
    """It looks in every turn of the loop while calls keep coming, and otherwise on a timer."""

    def __init__(self, handler: RequestHandler) -> None:
        self._engine = handler.engine
        self._admitted = handler.inflight_bytes
        self._express = express = handler.engine.express
        self._loop = asyncio.get_running_loop()
        self._mailboxes: list[Watched] = []
        self._next: asyncio.Handle | None = None
        self._active_at = 0.0
        if express:
            handler.registry.subscribe(lambda _: express.cancel_orders())

    def watch(self, mailbox: Watched, is_watching: bool) -> None:
        """Call it whenever a mailbox's bindings change, too."""
        others = [each for each in self._mailboxes if each is not mailbox]
        self._mailboxes = [*others, mailbox] if is_watching else others
        if self._express:
            headers = [header for each in self._mailboxes for header in each.headers]
            self._express.watch(headers, PART_BITS)
        self.expect_calls()

    def expect_calls(self) -> None:
        self._active_at = perf_counter()
        if self._next:
            self._next.cancel()
        self._next = self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        engine, express = self._engine, self._express
        self._next = None
        now = perf_counter()
        pause = pause_when_idle(now - self._active_at)
        found = _CALL_WITHOUT_ORDER
        if express:
            is_idle = engine.is_idle() and self._admitted.is_unused()
            found = express.poll(is_idle and not pause)
        if found >= 0:
            self._active_at = now
        elif found != _NOTHING and sum(each.take_calls() for each in self._mailboxes):
            self._active_at, pause = now, 0
        elif not pause:
            os.sched_yield()  # A caller may need this core.
        if self._next or not (self._mailboxes or (express and express.running)):
            return
        if pause := pause or _THREAD_PAUSE_SECONDS * engine.thread_is_busy:
            self._next = self._loop.call_later(pause, self._poll)
        else:
            self._next = self._loop.call_soon(self._poll)
