"""The resident weights and layers, by name."""

from collections.abc import Callable, Mapping

from grpc import StatusCode

from fp4serve_proto.wire import MAX_NAME_LENGTH
from fp4serve_server.limits import MAX_NAMES
from fp4serve_server.models.loader import LoadedWeights
from fp4serve_server.status import RequestError

_Subscriber = Callable[[Mapping[str, LoadedWeights]], None]


class Registry:
    """Only the event loop changes it, but any thread may read it."""

    def __init__(self, loaded: Mapping[str, LoadedWeights], max_bytes: int) -> None:
        self._loaded = dict(loaded)
        self._max_bytes = max_bytes
        self._bytes = sum(each.weights.nbytes for each in loaded.values())
        self._subscribers: list[_Subscriber] = []

    def subscribe(self, subscriber: _Subscriber) -> None:
        """Call `subscriber` now, and after each change."""
        self._subscribers.append(subscriber)
        subscriber(self._loaded)

    def get(self, name: str) -> LoadedWeights:
        if loaded := self._loaded.get(name):
            return loaded
        check_name(name)
        names = list(self._loaded)
        held = f"{len(names)}, such as {names[0]!r}" if names else "none"
        message = f"no weights are named {name!r}: the server holds {held}"
        raise RequestError(message, StatusCode.NOT_FOUND)

    def __contains__(self, name: str) -> bool:
        return name in self._loaded

    def items(self) -> list[tuple[str, LoadedWeights]]:
        return sorted(self._loaded.items())

    def check_writable(self, name: str) -> None:
        check_name(name)
        if name in self._loaded and self._loaded[name].read_only:
            message = f"{name!r} was loaded by --model, and is read-only"
            raise RequestError(message, StatusCode.FAILED_PRECONDITION)

    def check_room(self, name: str, nbytes: int) -> None:
        """Raise unless `nbytes` would fit in place of whatever has this name now."""
        if name not in self._loaded and len(self._loaded) >= MAX_NAMES:
            message = f"the server holds {MAX_NAMES} names, which is the limit: delete some"
            raise RequestError(message, StatusCode.RESOURCE_EXHAUSTED)
        others = self._bytes - self._bytes_of(name)
        if others + nbytes > self._max_bytes:
            raise RequestError(
                f"{name!r} takes at least {nbytes} bytes and other weights take {others}, over "
                f"the limit of {self._max_bytes}: delete some, or raise --max-resident-bytes",
                StatusCode.RESOURCE_EXHAUSTED,
            )

    def put(self, name: str, loaded: LoadedWeights) -> None:
        self._bytes += loaded.weights.nbytes - self._bytes_of(name)
        self._loaded[name] = loaded
        self._notify()

    def delete(self, name: str) -> None:
        self._bytes -= self._loaded.pop(name).weights.nbytes
        self._notify()

    def _bytes_of(self, name: str) -> int:
        loaded = self._loaded.get(name)
        return loaded.weights.nbytes if loaded else 0

    def _notify(self) -> None:
        for subscriber in self._subscribers:
            subscriber(self._loaded)


def check_name(name: str, kind: str = "name") -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"a {kind} needs 1 to {MAX_NAME_LENGTH} characters, not {len(name)}")
    if not name.isprintable():
        raise ValueError(f"{name!r} has characters that cannot be printed")
