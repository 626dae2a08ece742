"""Plain gRPC calls, with their failures as `Error`."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import grpc

from fp4serve_client import errors
from fp4serve_client.links.deadlines import seconds_left
from fp4serve_client.links.replies import Answer, heard_of
from fp4serve_client.requests import Request
from fp4serve_proto import MAX_MESSAGE_BYTES, codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub


class UnaryLink:
    def __init__(self, channel: grpc.Channel, address: str) -> None:
        self._stub, self._address = Fp4ServiceStub(channel), address

    def ask(self, method: str, message: object, deadline: float) -> Any:
        with self._translating():
            return getattr(self._stub, method)(message, timeout=seconds_left(deadline))

    async def ask_async(self, method: str, message: object, deadline: float) -> Any:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def on_end(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.set)

        with self._translating():
            call = getattr(self._stub, method).future(message, timeout=seconds_left(deadline))
            call.add_done_callback(on_end)
            try:
                await ended.wait()
            finally:
                call.cancel()
            return call.result()

    def call(self, request: Request, deadline: float) -> Answer:
        return _answer(self.ask(*_whole(request), deadline))

    async def call_async(self, request: Request, deadline: float) -> Answer:
        return _answer(await self.ask_async(*_whole(request), deadline))

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except ValueError:  # the channel is closed
            raise errors.closed() from None
        except grpc.RpcError as error:
            raise errors.from_rpc(error, self._address) from None


def _whole(request: Request) -> tuple[str, object]:
    if (size := request.form.payload_bytes) > MAX_MESSAGE_BYTES:  # protobuf could not encode it
        raise errors.too_large(size, MAX_MESSAGE_BYTES, "use another transport")
    message = request.whole()
    return "Moe" if isinstance(message, pb.MoeRequest) else "GroupedGemm", message


def _answer(reply: pb.GroupedGemmResponse | pb.MoeResponse) -> Answer:
    heard = heard_of(reply)
    pairs = zip(codec.results(reply), heard[0].results, strict=True)
    tensors = [codec.over(memoryview(bytearray(each.out.data)), *result) for each, result in pairs]
    return "unary", heard, tensors
