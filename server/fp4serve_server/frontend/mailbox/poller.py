"""Watches the mailboxes from the event loop, since a GPU that posts a call can wake nobody."""

import asyncio
import os
from collections.abc import Callable
from time import perf_counter

from fp4serve_proto.wire.mailbox import pause_when_idle
from fp4serve_server.engine.engine import Engine

_SPIN_SECONDS = 30e-6  # Sockets are read this often. A turn of the loop takes a few microseconds.
_THREAD_PAUSE_SECONDS = 0.001  # Spinning would take the GIL from the engine's thread.

Look = Callable[[], bool]  # It starts a mailbox's new calls, and says whether there were any.


class Poller:
    """It spins while calls keep coming, and otherwise looks every few milliseconds."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._looks: tuple[Look, ...] = ()
        self._next: asyncio.Handle | None = None
        self._last_call = 0.0

    @property
    def has_several(self) -> bool:
        return len(self._looks) > 1

    def watch(self, look: Look, is_watching: bool) -> None:
        others = (each for each in self._looks if each != look)
        self._looks = (*others, look) if is_watching else (*others,)
        self.expect_calls()

    def expect_calls(self) -> None:
        self._last_call = perf_counter()
        if self._next:
            self._next.cancel()
        self._next = self._loop.call_soon(self._poll) if self._looks else None

    def _poll(self) -> None:
        engine, looks = self._engine, self._looks
        self._next = None
        now = perf_counter()
        pause = pause_when_idle(now - self._last_call)
        until = (
            now if pause or engine.thread_is_busy or engine.needs_loop() else now + _SPIN_SECONDS
        )
        found = False
        while not found:
            for look in looks:
                found |= look()
            if perf_counter() >= until:
                break
            engine.notice_progress()
        if self._next:  # A call has ended meanwhile, and has scheduled the next poll.
            return
        if found:
            self._last_call, pause = now, 0
        elif not pause:
            os.sched_yield()  # A caller may need this core.
        if pause := pause or _THREAD_PAUSE_SECONDS * engine.thread_is_busy:
            self._next = self._loop.call_later(pause, self._poll)
        elif self._looks:
            self._next = self._loop.call_soon(self._poll)
