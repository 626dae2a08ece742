"""The unary transport: one RPC for each request. It carries all control requests too."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
import torch
from google.protobuf.message import Message

from fp4serve_client._messages import errors, responses
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.requests import Request
from fp4serve_client._messages.responses import Response
from fp4serve_client._transport import forks
from fp4serve_client._transport.base import PendingCall, PendingCompute, seconds_left
from fp4serve_client._transport.credentials import Credentials, metadata
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from fp4serve_proto.wire import MAX_MESSAGE_BYTES, codec
from fp4serve_proto.wire.memory import host_bytes


@dataclass
class ControlRequest:
    method: str
    build: Callable[[], object]  # It makes the message, or an upload's messages, for each attempt.
    may_have_arrived: bool = False


class UnaryCall(PendingCall[Any]):
    future: "grpc.Future[Message] | None" = None

    def release(self) -> None:
        if future := self.future:
            future.cancel()


class UnaryCompute(UnaryCall, PendingCompute):
    transport = "unary"

    def result(self) -> Response:
        message = super().result()
        response = responses.from_unary(message)
        response.tensors = []
        for result, spec in zip(codec.results(message), response.spec.results, strict=True):
            tensor = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
            host_bytes(tensor)[:] = result.out.data
            response.tensors.append(tensor)
        return response


class UnaryTransport:
    has_connected = False
    failure: Error | None = None  # It is set when the channel is closed.

    def __init__(self, channel: grpc.Channel, address: str, credentials: Credentials) -> None:
        self._stub = Fp4ServiceStub(channel)
        self._address = address
        self._credentials = credentials

    def submit(
        self, request: Request | ControlRequest, deadline: float, may_block: bool
    ) -> UnaryCall:
        """With `may_block` the call has ended on return, which spares gRPC starting a thread."""
        if isinstance(request, ControlRequest):
            call = UnaryCall()
        elif request.spec.payload_bytes > MAX_MESSAGE_BYTES:  # Protobuf could not encode it.
            size = request.spec.payload_bytes
            raise errors.too_large(size, MAX_MESSAGE_BYTES, "use another transport")
        else:
            call = UnaryCompute()
            request = ControlRequest(
                "Moe" if request.moe_arguments else "GroupedGemm", request.whole
            )
        method = getattr(self._stub, request.method)
        arguments = request.build(), seconds_left(deadline), metadata(self._credentials)
        try:
            forks.users[call] = bool
            if may_block:
                self._succeed(call, method(*arguments))
            else:
                call.future = future = method.future(*arguments)
                future.add_done_callback(partial(self._on_done, call, request))
        except grpc.RpcError as failure:
            self._fail(call, request, failure)
        except BaseException as error:
            forks.users.pop(call, None)
            if not (self.failure and isinstance(error, ValueError)):  # The channel is closed.
                raise
            call.finish(self.failure)
        return call

    def _on_done(self, call: UnaryCall, request: ControlRequest, future: Any) -> None:
        call.future = None
        if future.code() is grpc.StatusCode.OK:
            self._succeed(call, future.result())
        else:
            self._fail(call, request, future)

    def _succeed(self, call: UnaryCall, message: Message) -> None:
        forks.users.pop(call, None)
        self.has_connected = True
        call.finish(message)

    def _fail(self, call: UnaryCall, request: ControlRequest, failure: grpc.RpcError) -> None:
        error = self.failure or errors.from_rpc(failure, self._address)
        is_repeated_deletion = request.may_have_arrived and request.method == "DeleteWeights"
        if is_repeated_deletion and error.code is grpc.StatusCode.NOT_FOUND:
            self._succeed(call, pb.DeleteWeightsResponse())
            return
        forks.users.pop(call, None)
        request.may_have_arrived |= error.code is grpc.StatusCode.UNAVAILABLE
        was_ours = self.failure or (isinstance(failure, grpc.Future) and failure.cancelled())
        if error.request_id or (errors.was_reset(failure) and not was_ours):
            self.has_connected = True
        call.finish(error)
