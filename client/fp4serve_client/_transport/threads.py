"""Lets the client's threads and gRPC's end before an exiting Python kills them.

One that is killed inside torch aborts the process. One that is killed holding a gRPC lock hangs it,
because the finalisers of RPCs and channels take those locks.
"""

import gc
import sys
import threading
import time
import traceback
from types import FrameType

_MODULES = ("fp4serve_client.", "grpc._channel")
_MAX_WAIT_SECONDS = 1.0  # The threads of the program's own RPCs look the same, and may never end.


def wait_for_threads() -> None:
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    ours: set[int] = set()
    while time.monotonic() < deadline:
        ours = {id for id, frame in _other_threads().items() if id in ours or _is_ours(frame)}
        if not ours:
            return
        time.sleep(0.001)


def _other_threads() -> dict[int, FrameType]:
    gc.disable()  # Before CPython 3.11.9, a collection inside the next call can deadlock.
    frames = sys._current_frames()
    gc.enable()
    del frames[threading.get_ident()]
    return frames


def _is_ours(innermost: FrameType) -> bool:
    stack = traceback.walk_stack(innermost)
    return any(frame.f_globals.get("__name__", "").startswith(_MODULES) for frame, _ in stack)
