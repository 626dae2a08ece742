"""A compute call, from its first byte until its answer."""

from __future__ import annotations

import math
import time
from asyncio import TimerHandle
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.buffers import Span
from fp4serve_server.payloads import Payload
from fp4serve_server.statuses import Status
from fp4serve_server.tasks import Task


class Call:
    """It ends exactly once, and only when the device will touch its memory no more."""

    payload: Payload | None = None
    tasks: Sequence[Task] = ()
    results: Span
    results_bytes = 0
    reply: pb.ComputeResponse | None = None

    deadline = math.inf
    timer: TimerHandle | None = None
    running = 0  # parts on the device
    alone = False  # it was in a batch that failed, so it is tried by itself
    failure: Status | None = None
    ended = False

    kernels: tuple[str, ...] = ()
    batch_requests = 0  # of the largest batch that it was in
    received = 0  # bytes
    queued = finished = 0.0  # by the clock
    decode = copy_in = kernel = copy_out = 0.0  # seconds

    def __init__(self, operation: str, on_end: Callable[[Call], None], id: int = 0) -> None:
        self.operation, self.id, self._on_end = operation, id, on_end
        self.began = time.perf_counter()
        self.parts: deque[Part] = deque()  # that have yet to be launched

    def end_if_idle(self) -> None:
        if not (self.running or self.parts or self.ended):
            self.ended = True
            if self.timer:
                self.timer.cancel()
            self._on_end(self)

    def release(self) -> None:
        """Of its memory and its weights, once the answer needs them no more."""
        if self.payload:
            self.payload.release()
        self.payload, self.tasks = None, ()
        self.__dict__.pop("results", None)


@dataclass(slots=True)
class Part:
    """As much of a call as a batch can hold. Most calls are one part."""

    call: Call
    tasks: list[Task]
    keys: set[Hashable]
    rows: int
    nbytes: int
