"""What a caller is told when a call fails."""

import traceback
from typing import NamedTuple

from grpc import StatusCode

from fp4serve_proto.wire.text import shortened

# A client cancels at its own deadline, which the wire rounds up by as much as 1%.
_DEADLINE_ROUNDING = 0.01
_DEADLINE_SLACK_SECONDS = 0.01
_MAX_MESSAGE_BYTES = 2000  # Escaping can triple them, and clients take 8 KiB of trailers.
# Neither the CPU's allocator nor the CUDA runtime has an exception type for it.
_OUT_OF_MEMORY_TEXTS = ("CPUAllocator", "out of memory")
_INVALID = StatusCode.INVALID_ARGUMENT


class Status(NamedTuple):
    code: StatusCode
    message: str
    retry_after: float = 0.0  # seconds, if the server is only busy
    traceback: str = ""  # It describes a bug of ours, and goes only to the log.


OK = Status(StatusCode.OK, "")
EXPIRED = Status(StatusCode.DEADLINE_EXCEEDED, "the deadline passed")
CANCELLED = Status(StatusCode.CANCELLED, "the caller gave up")
STALLED = Status(
    StatusCode.DEADLINE_EXCEEDED, "the caller's GPU did not finish writing the request"
)
STOPPING = Status(StatusCode.UNAVAILABLE, "the server is stopping")
DEVICE_FAILED = Status(StatusCode.UNAVAILABLE, "the server's device has failed, and it is exiting")
REVOKED = Status(StatusCode.UNAVAILABLE, "the token that began this has been revoked")
EVICTED = Status(StatusCode.UNAVAILABLE, "this idle stream was closed to make room for another")


class RequestError(Exception):
    """Ends one call, with a status or with the parts of a new one."""

    def __init__(
        self, reason: Status | str, code: StatusCode = _INVALID, retry_after: float = 0.0
    ) -> None:
        super().__init__(reason)
        if isinstance(reason, str):
            reason = Status(code, shortened(reason, _MAX_MESSAGE_BYTES), retry_after)
        self.status = reason


class field:
    """Blames a failed check on a field of the request. Nested names form a path.

    With no name, it serves checks whose messages name their fields already. It is a class because
    a generator would cost each call several microseconds.
    """

    __slots__ = ("_name",)

    def __init__(self, name: str = "") -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, RequestError | TypeError | ValueError):
            code = error.status.code if isinstance(error, RequestError) else _INVALID
            separator = "." if isinstance(error, _FieldError) else ": "
            raise _FieldError(f"{self._name}{self._name and separator}{error}", code) from None


class _FieldError(RequestError):
    """Its message starts with the path of a field."""


def status_of(error: Exception) -> Status:
    if isinstance(error, RequestError):
        return error.status
    if is_out_of_memory(error):
        cause = str(error) or "host memory could not be allocated"
        message = shortened(f"the server is out of memory: {cause}", _MAX_MESSAGE_BYTES)
        return Status(StatusCode.RESOURCE_EXHAUSTED, message)
    trace = "".join(traceback.format_exception(error))
    return Status(StatusCode.INTERNAL, f"{type(error).__name__}: see the server's log", 0, trace)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(s in str(error) for s in _OUT_OF_MEMORY_TEXTS)


def cancellation_status(elapsed: float, left: float | None) -> Status:
    """Tell a client that gave up from one whose deadline passed, by the seconds it had left."""
    expired = left is not None and left <= elapsed * _DEADLINE_ROUNDING + _DEADLINE_SLACK_SECONDS
    return EXPIRED if expired else CANCELLED
