"""The host memory behind payloads and results: views, allocation, and a shared buffer's arena."""

import ctypes
import functools
import math
import mmap
from bisect import bisect
from collections.abc import Sequence

import torch
from torch import Tensor

from fp4serve_kernels.runtime import HOST_MEMORY, dense_copy, is_dense

_BLOCK_ALIGNMENT = 256

# These bound glibc's threshold for mapping a block afresh. The upper one leaves room for a header.
_MIN_MAPPED_BYTES, _MAX_THRESHOLD_BYTES = 128 << 10, 31 << 20
_MIN_HUGE_PAGE_BYTES = 4 << 20

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _TensorMemory(ctypes.c_ubyte * (1 << 46)):  # type: ignore[misc]
    """Exposes memory from some address on, and keeps the tensor that owns it alive."""


def host_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes in row-major order. A dense tensor in host memory is not copied."""
    if not (tensor.is_cpu and is_dense(tensor)):
        tensor = dense_copy(tensor, "cpu")
    nbytes = tensor.nbytes
    if not nbytes:
        return memoryview(bytearray())
    memory = _TensorMemory.from_address(tensor.data_ptr())  # numpy would take five torch calls.
    memory.owner = tensor
    return memoryview(memory).cast("B")[:nbytes]


def borrowed_bytes(tensor: Tensor) -> memoryview:
    """Return what `host_bytes` would, but in a view that may not keep the tensor alive."""
    address = tensor.data_ptr() if tensor.is_cpu and is_dense(tensor) else 0
    return HOST_MEMORY[address : address + tensor.nbytes] if address else host_bytes(tensor)


def tensor_from_buffer(
    memory: memoryview, dtype: torch.dtype, shape: Sequence[int], offset: int = 0
) -> Tensor:
    """View `memory` as a tensor, which keeps the memoryview itself alive."""
    count = math.prod(shape)
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(shape)


def new_result(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Allocate an ordinary tensor that takes few page faults, which cost more than filling it."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    size = tensor.nbytes
    if size >= _MIN_MAPPED_BYTES and tensor.is_cpu:
        _raise_malloc_thresholds(min(4 << size.bit_length(), _MAX_THRESHOLD_BYTES))
        if size >= _MIN_HUGE_PAGE_BYTES:  # Unlike numpy, torch does not ask for huge pages.
            start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
            _madvise(start, size - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _raise_malloc_thresholds(size: int) -> None:
    """Free a block of this size, since glibc trims its heap at twice the largest one it has freed.

    Twice a result's own size is too little. torch's aligned allocation cannot reuse a freed block
    of the same size, so a loop of calls would keep growing and trimming the heap. Unlike `mallopt`,
    this overrides none of the program's own settings.
    """
    torch.empty(size, dtype=torch.uint8, device="cpu")


def padded(size: int) -> int:
    """Round a size up to the alignment of an arena's blocks."""
    return size + -size % _BLOCK_ALIGNMENT


class Arena:
    """Allocates blocks of one buffer by offset. It is not thread-safe.

    It takes the first hole that fits, so that a light load keeps to the same warm pages.
    """

    def __init__(self, size: int) -> None:
        self._hole_starts = [0]
        self._hole_ends = [size - size % _BLOCK_ALIGNMENT]
        self._block_ends: dict[int, int] = {}

    def allocate(self, size: int) -> int | None:
        """Return the offset of a new block, or None if no hole is large enough."""
        size = padded(size) or _BLOCK_ALIGNMENT
        starts, ends = self._hole_starts, self._hole_ends
        for index, start in enumerate(starts):
            end = start + size
            if end <= ends[index]:
                if end == ends[index]:
                    del starts[index], ends[index]
                else:
                    starts[index] = end
                self._block_ends[start] = end
                return start
        return None

    def free(self, start: int) -> None:
        end = self._block_ends.pop(start)
        starts, ends = self._hole_starts, self._hole_ends
        index = bisect(starts, start)
        if index < len(starts) and starts[index] == end:
            starts[index] = start
        else:
            starts.insert(index, start)
            ends.insert(index, end)
        if index and ends[index - 1] == start:
            del starts[index], ends[index - 1]
