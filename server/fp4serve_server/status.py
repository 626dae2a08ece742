"""What a caller is told when a call fails."""

import traceback
from typing import NamedTuple

import torch
from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.errors import RequestError, shortened

# A client cancels at its own deadline, which the wire rounds up by as much as 1%.
_DEADLINE_ROUNDING = 0.01
_DEADLINE_SLACK_SECONDS = 0.01
_MAX_MESSAGE_BYTES = 2000  # Escaping can triple them, and clients take 8 KiB of trailers.
# Neither the CPU's allocator nor the CUDA runtime has an exception type for it.
_OUT_OF_MEMORY_TEXTS = ("CPUAllocator", "out of memory")


class Status(NamedTuple):
    code: StatusCode
    message: str
    retry_after: float = 0.0  # seconds, if the server is only busy
    traceback: str = ""  # It describes a bug of ours, and goes only to the log.

    def as_failure(self) -> pb.Failure:
        code = self.code.value[0]
        return pb.Failure(code=code, message=self.message, retry_after=self.retry_after)


class StatusError(Exception):
    """Carries a status that has been decided already."""

    def __init__(self, status: Status) -> None:
        self.status = status


OK = Status(StatusCode.OK, "")
EXPIRED = Status(StatusCode.DEADLINE_EXCEEDED, "the deadline passed")
CANCELLED = Status(StatusCode.CANCELLED, "the caller gave up")
STOPPING = Status(StatusCode.UNAVAILABLE, "the server is stopping")
DEVICE_FAILED = Status(StatusCode.UNAVAILABLE, "the server's device has failed, and it is exiting")
REVOKED = Status(StatusCode.UNAVAILABLE, "the token that began this has been revoked")
EVICTED = Status(StatusCode.UNAVAILABLE, "this idle stream was closed to make room for another")


def status_of(error: Exception) -> Status:
    if isinstance(error, StatusError):
        return error.status
    if isinstance(error, RequestError):
        return Status(error.code, shortened(str(error), _MAX_MESSAGE_BYTES), error.retry_after)
    if is_out_of_memory(error):
        cause = str(error) or "host memory could not be allocated"
        message = shortened(f"the server is out of memory: {cause}", _MAX_MESSAGE_BYTES)
        return Status(StatusCode.RESOURCE_EXHAUSTED, message)
    trace = "".join(traceback.format_exception(error))
    return Status(StatusCode.INTERNAL, f"{type(error).__name__}: see the server's log", 0, trace)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(s in str(error) for s in _OUT_OF_MEMORY_TEXTS)


def cancellation_status(elapsed: float, left: float | None) -> Status:
    """Tell a client that gave up from one whose deadline passed, by the seconds it had left."""
    expired = left is not None and left <= elapsed * _DEADLINE_ROUNDING + _DEADLINE_SLACK_SECONDS
    return EXPIRED if expired else CANCELLED
