"""Plain gRPC calls, with their failures as `Error`."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc

from fp4serve_client._links.credentials import Credentials, metadata
from fp4serve_client._links.deadlines import seconds_left
from fp4serve_client._messages import errors
from fp4serve_client._messages.replies import Answer, Meanwhile, heard_of
from fp4serve_client._messages.requests import Request
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from fp4serve_proto.wire import MAX_MESSAGE_BYTES, codec
from fp4serve_proto.wire.memory import tensor_from_buffer


@dataclass
class Question:
    method: str
    make: Callable[[], object]  # its message, or messages, afresh for each attempt
    may_have_arrived: bool = False


class UnaryLink:
    def __init__(self, channel: grpc.Channel, address: str, credentials: Credentials) -> None:
        self._stub, self._address, self._credentials = Fp4ServiceStub(channel), address, credentials
        self.has_met_server = self.is_closed = False

    def ask(self, question: Question, deadline: float, meanwhile: Meanwhile = None) -> Any:
        message, method = question.make(), getattr(self._stub, question.method)
        with self._translating(question):
            if not meanwhile:  # a future takes a thread
                return method(message, seconds_left(deadline), metadata(self._credentials))
            call = method.future(message, seconds_left(deadline), metadata(self._credentials))
            try:
                meanwhile()
                return call.result()
            finally:
                call.cancel()

    async def ask_async(self, question: Question, deadline: float) -> Any:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def on_end(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.set)

        message, method = question.make(), getattr(self._stub, question.method)
        with self._translating(question):
            call = method.future(message, seconds_left(deadline), metadata(self._credentials))
            call.add_done_callback(on_end)
            try:
                await ended.wait()
            finally:
                call.cancel()
            return call.result()

    def call(self, request: Request, deadline: float, meanwhile: Meanwhile = None) -> Answer:
        return _answer(self.ask(_whole(request), deadline, meanwhile))

    async def call_async(self, request: Request, deadline: float) -> Answer:
        return _answer(await self.ask_async(_whole(request), deadline))

    @contextlib.contextmanager
    def _translating(self, question: Question) -> Iterator[None]:
        try:
            yield
            self.has_met_server = True
        except ValueError:  # the channel is closed
            raise errors.closed() from None
        except grpc.RpcError as failure:
            if self.is_closed:
                raise errors.closed() from None
            error = errors.from_rpc(failure, self._address)
            was_dropped = failure.code() is grpc.StatusCode.CANCELLED
            self.has_met_server |= was_dropped or error.request_id is not None
            is_repeated_deletion = question.may_have_arrived and question.method == "DeleteWeights"
            question.may_have_arrived |= error.code is grpc.StatusCode.UNAVAILABLE
            if not (is_repeated_deletion and error.code is grpc.StatusCode.NOT_FOUND):
                raise error from None


def _whole(request: Request) -> Question:
    if (size := request.form.payload_bytes) > MAX_MESSAGE_BYTES:  # protobuf could not encode it
        raise errors.too_large(size, MAX_MESSAGE_BYTES, "use another transport")
    message = request.whole()
    return Question("Moe" if isinstance(message, pb.MoeRequest) else "GroupedGemm", lambda: message)


def _answer(reply: pb.GroupedGemmResponse | pb.MoeResponse) -> Answer:
    heard = heard_of(reply)
    pairs = zip(codec.results(reply), heard[0].results, strict=True)
    tensors = [
        tensor_from_buffer(memoryview(bytearray(each.out.data)), *result) for each, result in pairs
    ]
    return "unary", heard, tensors
