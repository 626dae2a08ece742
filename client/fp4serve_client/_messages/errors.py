"""The one exception that a call raises."""

import contextlib
from typing import Any, cast

import grpc

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import REQUEST_ID, RETRY_AFTER

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Error(Exception):
    """A failed call. `code` is its gRPC status."""

    retry_after: float | None = None  # seconds, if the server was only busy
    request_id: str | None = None  # in the server's log, if it was the server that refused

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class argument:
    """What cannot even be sent fails as it would have on the server. A generator would be slow."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, OverflowError | TypeError | ValueError):
            raise Error(grpc.StatusCode.INVALID_ARGUMENT, f"{self._name}: {error}") from None


def from_rpc(error: grpc.RpcError, address: str) -> Error:
    code, message = error.code(), error.details() or ""
    trailers: dict[str, Any] = dict(cast("Any", error).trailing_metadata() or ())
    # gRPC itself cancels calls that the server has not taken up, when that stops or is swamped.
    was_dropped = code is grpc.StatusCode.CANCELLED and REQUEST_ID not in trailers
    is_away = code is grpc.StatusCode.UNAVAILABLE or was_dropped
    made = unavailable(address, message) if is_away else Error(code, message)
    made.request_id = trailers.get(REQUEST_ID)
    with contextlib.suppress(KeyError, ValueError):  # a proxy's may be a date
        made.retry_after = float(trailers[RETRY_AFTER])
    return made


def from_failure(failure: pb.Failure) -> Error:
    made = Error(_CODES.get(failure.code, grpc.StatusCode.UNKNOWN), failure.message)
    made.retry_after, made.request_id = failure.retry_after or None, failure.request_id or None
    return made


def unavailable(address: str, cause: object) -> Error:
    return Error(grpc.StatusCode.UNAVAILABLE, f"no server is answering at {address} ({cause})")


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
