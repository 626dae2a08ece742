"""The calls that share a launch, and what is known of it once it has been queued."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fp4serve_server.calls.call import Call
from fp4serve_server.calls.tasks import Part, Task

Batch = Sequence[tuple[Call, Part]]
Piece = tuple[Call, Task]


class Launched(NamedTuple):
    kernels: tuple[str, ...]
    shape: Hashable  # launches with the same one should take about as long
    counts_clipping: bool = False  # in the lane's counters
