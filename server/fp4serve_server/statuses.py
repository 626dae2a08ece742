"""What a caller is told when a call fails."""

import logging
from typing import NamedTuple

import torch
from grpc import StatusCode

from fp4serve_server.errors import RequestError

# A client cancels at its own deadline, which the wire rounds up by as much as 1%.
_DEADLINE_ROUNDING = 0.01
_DEADLINE_SLACK_SECONDS = 0.01

_log = logging.getLogger(__name__)


class Status(NamedTuple):
    code: StatusCode
    message: str


EXPIRED = Status(StatusCode.DEADLINE_EXCEEDED, "the deadline passed")
CANCELLED = Status(StatusCode.CANCELLED, "the caller gave up")
STOPPING = Status(StatusCode.UNAVAILABLE, "the server is stopping")


def status_of(error: Exception) -> Status:
    if isinstance(error, RequestError):
        return Status(error.code, str(error))
    # On the CPU, torch has no exception of its own for this.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error):
        return Status(StatusCode.RESOURCE_EXHAUSTED, f"the server is out of memory: {error}")
    _log.error("a call failed", exc_info=error)
    return Status(StatusCode.INTERNAL, f"{type(error).__name__}: see the server's log")


def why_cancelled(elapsed: float, left: float | None) -> Status:
    expired = left is not None and left <= elapsed * _DEADLINE_ROUNDING + _DEADLINE_SLACK_SECONDS
    return EXPIRED if expired else CANCELLED
