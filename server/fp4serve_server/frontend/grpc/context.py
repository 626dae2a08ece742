"""One RPC as its handler sees it: who made it, its messages, and its status."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, cast

import grpc

from fp4serve_proto.wire import AUTHORIZATION, REQUEST_ID, RETRY_AFTER
from fp4serve_server.frontend.auth import Authenticator, Permission
from fp4serve_server.observability.call_log import Caller, request_id
from fp4serve_server.status import REVOKED, RequestError, Status

ServicerContext = grpc.aio.ServicerContext[bytes, bytes]
_Pause = Callable[[], Awaitable[None]] | None


class RpcContext:
    def __init__(self, context: ServicerContext, stall_seconds: float) -> None:
        metadata = cast("Iterable[tuple[str, object]]", context.invocation_metadata() or ())
        self._metadata = dict(metadata)
        self._stall_seconds = stall_seconds
        self._is_allowed: Callable[[], bool] = lambda: True
        self.grpc = context
        self.caller = Caller(request_id(self._metadata.get(REQUEST_ID)), context.peer())
        self.received_bytes = 0

    def authorize(self, auth: Authenticator, permission: Permission) -> None:
        digest = auth.check(self._metadata.get(AUTHORIZATION), permission)
        self._is_allowed = lambda: auth.allows(digest, permission)
        self.caller = Caller(self.caller.request_id, self.caller.peer, digest)

    async def read(self, before_copy: _Pause = None) -> bytes | None:
        """Return the next message, or None at the end. gRPC buffers little of it until asked."""
        try:
            async with asyncio.timeout(self._stall_seconds) as stall:
                data = await _read(self.grpc.read(), stall, before_copy)
        except TimeoutError:
            message = f"a message did not arrive whole within {self._stall_seconds:g} s"
            raise RequestError(message, grpc.StatusCode.DEADLINE_EXCEEDED) from None
        if not self._is_allowed():
            raise RequestError(REVOKED)
        if not isinstance(data, bytes):
            return None
        self.received_bytes += len(data)
        return data

    async def messages(self) -> AsyncIterator[bytes]:
        while (data := await self.read()) is not None:
            yield data

    def set_status(self, status: Status) -> None:
        """Set the status without `abort`, which would leave frames in a reference cycle."""
        trailers = [(REQUEST_ID, self.caller.request_id)]
        if status.retry_after:
            trailers.append((RETRY_AFTER, f"{status.retry_after:.3f}"))
        self.grpc.set_trailing_metadata(tuple(trailers))
        if status.message:
            self.grpc.set_code(status.code)
            self.grpc.set_details(status.message)


async def _read(read: Awaitable[Any], stall: asyncio.Timeout, pause: _Pause) -> Any:
    """gRPC's read waits for a whole message, and then copies it. This can pause in between."""

    def copy_and_discard(_: object) -> None:
        with contextlib.suppress(Exception):  # The RPC may have ended.
            next(steps)

    steps = read.__await__()
    try:
        while True:
            arrival = next(steps)
            await asyncio.wait([arrival])  # Unlike awaiting it, this never cancels it.
            stall.reschedule(None)  # The client has done its part.
            if pause:
                await pause()
    except StopIteration as stop:
        return stop.value
    except asyncio.CancelledError:  # gRPC frees a message only by copying it, even a late one.
        try:
            if pause and arrival.done():
                await pause()
        finally:
            arrival.add_done_callback(copy_and_discard)
        raise
