"""The one exception that a call raises."""

import contextlib
import copy
from typing import Any

from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import REQUEST_ID, RETRY_AFTER

_CODES = {code.value[0]: code for code in StatusCode}


class Error(Exception):
    """A failed call. `code` is its gRPC status."""

    __module__ = "fp4serve_client"  # Tracebacks and pickles use the public name.

    retry_after: float | None = None  # After so many seconds, an overload or an upload may be over.
    request_id: str | None = None  # The server logs a call that it refuses under this id.

    def __init__(self, code: StatusCode, message: str) -> None:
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

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind and isinstance(error, OverflowError | TypeError | ValueError):
            raise invalid(f"{self._name}: {error}") from None


def with_message(error: Error, message: str) -> Error:
    """Return a copy, which has no traceback to keep tensors alive."""
    changed = copy.copy(error)
    changed.message = message
    changed.args = error.code, message
    return changed


def from_rpc(rpc: Any, address: str) -> Error:
    """Translate a failed RPC. One that a proxy or gRPC itself has reset becomes UNAVAILABLE.

    gRPC cancels the calls that a stopping or swamped server has not taken up. nginx resets a stream
    at its body limit, at its idle timeout, and when the server behind it dies.
    """
    error = Error(rpc.code(), rpc.details() or "")
    trailers = dict(rpc.trailing_metadata() or ())
    is_reset = error.code is StatusCode.CANCELLED or "RST_STREAM" in error.message
    is_from_server = REQUEST_ID in trailers
    if error.code is StatusCode.UNAVAILABLE or (is_reset and not is_from_server):
        error = unavailable(address, error.message)
    error.request_id = trailers.get(REQUEST_ID)
    with contextlib.suppress(KeyError, ValueError):  # A proxy may send a date.
        error.retry_after = float(trailers[RETRY_AFTER])
    return error


def from_code(code: int, message: str) -> Error:
    return Error(_CODES.get(code, StatusCode.UNKNOWN), message)


def from_failure(failure: pb.Failure) -> Error:
    error = from_code(failure.code, failure.message)
    error.retry_after = failure.retry_after or None
    error.request_id = failure.request_id or None
    return error


def unavailable(address: str, cause: object) -> Error:
    return Error(StatusCode.UNAVAILABLE, f"no server is answering at {address} ({cause})")


def invalid(message: str) -> Error:
    return Error(StatusCode.INVALID_ARGUMENT, message)


def precondition(message: str) -> Error:
    return Error(StatusCode.FAILED_PRECONDITION, message)


def is_version_mismatch(error: Error) -> bool:
    return error.code is StatusCode.FAILED_PRECONDITION and "requires version" in error.message


def expired() -> Error:
    return Error(StatusCode.DEADLINE_EXCEEDED, "the deadline passed")


def closed() -> Error:
    return Error(StatusCode.CANCELLED, "the client is closed")


def forked() -> Error:
    return precondition("this client was made before a fork: make one in each process")


def too_large(size: int, limit: int, remedy: str) -> Error:
    return Error(
        StatusCode.RESOURCE_EXHAUSTED,
        f"the tensors take {size} bytes, over the limit of {limit}: send fewer rows, upload "
        f"weights with put_weights, or {remedy}",
    )
