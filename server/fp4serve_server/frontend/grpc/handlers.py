"""What every gRPC call goes through, in order: its right, room for it, and only then its bytes."""

import asyncio
import functools
import traceback
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import grpc
from grpc import StatusCode
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection, reflection_pb2

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.errors import RequestError
from fp4serve_server.frontend.admission import FairQuota, Quota
from fp4serve_server.frontend.auth import Access, Permission
from fp4serve_server.frontend.grpc.context import Context, Exchange
from fp4serve_server.frontend.grpc.service import Service
from fp4serve_server.frontend.grpc.stream import Stream
from fp4serve_server.frontend.grpc.unary import Unary
from fp4serve_server.frontend.handler import Compute
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.observability.call_log import log_call
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import (
    BROKEN,
    OK,
    REVOKED,
    FailedError,
    Status,
    status_of,
    why_cancelled,
)

SERVICE = pb.DESCRIPTOR.services_by_name["Fp4Service"].full_name

_FEWEST_READS = 8
_READ_RETRY_SECONDS, _STREAM_RETRY_SECONDS = 0.02, 0.5

_Operation = Callable[..., Awaitable[bytes]]
_Step = Callable[[Exchange], Awaitable[bytes | None]]


class _NoMessageError(RequestError):
    """Or one that gRPC has refused by itself, with a status that we are not told."""


class Routes:
    def __init__(
        self,
        service: Service,
        compute: Compute,
        access: Access,
        is_broken: Callable[[], bool],
        metrics: Metrics,
    ) -> None:
        self._service, self._compute, self._metrics = service, compute, metrics
        self._access, self._is_broken, limits = access, is_broken, compute.limits
        # A message's size is unknown until it has been read, so each read may be the largest.
        reads = max(_FEWEST_READS, limits.max_inflight_bytes // limits.max_message_bytes)
        self._reads = FairQuota("arriving_messages", reads, metrics, _READ_RETRY_SECONDS)
        self._stream_quota = Quota("streams", limits.max_streams, metrics, _STREAM_RETRY_SECONDS)
        self._streams: set[Stream] = set()
        self._refusal: Status | None = None
        names = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        self._reflection: Any = reflection.aio.ReflectionServicer(names)

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        """With no deserialisers, because gRPC reports a failure in one as INTERNAL."""
        service, unary = self._service, Unary(self._compute, self._metrics)
        operations: dict[str, tuple[Permission, _Operation]] = {
            "Info": (Permission.READ, service.info),
            "ListWeights": (Permission.READ, service.list_weights),
            "PutWeights": (Permission.WEIGHTS, service.put_weights),
            "DeleteWeights": (Permission.WEIGHTS, service.delete_weights),
            "GroupedGemm": (Permission.COMPUTE, unary.grouped_gemm),
            "Moe": (Permission.COMPUTE, unary.moe),
        }
        ours = {"Compute": self._streaming("stream", Permission.COMPUTE, self._serve_stream)}
        for method, (right, operation) in operations.items():
            self._metrics.declare_operation(operation.__name__)
            step = functools.partial(self._serve_unary, method, operation)
            # gRPC's own unary handler would read the message before we could refuse it.
            ours[method] = grpc.stream_unary_rpc_method_handler(
                self._guarded(operation.__name__, right, step)
            )
        theirs = {
            "ServerReflectionInfo": self._streaming("reflection", Permission.READ, self._reflect)
        }
        return [
            grpc.method_handlers_generic_handler(SERVICE, ours),
            grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, theirs),
        ]

    def refuse(self, status: Status) -> None:
        self._refusal = status
        for stream in self._streams:  # gRPC would wait out the grace for an idle one
            stream.drain(status)

    def end_revoked(self) -> None:
        for stream in self._streams:
            if not self._access.allows(stream.caller.token, Permission.COMPUTE):
                stream.drain(REVOKED)

    def _streaming(self, name: str, right: Permission, step: _Step) -> Any:
        self._metrics.declare_failures(name)
        return grpc.stream_stream_rpc_method_handler(self._guarded(name, right, step, stream=True))

    def _guarded(self, name: str, right: Permission, step: _Step, *, stream: bool = False) -> Any:
        async def handle(_: object, context: Context) -> bytes | None:
            exchange = Exchange(context, self._compute.limits.stall_seconds)
            began, status, reply, counts = perf_counter(), OK, b"", True
            try:
                exchange.authorise(self._access, right)
                if self._refusal:
                    raise FailedError(self._refusal)
                reply = await step(exchange) or b""
            except asyncio.CancelledError:
                if not stream:  # which is how most clients close theirs
                    status = why_cancelled(perf_counter() - began, context.time_remaining())
                raise
            except Exception as error:
                status, counts = self._status_of(error), not isinstance(error, _NoMessageError)
                traceback.clear_frames(error.__traceback__)  # they hold payloads, often in cycles
            finally:
                seconds = perf_counter() - began
                if counts and not (stream and status is OK):  # a stream counts its own calls
                    sizes = exchange.received, len(reply)
                    self._metrics.count_call(name, status.code, seconds, *sizes)
                log_call(exchange.caller, name, status, seconds)
            exchange.end(status)
            return None if stream else reply

        return handle

    def _status_of(self, error: Exception) -> Status:
        status = status_of(error)
        return BROKEN if status.code is StatusCode.INTERNAL and self._is_broken() else status

    async def _serve_unary(self, method: str, operation: _Operation, exchange: Exchange) -> bytes:
        with self._reads.one_for(exchange.caller.peer):
            data = await exchange.read()
        if method == "PutWeights":
            return await operation(data or b"", exchange.caller, exchange.rest())
        if data is None:
            raise _NoMessageError(f"the call ended without a {method}Request")
        return await operation(data, exchange.caller)

    async def _serve_stream(self, exchange: Exchange) -> None:
        with self._stream_quota:
            self._streams.add(stream := Stream(exchange.caller, self._compute, self._metrics))
            try:
                await stream.serve(exchange.context)
            finally:
                self._streams.remove(stream)

    async def _reflect(self, exchange: Exchange) -> None:
        with self._stream_quota:
            kind = reflection_pb2.ServerReflectionRequest
            requests = (parse(kind, data) async for data in exchange.rest())
            async for reply in self._reflection.ServerReflectionInfo(requests, exchange.context):
                await exchange.context.write(reply.SerializeToString())
