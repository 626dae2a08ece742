"""The GroupedGemm and Moe calls, whose messages hold their own tensors."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import TypeVar, cast

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import CHUNK_BYTES, codec
from fp4serve_proto.wire.framing import LENGTH_DELIMITED, Bytes, field_prefix
from fp4serve_server.frontend.decode import FEW_PROBLEMS, DecodedRequest
from fp4serve_server.frontend.handler import SHORT_MESSAGE_BYTES, Call, RequestHandler
from fp4serve_server.frontend.parsing import BytesReader, parse_in_place
from fp4serve_server.frontend.payloads import LONG_COPY_BYTES, ComputeMessage, InlinePayload
from fp4serve_server.observability.call_log import Caller
from fp4serve_server.status import CANCELLED, RequestError

_Result = TypeVar("_Result")
_Decoded = tuple[DecodedRequest, InlinePayload]

_MAX_FIELDS_ON_LOOP = 1024
_COPIES = 3  # A payload or a result is held by gRPC, in a message and in the pool.
_RESULT_TAG = _OUT_TAG = 1 << 3 | LENGTH_DELIMITED  # Each is the first field of its message.
_DATA_TAG = pb.Tensor.DATA_FIELD_NUMBER << 3 | LENGTH_DELIMITED


class UnaryCalls:
    def __init__(self, handler: RequestHandler) -> None:
        self._handler = handler

    async def serve(self, kind: type[ComputeMessage], data: bytes, caller: Caller) -> bytes:
        handler = self._handler
        began = perf_counter()
        ended = asyncio.get_running_loop().create_future()

        def on_end(call: Call) -> None:
            if ended.cancelled():  # The RPC ended while the device was using the memory.
                handler.release(call)
            else:
                ended.set_result(None)

        def on_rpc_done(_: object) -> None:
            ended.cancel()
            if call.outcome:
                handler.release(call)
            else:
                handler.cancel(call, CANCELLED)

        def on_encoded() -> None:
            call.is_on_thread = False
            if rpc.done():
                handler.release(call)

        decoded, payload = await self._decode(kind, data, caller)
        call = Call(decoded.spec.operation, 0, began, caller.peer, on_end)
        call.decoded = decoded
        call.write_payload = payload.write
        envelope_bytes = max(0, len(data) - decoded.payload_bytes)
        handler.admit(call, _COPIES * (decoded.host_bytes + envelope_bytes))
        rpc = cast("asyncio.Task[None]", asyncio.current_task())
        rpc.add_done_callback(on_rpc_done)  # gRPC's task goes on to send what this returns.
        handler.allocate(call)
        handler.start_allocated(call, began)
        await ended

        assert call.outcome
        if call.outcome.failure:
            raise RequestError(call.outcome.failure)
        began = perf_counter()
        encode = partial(_encode, call, call.encode_response(), call.results())
        has_many_ops = len(decoded.spec.ops) > FEW_PROBLEMS
        call.is_on_thread = has_many_ops or decoded.results_bytes > LONG_COPY_BYTES
        response = await self._on_thread(encode, on_encoded) if call.is_on_thread else encode()
        stage_seconds = *call.stage_seconds(), perf_counter() - began
        ended.get_loop().call_soon(handler.metrics.observe_stages, call.operation, stage_seconds)
        return response

    async def _decode(self, kind: type[ComputeMessage], data: bytes, caller: Caller) -> _Decoded:
        def decode(message: ComputeMessage, read_bytes: BytesReader, on_loop: bool) -> _Decoded:
            payload = InlinePayload(message, read_bytes, self._handler.limits)
            work = partial(self._handler.decode, message, payload)
            if on_loop and len(data) - payload.size <= SHORT_MESSAGE_BYTES:
                signature = kind.__name__, message.SerializeToString()
                return self._handler.signatures.get_or_decode(signature, work), payload
            return work(), payload

        quota = self._handler.inflight_bytes
        nbytes = _COPIES * len(data)
        quota.check(nbytes, caller.peer)  # A refusal then costs no parse.
        try:
            message, read_bytes = parse_in_place(kind, data, _MAX_FIELDS_ON_LOOP)
        except RequestError:
            pass  # It may only have more fields than that.
        else:
            if len(getattr(message, "problems", ())) <= FEW_PROBLEMS:
                return decode(message, read_bytes, True)
        quota.acquire(nbytes, caller.peer)
        release = partial(quota.release, nbytes, caller.peer)
        return await self._on_thread(lambda: decode(*parse_in_place(kind, data), False), release)

    async def _on_thread(self, work: Callable[[], _Result], then: Callable[[], None]) -> _Result:
        """Run `work` to its end and call `then`, even if the RPC is cancelled meanwhile."""
        running = self._handler.on_thread(work)
        running.add_done_callback(asyncio.Future.exception)  # Otherwise asyncio would log it.
        running.add_done_callback(lambda _: then())
        return await asyncio.shield(running)


def _encode(call: Call, compute_response: bytes, results: memoryview) -> bytes:
    """Write the results into their messages. Protobuf would copy them thrice, holding the GIL."""
    response = getattr(pb.ComputeResponse.FromString(compute_response), call.operation)
    pieces: list[Bytes] = []
    for op, result in zip(call.decoded.spec.ops, codec.results(response), strict=True):
        data = results[op.out_offset : op.out_offset + op.rows * op.format.out_bytes]
        result.out.offset = 0
        tensor = result.out.SerializeToString() + field_prefix(_DATA_TAG, len(data))
        result.ClearField("out")
        head = result.SerializeToString() + field_prefix(_OUT_TAG, len(tensor) + len(data)) + tensor
        pieces += field_prefix(_RESULT_TAG, len(head) + len(data)), head, data
    response.ClearField("result" if call.operation == "moe" else "results")
    pieces.append(response.SerializeToString())
    if call.is_on_thread:  # A long join releases the GIL, but only if every piece is `bytes`.
        pieces = [
            bytes(piece[start : start + CHUNK_BYTES])
            for piece in pieces
            for start in range(0, len(piece), CHUNK_BYTES)
        ]
    return b"".join(pieces)
