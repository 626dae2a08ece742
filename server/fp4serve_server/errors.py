"""Failures that are the caller's or the operator's to mend."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

_Request = TypeVar("_Request", bound=Message)


class StartupError(RuntimeError):
    """The server cannot start as it was told to."""


class RequestError(Exception):
    """Ends one call with a status."""

    def __init__(self, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


class field:
    """Blames a failed check on a field of the request. Nested, the names form a path.

    With no name, it is for checks whose messages name their fields already. It is a class because
    a generator would cost each call several µs.
    """

    __slots__ = ("_name",)

    def __init__(self, name: str = "") -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, RequestError | TypeError | ValueError):
            code = error.code if isinstance(error, RequestError) else StatusCode.INVALID_ARGUMENT
            joint = "." if isinstance(error, _FieldError) else ": "
            raise _FieldError(f"{self._name}{self._name and joint}{error}", code) from None


def parse(kind: type[_Request], data: bytes) -> _Request:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise malformed(kind, data) from None


def malformed(kind: type[Message], data: bytes) -> RequestError:
    return RequestError(f"these {len(data)} bytes are not a valid {kind.__name__}")


class _FieldError(RequestError):
    """Its message starts with a path."""
