"""The client's view of a shared region: which parts are in use, and lending results from it."""

import ctypes
import mmap
import os
import threading
import weakref
from collections import deque

import torch

from fp4serve_client._messages.requests import Request
from fp4serve_kernels.runtime import is_dense
from fp4serve_proto.wire.memory import Arena, host_bytes, tensor_from_buffer

_SHORT_COPY_BYTES = 256 << 10

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class Region:
    """Threads may share it. It stays mapped for as long as any result in it lives."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._memory = memoryview(mmap.mmap(descriptor, size))
        self._address = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
        self._arena, self._lock = Arena(size), threading.Lock()
        self._loans: dict[int, tuple[weakref.ref[memoryview], int, int, int]] = {}
        # The garbage collector adds to this, on any thread, and so must take no lock.
        self._returned = returned = deque[tuple[weakref.ref[memoryview], int]]()
        self._on_drop = lambda loan: returned.append((loan, _forks))

    @property
    def is_crowded(self) -> bool:
        """Results must then be copied out, so that those which are kept leave room for calls."""
        return 2 * self._arena.allocated_bytes > len(self._memory)

    def lend(self, size: int) -> tuple[int, memoryview] | None:
        """A block and its offset, if there is room. It is free again once the view has gone."""
        with self._lock:
            start = None
            while self._returned:
                loan, forks_at_drop = self._returned.popleft()
                _, offset, length, forks = self._loans.pop(id(loan))
                if forks != forks_at_drop:  # a child process may still be reading it
                    continue
                if start is None and length == size:  # calls of one size tend to follow each other
                    start = offset
                else:
                    self._arena.free(offset)
            if start is None and (start := self._arena.allocate(size)) is None:
                return None
            loan = weakref.ref(memory := self._memory[start : start + size], self._on_drop)
            self._loans[id(loan)] = loan, start, size, _forks
        return start, memory

    def write(self, start: int, request: Request) -> None:
        for (offset, size), part in zip(request.form.spans, request.parts, strict=True):
            place = start + offset
            if not (part.is_cpu and is_dense(part)):
                tensor_from_buffer(self._memory, part.dtype, part.shape, place).copy_(part.detach())
            elif size > _SHORT_COPY_BYTES:  # memmove is slower to start, but lets other threads run
                ctypes.memmove(self._address + place, part.data_ptr(), size)
            else:
                self._memory[place : place + size] = host_bytes(part)
