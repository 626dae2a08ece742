"""A compute call, from its first byte until its answer."""

from __future__ import annotations

import math
from asyncio import TimerHandle
from collections.abc import Callable, Sequence
from typing import Any

from fp4serve_server.calls.buffers import Span
from fp4serve_server.calls.tasks import Form, Part
from fp4serve_server.status import Status


class Call:
    """It ends exactly once, and only when the device will touch its memory no more."""

    form: Form
    values: Sequence[Any]  # from `check_values`
    payload = results = 0  # addresses
    pinned = False  # both of them
    span: Span | None = None  # that holds both, if they are the pool's
    owner: object = None  # its connection, once it has been admitted
    admitted = 0  # bytes

    deadline = math.inf
    timer: TimerHandle | None = None
    parts: Sequence[Part] = ()  # that have yet to be launched
    running = 0  # parts on the device
    alone = False  # it was in a batch that failed, so it is tried by itself
    failure: Status | None = None
    ended = False

    kernels: tuple[str, ...] = ()
    batch_requests = 0  # of the largest batch that it was in
    received = 0  # bytes
    queued = finished = 0.0  # by the clock
    decode = copy_in = kernel = copy_out = 0.0  # seconds

    def __init__(
        self, operation: str, id: int, began: float, on_end: Callable[[Call], None]
    ) -> None:
        self.operation, self.id, self.began, self._on_end = operation, id, began, on_end

    def end_if_idle(self) -> None:
        if not (self.running or self.parts or self.ended):
            self.ended = True
            if self.timer:
                self.timer.cancel()
            self._on_end(self)

    def payload_memory(self) -> memoryview:
        assert self.span
        return self.span.memory[: self.form.payload_bytes]

    def results_memory(self) -> memoryview:
        assert self.span
        return self.span.memory[self.results - self.payload :]

    def stages(self) -> tuple[float, float, float, float, float]:
        """As in Timings."""
        queue = self.finished - self.queued - self.copy_in - self.kernel - self.copy_out
        return self.decode, queue if queue > 0 else 0.0, self.copy_in, self.kernel, self.copy_out
