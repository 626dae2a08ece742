"""Controls what the C library's allocator keeps, and what it gives back to the system."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MALLOC_OPTIONS = (
    (_M_TRIM_THRESHOLD, 512 << 20),
    (_M_TOP_PAD, 64 << 20),
    (_M_MMAP_THRESHOLD, 32 << 20),  # glibc refuses a higher one before version 2.35.
    (_M_MMAP_THRESHOLD, 65 << 20),  # gRPC copies a unary message of 64 MiB on the event loop.
)

_freeing = ThreadPoolExecutor(1, "free")


def free_on_thread(last_references: list[object]) -> None:
    """Empty the list off the event loop, since unmapping a gigabyte takes about 100 ms."""
    _freeing.submit(last_references.clear)


def keep_large_blocks() -> None:
    """Stop glibc mapping each large message afresh, since page faults cost more than the copy."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in _MALLOC_OPTIONS:
            mallopt(option, value)


def trim() -> None:
    """Release free pages. By itself glibc shrinks a heap only from its end, past any weights."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        malloc_trim(ctypes.c_size_t(0))
