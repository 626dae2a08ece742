"""One server of a fleet, and what it last said that it holds."""

import copy
import time
from collections.abc import Mapping
from typing import NamedTuple

from fp4serve_client._connection import Connection, Settings
from fp4serve_client._links.unary import Question
from fp4serve_client._messages import errors
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.replies import Answer, Meanwhile
from fp4serve_client._messages.requests import Request
from fp4serve_proto.v1 import fp4serve_pb2 as pb

_ASKING_SECONDS = 30.0  # as long as keepalive takes to give a server up


class Holdings(NamedTuple):
    info: pb.InfoResponse
    weights: Mapping[str, pb.WeightsInfo]


class Member:
    """Its connection closes when the last call has let go of it."""

    def __init__(self, address: str, authority: str | None, settings: Settings) -> None:
        self.address, self.connection = address, Connection(address, settings, authority)
        self._title = f"{authority} at {address}" if authority else address
        self.state: Holdings | Error = self.silence("it has not answered yet")
        self._calls: set[int] = set()
        self._last_used = 0.0

    def ask(self) -> Holdings | Error:
        ask, deadline = self.connection.links.unary.ask, time.monotonic() + _ASKING_SECONDS
        try:
            info = ask(Question("Info", pb.InfoRequest), deadline)
            listed = ask(Question("ListWeights", pb.ListWeightsRequest), deadline)
        except Error as error:
            return self.blamed(error)
        return Holdings(info, {each.name: each for each in listed.weights})

    def load(self) -> tuple[int, float]:
        """The replica with the least is called, so idle ones take turns."""
        return len(self._calls), self._last_used

    def call(self, request: Request, deadline: float, meanwhile: Meanwhile) -> Answer | Error:
        try:
            self._begin(request)
            return self.connection.carrier.call(request, deadline, meanwhile)
        except Error as error:
            return self.blamed(error)
        finally:
            self._calls.discard(id(request))

    async def call_async(self, request: Request, deadline: float) -> Answer | Error:
        try:
            self._begin(request)
            return await self.connection.carrier.call_async(request, deadline)
        except Error as error:
            return self.blamed(error)
        finally:
            self._calls.discard(id(request))

    def blamed(self, error: Error) -> Error:
        """A copy that names this server, and has no traceback to keep a call's tensors alive."""
        if self._title in error.message:
            return copy.copy(error)
        named = Error(error.code, f"{self._title}: {error.message}")
        named.retry_after, named.request_id = error.retry_after, error.request_id
        return named

    def silence(self, cause: str) -> Error:
        return self.blamed(errors.unavailable(self.address, cause))

    def _begin(self, request: Request) -> None:
        self._calls.add(id(request))
        self._last_used = time.monotonic()
