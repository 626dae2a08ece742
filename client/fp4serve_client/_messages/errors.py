"""The one exception that a call raises."""

import contextlib
from typing import Any, cast

import grpc

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import REQUEST_ID, RETRY_AFTER

NO_RESPONSE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)

_RESETS = ("RST_STREAM", "Stream removed")
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Error(Exception):
    """A failed call. `code` is its gRPC status."""

    retry_after: float | None = None  # An overloaded server asks for a wait of so many seconds.
    request_id: str | None = None  # The server's log has a call that it refused under this id.

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class argument:
    """Makes an argument that cannot even be sent fail as it would have on the server."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, OverflowError | TypeError | ValueError):
            raise invalid(f"{self._name}: {error}") from None


def was_reset(error: grpc.RpcError) -> bool:
    """Whether a proxy or gRPC itself ended an RPC. Every status from our server has a request id.

    gRPC cancels the calls that a stopping or swamped server has not taken up. A proxy such as nginx
    resets a stream at its body limit, at its idle timeout, and when the server behind it dies.
    """
    if REQUEST_ID in _trailers(error):
        return False
    details = error.details() or ""
    is_reset = error.code() is grpc.StatusCode.INTERNAL and any(it in details for it in _RESETS)
    return is_reset or error.code() is grpc.StatusCode.CANCELLED


def _trailers(error: grpc.RpcError) -> dict[str, str]:
    return dict(cast("Any", error).trailing_metadata() or ())


def from_rpc(error: grpc.RpcError, address: str) -> Error:
    message = error.details() or ""
    is_unreachable = error.code() is grpc.StatusCode.UNAVAILABLE or was_reset(error)
    made = unavailable(address, message) if is_unreachable else Error(error.code(), message)
    trailers = _trailers(error)
    made.request_id = trailers.get(REQUEST_ID)
    with contextlib.suppress(KeyError, ValueError):  # A proxy may send a date.
        made.retry_after = float(trailers[RETRY_AFTER])
    return made


def from_failure(failure: pb.Failure) -> Error:
    made = Error(_CODES.get(failure.code, grpc.StatusCode.UNKNOWN), failure.message)
    made.retry_after = failure.retry_after or None
    made.request_id = failure.request_id or None
    return made


def unavailable(address: str, cause: object) -> Error:
    return Error(grpc.StatusCode.UNAVAILABLE, f"no server is answering at {address} ({cause})")


def interrupted(address: str) -> Error:
    return unavailable(address, "the client was interrupted, and is reconnecting")


def invalid(message: str) -> Error:
    return Error(grpc.StatusCode.INVALID_ARGUMENT, message)


def expired() -> Error:
    return Error(grpc.StatusCode.DEADLINE_EXCEEDED, "the deadline passed")


def closed() -> Error:
    return Error(grpc.StatusCode.CANCELLED, "the client is closed")


def too_large(size: int, limit: int, remedy: str) -> Error:
    return Error(
        grpc.StatusCode.RESOURCE_EXHAUSTED,
        f"the tensors take {size} bytes, over the limit of {limit}: send fewer rows, upload "
        f"weights with put_weights, or {remedy}",
    )
