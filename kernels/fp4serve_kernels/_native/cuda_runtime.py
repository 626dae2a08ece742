"""csrc/host/lane_api.h: copies, graphs and events, by their raw handles."""

import array
from collections.abc import Sequence

from fp4serve_kernels._native import abi, library
from fp4serve_kernels._native.build_config import MAIN
from fp4serve_kernels._utils.errors import DeviceError


class CudaRuntime:
    def __init__(self, device: int) -> None:
        self._library, self._device = library.load(MAIN), device

    def copy(self, copies: Sequence[int], after: int | None, then: int | None, stream: int) -> None:
        """`copies` has the destination, source and length of each. The next two are events."""
        table = array.array("q", copies)
        start, words = table.buffer_info()
        if message := self._library.fp4_copy(start, words // 3, after, then, self._device, stream):
            raise DeviceError(message.decode())

    def replay(self, graph: int, start: int, end: int, stream: int) -> None:
        if message := self._library.fp4_replay(graph, start, end, self._device, stream):
            raise DeviceError(message.decode())

    def watch(self, batch: abi.BatchEvents) -> int:
        """Returns its `Progress`."""
        if message := self._library.fp4_watch(batch):
            raise DeviceError(message.decode())
        progress: int = batch.progress
        return progress
