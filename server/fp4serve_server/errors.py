"""Failures that are the caller's or the operator's to mend."""

import contextlib
from collections.abc import Iterator

from grpc import StatusCode


class StartupError(RuntimeError):
    """The server cannot start as it was told to."""


@contextlib.contextmanager
def as_startup_error() -> Iterator[None]:
    """For a setting that names a device, a kernel or a file that will not do."""
    try:
        yield
    except ValueError as error:
        raise StartupError(str(error)) from None


class RequestError(Exception):
    """Ends one call with a status."""

    def __init__(self, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


class BusyError(RequestError):
    """The same call can succeed once others have ended."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(f"the server is busy: {message}", StatusCode.RESOURCE_EXHAUSTED)
        self.retry_after = retry_after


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


class _FieldError(RequestError):
    """Its message starts with a path."""
