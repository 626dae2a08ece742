"""Decides at once whether there is room for a call. Nothing here makes a call wait."""

import contextlib
from collections.abc import Iterator

from grpc import StatusCode

from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import RequestError

_MAX_SHARE = 3 / 4  # A connection with several calls gets no more, so it cannot shut others out.
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.005, 1.0


class Quota:
    """Bounds a resource, such as streams or bytes, and each connection's share of it."""

    def __init__(self, resource: str, limit: int, metrics: Metrics, retry_after: float = 0) -> None:
        self.retry_after = retry_after
        self._resource = resource
        self._limit = limit
        self._used = 0
        self._used_by: dict[object, int] = {}
        self._metrics = metrics
        metrics.register_quota(resource, limit, lambda: self._used)

    def check(self, amount: int, connection: object) -> int:
        """Raise unless there is room for `amount`, and return what the connection holds."""
        held = self._used_by.get(connection, 0)
        is_over_share = held and connection and held + amount > self._limit * _MAX_SHARE
        if is_over_share or self._used + amount > self._limit:
            raise self._refusal(amount)
        return held

    def acquire(self, amount: int = 1, connection: object = None) -> None:
        """Take `amount`, or raise. With no connection named, only the limit counts."""
        self._used_by[connection] = self.check(amount, connection) + amount
        self._used += amount

    def release(self, amount: int = 1, connection: object = None) -> None:
        self._used -= amount
        if held := self._used_by.pop(connection, 0) - amount:
            self._used_by[connection] = held

    @contextlib.contextmanager
    def holding(self, amount: int = 1, connection: object = None) -> Iterator[None]:
        self.acquire(amount, connection)
        try:
            yield
        finally:
            self.release(amount, connection)

    def is_unused(self) -> bool:
        return not self._used

    def is_full(self) -> bool:
        return self._used >= self._limit

    def _refusal(self, amount: int) -> RequestError:
        if amount > self._limit:
            flag = "--max-" + self._resource.replace("_", "-")
            return RequestError(
                f"the call would hold {amount} bytes, over the limit of {self._limit} for all "
                f"calls together: send fewer rows, or raise {flag}",
                StatusCode.RESOURCE_EXHAUSTED,
            )
        self._metrics.count_refusal(self._resource)
        return RequestError(
            f"the server is busy: it has {self._used} of {self._limit} "
            f"{self._resource.replace('_', ' ')}, and this call needs {amount} more",
            StatusCode.RESOURCE_EXHAUSTED,
            min(max(self.retry_after, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS),
        )
