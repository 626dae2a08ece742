"""The one exception that a call raises."""

import contextlib
from collections.abc import Iterator

import grpc


class Error(Exception):
    """A failed call. `code` is its gRPC status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


@contextlib.contextmanager
def argument(name: str) -> Iterator[None]:
    """What cannot even be sent fails as it would have on the server."""
    try:
        yield
    except (OverflowError, TypeError, ValueError) as error:
        raise Error(grpc.StatusCode.INVALID_ARGUMENT, f"{name}: {error}") from None
