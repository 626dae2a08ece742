"""gRPC's standard health service, which is open to all."""

import asyncio
from collections.abc import Collection

import grpc
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from fp4serve_server.errors import RequestError
from fp4serve_server.frontend.admission import FairQuota
from fp4serve_server.frontend.grpc.context import Context, Exchange
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import status_of

_MOST_READS, _MOST_WATCHES = 8, 1024
_READ_SECONDS = _RETRY_SECONDS = 1.0


class Health:
    """Its quotas are its own, so that strangers can take nothing from callers.

    Unlike gRPC's own servicer, it ends its watches, which would otherwise hold up a stop.
    """

    def __init__(self, services: Collection[str], metrics: Metrics) -> None:
        self._services, self.stopping = services, asyncio.Event()
        self._reads = FairQuota("health_requests", _MOST_READS, metrics, _RETRY_SECONDS)
        self._watches = FairQuota("health_watches", _MOST_WATCHES, metrics, _RETRY_SECONDS)

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch),
        }
        return grpc.method_handlers_generic_handler(health.SERVICE_NAME, methods)

    async def _check(self, _: object, context: Context) -> bytes:
        exchange = Exchange(context, _READ_SECONDS)
        try:
            if not await self._asks_of_us(exchange):
                raise RequestError("service: no such service", grpc.StatusCode.NOT_FOUND)
        except RequestError as error:
            exchange.end(status_of(error))
        return self._reply(True)

    async def _watch(self, _: object, context: Context) -> None:
        exchange = Exchange(context, _READ_SECONDS)
        try:
            with self._watches.one_for(exchange.caller.peer):
                await context.write(self._reply(is_ours := await self._asks_of_us(exchange)))
                await self.stopping.wait()
                await context.write(self._reply(is_ours))
        except RequestError as error:
            exchange.end(status_of(error))

    async def _asks_of_us(self, exchange: Exchange) -> bool:
        with self._reads.one_for(exchange.caller.peer):
            return parse(HealthCheckRequest, await exchange.read() or b"").service in self._services

    def _reply(self, is_ours: bool) -> bytes:
        status = "NOT_SERVING" if self.stopping.is_set() else "SERVING"
        reply = HealthCheckResponse(status=status if is_ours else "SERVICE_UNKNOWN")
        return reply.SerializeToString()
