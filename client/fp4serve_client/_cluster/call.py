"""One call to a cluster: its parts, the replica that each goes to, and failover."""

import copy
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from grpc import StatusCode

from fp4serve_client._cluster.discovery import EndpointDiscovery
from fp4serve_client._cluster.dispatch import Tokens, combine, dispatch
from fp4serve_client._cluster.endpoint import Endpoint
from fp4serve_client._cluster.expert_map import ExpertMap, Shard
from fp4serve_client._cluster.pieces import REPLACEMENT_RETRY_SECONDS
from fp4serve_client._messages import Error, Request, Response, errors
from fp4serve_client._messages.requests import SpecCache
from fp4serve_client._transport.base import Steps, gather

# A server says one of these if it has restarted with another share since it was discovered.
_MAY_BE_STALE = (StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND)
_Failures = dict[Endpoint, Error]


@dataclass(slots=True, eq=False)
class ShardRequest:
    shard: int
    request: Request
    tokens: Tokens | None = None  # It is None if the request is the whole call.
    outcome: Response | Error | None = None
    endpoint: Endpoint = field(init=False)


class ShardedCall:
    """Outlasts an attempt, so that a part that has been answered is not sent again."""

    def __init__(self, request: Request, discovery: EndpointDiscovery, cache: SpecCache) -> None:
        self._request = request
        self._discovery = discovery
        self._cache = cache
        self._required = request.versions  # Sending the request replaces them with its shard's.
        self._shards: list[Shard] = []
        self._parts: list[ShardRequest] = []
        moe = request.moe
        names = [moe[0]] if moe else [output.columns for output in request.spec.outputs]
        self.names = [name if isinstance(name, str) else None for name in names]

    def attempt(self, deadline: float) -> Steps[list[Response]]:
        failed: _Failures = {}
        try:
            try:
                return (yield from self._send_all(deadline, failed))
            except Error as error:
                if not self._needs_rediscovery(error):
                    raise
            yield from self._discovery.refresh(deadline)
            return (yield from self._send_all(deadline, failed))
        finally:
            self._discovery.refresh_in_background()

    def _send_all(self, deadline: float, failed: _Failures) -> Steps[list[Response]]:
        responses: list[Response] = []
        while not responses or len(responses) < len(self._parts):
            due = self._assign(failed)
            calls = [self._send(*each, deadline) for each in due.items()]
            yield from calls[0] if len(calls) == 1 else gather(calls)
            self._handle_failures(due, failed)
            responses = [it.outcome for it in self._parts if isinstance(it.outcome, Response)]
        tokens = [part.tokens for part in self._parts if part.tokens is not None]
        if tokens:
            partials = [response.tensors[0] for response in responses]
            responses[0].tensors = [combine(self._request, zip(tokens, partials, strict=True))]
        return responses

    def _send(self, part: ShardRequest, replicas: list[Endpoint], deadline: float) -> Steps[None]:
        # The replica is chosen last, so that calls which start together see each other's load.
        part.endpoint = endpoint = min(replicas, key=lambda it: (len(it.in_flight), it.last_used))
        endpoint.last_used = time.monotonic()
        part.request.require(self._shards[part.shard].versions)
        try:
            endpoint.in_flight.add(id(part))
            (part.outcome,) = yield from endpoint.call(part.request, deadline, len(replicas) > 1)
        except Error as error:
            part.outcome = endpoint.with_address(error)
        finally:
            endpoint.in_flight.discard(id(part))

    def _needs_rediscovery(self, error: Error) -> bool:
        expert_map = self._discovery.expert_map()
        if error.code in _MAY_BE_STALE:
            return not expert_map.is_one_whole_server
        is_gap = error.code in (StatusCode.UNAVAILABLE, StatusCode.FAILED_PRECONDITION)
        return is_gap or not expert_map.reachable

    def _assign(self, failed: _Failures) -> dict[ShardRequest, list[Endpoint]]:
        """Return the unanswered parts, each with the replicas that have not failed this attempt."""
        shards = self._shards_in(self._discovery.expert_map())
        if [each[:2] for each in shards] != [each[:2] for each in self._shards]:
            self._parts = self._split(shards)
        self._shards = shards
        due = {}
        for part in [part for part in self._parts if not part.outcome]:
            replicas = shards[part.shard].replicas
            due[part] = [endpoint for endpoint in replicas if endpoint not in failed]
            if not due[part]:  # An overloaded replica is the one worth waiting for.
                causes = [failed[endpoint] for endpoint in replicas]
                raise copy.copy(max(causes, key=lambda error: error.retry_after is not None))
        return due

    def _shards_in(self, expert_map: ExpertMap) -> list[Shard]:
        expert_map.check_any_reachable()
        if expert_map.is_one_whole_server:
            return [Shard(range(0), self._required, list(expert_map.reachable))]
        for name, version in zip(self.names, self._required, strict=False):
            if name and version:
                expert_map.check_version(name, version)
        if self._request.moe:
            return expert_map.shards_of(self._request.moe[0])
        found = [None if name is None else expert_map.shards_of(name)[0] for name in self.names]
        replicas = [m for m in expert_map.reachable if all(m in it.replicas for it in found if it)]
        if not replicas:
            names = ", ".join(sorted({repr(name) for name in self.names if name is not None}))
            raise errors.precondition(f"no one server holds all of {names}: call them separately")
        return [Shard(range(0), tuple(it.versions[0] if it else "" for it in found), replicas)]

    def _split(self, shards: list[Shard]) -> list[ShardRequest]:
        if len(shards) == 1 or not self._request.moe:
            return [ShardRequest(0, self._request)]
        runs = [shard.experts for shard in shards]
        shares = dispatch(self._request.moe, shards[0].hidden_size, runs, self._cache)
        return [ShardRequest(*share) for share in shares]

    def _handle_failures(self, parts: Iterable[ShardRequest], failed: _Failures) -> None:
        """Make each failed part due again, and raise the first error that no replica can mend."""
        lasting = []
        for part in parts:
            error = part.outcome
            if not isinstance(error, Error):
                continue
            part.outcome = None
            is_unreachable = error.code is StatusCode.UNAVAILABLE
            has_replicas = len(self._shards[part.shard].replicas) > 1
            if is_unreachable or (has_replicas and error.code is StatusCode.DEADLINE_EXCEEDED):
                self._discovery.record(part.endpoint, error)
            if is_unreachable or error.retry_after is not None:
                failed[part.endpoint] = error
                continue
            is_discovered = not self._discovery.expert_map().is_one_whole_server
            if is_discovered and errors.is_version_mismatch(error):
                error.retry_after = REPLACEMENT_RETRY_SECONDS  # Discovery may find the new weights.
            lasting.append(error)
        if lasting:
            raise copy.copy(lasting[0])  # The original would form a cycle with this frame.
