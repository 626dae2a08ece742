"""Giving freed host memory back to the system."""

import ctypes


def trim() -> None:
    """glibc serves blocks of up to 32 MiB from its heaps, and by itself shrinks those only from
    the end. Whatever is freed below resident weights would go on counting as ours.
    """
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        malloc_trim(ctypes.c_size_t(0))
