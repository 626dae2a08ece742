"""One gRPC call, as its handler meets it: who made it, its messages, and its status."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

import grpc

from fp4serve_proto.wire import AUTHORIZATION, REQUEST_ID, RETRY_AFTER
from fp4serve_server.errors import RequestError
from fp4serve_server.frontend.auth import Access, Permission
from fp4serve_server.observability.call_log import Caller, request_id
from fp4serve_server.status import REVOKED, FailedError, Status

Context = grpc.aio.ServicerContext[Any, Any]


class Exchange:
    def __init__(self, context: Context, stall_seconds: float) -> None:
        self.context, self._stall_seconds, self.received = context, stall_seconds, 0
        self._metadata: dict[str, object] = dict(cast("Any", context.invocation_metadata() or ()))
        self.caller = Caller(request_id(self._metadata.get(REQUEST_ID)), context.peer())
        self._is_allowed: Callable[[], bool] = lambda: True

    def authorise(self, access: Access, right: Permission) -> None:
        token = access.check(self._metadata.get(AUTHORIZATION), right)
        self._is_allowed = lambda: access.allows(token, right)
        self.caller = Caller(self.caller.request_id, self.caller.peer, token)

    async def read(self) -> bytes | None:
        """None at the end. gRPC takes in little of a message until this asks for it."""
        try:
            async with asyncio.timeout(self._stall_seconds):
                data = await self.context.read()
        except TimeoutError:
            message = f"a message did not arrive whole within {self._stall_seconds:g} s"
            raise RequestError(message, grpc.StatusCode.DEADLINE_EXCEEDED) from None
        if not self._is_allowed():
            raise FailedError(REVOKED)
        if not isinstance(data, bytes):
            return None
        self.received += len(data)
        return data

    async def rest(self) -> AsyncIterator[bytes]:
        while (data := await self.read()) is not None:
            yield data

    def end(self, status: Status) -> None:
        """Before the handler returns. `abort` would leave its frames in a reference cycle."""
        trailers = [(REQUEST_ID, self.caller.request_id)]
        if status.retry_after:
            trailers.append((RETRY_AFTER, f"{status.retry_after:.3f}"))
        self.context.set_trailing_metadata(tuple(trailers))
        if status.message:
            self.context.set_code(status.code)
            self.context.set_details(status.message)
