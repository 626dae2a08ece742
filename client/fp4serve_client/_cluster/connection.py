"""Puts shards and replicas behind the methods of one `Connection`."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

from grpc import StatusCode

from fp4serve_client._cluster import addresses
from fp4serve_client._cluster.call import ShardedCall
from fp4serve_client._cluster.discovery import EndpointDiscovery
from fp4serve_client._cluster.expert_map import ExpertMap
from fp4serve_client._connection import Attempts, Connection, Settings
from fp4serve_client._messages import errors
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.requests import Request, SpecCache
from fp4serve_client._transport import forks
from fp4serve_client._transport.base import Steps
from fp4serve_client._transport.credentials import read_tls_files
from fp4serve_client._transport.unary import ControlRequest
from fp4serve_proto.v1 import fp4serve_pb2 as pb


def connect(address: addresses.Addresses, settings: Settings) -> "Connection | ShardedConnection":
    given = addresses.parse(address)
    is_direct = isinstance(address, str) and len(given) == 1 and not addresses.is_name(given[0])
    return Connection(given[0], settings) if is_direct else ShardedConnection(given, settings)


class ShardedConnection:
    def __init__(self, given: list[str], settings: Settings) -> None:
        forks.check_grpc_is_usable()
        read_tls_files(settings.credentials)  # Bad files are refused before the first call.
        self._discovery = EndpointDiscovery(given, replace(settings, may_block=False))
        self._specs = SpecCache()
        self.reset = self._discovery.reset
        self.close = self._discovery.close

    def attempts(self, request: Request | ControlRequest) -> Attempts:
        if self._discovery.is_closed:
            raise errors.closed()
        if isinstance(request, ControlRequest):
            return partial(self._control, request), self._may_recover
        call = ShardedCall(request, self._discovery, self._specs)
        return call.attempt, call.may_recover

    def _control(self, request: ControlRequest, deadline: float) -> Steps[Any]:
        """Answer a query for the whole cluster, or change the weights of its only server."""
        given = self._discovery.given
        is_query = request.method in ("Info", "ListWeights")
        if is_query or len(given) == 1:
            yield from self._discovery.refresh(deadline)
            expert_map = self._discovery.expert_map()
            expert_map.check_any_reachable()
            if is_query:
                return _info(expert_map) if request.method == "Info" else _weights(expert_map)
            if expert_map.is_one_server:
                endpoint, *_ = expert_map.reachable
                return (yield from endpoint.connection.call(request, deadline))
        raise Error(
            StatusCode.FAILED_PRECONDITION,
            f"{', '.join(given)} stands for several servers, and shards and replicas take no "
            "uploads or deletions: make a client for one, by its IP or as dns:///NAME:PORT",
        )

    def _may_recover(self) -> bool:
        discovery = self._discovery
        expert_map = discovery.expert_map()
        was_complete = discovery.last_complete.keys() >= set(expert_map.names())
        return discovery.has_connected and (was_complete or expert_map.is_one_whole_server)


def _info(expert_map: ExpertMap) -> pb.InfoResponse:
    """Return the first server's info, with limits and promises that hold for all of them."""
    infos = [held.info for held in expert_map.reachable.values()]
    merged = copy.deepcopy(infos[0])
    for name in pb.Limits.DESCRIPTOR.fields_by_name:
        setattr(merged.limits, name, min(getattr(info.limits, name) for info in infos))
    merged.batch_invariant = all(info.batch_invariant for info in infos)
    return merged


def _weights(expert_map: ExpertMap) -> pb.ListWeightsResponse:
    if expert_map.is_one_whole_server:
        held = next(iter(expert_map.reachable.values()))
        return pb.ListWeightsResponse(weights=held.weights.values())
    return pb.ListWeightsResponse(weights=map(expert_map.merged_info, expert_map.names()))
