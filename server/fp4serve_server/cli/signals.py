"""Ending a command on SIGTERM or Ctrl-C.

It unwinds, which stops child processes and removes a half-made build. But the exception can land
anywhere: in a destructor it is lost, and inside a thread pool it can leave a lock held for ever or
turn into another error. So unwinding gets a few seconds, and cannot change the exit status.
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
    """The handlers outlast the block, since Python then waits for threads."""
    status = 0

    def unwind(number: int, _: object) -> NoReturn:
        nonlocal status
        if not status:
            status = 128 + number
            signal.signal(signal.SIGALRM, lambda *_: os._exit(status))
            signal.alarm(_UNWIND_SECONDS)  # starting a timer's thread would take locks
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(status)

    for number in (signal.SIGTERM, signal.SIGINT):  # a script's & leaves SIGINT ignored
        signal.signal(number, unwind)
    try:
        yield
    except Exception:
        if not status:
            raise
        sys.exit(status)
