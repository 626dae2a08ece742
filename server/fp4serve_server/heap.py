"""Controls what the C library's allocator keeps, and what it gives back to the system."""

import asyncio
import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import torch

from fp4serve_kernels.runtime import HOST_MEMORY

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# gRPC copies a request twice and a response once, and a CPU server needs a fourth for the payload.
_RESERVED_MESSAGES, _RESERVED_BLOCKS = 4, 256

_libc = ctypes.CDLL(None)
# The event loop calls this many times in a row, so it keeps the GIL.
_malloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc))
_freeing = ThreadPoolExecutor(1, "free")


def free_on_thread(last_references: list[object]) -> None:
    """Empty the list off the event loop, since unmapping a gigabyte takes about 100 ms."""
    _freeing.submit(last_references.clear)


def trim() -> None:
    """Release free pages. By itself glibc shrinks a heap only from its end, past any weights."""
    _libc.malloc_trim(ctypes.c_size_t(0))


class Reserve:
    """Free pages that stay mapped, so that gRPC's copies take no page faults on the event loop."""

    def __init__(self, message_bytes: int) -> None:
        self._block_bytes = _RESERVED_MESSAGES * message_bytes // _RESERVED_BLOCKS
        self._slack = max(32 << 20, message_bytes // 2)  # Fewer bytes are not worth a refill.
        self._held_bytes = self._bytes_since_refill = 0
        self._refilling: asyncio.Task[None] | None = None
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)  # glibc would otherwise give the reserve back.
        _libc.mallopt(_M_TOP_PAD, 64 << 20)
        # A block over the threshold is mapped afresh. Before 2.35, glibc refuses one over 32 MiB.
        for threshold in sorted([32 << 20, message_bytes + (1 << 20)]):
            _libc.mallopt(_M_MMAP_THRESHOLD, threshold)

    async def wait(self) -> None:
        """Return once gRPC may copy a message. Calls that come one at a time need no refill."""
        while self._refilling or min(self._held_bytes, self._bytes_since_refill) > self._slack:
            self._refilling = self._refilling or asyncio.create_task(self._refill_for_waiters())
            await asyncio.shield(self._refilling)

    def hold(self, nbytes: int) -> None:
        """Count a message as using the reserve until the current task ends."""

        def release(_: object) -> None:
            self._held_bytes -= nbytes

        cast("asyncio.Task[None]", asyncio.current_task()).add_done_callback(release)
        self._held_bytes += nbytes
        self._bytes_since_refill += nbytes

    async def refill(self, should_trim: bool = False) -> None:
        """Map the reserve's pages, and with `should_trim` release all other free ones."""
        # Each thread allocates from its own heap, so the loop picks the blocks. They are small, so
        # that they fill the heap's holes first, as gRPC will, and they merge once they are freed.
        size = self._block_bytes
        addresses = [address for _ in range(_RESERVED_BLOCKS) if (address := _malloc(size))]

        def map_pages() -> None:
            for address in addresses:  # torch releases the GIL while the pages fault.
                block = HOST_MEMORY[address : address + size]
                torch.frombuffer(block, dtype=torch.uint8)[:: mmap.PAGESIZE].zero_()
            if should_trim:
                trim()
            for address in addresses:
                _libc.free(ctypes.c_void_p(address))

        await asyncio.to_thread(map_pages)

    async def _refill_for_waiters(self) -> None:
        try:
            await self.refill()
        finally:
            self._refilling, self._bytes_since_refill = None, 0
