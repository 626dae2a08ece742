"""Host memory for the payloads and results of gRPC calls."""

from typing import NamedTuple

import torch

from fp4serve_proto.wire.memory import Arena, host_bytes
from fp4serve_server.engine.request import Location

_MAX_SHARE = 3 / 4  # A stalled stream can keep no more of the pool from the others.


class HostBuffer(NamedTuple):
    memory: memoryview  # It keeps the bytes alive.
    address: int
    location: Location


class PinnedPool:
    """Pins its memory once. A call that finds no room in it gets pageable memory instead."""

    def __init__(self, device: torch.device, size: int) -> None:
        size = size if device.type == "cuda" else 0
        pinned = torch.empty(size, dtype=torch.uint8, pin_memory=size > 0)
        self._memory = host_bytes(pinned)
        self._address = pinned.data_ptr()
        self._arena = Arena(size)
        self._max_held = size * _MAX_SHARE
        self._held: dict[object, int] = {}  # bytes, by connection

    def allocate(self, size: int, connection: object) -> HostBuffer:
        held = self._held.get(connection, 0) + size
        start = self._arena.allocate(size) if held <= self._max_held else None
        if start is None:
            pageable = torch.empty(size, dtype=torch.uint8)
            return HostBuffer(host_bytes(pageable), pageable.data_ptr(), Location.PAGEABLE)
        self._held[connection] = held
        memory = self._memory[start : start + size]
        return HostBuffer(memory, self._address + start, Location.PINNED)

    def free(self, buffer: HostBuffer, connection: object) -> None:
        if buffer.location is Location.PINNED:
            self._arena.free(buffer.address - self._address)
            if held := self._held.pop(connection, 0) - len(buffer.memory):
                self._held[connection] = held
