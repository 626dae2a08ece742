"""Finds a cluster's servers, and keeps track of which of them are reachable.

Each lookup and query is a job on its own thread, so that a silent host holds up no other. Calling
threads take no lock here, since Ctrl-C could leave it held.
"""

import math
import threading
import time
import weakref
from collections.abc import Collection
from functools import partial

from fp4serve_client._cluster import addresses
from fp4serve_client._cluster.endpoint import Endpoint, EndpointInfo
from fp4serve_client._cluster.expert_map import ExpertMap, LastComplete
from fp4serve_client._connection import Settings
from fp4serve_client._messages import errors
from fp4serve_client._messages.errors import Error
from fp4serve_client._transport.base import Job, PendingCall, Steps, single_flight

_REFRESH_SECONDS = 5.0  # While calls are being made, new servers are looked for this often.
_STRAGGLER_SECONDS = 5.0  # Once one server has answered, a refresh waits this long for the rest.
_SPARE_SECONDS = 0.25  # It waits only this long for what it can probably do without.
_POLL_SECONDS = 0.02


class EndpointDiscovery:
    def __init__(self, given: list[str], settings: Settings) -> None:
        self.given = given
        self.last_complete: dict[str, LastComplete] = {}
        self.has_connected = False
        self.is_closed = False
        self._settings = settings
        self._endpoints: dict[str, dict[str, Endpoint]] = {address: {} for address in given}
        self._unresolved = {each: errors.unavailable(each, "not looked up yet") for each in given}
        self._created: list[weakref.ref[Endpoint]] = []  # Calls may still be using removed ones.
        self._adding = threading.Lock()
        self._lookups: dict[str, Job[bool]] = {}
        self._overdue: set[Job[bool]] = set()
        self._refreshing: PendingCall[bool] | None = None
        self._refreshed_at = -math.inf
        self._last_started_at = -math.inf
        self._revision = object()  # It is replaced after every change.
        self._snapshot: tuple[object, ExpertMap] | None = None

    def expert_map(self) -> ExpertMap:
        revision = self._revision
        snapshot = self._snapshot
        if not snapshot or snapshot[0] is not revision:
            unresolved = list(self._unresolved.values())
            is_one_address = len(self.given) == 1
            built = ExpertMap(self._current(), unresolved, self.last_complete, is_one_address)
            snapshot = self._snapshot = revision, built
        return snapshot[1]

    def record(self, endpoint: Endpoint, state: EndpointInfo | Error) -> None:
        endpoint.state = state
        if isinstance(state, EndpointInfo):
            self.has_connected = True
        self._revision = object()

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
                started = time.monotonic()
                self._last_started_at = started
                yield from self._look_up_all(deadline)
                yield from self._query_all(deadline)
                self.expert_map().record_complete_layers()
                self._refreshed_at = started
            finally:
                own.finish(True)
        if self.is_closed:
            raise errors.closed()

    def refresh_in_background(self) -> None:
        """Look for servers that are new or have recovered."""
        now = time.monotonic()
        if now > self._last_started_at + _REFRESH_SECONDS and not self.is_closed:
            self._last_started_at = now
            for address in filter(addresses.is_name, self.given):
                self._look_up(address, then_query=True)
            self._query_unreachable()

    def reset(self) -> None:
        if self._refreshing:
            self._refreshing.finish(True)
        self._revision = object()
        for endpoint in self._alive():
            endpoint.connection.reset()
            endpoint.in_flight.clear()

    def close(self) -> None:
        self.is_closed = True
        for endpoint in self._alive():
            endpoint.connection.close()

    def _current(self) -> list[Endpoint]:
        return [endpoint for found in self._endpoints.values() for endpoint in found.values()]

    def _alive(self) -> list[Endpoint]:
        return [endpoint for reference in self._created if (endpoint := reference())]

    def _look_up_all(self, deadline: float) -> Steps[None]:
        can_do_without = self.expert_map().reachable and not self._unresolved
        lookups = [self._look_up(address, then_query=False) for address in self.given]
        if not can_do_without:
            yield from _wait_for_one(lookups, deadline)
        grace = _SPARE_SECONDS if can_do_without else _STRAGGLER_SECONDS
        yield from self._wait_for_stragglers(lookups, grace, deadline)

    def _look_up(self, address: str, then_query: bool) -> Job[bool]:
        work = partial(self._add_endpoints, address, then_query)
        job = self._lookups[address] = single_flight(self._lookups.get(address), work)
        return job

    def _add_endpoints(self, given: str, then_query: bool) -> bool:
        """If a name cannot be looked up, the servers from its last lookup stay."""
        name = given if addresses.is_name(given) else None
        try:
            found = addresses.resolve(name) if name else [given]
            with self._adding:
                known = self._endpoints[given]
                if found == list(known) and given not in self._unresolved:
                    return True
                added = {it: Endpoint(it, name, self._settings) for it in found if it not in known}
                self._created = list(map(weakref.ref, [*self._alive(), *added.values()]))
                self._endpoints[given] = {it: known.get(it) or added[it] for it in found}
                self._unresolved.pop(given, None)
        except (OSError, ValueError) as error:
            self._unresolved[given] = errors.unavailable(given, error)
            self._revision = object()
            return False
        self._revision = object()
        if self.is_closed:
            self.close()
        elif then_query:
            self._query_unreachable()
        return True

    def _query_unreachable(self) -> None:
        for endpoint in self._current():
            if isinstance(endpoint.state, Error):
                self._query(endpoint)

    def _query_all(self, deadline: float) -> Steps[None]:
        before = {endpoint: endpoint.state for endpoint in self._current()}
        queries = {self._query(endpoint): endpoint for endpoint in before}
        grace = _SPARE_SECONDS if self.expert_map().could_be_one_host else _STRAGGLER_SECONDS
        yield from _wait_for_one(queries, deadline)
        yield from self._wait_for_stragglers(queries, grace, deadline)
        for job, endpoint in queries.items():
            is_late = job.outcome is None and endpoint.state is before[endpoint]
            if is_late and isinstance(endpoint.state, EndpointInfo):
                self.record(endpoint, endpoint.unavailable_error("it is slow to answer"))

    def _query(self, endpoint: Endpoint) -> Job[bool]:
        def query() -> bool:
            state = endpoint.query()
            self.record(endpoint, state)
            return isinstance(state, EndpointInfo)

        # A reachable server gets a new query, since it may have changed a moment ago.
        previous = endpoint.query_job if isinstance(endpoint.state, Error) else None
        job = endpoint.query_job = single_flight(previous, query)
        return job

    def _wait_for_stragglers(
        self, jobs: Collection[Job[bool]], seconds: float, deadline: float
    ) -> Steps[None]:
        """Leave the caller half of its time, and wait for no job a second time."""
        now = time.monotonic()
        until = now + min(seconds, (deadline - now) / 2)
        for job in jobs:
            if job.outcome is None and job not in self._overdue:
                yield job, until
        self._overdue = {job for job in (*self._overdue, *jobs) if job.outcome is None}


def _wait_for_one(jobs: Collection[Job[bool]], deadline: float) -> Steps[None]:
    """Wait until one job has succeeded or all have ended."""
    while True:
        running = [job for job in jobs if job.outcome is None]
        if not running or any(job.outcome is True for job in jobs):
            return
        if time.monotonic() >= deadline:
            raise errors.expired()
        yield running[0], min(deadline, time.monotonic() + _POLL_SECONDS)
