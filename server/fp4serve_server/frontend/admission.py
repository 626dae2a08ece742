"""Deciding at once whether there is room for a call. Nothing here makes one wait."""

import contextlib
from collections.abc import Iterator

from grpc import StatusCode

from fp4serve_server.calls.call import Call
from fp4serve_server.errors import BusyError, RequestError
from fp4serve_server.observability.metrics import Metrics

_LARGEST_SHARE = 3 / 4  # for a connection with several calls, so that it cannot shut out all others
_SHORTEST_WAIT, _LONGEST_WAIT = 0.005, 1.0


class Quota:
    """So many of something, such as streams."""

    def __init__(self, resource: str, limit: int, metrics: Metrics, retry_after: float) -> None:
        self._resource, self._limit, self._metrics = resource, limit, metrics
        self._used, self._retry_after = 0, retry_after
        metrics.follow_admission(resource, limit, lambda: self._used)

    def take(self, amount: int = 1) -> None:
        if self._used + amount > self._limit:
            raise self._busy(amount)
        self._used += amount

    def give_back(self, amount: int = 1) -> None:
        self._used -= amount

    def __enter__(self) -> None:
        self.take()

    def __exit__(self, *exception: object) -> None:
        self.give_back()

    def _busy(self, amount: int) -> BusyError:
        self._metrics.count_refusal(self._resource)
        return BusyError(
            f"it has {self._used} of {self._limit} {self._resource.replace('_', ' ')}, "
            f"and this call needs {amount} more",
            min(max(self._retry_after, _SHORTEST_WAIT), _LONGEST_WAIT),
        )


class FairQuota(Quota):
    """One connection gets no more than a share of it."""

    def __init__(self, resource: str, limit: int, metrics: Metrics, retry_after: float) -> None:
        super().__init__(resource, limit, metrics, retry_after)
        self._share = limit * _LARGEST_SHARE
        self._held: dict[object, int] = {}  # by connection

    @contextlib.contextmanager
    def one_for(self, owner: object) -> Iterator[None]:
        if (held := self._held.get(owner, 0) + 1) > self._share:
            raise self._busy(1)
        with self:
            self._held[owner] = held
            try:
                yield
            finally:
                self._forget(1, owner)

    def _forget(self, amount: int, owner: object) -> None:
        if held := self._held.pop(owner) - amount:
            self._held[owner] = held


class Admission(FairQuota):
    """The bytes of compute calls, from their first message until their results have left."""

    def __init__(self, limit: int, metrics: Metrics) -> None:
        super().__init__("inflight_bytes", limit, metrics, _SHORTEST_WAIT)

    def check(self, nbytes: int, owner: object) -> int:
        """Returns what the owner holds already."""
        held = self._held.get(owner, 0)
        if self._used + nbytes <= self._limit and not (held and held + nbytes > self._share):
            return held
        if nbytes <= self._limit:
            raise self._busy(nbytes)
        raise RequestError(
            f"the call would hold {nbytes} bytes, over the limit of {self._limit} for all calls "
            "together: send fewer rows, or raise --max-inflight-bytes",
            StatusCode.RESOURCE_EXHAUSTED,
        )

    def admit(self, call: Call, nbytes: int, owner: object) -> None:
        self._held[owner] = self.check(nbytes, owner) + nbytes
        self._used += nbytes
        call.admitted, call.owner = nbytes, owner

    def release(self, call: Call) -> None:
        if nbytes := call.admitted:
            self._used -= nbytes
            self._forget(nbytes, call.owner)
            if call.finished:  # by then, those that are in flight now will have gone
                self._retry_after = call.finished - call.began
            call.admitted = 0
