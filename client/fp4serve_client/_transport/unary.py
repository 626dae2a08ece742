"""The unary transport: one RPC for each request. It carries all control requests too."""

from functools import partial
from typing import Any

import grpc
from grpc import StatusCode

from fp4serve_client._messages import ControlRequest, Request, Response, errors, responses
from fp4serve_client._transport.base import PendingCall, seconds_left
from fp4serve_client._transport.channel import Channel, grpc_users
from fp4serve_kernels.runtime import is_dense
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from fp4serve_proto.wire import MAX_MESSAGE_BYTES, codec
from fp4serve_proto.wire.memory import borrowed_bytes, new_result


class UnaryCall(PendingCall[Any]):
    transport = "unary"
    future: "grpc.Future[object] | None" = None

    def result(self) -> Any:
        message = super().result()
        is_compute = isinstance(message, pb.GroupedGemmResponse | pb.MoeResponse)
        return responses.from_unary(message) if is_compute else message

    def collect(self, request: Request, response: Response) -> None:
        for index, result in enumerate(codec.results(super().result())):
            dtype, shape, _ = response.spec.results[index]
            tensor = request.destination(index, dtype, shape)
            host = tensor if tensor.is_cpu and is_dense(tensor) else new_result(shape, dtype, "cpu")
            borrowed_bytes(host)[:] = result.out.data
            response.tensors.append(tensor if host is tensor else tensor.copy_(host))

    def release(self, deadline: float) -> None:
        if future := self.future:
            future.cancel()


class UnaryTransport:
    has_connected = False

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._stub = Fp4ServiceStub(channel.grpc)

    def submit(self, request: Request | ControlRequest, deadline: float, block: bool) -> UnaryCall:
        """With `block` any call but an upload has ended on return, which spares gRPC a thread."""
        if isinstance(request, Request):
            size = request.spec.payload_bytes
            if size > MAX_MESSAGE_BYTES:  # Protobuf could not encode it.
                raise errors.too_large(size, MAX_MESSAGE_BYTES, "use another transport")
            request = ControlRequest("Moe" if request.moe else "GroupedGemm", request.whole)
        method = getattr(self._stub, request.method)
        arguments = request.build(), seconds_left(deadline), self._channel.metadata()
        call = UnaryCall()
        try:
            grpc_users[call] = None
            # Ctrl-C in a blocking upload would strand the thread that sends it, with the weights.
            if block and request.method != "PutWeights":
                self._succeed(call, method(*arguments))
            else:
                call.future = future = method.future(*arguments)
                future.add_done_callback(partial(self._on_end, call, request))
        except grpc.RpcError as rpc:
            self._on_end(call, request, rpc)
        except BaseException as error:
            grpc_users.pop(call, None)
            if not (self._channel.failure and isinstance(error, ValueError)):
                raise
            call.finish(self._channel.failure)  # A closed channel raises ValueError.
        return call

    def _succeed(self, call: UnaryCall, message: object) -> None:
        grpc_users.pop(call, None)
        self.has_connected = True
        call.finish(message)

    def _on_end(self, call: UnaryCall, request: ControlRequest, rpc: Any) -> None:
        call.future = None
        if rpc.code() is StatusCode.OK:
            self._succeed(call, rpc.result())
        elif rpc.code() is StatusCode.NOT_FOUND and request.may_have_arrived:
            self._succeed(call, pb.DeleteWeightsResponse())
        else:
            grpc_users.pop(call, None)
            error = self._channel.failure or errors.from_rpc(rpc, self._channel.address)
            if request.method == "DeleteWeights" and error.code is StatusCode.UNAVAILABLE:
                request.may_have_arrived = True
            was_reset = error.code is not rpc.code() and not rpc.cancelled()
            if was_reset or error.request_id:
                self.has_connected = True
            call.finish(error)
