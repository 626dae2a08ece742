"""Finds a cluster's servers, and keeps track of which of them are reachable.

Each lookup and query is a job on its own thread, so that a silent host holds up no other.
"""

import math
import time
from collections.abc import Collection, Iterable
from functools import partial

from fp4serve_client._cluster import addresses
from fp4serve_client._cluster.checkpoints import Checkpoint
from fp4serve_client._cluster.endpoint import Endpoint, EndpointInfo
from fp4serve_client._cluster.expert_map import ExpertMap, LastComplete
from fp4serve_client._messages import Error, errors
from fp4serve_client._transport.base import Job, PendingCall, Steps, single_flight
from fp4serve_client._transport.channel import Settings

_REFRESH_SECONDS = 5.0  # While calls are being made, new servers are looked for this often.
_STRAGGLER_SECONDS = 5.0  # Once one server has answered, a refresh waits this long for the rest.
_SPARE_SECONDS = 0.25  # It waits only this long for what it can probably do without.
_POLL_SECONDS = 0.02


class EndpointDiscovery:
    _has_connected = is_closed = False
    _refreshed_at = _last_started_at = -math.inf
    _refreshing: PendingCall[bool] | None = None

    def __init__(self, given: list[str], settings: Settings) -> None:
        self.given = given
        self.last_complete: dict[str, LastComplete] = {}
        self._checkpoints: list[Checkpoint] = []
        self._settings = settings
        self._endpoints: dict[str, dict[str, Endpoint]] = {address: {} for address in given}
        self._unresolved = {each: errors.unavailable(each, "not looked up yet") for each in given}
        self._lookups: dict[str, Job[bool]] = {}
        self._overdue: set[Job[bool]] = set()
        self._snapshot: list[ExpertMap] = []  # Every change replaces this list with an empty one.

    def expert_map(self) -> ExpertMap:
        snapshot = self._snapshot
        if not snapshot:
            unresolved = list(self._unresolved.values())
            is_alone = len(self.given) == 1
            history = self.last_complete, self._checkpoints
            snapshot.append(ExpertMap(self._current(), unresolved, *history, is_alone))
        return snapshot[0]

    def may_recover(self, names: Iterable[str]) -> bool:
        """A layer that has never been complete is probably misconfigured, so it fails fast."""
        expert_map = self.expert_map()
        is_moot = not expert_map.reachable or expert_map.is_one_whole_server
        return self._has_connected and (is_moot or self.last_complete.keys() >= set(names))

    def record(self, endpoint: Endpoint, state: EndpointInfo | Error) -> None:
        endpoint.state = state
        if isinstance(state, EndpointInfo):
            self._has_connected = True
        self._snapshot = []

    def refresh(self, deadline: float) -> Steps[None]:
        """Look the names up, and ask every server what it holds."""
        wanted_at = time.monotonic()
        while (other := self._refreshing) and other.outcome is None:
            yield other, deadline
            if time.monotonic() >= deadline:
                raise errors.expired()
        if self._refreshed_at < wanted_at:  # Otherwise another caller's refresh is recent enough.
            own = self._refreshing = PendingCall[bool]()
            try:
                started = self._last_started_at = time.monotonic()
                needs_one = not self.expert_map().reachable or bool(self._unresolved)
                grace = _STRAGGLER_SECONDS if needs_one else _SPARE_SECONDS
                yield from self._wait(self._look_up_all(), needs_one, grace, deadline)
                yield from self._query_all(deadline)
                self.expert_map().record_complete_layers()
                self._refreshed_at = started
            finally:
                own.finish(True)
        if self.is_closed:
            raise errors.closed()

    def refresh_in_background(self) -> None:
        now = time.monotonic()
        if now > self._last_started_at + _REFRESH_SECONDS:
            self._last_started_at = now
            self._look_up_all()

    def reset(self) -> None:
        if self._refreshing:
            self._refreshing.finish(True)
        self._snapshot = []
        for endpoint in self._current():
            endpoint.reset()
            endpoint.in_flight.clear()

    def close(self) -> None:
        self.is_closed = True
        for endpoint in self._current():
            endpoint.close()

    def _current(self) -> list[Endpoint]:
        return [endpoint for found in self._endpoints.values() for endpoint in found.values()]

    def _look_up_all(self) -> list[Job[bool]]:
        for given in self.given:
            work = partial(self._add_endpoints, given)
            self._lookups[given] = single_flight(self._lookups.get(given), work)
        return list(self._lookups.values())

    def _add_endpoints(self, given: str) -> bool:
        """If a name cannot be looked up, the servers from its last lookup stay."""
        name = given if addresses.is_name(given) else None
        known = self._endpoints[given]
        try:
            found = addresses.resolve(name) if name else [given]
            current = {it: known.get(it) or Endpoint(it, self._settings, name) for it in found}
            self._endpoints[given] = current
            if self._unresolved.pop(given, None) or current != known:
                self._snapshot = []
        except (OSError, ValueError) as error:
            self._unresolved[given] = errors.unavailable(given, error)
            self._snapshot = []
        for endpoint in self._endpoints[given].values():
            if self.is_closed:
                endpoint.close()
            elif isinstance(endpoint.state, Error):
                self._query(endpoint)
        return given not in self._unresolved

    def _query_all(self, deadline: float) -> Steps[None]:
        before = {endpoint: endpoint.state for endpoint in self._current()}
        queries = {self._query(endpoint): endpoint for endpoint in before}
        grace = _SPARE_SECONDS if self.expert_map().could_be_one_host else _STRAGGLER_SECONDS
        yield from self._wait(queries, True, grace, deadline)
        for job, endpoint in queries.items():
            is_late = job.outcome is None and endpoint.state is before[endpoint]
            if is_late and isinstance(endpoint.state, EndpointInfo):
                self.record(endpoint, errors.unavailable(endpoint.address, "it is slow to answer"))

    def _query(self, endpoint: Endpoint) -> Job[bool]:
        def query() -> bool:
            state = endpoint.query()
            self.record(endpoint, state)
            return isinstance(state, EndpointInfo)

        # A reachable server gets a new query, since it may have changed a moment ago.
        previous = endpoint.query_job if isinstance(endpoint.state, Error) else None
        job = endpoint.query_job = single_flight(previous, query)
        return job

    def _wait(
        self, jobs: Collection[Job[bool]], needs_one: bool, grace: float, deadline: float
    ) -> Steps[None]:
        """Wait for the first success if one is needed, and then for stragglers that are new."""
        while needs_one and (running := [job for job in jobs if job.outcome is None]):
            if any(job.outcome is True for job in jobs):
                break
            if time.monotonic() >= deadline:
                raise errors.expired()
            yield running[0], min(deadline, time.monotonic() + _POLL_SECONDS)
        now = time.monotonic()
        until = now + min(grace, (deadline - now) / 2)  # The call needs time too.
        for job in set(jobs) - self._overdue:
            yield job, until
        self._overdue = {job for job in (*self._overdue, *jobs) if job.outcome is None}
