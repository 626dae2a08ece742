"""The one exception that a call raises."""

import grpc

from fp4serve_proto.v1 import fp4serve_pb2 as pb

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Error(Exception):
    """A failed call. `code` is its gRPC status."""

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
    message = error.details() or ""
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        return unavailable(address, message)
    return Error(error.code(), message)


def from_failure(failure: pb.Failure) -> Error:
    return Error(_CODES.get(failure.code, grpc.StatusCode.UNKNOWN), failure.message)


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
