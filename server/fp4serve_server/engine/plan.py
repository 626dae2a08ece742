"""A batch's plan says where everything lies in a buffer, and what is copied in and out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fp4serve_kernels.runtime import EventTimer

if TYPE_CHECKING:
    from fp4serve_server.engine.request import Batch, Op

OP_SLACK_BYTES = 8 << 10  # This is more than an op needs for alignment and for its group sizes.

_ALIGNMENT = 128

IndexedOps = Sequence[tuple[int, "Op"]]  # Each op comes with its request's index in the batch.
_Copy = tuple[int, int, int, int]  # device address, request's index, offset in its buffer, length


@dataclass(slots=True)
class CapturedBatch:
    graph: torch.cuda.CUDAGraph | None = None
    handle: int = 0  # It is 0 before the capture, and after an eviction.
    kernels: tuple[str, ...] = ()
    has_failed: bool = False


class BatchPlan:
    """It holds no request's addresses or routing, so it serves any batch of the same chunks.

    Batches of one shape get the same device addresses, which lets them share a graph. The rows and
    the metadata lie together at the start, so that one copy can bring them, and results at the end.
    """

    launch: Callable[["Batch", EventTimer | None], Sequence[str]]  # It names the kernels it queues.
    is_capturable = True
    captured: CapturedBatch | None = None
    metadata = b""  # These bytes are the engine's own, such as group sizes, and go in one copy.
    metadata_address = 0
    has_counters = False  # The metadata starts with counters, which are copied back.

    def __init__(self, start: int, size: int) -> None:
        self.start = self.inputs_end = start
        self._results_start = start + size
        self.inputs: list[_Copy] = []
        self.outputs: list[_Copy] = []

    def add_rows(self, ops: IndexedOps, capacity: int) -> tuple[int, int, int]:
        """Lay the ops' rows end to end, in room for `capacity` rows.

        Return the addresses of their values, of their scales and of their results.
        """
        format = ops[0][1].format
        values = self._allocate(capacity * format.value_bytes)
        scales = self._allocate(capacity * format.scale_bytes)
        out = self._results_start - capacity * format.out_bytes
        out = self._results_start = out - out % _ALIGNMENT
        row = 0
        for index, op in ops:
            value_bytes, scale_bytes = op.rows * format.value_bytes, op.rows * format.scale_bytes
            to_values = values + row * format.value_bytes
            to_scales = scales + row * format.scale_bytes
            if to_scales - to_values == op.scales_offset - op.values_offset == value_bytes:
                value_bytes += scale_bytes  # They are adjacent at both ends, so one copy does.
            elif scale_bytes:
                self.inputs.append((to_scales, index, op.scales_offset, scale_bytes))
            self.inputs.append((to_values, index, op.values_offset, value_bytes))
            results = out + row * format.out_bytes
            self.outputs.append((results, index, op.out_offset, op.rows * format.out_bytes))
            row += op.rows
        return values, scales, out

    def add_metadata(self, data: bytes) -> int:
        """Append to the metadata, once all rows have been added, and return its address."""
        address = self._allocate(len(data))
        self.metadata_address = self.metadata_address or address
        self.metadata = self.metadata.ljust(address - self.metadata_address) + data
        return address

    def _allocate(self, nbytes: int) -> int:
        start = self.inputs_end
        self.inputs_end += nbytes + -nbytes % _ALIGNMENT
        return start
