"""Ends a command on SIGTERM or Ctrl-C by raising an exception.

Unwinding stops child processes and removes a partial build. But the exception can land anywhere: a
destructor loses it, and a thread pool can be left holding a lock or raise another error. So
unwinding gets a few seconds, and cannot change the exit status.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

_UNWIND_SECONDS = 5


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """The handlers outlast the block, because Python waits for threads after it."""
    status = 0

    def unwind(number: int, _: object) -> NoReturn:
        nonlocal status
        if not status:
            status = 128 + number
            signal.signal(signal.SIGALRM, lambda *_: os._exit(status))
            signal.alarm(_UNWIND_SECONDS)  # Starting a timer thread would take locks.
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(status)

    for number in (signal.SIGTERM, signal.SIGINT):  # A script's & would leave SIGINT ignored.
        signal.signal(number, unwind)
    try:
        yield
    except Exception:
        if not status:
            raise
        sys.exit(status)
