"""Keeps a forked child out of gRPC, which aborts if another thread was inside it at the fork."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from grpc import StatusCode

from fp4serve_client._messages.errors import Error

_LEAVE_SECONDS = 1.0

# Each use of gRPC that is in progress has a function that asks it to end, and says if it will.
users: dict[object, Callable[[], bool]] = {}
_is_broken = False


@contextlib.contextmanager
def using_grpc(end_if_idle: Callable[[], bool] = bool) -> Iterator[None]:
    token = object()
    try:
        users[token] = end_if_idle
        yield
    finally:
        users.pop(token, None)


def check_grpc_is_usable() -> None:
    if _is_broken:
        raise Error(
            StatusCode.FAILED_PRECONDITION,
            "this process was forked during a call, which gRPC does not survive: fork between "
            "calls, or use the spawn start method",
        )


def _end_idle_streams() -> None:
    """An open stream keeps a thread inside gRPC. The parent's next call opens another."""
    leaving = {token for token, end_if_idle in users.copy().items() if end_if_idle()}
    deadline = time.monotonic() + _LEAVE_SECONDS
    while leaving & users.keys() and time.monotonic() < deadline:
        time.sleep(0.001)


def _after_fork_in_child() -> None:
    global _is_broken
    _is_broken |= bool(users)
    users.clear()


os.register_at_fork(before=_end_idle_streams, after_in_child=_after_fork_in_child)
