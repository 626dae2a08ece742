"""The client's view of a shared region: which parts are in use, and lending results from it."""

import ctypes
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from fp4serve_proto import codec
from fp4serve_proto.arena import Arena

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class Region:
    """Threads may share it. It stays mapped for as long as any result in it lives."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._memory = memoryview(mmap.mmap(descriptor, size))
        self._bytes = torch.frombuffer(self._memory, dtype=torch.uint8)
        self._address = self._bytes.data_ptr()
        self._arena, self._lock = Arena(size), threading.Lock()
        self._lendable = size // 2  # so that results which are kept leave room for calls
        self._loans: dict[int, tuple[weakref.ref[memoryview], int, int, int]] = {}
        # The garbage collector adds to this, on any thread, and so must take no lock.
        self._returned: deque[weakref.ref[memoryview]] = deque()

    def take(self, payload_bytes: int, results_bytes: int) -> tuple[int, int] | None:
        """Their offsets, or None if there is no room for both."""
        with self._lock:
            while self._returned:
                _, offset, size, forks = self._loans.pop(id(self._returned.popleft()))
                if forks == _forks:  # otherwise a child process may still be reading it
                    self._arena.give_back(offset)
                    self._lendable += size
            if (payload := self._arena.take(payload_bytes)) is None:
                return None
            if (results := self._arena.take(results_bytes)) is None:
                self._arena.give_back(payload)
                return None
            return payload, results

    def give_back(self, *offsets: int) -> None:
        with self._lock:
            for offset in offsets:
                self._arena.give_back(offset)

    def write(self, start: int, parts: Sequence[tuple[int, Tensor]]) -> None:
        for offset, part in parts:
            if part.is_cpu and part.is_contiguous():
                ctypes.memmove(self._address + start + offset, part.data_ptr(), part.nbytes)
            else:
                self._bytes[start + offset :][: part.nbytes].copy_(codec.flat_bytes(part))

    def collect(self, payload: int, results: int, room: int, size: int) -> memoryview:
        """The results of a call that has been answered: in place if that can be spared."""
        memory, room = self._memory[results : results + size], room + mmap.PAGESIZE
        with self._lock:
            self._arena.give_back(payload)
            if room <= self._lendable:
                self._lendable -= room
                loan = weakref.ref(memory, self._returned.append)
                self._loans[id(loan)] = loan, results, room, _forks
                return memory
        copied = memoryview(bytearray(memory))
        self.give_back(results)
        return copied
