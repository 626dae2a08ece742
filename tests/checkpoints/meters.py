"""Measures of what code costs, none of which counts time spent waiting for a busy machine."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
import time
import tracemalloc
from unittest import mock

import pytest
import torch


@contextlib.contextmanager
def cpu_limit(seconds):
    """Interrupts a loop or a regular expression."""
    handler = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail(f"over {seconds} s of CPU"))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def cpu_seconds(work):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the others would spin while they wait
    gc.disable()  # what a collection costs depends on the tests that came before
    try:
        started = time.process_time()
        work()
        return time.process_time() - started
    finally:
        gc.enable()
        torch.set_num_threads(threads)


def calls(work):
    """Of Python and C functions, in this thread and in those that it starts."""
    events = itertools.count()

    def count(*_):
        next(events)

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return next(events) // 2  # a call, and its return


def python_bytes(work):
    """At the peak. Once in a while, that takes in the growth of Python's table of strings."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def tensor_bytes(work):
    """Of all the tensors that are made to be read into, which `tracemalloc` does not see."""
    sizes, empty = [], torch.empty

    def allocate(*shape, **options):
        sizes.append((tensor := empty(*shape, **options)).nbytes)
        return tensor

    with mock.patch.object(torch, "empty", allocate):
        work()
    return sum(sizes)
