"""Shards and replicas, behind the methods of one `Connection`."""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from grpc import StatusCode
from torch import Tensor

from fp4serve_client._backoff import retrying, retrying_async
from fp4serve_client._connection import Connection, Settings, deadline_in
from fp4serve_client._links.credentials import open_channel
from fp4serve_client._links.deadlines import seconds_left
from fp4serve_client._messages import errors
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.requests import Request
from fp4serve_client._shards import addresses
from fp4serve_client._shards.call import Call, Part
from fp4serve_client._shards.coverage import Coverage
from fp4serve_client._shards.roster import Roster
from fp4serve_proto.v1 import fp4serve_pb2 as pb

_MOST_AT_ONCE = 64  # parts, since each takes a few frames of the stack


def connect(address: addresses.Addresses, settings: Settings) -> "Connection | Fleet":
    given = addresses.parse(address)
    is_direct = isinstance(address, str) and len(given) == 1 and not addresses.is_name(given[0])
    return Connection(given[0], settings) if is_direct else Fleet(given, settings)


class Fleet:
    def __init__(self, given: list[str], settings: Settings) -> None:
        open_channel(given[0], settings.credentials, ()).close()  # to refuse bad files now
        self._roster, self._patience = Roster(given, settings), settings.retry_seconds
        self.close = weakref.finalize(self, self._roster.close)

    def ask(self, method: str, make: Callable[[], object], timeout: float | None) -> Any:
        deadline = self._deadline(timeout)
        found = retrying(self._look, method, deadline, self._patience, self._may_wait)
        is_change = isinstance(found, Connection)
        return found.ask(method, make, seconds_left(deadline)) if is_change else found

    async def ask_async(
        self, method: str, make: Callable[[], object], timeout: float | None
    ) -> Any:
        deadline = self._deadline(timeout)
        found = await retrying_async(
            self._look_async, method, deadline, self._patience, self._may_wait
        )
        is_change = isinstance(found, Connection)
        return await found.ask_async(method, make, seconds_left(deadline)) if is_change else found

    def compute(self, request: Request, timeout: float | None) -> list[Tensor]:
        call, deadline = Call(request, self._roster), self._deadline(timeout)
        retrying(self._attempt, call, deadline, self._patience, call.may_wait)
        return call.results()

    async def compute_async(self, request: Request, timeout: float | None) -> list[Tensor]:
        call, deadline = Call(request, self._roster), self._deadline(timeout)
        await retrying_async(self._attempt_async, call, deadline, self._patience, call.may_wait)
        return call.results()

    def _attempt(self, call: Call, deadline: float) -> None:
        try:
            for parts in call.rounds():
                if not parts:
                    self._roster.survey(deadline)
                for first in range(0, len(parts), _MOST_AT_ONCE):
                    _Volley(parts[first : first + _MOST_AT_ONCE], deadline).send()
        finally:
            self._roster.refresh()

    async def _attempt_async(self, call: Call, deadline: float) -> None:
        async def send(part: Part) -> None:
            part.outcome = await part.choose().call_async(part.request, deadline)

        try:
            for parts in call.rounds():
                if not parts:
                    await asyncio.to_thread(self._roster.survey, deadline)
                await asyncio.gather(*map(send, parts))
        finally:
            self._roster.refresh()

    def _look(self, method: str, deadline: float) -> Any:
        """The fleet's own answer, or for a change of weights the one server to make it on."""
        is_change, given = method not in ("Info", "ListWeights"), self._roster.given
        if not (is_change and len(given) > 1):
            self._roster.survey(deadline)
            (coverage := self._roster.coverage).check_any_answers()
            if not is_change:
                return _info(coverage) if method == "Info" else _weights(coverage)
            if coverage.is_one_server:
                return next(iter(coverage.answering)).connection
        raise Error(
            StatusCode.FAILED_PRECONDITION,
            f"{', '.join(given)} stands for several servers, and shards and replicas take no "
            "uploads or deletions: make a client for one, by its IP or as dns:///NAME:PORT",
        )

    async def _look_async(self, method: str, deadline: float) -> Any:
        return await asyncio.to_thread(self._look, method, deadline)

    def _may_wait(self) -> bool:
        roster = self._roster
        return roster.has_met_server and roster.served.keys() >= set(roster.coverage.names())

    def _deadline(self, timeout: float | None) -> float:
        if self._roster.is_closed:
            raise errors.closed()
        return deadline_in(self._roster.process, timeout)


class _Volley:
    """Each call sends the rest before it waits. Threads would cost more than the calls do."""

    def __init__(self, parts: list[Part], deadline: float) -> None:
        self._unsent, self._deadline = deque(parts), deadline

    def send(self) -> None:
        while self._unsent:
            part = self._unsent.popleft()
            part.outcome = part.choose().call(part.request, self._deadline, self.send)


def _info(coverage: Coverage) -> pb.InfoResponse:
    """The first server's, with limits and promises that hold for all of them."""
    infos = [held.info for held in coverage.answering.values()]
    (merged := pb.InfoResponse()).CopyFrom(infos[0])
    for name in pb.Limits.DESCRIPTOR.fields_by_name:
        setattr(merged.limits, name, min(getattr(info.limits, name) for info in infos))
    merged.batch_invariant = all(info.batch_invariant for info in infos)
    return merged


def _weights(coverage: Coverage) -> pb.ListWeightsResponse:
    if coverage.is_one_whole_server:
        held = next(iter(coverage.answering.values()))
        return pb.ListWeightsResponse(weights=held.weights.values())
    return pb.ListWeightsResponse(weights=map(coverage.whole, coverage.names()))
