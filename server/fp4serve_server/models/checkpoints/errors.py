"""What is wrong with a checkpoint."""

import contextlib
from collections.abc import Iterator

from fp4serve_server.errors import StartupError
from fp4serve_server.observability.logs import printable

_MOST_SHOWN = 4
_LONGEST_LINE = 1500
_GAP = " [...] "


def sanitize(text: str) -> str:
    """One line of bounded length that any terminal can show, whatever a checkpoint put in it."""
    return _shortened(printable(_shortened(text)))  # escapes lengthen it again


def _shortened(text: str) -> str:
    """A message starts with its subject and ends with the reason, so the middle goes."""
    kept = (_LONGEST_LINE - len(_GAP)) // 2
    return text if len(text) <= _LONGEST_LINE else text[:kept] + _GAP + text[-kept:]


class CheckpointError(StartupError):
    """One or more faults, each of which names a file, a key or a tensor as it is on disk."""

    def __init__(self, *faults: str) -> None:
        self.faults = tuple(map(sanitize, faults))
        super().__init__("\n  ".join(self.faults))


class ValidationErrors(list[str]):
    """Gathers faults, so that one run finds them all."""

    def __init__(self) -> None:
        super().__init__()
        self._noted: set[str] = set()  # a search of the list would be quadratic in the tensors

    @contextlib.contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            for fault in error.faults:
                if fault not in self._noted:
                    self._noted.add(fault)
                    self.append(fault)

    def raise_any(self, where: str) -> None:
        """A fault of one expert is often that of hundreds, so only the first few are told."""
        if len(self) > _MOST_SHOWN + 1:
            rest = f"{where} has {len(self) - _MOST_SHOWN} more faults"
            raise CheckpointError(*self[:_MOST_SHOWN], rest)
        if self:
            raise CheckpointError(*self)


@contextlib.contextmanager
def as_checkpoint_error(prefix: str = "") -> Iterator[None]:
    """For the kernels' checks, and for the file system, whose messages name their subject."""
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        raise CheckpointError(f"{prefix}{error}") from None
