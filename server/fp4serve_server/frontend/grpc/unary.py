"""The GroupedGemm and Moe calls, whose messages hold their own tensors."""

import asyncio
import io
from functools import partial
from time import perf_counter

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import CHUNK_BYTES, codec
from fp4serve_proto.wire.framing import Bytes, field_prefix
from fp4serve_server.frontend.decode import FEW_PROBLEMS, ComputeMessage, DecodedRequest
from fp4serve_server.frontend.handler import SHORT_MESSAGE_BYTES, Call, RequestHandler
from fp4serve_server.frontend.parsing import has_more_fields, parse_in_place
from fp4serve_server.frontend.payloads import LONG_COPY_BYTES, InlinePayload
from fp4serve_server.observability.call_log import Caller
from fp4serve_server.status import CANCELLED, StatusError

_COPIES = 3  # A payload or a result is held by gRPC, in a message and in the pool.
_RESULT_TAG = _OUT_TAG = 1 << 3 | 2  # Each is the first field of its message, and length-delimited.
_DATA_TAG = pb.Tensor.DATA_FIELD_NUMBER << 3 | 2


class UnaryCalls:
    def __init__(self, handler: RequestHandler) -> None:
        self._handler = handler

    async def grouped_gemm(self, data: bytes, caller: Caller) -> bytes:
        is_long = len(data) > SHORT_MESSAGE_BYTES and has_more_fields(data, FEW_PROBLEMS)
        return await self._serve(pb.GroupedGemmRequest, data, caller, is_long)

    async def moe(self, data: bytes, caller: Caller) -> bytes:
        return await self._serve(pb.MoeRequest, data, caller, False)

    async def _serve(
        self, kind: type[ComputeMessage], data: bytes, caller: Caller, has_many_problems: bool
    ) -> bytes:
        handler = self._handler
        began = perf_counter()
        ended = asyncio.get_running_loop().create_future()

        def on_end(call: Call) -> None:
            if ended.cancelled():  # Only now has the device finished with the call's memory.
                handler.release(call)
            else:
                ended.set_result(None)

        def on_rpc_done(_: object) -> None:
            ended.cancel()
            if call.outcome:
                handler.release(call)
            else:
                handler.cancel(call, CANCELLED)

        handler.inflight_bytes.check(_COPIES * len(data), caller.peer)  # A refusal costs no parse.
        decode = partial(self._decode, kind, data)
        decoded, payload = await handler.on_thread(decode) if has_many_problems else decode()
        call = Call(decoded.spec.operation, 0, began, caller.peer, on_end)
        call.decoded = decoded
        envelope_bytes = max(0, len(data) - decoded.payload_bytes)
        handler.admit(call, _COPIES * (decoded.host_bytes + envelope_bytes))
        task = asyncio.current_task()
        assert task
        task.add_done_callback(on_rpc_done)  # gRPC's task goes on to send what this returns.
        handler.allocate(call)
        handler.start_allocated(call, began, payload.write)
        await ended

        assert call.outcome
        if call.outcome.failure:
            raise StatusError(call.outcome.failure)
        began = perf_counter()
        encode = partial(_encode, call, call.encode_response(), call.results())
        is_slow = has_many_problems or decoded.results_bytes > LONG_COPY_BYTES
        response = await handler.on_thread(encode) if is_slow else encode()
        handler.metrics.observe_stages(
            call.operation, (*call.stage_seconds(), perf_counter() - began)
        )
        return response

    def _decode(
        self, kind: type[ComputeMessage], data: bytes
    ) -> tuple[DecodedRequest, InlinePayload]:
        message, read_bytes = parse_in_place(kind, data)
        payload = InlinePayload(read_bytes, self._handler.limits)
        return self._handler.new_decoder(payload).decode(message), payload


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
    encoded = io.BytesIO()
    for piece in (*pieces, response.SerializeToString()):
        for start in range(0, len(piece), CHUNK_BYTES):  # Other threads can run between chunks.
            encoded.write(piece[start : start + CHUNK_BYTES])
    return encoded.getvalue()
