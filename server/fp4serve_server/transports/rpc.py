"""The gRPC transport: routes calls to the service, and turns failures into statuses."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from grpc import StatusCode
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.compute import Compute
from fp4serve_server.metrics import Metrics
from fp4serve_server.service import Service
from fp4serve_server.statuses import status_of, why_cancelled
from fp4serve_server.transports.address import Address
from fp4serve_server.transports.health import Health
from fp4serve_server.transports.stream import Stream
from fp4serve_server.transports.unary import Unary

_SERVICE = pb.DESCRIPTOR.services_by_name["Fp4Service"]
_Context = grpc.aio.ServicerContext[Any, bytes]
_Operation = Callable[[Any], Awaitable[bytes]]


class RpcServer:
    def __init__(
        self, address: Address, service: Service, compute: Compute, metrics: Metrics
    ) -> None:
        self._compute, self._metrics = compute, metrics
        self._streams: set[Stream] = set()
        self._server = grpc.aio.server(
            options=[
                ("grpc.so_reuseport", 0),  # or two servers would share a port, and split its calls
                ("grpc.compression_enabled_algorithms_bitset", 1),  # none: nothing can inflate
                ("grpc.max_receive_message_length", service.description.limits.max_message_bytes),
            ]
        )
        unary = Unary(compute, metrics)
        operations: dict[str, _Operation] = {
            "Info": service.info,
            "PutWeights": service.put_weights,
            "ListWeights": service.list_weights,
            "DeleteWeights": service.delete_weights,
            "GroupedGemm": unary.grouped_gemm,
            "Moe": unary.moe,
        }
        handlers = {name: self._handler(name, operation) for name, operation in operations.items()}
        handlers["Compute"] = grpc.stream_stream_rpc_method_handler(self._serve_stream)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)]
        )
        self._health = Health(("", _SERVICE.full_name))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = (_SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._server)
        try:
            self.address = address._replace(port=self._server.add_insecure_port(str(address)))
        except RuntimeError as error:
            address.check_free()
            raise address.refused(error) from None

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        """Refuses new calls at once, and cancels those that outlast the grace."""
        self._health.stopping.set()
        for stream in self._streams:  # gRPC would wait out the grace for an idle one
            stream.drain()
        await self._server.stop(grace_seconds)

    async def _serve_stream(self, _: object, context: _Context) -> None:
        self._streams.add(stream := Stream(self._compute, self._metrics))
        if self._health.stopping.is_set():
            stream.drain()
        try:
            await stream.serve(context)
        finally:
            self._streams.remove(stream)

    def _handler(self, method: str, operation: _Operation) -> Any:
        """With no deserialiser, because gRPC reports a failure in one as INTERNAL."""
        streams = _SERVICE.methods_by_name[method].client_streaming
        self._metrics.declare_operation(operation.__name__)

        async def handle(request: Any, context: _Context) -> bytes:
            began, status, reply = time.perf_counter(), StatusCode.OK, b""
            received = 0 if streams else len(request)

            async def counted() -> AsyncIterator[bytes]:
                nonlocal received
                async for data in request:
                    received += len(data)
                    yield data

            try:
                reply = await operation(counted() if streams else request)
            except asyncio.CancelledError:
                status = why_cancelled(time.perf_counter() - began, context.time_remaining()).code
                raise
            except Exception as error:
                status, message = status_of(error)
                context.set_code(status)
                context.set_details(message)
            finally:
                seconds = time.perf_counter() - began
                self._metrics.count_call(operation.__name__, status, seconds, received, len(reply))
            return reply

        async def handle_first(_: object, context: _Context) -> bytes:
            """gRPC's own unary handler would never answer a call that holds no message."""
            if isinstance(request := await context.read(), bytes):
                return await handle(request, context)
            context.set_code(StatusCode.INVALID_ARGUMENT)
            context.set_details(f"the call ended without a {method}Request")
            return b""

        return grpc.stream_unary_rpc_method_handler(handle if streams else handle_first)
