"""The failure that an operator can mend."""

import contextlib
from collections.abc import Iterator


class StartupError(RuntimeError):
    """The server cannot start as it was told to."""


@contextlib.contextmanager
def as_startup_error() -> Iterator[None]:
    """Report a ValueError, such as one about a device, a kernel or a file, as a StartupError."""
    try:
        yield
    except ValueError as error:
        raise StartupError(str(error)) from None
