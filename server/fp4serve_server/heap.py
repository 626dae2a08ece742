"""Controls what the C library's allocator keeps, and what it gives back to the system."""

import asyncio
import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import torch

_MESSAGE_BYTES = 64 << 20  # This is the default limit. A higher one gets no larger reserve.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MALLOC_OPTIONS = (
    (_M_TRIM_THRESHOLD, 512 << 20),  # It must exceed the reserve, or glibc would give that back.
    (_M_TOP_PAD, 64 << 20),
    (_M_MMAP_THRESHOLD, 32 << 20),  # glibc refuses a higher one before version 2.35.
    (_M_MMAP_THRESHOLD, _MESSAGE_BYTES + (1 << 20)),
)
# gRPC copies a request twice and a response once, and a CPU server needs a fourth for the payload.
_RESERVED_MESSAGES, _RESERVED_BLOCKS = 4, 256

_libc = ctypes.CDLL(None)
# The event loop calls this many times in a row, so it keeps the GIL.
_malloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc))
_freeing = ThreadPoolExecutor(1, "free")


def free_on_thread(last_references: list[object]) -> None:
    """Empty the list off the event loop, since unmapping a gigabyte takes about 100 ms."""
    _freeing.submit(last_references.clear)


def keep_large_blocks() -> None:
    """Stop glibc mapping each large message afresh, since page faults cost more than the copy."""
    for option, value in _MALLOC_OPTIONS:
        _libc.mallopt(option, value)


def trim() -> None:
    """Release free pages. By itself glibc shrinks a heap only from its end, past any weights."""
    _libc.malloc_trim(ctypes.c_size_t(0))


async def trim_to_reserve(message_bytes: int) -> None:
    """Trim, but leave free pages mapped, so that gRPC's copies take no faults on this event loop.

    Each thread allocates from its own heap, so the loop picks the blocks. They are small, so that
    they fill the heap's holes first, as gRPC will, and they merge again once they are freed.
    """
    size = _RESERVED_MESSAGES * min(message_bytes, _MESSAGE_BYTES) // _RESERVED_BLOCKS
    addresses = [address for _ in range(_RESERVED_BLOCKS) if (address := _malloc(size))]

    def map_and_trim() -> None:
        for address in addresses:  # torch releases the GIL while the pages fault.
            block = (ctypes.c_char * size).from_address(address)
            torch.frombuffer(block, dtype=torch.uint8)[:: mmap.PAGESIZE].zero_()
        trim()
        for address in addresses:
            _libc.free(ctypes.c_void_p(address))

    await asyncio.to_thread(map_and_trim)
