"""The gRPC methods. Each RPC is authorised, then admitted, and only then read."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

import grpc
from grpc import StatusCode
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection, reflection_pb2

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import CHUNK_BYTES
from fp4serve_server.frontend.admission import Quota
from fp4serve_server.frontend.auth import Permission
from fp4serve_server.frontend.grpc.context import RpcContext, ServicerContext
from fp4serve_server.frontend.grpc.control import ControlCalls
from fp4serve_server.frontend.grpc.stream import StreamSession
from fp4serve_server.frontend.grpc.unary import UnaryCalls
from fp4serve_server.frontend.handler import RequestHandler
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.frontend.session import OpenSessions
from fp4serve_server.heap import Reserve
from fp4serve_server.observability.call_log import log_call
from fp4serve_server.status import (
    DEVICE_FAILED,
    EVICTED,
    OK,
    RequestError,
    cancellation_status,
    status_of,
)

SERVICE = pb.DESCRIPTOR.services_by_name["Fp4Service"].full_name

_MIN_CONCURRENT_READS = 8
_READ_RETRY_SECONDS = 0.02
_STREAM_RETRY_SECONDS = 0.5
_IDLE_SECONDS_TO_EVICT = 1.0

_RpcHandler: TypeAlias = "grpc.RpcMethodHandler[bytes, bytes]"
_Operation = Callable[..., Awaitable[bytes]]
_Method = Callable[[RpcContext], Awaitable[bytes | None]]


class _NoMessageError(RequestError):
    """The RPC had no message, or gRPC itself refused one, with a status that we are not told."""


@dataclass
class GrpcHandlers:
    control: ControlCalls
    handler: RequestHandler
    sessions: OpenSessions
    reserve: Reserve
    device_has_failed: Callable[[], bool]

    def __post_init__(self) -> None:
        self._metrics = metrics = self.handler.metrics
        limits = self.handler.limits
        # A message's size is unknown until it has been read, so each read may be the largest.
        reads = max(_MIN_CONCURRENT_READS, limits.max_inflight_bytes // limits.max_message_bytes)
        self._reads = Quota("arriving_messages", reads, metrics, _READ_RETRY_SECONDS)
        self._stream_quota = Quota("streams", limits.max_streams, metrics, _STREAM_RETRY_SECONDS)

    def services(self) -> list[grpc.GenericRpcHandler]:
        """Handlers take raw bytes, because gRPC reports a deserialiser's failure as INTERNAL."""
        control, unary = self.control, UnaryCalls(self.handler).serve
        grouped_gemm, moe = partial(unary, pb.GroupedGemmRequest), partial(unary, pb.MoeRequest)
        operations: list[tuple[str, str, Permission, _Operation]] = [
            ("Info", "info", Permission.READ, control.info),
            ("ListWeights", "list_weights", Permission.READ, control.list_weights),
            ("PutWeights", "put_weights", Permission.WEIGHTS, control.put_weights),
            ("DeleteWeights", "delete_weights", Permission.WEIGHTS, control.delete_weights),
            ("GroupedGemm", "grouped_gemm", Permission.COMPUTE, grouped_gemm),
            ("Moe", "moe", Permission.COMPUTE, moe),
        ]
        methods = {"Compute": self._streaming("stream", Permission.COMPUTE, self._serve_stream)}
        for name, label, permission, operation in operations:
            self._metrics.declare_operation(label)
            method = partial(self._serve_unary, name, operation)
            handle = partial(self._handle, label, permission, method)
            # gRPC's unary handler would read the message before we could refuse it.
            methods[name] = grpc.stream_unary_rpc_method_handler(handle)
        reflect = self._streaming("reflection", Permission.READ, self._reflect)
        services = {SERVICE: methods, reflection.SERVICE_NAME: {"ServerReflectionInfo": reflect}}
        return [grpc.method_handlers_generic_handler(*each) for each in services.items()]

    def _streaming(self, name: str, permission: Permission, method: _Method) -> _RpcHandler:
        self._metrics.declare_failures(name)
        handle = partial(self._handle, name, permission, method)
        return grpc.stream_stream_rpc_method_handler(handle)

    async def _handle(
        self, name: str, needs: Permission, method: _Method, _: object, context: ServicerContext
    ) -> bytes | None:
        is_stream = name in ("stream", "reflection")
        rpc = RpcContext(context, self.handler.limits.stall_seconds)
        began = perf_counter()
        status = OK
        response = b""
        is_counted = True
        try:
            rpc.authorize(self.sessions.auth, needs)
            if self.sessions.refusal:
                raise RequestError(self.sessions.refusal)
            response = await method(rpc) or b""
        except asyncio.CancelledError:
            if not is_stream:  # Most clients close a stream by cancelling it.
                status = cancellation_status(perf_counter() - began, context.time_remaining())
            raise
        except Exception as error:
            status = status_of(error)
            if status.code is StatusCode.INTERNAL and self.device_has_failed():
                status = DEVICE_FAILED
            is_counted = status is not EVICTED and not isinstance(error, _NoMessageError)
            traceback.clear_frames(error.__traceback__)  # They hold payloads, often in cycles.
        finally:
            seconds = perf_counter() - began
            if is_counted and not (is_stream and status is OK):  # A stream counts its own calls.
                sizes = rpc.received_bytes, len(response)
                self._metrics.count_call(name, status.code, seconds, *sizes)
            log_call(rpc.caller, name, status, seconds)
        rpc.set_status(status)
        return None if is_stream else response

    async def _serve_unary(self, name: str, operation: _Operation, rpc: RpcContext) -> bytes:
        is_compute = name in ("GroupedGemm", "Moe")  # Clients probe with Info, so it must not wait.
        with self._reads.holding(1, rpc.caller.peer):
            data = await rpc.read(before_copy=self.reserve.wait if is_compute else None)
        if name == "PutWeights":
            return await operation(data or b"", rpc.caller, rpc.messages())
        if data is None:
            raise _NoMessageError(f"the call ended without a {name}Request")
        self.reserve.hold(len(data))
        response = await operation(data, rpc.caller)
        if len(response) > CHUNK_BYTES:  # gRPC copies it as soon as we return.
            await self.reserve.wait()
            self.reserve.hold(len(response))
        return response

    async def _serve_stream(self, rpc: RpcContext) -> None:
        if self._stream_quota.is_full():
            self._evict_idlest_stream()
        self._stream_quota.acquire()
        stream = StreamSession(rpc.caller, self.handler)
        self.sessions.add(stream)
        try:
            await stream.serve(rpc.grpc)
        finally:
            self._release_stream(stream)

    def _evict_idlest_stream(self) -> None:
        streams = [each for each in self.sessions if isinstance(each, StreamSession)]
        idlest = max(streams, key=StreamSession.idle_seconds, default=None)
        if idlest and idlest.idle_seconds() >= _IDLE_SECONDS_TO_EVICT:
            idlest.drain(EVICTED)
            self._release_stream(idlest)

    def _release_stream(self, stream: StreamSession) -> None:
        if stream in self.sessions:
            self.sessions.remove(stream)
            self._stream_quota.release()

    async def _reflect(self, rpc: RpcContext) -> None:
        names = SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
        servicer: Any = reflection.aio.ReflectionServicer(names)
        with self._stream_quota.holding():
            kind = reflection_pb2.ServerReflectionRequest
            requests = (parse(kind, data) async for data in rpc.messages())
            async for response in servicer.ServerReflectionInfo(requests, rpc.grpc):
                await rpc.grpc.write(response.SerializeToString())
