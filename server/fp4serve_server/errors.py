"""The failure that an operator can mend, and a bound on the length of any failure's message."""

import contextlib
from collections.abc import Iterator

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
