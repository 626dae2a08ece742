"""Tunes the process as a whole, and ends it."""

import contextlib
import logging
import os
import resource
import sys
import threading
from typing import NoReturn

import torch

from fp4serve_server.observability import logs

_SWITCH_SECONDS = 50e-6

_log = logging.getLogger(__name__)


def tune(device: torch.device) -> None:
    # By default a scrape or an upload keeps the GIL for 5 ms each time that the loop lets go of it.
    sys.setswitchinterval(_SWITCH_SECONDS)
    if device.type == "cuda":
        torch.set_num_threads(1)  # The host only copies and checks, so a pool would be slower.
    # The usual 1,024 descriptors could all go to connections, and leave none for the store.
    with contextlib.suppress(OSError, ValueError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def exit_within(seconds: float, status: int) -> None:
    """Force an exit after this long, since Python would wait for a thread that is still busy."""

    def leave() -> None:
        _log.warning("exiting without waiting for work that is still running")
        exit_now(status)

    timer = threading.Timer(seconds, leave)
    timer.daemon = True
    timer.start()


def exit_now(status: int) -> NoReturn:
    """Exit without running destructors, which would wait for the GPU."""
    logs.flush()
    os._exit(status)
