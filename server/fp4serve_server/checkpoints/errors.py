"""What is wrong with a checkpoint."""

import contextlib
from collections.abc import Iterator

from fp4serve_server.errors import StartupError

_MOST_SHOWN = 4


class CheckpointError(StartupError):
    """One or more faults, each of which names a file, a key or a tensor as it is on disk."""

    def __init__(self, *faults: str) -> None:
        super().__init__("\n  ".join(faults))
        self.faults = faults


class Faults(list[str]):
    """Gathers faults, so that one run finds them all."""

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.extend(fault for fault in error.faults if fault not in self)

    def raise_any(self, where: str) -> None:
        """A fault of one expert is often that of hundreds, so only the first few are told."""
        if len(self) > _MOST_SHOWN + 1:
            rest = f"{where} has {len(self) - _MOST_SHOWN} more faults"
            raise CheckpointError(*self[:_MOST_SHOWN], rest)
        if self:
            raise CheckpointError(*self)


@contextlib.contextmanager
def as_fault(prefix: str = "") -> Iterator[None]:
    """For the kernels' checks, and for the file system, whose messages name their subject."""
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        raise CheckpointError(f"{prefix}{error}") from None
