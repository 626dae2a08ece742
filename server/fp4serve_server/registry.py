"""The resident weights and layers, by name."""

from collections.abc import Callable, Mapping

from grpc import StatusCode

from fp4serve_server.errors import RequestError
from fp4serve_server.limits import MAX_NAME_LENGTH
from fp4serve_server.placement import Resident


def check_name(name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"a name needs 1 to {MAX_NAME_LENGTH} characters, not {len(name)}")
    if not name.isprintable():
        raise ValueError(f"{name!r} has characters that cannot be printed")


class Registry:
    """Belongs to the event loop's thread."""

    def __init__(self, residents: Mapping[str, Resident]) -> None:
        self._residents = dict(residents)
        self._followers: list[Callable[[Mapping[str, Resident]], None]] = []

    def follow(self, follower: Callable[[Mapping[str, Resident]], None]) -> None:
        """It is called now, and after each change."""
        self._followers.append(follower)
        follower(self._residents)

    def get(self, name: str) -> Resident:
        if name not in self._residents:
            check_name(name)
            raise RequestError(f"no weights are named {name!r}", StatusCode.NOT_FOUND)
        return self._residents[name]

    def items(self) -> list[tuple[str, Resident]]:
        return sorted(self._residents.items())

    def check_writable(self, name: str) -> None:
        check_name(name)
        if name in self._residents and self._residents[name].read_only:
            raise RequestError(
                f"{name!r} was loaded by --model, and is read-only", StatusCode.FAILED_PRECONDITION
            )

    def put(self, name: str, resident: Resident) -> None:
        self._residents[name] = resident
        self._changed()

    def delete(self, name: str) -> None:
        self.get(name)
        self.check_writable(name)
        del self._residents[name]
        self._changed()

    def _changed(self) -> None:
        for follower in self._followers:
            follower(self._residents)
