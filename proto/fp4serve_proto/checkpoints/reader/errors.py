"""Errors that describe a checkpoint's faults."""

import contextlib
from collections.abc import Iterator

from fp4serve_proto.wire.text import printable, shortened

_MAX_SHOWN = 4
_MAX_LINE_BYTES = 1500


def sanitize(text: str) -> str:
    """Make untrusted text into one printable line of bounded length."""
    escaped = printable(shortened(text, _MAX_LINE_BYTES))
    return shortened(escaped, _MAX_LINE_BYTES)  # Escaping can lengthen it again.


class CheckpointError(RuntimeError):
    """One or more faults, each of which names a file, a key or a tensor as it is on disk."""

    def __init__(self, *faults: str) -> None:
        self.faults = tuple(map(sanitize, faults))
        super().__init__("\n  ".join(self.faults))


class ValidationErrors(list[str]):
    """Collects faults, so that one run finds them all."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()  # Searching the list would take quadratic time.

    @contextlib.contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            for fault in error.faults:
                if fault not in self._seen:
                    self._seen.add(fault)
                    self.append(fault)

    def raise_any(self, where: str) -> None:
        """Hundreds of experts often share a fault, so only the first few are shown."""
        if len(self) > _MAX_SHOWN + 1:
            rest = f"{where} has {len(self) - _MAX_SHOWN} more faults"
            raise CheckpointError(*self[:_MAX_SHOWN], rest)
        if self:
            raise CheckpointError(*self)


@contextlib.contextmanager
def as_checkpoint_error(prefix: str = "") -> Iterator[None]:
    """Convert errors from the kernels' checks and the file system, which name their subject."""
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        raise CheckpointError(f"{prefix}{error}") from None
