"""What a caller is told when a call fails."""

import traceback
from typing import NamedTuple

import torch
from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.errors import BusyError, RequestError

# A client cancels at its own deadline, which the wire rounds up by as much as 1%.
_DEADLINE_ROUNDING = 0.01
_DEADLINE_SLACK_SECONDS = 0.01
_LONGEST_MESSAGE = 2000  # bytes: escaping can triple them, and clients take 8 KiB of trailers

# Neither the CPU's allocator nor the CUDA runtime has an exception of its own for it.
_OUT_OF_MEMORY = ("CPUAllocator", "out of memory")


class Status(NamedTuple):
    code: StatusCode
    message: str
    retry_after: float = 0.0  # seconds, if the server is only busy
    trace: str = ""  # of a fault of ours, for the log alone

    def as_failure(self) -> pb.Failure:
        code, message, retry_after, _ = self
        return pb.Failure(code=code.value[0], message=message, retry_after=retry_after)


class FailedError(Exception):
    """Carries a status that has been decided already."""

    def __init__(self, status: Status) -> None:
        self.status = status


OK = Status(StatusCode.OK, "")
EXPIRED = Status(StatusCode.DEADLINE_EXCEEDED, "the deadline passed")
CANCELLED = Status(StatusCode.CANCELLED, "the caller gave up")
STOPPING = Status(StatusCode.UNAVAILABLE, "the server is stopping")
BROKEN = Status(StatusCode.UNAVAILABLE, "the server's device has failed, and it is exiting")
REVOKED = Status(StatusCode.UNAVAILABLE, "the token that began this has been revoked")


def status_of(error: Exception) -> Status:
    if isinstance(error, FailedError):
        return error.status
    if isinstance(error, BusyError):
        return Status(error.code, str(error), error.retry_after)
    if isinstance(error, RequestError):
        return Status(error.code, _shortened(str(error)))
    if is_out_of_memory(error):
        message = _shortened(f"the server is out of memory: {error}")
        return Status(StatusCode.RESOURCE_EXHAUSTED, message)
    trace = "".join(traceback.format_exception(error))
    return Status(StatusCode.INTERNAL, f"{type(error).__name__}: see the server's log", 0, trace)


def is_out_of_memory(error: Exception) -> bool:
    is_said = isinstance(error, RuntimeError) and any(s in str(error) for s in _OUT_OF_MEMORY)
    return is_said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def why_cancelled(elapsed: float, left: float | None) -> Status:
    expired = left is not None and left <= elapsed * _DEADLINE_ROUNDING + _DEADLINE_SLACK_SECONDS
    return EXPIRED if expired else CANCELLED


def _shortened(message: str) -> str:
    """It may quote a caller's text, which can be of any length."""
    if len(data := message.encode()) <= _LONGEST_MESSAGE:
        return message
    half = _LONGEST_MESSAGE // 2
    return (data[:half] + b" ... " + data[-half:]).decode(errors="ignore")
