"""Failures that the caller or the operator can mend."""

import contextlib
from collections.abc import Iterator

from grpc import StatusCode

_GAP = b" [...] "


def shortened(message: str, max_bytes: int) -> str:
    """Cut out the middle, since a message starts with its subject and ends with the reason."""
    data = message.encode(errors="backslashreplace")
    kept = (max_bytes - len(_GAP)) // 2
    if len(data) > max_bytes:
        data = data[:kept] + _GAP + data[-kept:]
    return data.decode(errors="ignore")


class StartupError(RuntimeError):
    """The server cannot start as it was told to."""


@contextlib.contextmanager
def as_startup_error() -> Iterator[None]:
    """Report a ValueError, such as one about a device, a kernel or a file, as a StartupError."""
    try:
        yield
    except ValueError as error:
        raise StartupError(str(error)) from None


class RequestError(Exception):
    """Ends one call with a status. A `retry_after`, in seconds, says that the server is busy."""

    def __init__(
        self, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT, retry_after: float = 0.0
    ) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after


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
            code = error.code if isinstance(error, RequestError) else StatusCode.INVALID_ARGUMENT
            separator = "." if isinstance(error, _FieldError) else ": "
            raise _FieldError(f"{self._name}{self._name and separator}{error}", code) from None


class _FieldError(RequestError):
    """Its message starts with the path of a field."""
