"""One attempt at a call to one server: connect, submit, wait and collect."""

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from grpc import StatusCode

from fp4serve_client._messages import ControlRequest, Error, Request, Response, errors
from fp4serve_client._transport.auto import AutoTransport
from fp4serve_client._transport.base import Job, PendingCall, Steps, T, single_flight
from fp4serve_client._transport.channel import Channel, Settings, TlsFiles, read_tls_files

# One function makes an attempt by a deadline. The other says if the server is worth waiting for.
Attempts = tuple[Callable[[float], Steps[Any]], Callable[[], bool]]

# A call that has waited this long probes its server, and gives it up after four such intervals.
_PROBE_SECONDS = 8.0
_FAILOVER_PROBE_SECONDS = 1.0  # It applies if the server has a replica.
PROBE_TIMEOUT_INTERVALS = 2.5
NO_RESPONSE = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED)


class Connection:
    def __init__(self, address: str, settings: Settings, authority: str | None = None) -> None:
        self.address = address
        self._open_channel = partial(Channel, address, settings, authority)
        self._is_closed = False
        self._columns: dict[str, int] = {}  # It holds the last known N of each resident name.
        self._renewal: Job[bool] | None = None
        self._transport = AutoTransport(self, self._open_channel(read_tls_files(settings)))

    def attempts(self, request: Request | ControlRequest) -> Attempts:
        # An address that has never answered is probably a wrong one.
        return partial(self.call, request), lambda: self._transport.unary.has_connected

    def call(
        self, request: Request | ControlRequest, deadline: float, has_replica: bool = False
    ) -> Steps[Any]:
        """Return a control request's message, or a compute request's `Response` in a list."""
        if isinstance(request, Request):
            request.expect_results(self._columns)
        interval = _FAILOVER_PROBE_SECONDS if has_replica else _PROBE_SECONDS
        may_resend = True
        while True:
            transport = self._transport
            pending = None
            try:
                if isinstance(request, Request) and (connecting := transport.connect()):
                    may_resend = False
                    yield connecting, min(deadline, time.monotonic() + interval)
                    yield from _keep_waiting(transport, connecting, deadline, interval)
                    connecting.result()
                pending = transport.submit(request, deadline)
                yield pending, min(deadline, time.monotonic() + interval)
                if pending.outcome is None:
                    yield from _keep_waiting(transport, pending, deadline, interval)
                if isinstance(request, ControlRequest):
                    return pending.result()
                if response := self._collect(request, pending):
                    return [response]
            except Error as error:
                if error.code is not StatusCode.UNAVAILABLE:
                    raise
                # That an idle connection was closed shows only now, so it costs no retry.
                if may_resend and pending and pending.is_disconnected:
                    may_resend = False
                    continue
                if transport.channel.tls_files and self._transport is transport:
                    self._renewal = single_flight(self._renewal, self._renew_certificates)
                    yield self._renewal, deadline
                if self._transport is transport:
                    raise
            finally:
                if pending:
                    pending.release(deadline)

    def reset(self, tls_files: TlsFiles = ()) -> None:
        """Replace the transports. The calls of other threads move to the new ones."""
        old = self._transport
        new = AutoTransport(self, self._open_channel(tls_files or old.channel.tls_files))
        new.unary.has_connected = old.unary.has_connected
        self._transport = new
        old.discard()
        if self._is_closed:
            new.close()

    def close(self) -> None:
        self._is_closed = True
        self._transport.close()

    def _renew_certificates(self) -> bool:
        channel = self._transport.channel
        with contextlib.suppress(ValueError):  # A renewal may be half written.
            files = read_tls_files(channel.settings)
            if files != channel.tls_files:
                self.reset(files)
        return True

    def _collect(self, request: Request, pending: PendingCall[Response]) -> Response | None:
        """Return None if the request has to be sent again, with more room for its results."""
        response = pending.result()
        spec = response.spec
        if spec.failure:
            is_short = spec.results_bytes > request.results_room
            if is_short and spec.failure.code == StatusCode.OUT_OF_RANGE.value[0]:
                request.results_room = spec.results_bytes
                return None
            raise errors.from_failure(spec.failure)
        if request.versions and spec.versions != request.versions:
            self._check_versions(request.versions, spec.versions)
        if not request.moe:
            for output, (_, shape, _) in zip(request.spec.outputs, spec.results, strict=True):
                if isinstance(output.columns, str):
                    self._columns[output.columns] = shape[1]
        pending.collect(request, response)
        response.transport = pending.transport
        response.address = self.address
        return response

    def _check_versions(self, required: Sequence[str], used: Sequence[str]) -> None:
        """A server that does not know a request's `version` field ignores it."""
        for wanted, got in zip(required, used, strict=True):
            if wanted not in ("", got):
                message = f"the call requires version {wanted}, but {self.address} used {got}"
                raise errors.precondition(message)


def _keep_waiting(
    transport: AutoTransport, call: PendingCall[T], deadline: float, interval: float
) -> Steps[None]:
    """Wait for as long as the server is alive. A frozen one closes no socket."""
    probe = None
    while call.outcome is None:
        if time.monotonic() >= deadline:
            raise errors.expired()
        if probe and isinstance(probe.outcome, Error) and probe.outcome.code in NO_RESPONSE:
            raise errors.unavailable(transport.channel.address, "it has stopped responding")
        probe = transport.probe(PROBE_TIMEOUT_INTERVALS * interval)
        yield call, min(deadline, time.monotonic() + interval)
