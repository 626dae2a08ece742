"""One attempt at a call to one server: connect, submit, wait and collect."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpc import StatusCode

from fp4serve_client._messages import errors
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.requests import Request
from fp4serve_client._messages.responses import Response
from fp4serve_client._transport.auto import AutoTransport, Transport
from fp4serve_client._transport.base import Job, PendingCall, PendingCompute, Steps, single_flight
from fp4serve_client._transport.credentials import Credentials, open_channel, read_tls_files
from fp4serve_client._transport.unary import ControlRequest

# The first function makes one attempt by a deadline. The second says whether an unreachable server
# is worth waiting for.
Attempts = tuple[Callable[[float], Steps[Any]], Callable[[], bool]]

# A call that has waited this long probes its server, and gives it up after four such intervals.
_PROBE_SECONDS = 8.0
_FAILOVER_PROBE_SECONDS = 1.0  # It applies if the server has a replica.
_PROBE_TIMEOUT_INTERVALS = 2.5
_OUT_OF_ROOM = StatusCode.OUT_OF_RANGE.value[0]


@dataclass(frozen=True)
class Settings:
    transport: Transport
    credentials: Credentials
    may_block: bool


class Connection:
    """Calls one server. A certificate must show `authority`, if the address came from that name."""

    def __init__(self, address: str, settings: Settings, authority: str | None = None) -> None:
        self._address = address
        self._settings = settings
        self._authority = authority
        self._process = os.getpid()
        self._is_closed = False
        self._columns: dict[str, int] = {}  # It holds the last known N of each resident name.
        self._renewal: Job[bool] | None = None
        self._tls_files = read_tls_files(settings.credentials)
        self._transport = self._open()

    def attempts(self, request: Request | ControlRequest) -> Attempts:
        return partial(self.call, request), self._has_connected

    def call(
        self,
        request: Request | ControlRequest,
        deadline: float,
        has_replica: bool = False,
    ) -> Steps[Any]:
        """Return a control request's message, or a compute request's `Response` in a list."""
        if isinstance(request, Request):
            request.estimate_room(self._columns)
        probe_seconds = _FAILOVER_PROBE_SECONDS if has_replica else _PROBE_SECONDS
        may_resend = True
        while True:
            transport = self._transport
            pending = None
            try:
                if isinstance(request, Request) and (connecting := transport.connect()):
                    may_resend = False
                    yield from self._wait(connecting, deadline, probe_seconds)
                    connecting.result()
                pending = transport.submit(request, deadline)
                yield from self._wait(pending, deadline, probe_seconds)
                if not isinstance(pending, PendingCompute):
                    return pending.result()
                assert isinstance(request, Request)
                if response := self._collect(request, pending):
                    return [response]
            except Error as error:
                if error.code is not StatusCode.UNAVAILABLE:
                    raise
                # An old socket or stream may have been closed for being idle, which shows only
                # when it is used. That is no failure of the server's, so it costs no retry.
                if may_resend and isinstance(pending, PendingCompute) and pending.is_disconnected:
                    may_resend = False
                    continue
                if self._tls_files and self._transport is transport:
                    self._renewal = single_flight(self._renewal, self._renew_certificates)
                    yield self._renewal, deadline
                if self._transport is transport:
                    raise
            finally:
                if pending:
                    pending.release()

    def reset(self) -> None:
        """Replace the transports. The calls of other threads move to the new ones."""
        old = self._transport
        if self._process == os.getpid() and not self._is_closed:
            new = self._open()
            new.unary.has_connected = old.unary.has_connected
            self._transport = new
            old.discard(errors.interrupted(self._address))
            if self._is_closed:
                new.close()

    def close(self) -> None:
        self._is_closed = True
        self._transport.close()

    def _has_connected(self) -> bool:
        """An address that has never answered is probably a wrong one."""
        return self._transport.unary.has_connected

    def _open(self) -> AutoTransport:
        credentials = self._settings.credentials
        channel = open_channel(self._address, credentials, self._tls_files, self._authority)
        choice = self._settings.transport
        return AutoTransport(
            self, channel, self._address, credentials, choice, self._settings.may_block
        )

    def _renew_certificates(self) -> bool:
        try:
            files = read_tls_files(self._settings.credentials)
        except ValueError:  # A renewal may be half written.
            return False
        if files != self._tls_files:
            self._tls_files = files
            self.reset()
        return True

    def _wait(self, pending: PendingCall[Any], deadline: float, interval: float) -> Steps[None]:
        """Wait for as long as the server is alive. A frozen one closes no socket."""
        probe = None
        while pending.outcome is None:
            yield pending, min(deadline, time.monotonic() + interval)
            if pending.outcome is not None:
                return
            if time.monotonic() >= deadline:
                raise errors.expired()
            if probe and probe.outcome is False:
                raise errors.unavailable(self._address, "it has stopped responding")
            probe = self._transport.probe(_PROBE_TIMEOUT_INTERVALS * interval)

    def _collect(self, request: Request, pending: PendingCompute) -> Response | None:
        """Return None if the request has to be sent again, with more room for its results."""
        response = pending.result()
        spec = response.spec
        if spec.failure:
            if spec.failure.code == _OUT_OF_ROOM and spec.results_bytes > request.results_room:
                request.results_room = spec.results_bytes
                return None
            raise errors.from_failure(spec.failure)
        if request.versions and spec.versions != request.versions:
            message = f"{self._address} answered with other weights than it had listed"
            raise Error(StatusCode.FAILED_PRECONDITION, message)
        if not request.moe_arguments:
            for output, result in zip(request.spec.outputs, spec.results, strict=True):
                if isinstance(output.columns, str):
                    self._columns[output.columns] = result.shape[1]
        pending.collect(request, response)
        response.transport = pending.transport
        response.address = self._address
        return response
