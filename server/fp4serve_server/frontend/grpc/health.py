"""gRPC's standard health service, which needs no token.

gRPC's own servicer will not do. When one watcher leaves, the others hear of no more changes; open
watches hold up a stop; and it puts no bound on what unauthenticated clients can hold.
"""

import asyncio
from collections.abc import Collection

import grpc
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from fp4serve_server.frontend.admission import Quota
from fp4serve_server.frontend.grpc.context import RpcContext, ServicerContext
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import RequestError

_MAX_READS = 8
_MAX_WATCHES = 1024
_READ_SECONDS = _RETRY_SECONDS = 1.0


class HealthService:
    def __init__(self, services: Collection[str], metrics: Metrics) -> None:
        self.stopping = asyncio.Event()
        self._services = services
        self._reads = Quota("health_requests", _MAX_READS, metrics, _RETRY_SECONDS)
        self._watches = Quota("health_watches", _MAX_WATCHES, metrics, _RETRY_SECONDS)

    def service(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch),
        }
        return grpc.method_handlers_generic_handler(health.SERVICE_NAME, methods)

    async def _check(self, _: object, context: ServicerContext) -> bytes:
        rpc = RpcContext(context, _READ_SECONDS)
        try:
            if not await self._names_known_service(rpc):
                raise RequestError("service: no such service", grpc.StatusCode.NOT_FOUND)
        except RequestError as error:
            rpc.set_status(error.status)
        return self._response(True)

    async def _watch(self, _: object, context: ServicerContext) -> None:
        rpc = RpcContext(context, _READ_SECONDS)
        try:
            with self._watches.holding(1, rpc.caller.peer):
                is_known = await self._names_known_service(rpc)
                await context.write(self._response(is_known))
                await self.stopping.wait()
                await context.write(self._response(is_known))
        except RequestError as error:
            rpc.set_status(error.status)

    async def _names_known_service(self, rpc: RpcContext) -> bool:
        with self._reads.holding(1, rpc.caller.peer):
            return parse(HealthCheckRequest, await rpc.read() or b"").service in self._services

    def _response(self, is_known: bool) -> bytes:
        status = "NOT_SERVING" if self.stopping.is_set() else "SERVING"
        response = HealthCheckResponse(status=status if is_known else "SERVICE_UNKNOWN")
        return response.SerializeToString()
