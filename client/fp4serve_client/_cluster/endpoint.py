"""One server of a cluster, and what it last said that it holds."""

import copy
import time
from collections.abc import Mapping
from typing import NamedTuple

from fp4serve_client._connection import Connection, Settings
from fp4serve_client._messages import errors
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.requests import Request
from fp4serve_client._messages.responses import Response
from fp4serve_client._transport.base import Job, Steps, run
from fp4serve_client._transport.unary import ControlRequest
from fp4serve_proto.v1 import fp4serve_pb2 as pb

_QUERY_SECONDS = 30.0  # gRPC's keepalive takes as long to give a server up.


class EndpointInfo(NamedTuple):
    info: pb.InfoResponse
    weights: Mapping[str, pb.WeightsInfo]


class Endpoint:
    """Its connection closes once neither discovery nor any call refers to it."""

    def __init__(self, address: str, authority: str | None, settings: Settings) -> None:
        self.address = address
        self.connection = Connection(address, settings, authority)
        self._title = f"{authority} at {address}" if authority else address
        self.state: EndpointInfo | Error = self.unavailable_error("it has not answered yet")
        self.query_job: Job[bool] | None = None
        self.in_flight: set[int] = set()
        self._last_used = 0.0

    def query(self) -> EndpointInfo | Error:
        deadline = time.monotonic() + _QUERY_SECONDS
        call = self.connection.call
        try:
            info = run(call(ControlRequest("Info", pb.InfoRequest), deadline))
            listed = run(call(ControlRequest("ListWeights", pb.ListWeightsRequest), deadline))
        except Error as error:
            return self._with_address(error)
        return EndpointInfo(info, {each.name: each for each in listed.weights})

    def load(self) -> tuple[int, float]:
        """The replica with the lowest load is called, so idle ones take turns."""
        return len(self.in_flight), self._last_used

    def call(self, request: Request, deadline: float, has_replica: bool) -> Steps[Response | Error]:
        try:
            self.in_flight.add(id(request))
            self._last_used = time.monotonic()
            responses: list[Response] = yield from self.connection.call(
                request, deadline, has_replica
            )
        except Error as error:
            return self._with_address(error)
        finally:
            self.in_flight.discard(id(request))
        return responses[0]

    def unavailable_error(self, cause: str) -> Error:
        return self._with_address(errors.unavailable(self.address, cause))

    def _with_address(self, error: Error) -> Error:
        """Return a copy that names this server, with no traceback to keep tensors alive."""
        named = copy.copy(error)
        if self._title not in error.message:
            named.message = f"{self._title}: {error.message}"
            named.args = named.code, named.message
        return named
