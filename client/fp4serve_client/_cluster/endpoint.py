"""One server of a cluster, and what it last said that it holds."""

import time
from typing import NamedTuple

from fp4serve_client._connection import Connection
from fp4serve_client._messages import Error, errors, uploads
from fp4serve_client._transport.base import Job, run
from fp4serve_client._transport.channel import Settings
from fp4serve_proto.v1 import fp4serve_pb2 as pb

_QUERY_SECONDS = 30.0


class EndpointInfo(NamedTuple):
    info: pb.InfoResponse
    weights: dict[str, pb.WeightsInfo]


class Endpoint(Connection):
    query_job: Job[bool] | None = None
    last_used = 0.0

    def __init__(self, address: str, settings: Settings, authority: str | None) -> None:
        super().__init__(address, settings, authority)
        self._title = f"{authority} at {address}" if authority else address
        unasked = errors.unavailable(address, "it has not answered yet")
        self.state: EndpointInfo | Error = self.with_address(unasked)
        self.in_flight: set[int] = set()

    def query(self) -> EndpointInfo | Error:
        deadline = time.monotonic() + _QUERY_SECONDS
        try:
            info = run(self.call(uploads.INFO, deadline))
            listed = run(self.call(uploads.LIST_WEIGHTS, deadline))
        except Error as error:
            return self.with_address(error)
        return EndpointInfo(info, {each.name: each for each in listed.weights})

    def with_address(self, error: Error) -> Error:
        prefix = "" if self._title in error.message else f"{self._title}: "
        return errors.with_message(error, prefix + error.message)
