"""Measures of what code costs, none of which counts time spent waiting for a busy machine."""

import contextlib
import gc
import signal
import time
import tracemalloc
from unittest import mock

import pytest
import torch


@contextlib.contextmanager
def cpu_limit(seconds):
    """Fail the test after this much CPU time, even inside a regular expression."""
    handler = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail(f"over {seconds} s of CPU"))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def cpu_seconds(work):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Other threads would spin while they wait.
    gc.disable()  # A collection's cost depends on the tests that came before.
    try:
        started = time.process_time()
        work()
        return time.process_time() - started
    finally:
        gc.enable()
        torch.set_num_threads(threads)


def python_bytes(work):
    """Return the peak. Now and then, that includes the growth of Python's string table."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def tensor_bytes(work):
    """Add up the tensors that are allocated to read into, which `tracemalloc` does not see."""
    sizes, empty = [], torch.empty

    def allocate(*shape, **options):
        sizes.append((tensor := empty(*shape, **options)).nbytes)
        return tensor

    with mock.patch.object(torch, "empty", allocate):
        work()
    return sum(sizes)
