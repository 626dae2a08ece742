"""Host memory that a GPU can copy to and from while the server goes on."""

import fcntl
import mmap
import os
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_proto.wire.memory import Arena

# A mapped file that is cut short kills its reader. The last seal keeps the client from adding more.
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
_LARGEST_SHARE = 3 / 4  # of the pool, so that a stalled stream cannot keep it from all others


class Span(NamedTuple):
    memory: memoryview  # which keeps the bytes alive
    address: int
    pinned: bool


def _span(tensor: Tensor, pinned: bool) -> Span:
    return Span(tensor.numpy().data, tensor.data_ptr(), pinned)


class Pool:
    """For calls over gRPC. It is pinned once, and a call that it has no room for is not."""

    def __init__(self, device: torch.device, size: int) -> None:
        size = size if device.type == "cuda" else 0
        self._whole = _span(torch.empty(size, dtype=torch.uint8, pin_memory=size > 0), True)
        self._arena, self._share = Arena(size), size * _LARGEST_SHARE
        self._owners: dict[int, object] = {}  # by the starts of their spans
        self._held: dict[object, int] = {}  # bytes, by their owners

    def take(self, size: int, owner: object) -> Span:
        held = self._held.get(owner, 0) + size
        if held > self._share or (start := self._arena.allocate(size)) is None:
            return _span(torch.empty(size, dtype=torch.uint8), False)
        self._owners[start], self._held[owner] = owner, held
        return Span(self._whole.memory[start : start + size], self._whole.address + start, True)

    def give_back(self, span: Span) -> None:
        if span.pinned:
            self._arena.free(start := span.address - self._whole.address)
            owner = self._owners.pop(start)
            if held := self._held.pop(owner, 0) - len(span.memory):
                self._held[owner] = held


class Region:
    """Shared with one client. Making it and closing it take milliseconds."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._device = device
        self.descriptor = os.memfd_create("fp4serve", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(self.descriptor, size)
            fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, _SEALS)
            mapped = torch.frombuffer(mmap.mmap(self.descriptor, size), dtype=torch.uint8)
            self.whole = _span(mapped, device.type == "cuda")
            if self.whole.pinned:
                self._ask_cuda("cudaHostRegister", size, 0)
        except BaseException:
            os.close(self.descriptor)
            raise

    def close(self) -> None:
        """Once no copy touches it. The pages are freed when the client has let go of them too."""
        os.close(self.descriptor)
        if self.whole.pinned:
            self._ask_cuda("cudaHostUnregister")
        del self.whole

    def _ask_cuda(self, function: str, *arguments: int) -> None:
        with torch.cuda.device(self._device):
            call = getattr(torch.cuda.cudart(), function)
            torch.cuda.check_error(call(self.whole.address, *arguments))
