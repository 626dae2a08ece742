"""Puts shards and replicas behind the methods of one `Connection`."""

from functools import partial

from fp4serve_client._cluster import addresses, changes
from fp4serve_client._cluster.call import ShardedCall
from fp4serve_client._cluster.discovery import EndpointDiscovery
from fp4serve_client._connection import Attempts, Connection
from fp4serve_client._messages import ControlRequest, Request, errors, requests, uploads
from fp4serve_client._transport.base import Steps
from fp4serve_client._transport.channel import Settings, check_grpc_is_usable, read_tls_files
from fp4serve_proto.v1 import fp4serve_pb2 as pb


def connect(address: addresses.Addresses, settings: Settings) -> "Connection | ShardedConnection":
    check_grpc_is_usable()
    given = addresses.parse(address)
    is_direct = isinstance(address, str) and addresses.is_one_server(given)
    return Connection(given[0], settings) if is_direct else ShardedConnection(given, settings)


class ShardedConnection(EndpointDiscovery):
    def __init__(self, given: list[str], settings: Settings) -> None:
        super().__init__(given, settings._replace(may_block=False))
        read_tls_files(settings)  # Bad files are refused before the first call.
        self._specs = requests.SpecCache()

    def attempts(self, request: Request | ControlRequest) -> Attempts:
        if self.is_closed:
            raise errors.closed()
        if isinstance(request, Request):
            call = ShardedCall(request, self, self._specs)
            return call.attempt, lambda: self.may_recover(filter(None, call.names))
        return partial(self._control, request), lambda: self.may_recover(self.expert_map().names())

    def _control(self, request: ControlRequest, deadline: float) -> Steps[object]:
        """Answer a query for the whole cluster, or change the weights of all its servers."""
        yield from self.refresh(deadline)
        found = self.expert_map()
        found.check_any_reachable()
        if request is uploads.INFO:
            return found.merged_info()
        if request is uploads.LIST_WEIGHTS:
            return pb.ListWeightsResponse(weights=map(found.merged_weights, found.names()))
        if request is uploads.LIST_COMPLETE_WEIGHTS:
            return pb.ListWeightsResponse(weights=found.complete_weights())
        servers = found.servers_to_change(request.name)
        if len(servers) == 1:
            return (yield from servers[0].call(request, deadline))
        if not request.upload:
            return (yield from changes.delete(request, servers, deadline))
        response = yield from changes.put(request.upload, servers, deadline)
        # If another client's upload has crossed this one, this raises, and the upload is retried.
        yield from self.refresh(deadline)
        self.expert_map().shards_of(request.name)
        return response
