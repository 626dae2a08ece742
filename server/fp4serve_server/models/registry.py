"""The resident weights and layers, by name."""

from collections.abc import Callable, Mapping

from grpc import StatusCode

from fp4serve_server.errors import RequestError
from fp4serve_server.limits import MAX_NAME_LENGTH, MAX_NAMES
from fp4serve_server.models.loader import LoadedWeights


def check_name(name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"a name needs 1 to {MAX_NAME_LENGTH} characters, not {len(name)}")
    if not name.isprintable():
        raise ValueError(f"{name!r} has characters that cannot be printed")


class Registry:
    """Belongs to the event loop's thread."""

    def __init__(self, residents: Mapping[str, LoadedWeights], max_bytes: int) -> None:
        self._residents, self._max_bytes = dict(residents), max_bytes
        self._bytes = sum(each.weights.nbytes for each in residents.values())
        self._followers: list[Callable[[Mapping[str, LoadedWeights]], None]] = []

    def follow(self, follower: Callable[[Mapping[str, LoadedWeights]], None]) -> None:
        """It is called now, and after each change."""
        self._followers.append(follower)
        follower(self._residents)

    def get(self, name: str) -> LoadedWeights:
        if name not in self._residents:
            check_name(name)
            other = next(iter(self._residents), None)
            held = f"{len(self._residents)}, such as {other!r}" if other else "none"
            message = f"no weights are named {name!r}: the server holds {held}"
            raise RequestError(message, StatusCode.NOT_FOUND)
        return self._residents[name]

    def __contains__(self, name: str) -> bool:
        return name in self._residents

    def items(self) -> list[tuple[str, LoadedWeights]]:
        return sorted(self._residents.items())

    def check_writable(self, name: str) -> None:
        check_name(name)
        if name in self._residents and self._residents[name].read_only:
            raise RequestError(
                f"{name!r} was loaded by --model, and is read-only", StatusCode.FAILED_PRECONDITION
            )

    def check_room(self, name: str, nbytes: int) -> None:
        """What has the name now does not count."""
        if name not in self._residents and len(self._residents) >= MAX_NAMES:
            message = f"the server holds {MAX_NAMES} names, which is the limit: delete some"
            raise RequestError(message, StatusCode.RESOURCE_EXHAUSTED)
        if (others := self._bytes - self._bytes_of(name)) + nbytes > self._max_bytes:
            raise RequestError(
                f"{name!r} takes at least {nbytes} bytes and other weights take {others}, over "
                f"the limit of {self._max_bytes}: delete some, or raise --max-resident-bytes",
                StatusCode.RESOURCE_EXHAUSTED,
            )

    def put(self, name: str, resident: LoadedWeights) -> None:
        self._bytes += resident.weights.nbytes - self._bytes_of(name)
        self._residents[name] = resident
        self._changed()

    def delete(self, name: str) -> None:
        self.get(name)
        self.check_writable(name)
        self._bytes -= self._residents.pop(name).weights.nbytes
        self._changed()

    def _bytes_of(self, name: str) -> int:
        return self._residents[name].weights.nbytes if name in self._residents else 0

    def _changed(self) -> None:
        for follower in self._followers:
            follower(self._residents)
