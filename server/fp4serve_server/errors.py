"""Failures that are the caller's or the operator's to mend."""

import contextlib
from collections.abc import Iterator

from grpc import StatusCode


class StartupError(RuntimeError):
    """The server cannot start as it was told to."""


class RequestError(Exception):
    """Ends one call with a status."""

    def __init__(self, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


@contextlib.contextmanager
def field(name: str) -> Iterator[None]:
    """Blames a failed check on a field of the request. Nested, the names form a path."""
    try:
        yield
    except _FieldError as error:
        raise _FieldError(f"{name}.{error}", error.code) from None
    except RequestError as error:
        raise _FieldError(f"{name}: {error}", error.code) from None
    except (TypeError, ValueError) as error:
        raise _FieldError(f"{name}: {error}") from None


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """For checks whose messages name their fields already."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise RequestError(str(error)) from None


class _FieldError(RequestError):
    """Its message starts with a path."""
