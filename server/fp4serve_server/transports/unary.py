"""The GroupedGemm and Moe calls, whose messages hold their tensors."""

import asyncio
import time

from fp4serve_proto import codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.calls import Call
from fp4serve_server.compute import Compute, Request
from fp4serve_server.errors import RequestError, parse
from fp4serve_server.payloads import Attached
from fp4serve_server.statuses import CANCELLED


class Unary:
    def __init__(self, compute: Compute) -> None:
        self._compute = compute

    async def grouped_gemm(self, data: bytes) -> bytes:
        return await self._serve("grouped_gemm", pb.GroupedGemmRequest, data)

    async def moe(self, data: bytes) -> bytes:
        return await self._serve("moe", pb.MoeRequest, data)

    async def _serve(self, operation: str, kind: type[Request], data: bytes) -> bytes:
        compute, ended = self._compute, asyncio.get_running_loop().create_future()

        def on_end(call: Call) -> None:
            if ended.cancelled():  # only now has the device finished with its memory
                call.release()
            else:
                ended.set_result(None)

        call = Call(operation, on_end)
        compute.start(call, parse(kind, data), Attached(compute.pool, compute.limits), call.began)
        try:
            await ended
            return self._encode(call)
        finally:
            if call.ended:
                call.release()
            else:
                compute.cancel(call, CANCELLED)

    def _encode(self, call: Call) -> bytes:
        if call.failure:
            raise RequestError(call.failure.message, call.failure.code)
        began = time.perf_counter()
        answer = getattr(self._compute.answer(call), call.operation)
        for task, result in zip(call.tasks, codec.results(answer), strict=True):
            start, result.out.offset = result.out.offset, 0
            result.out.data = call.results.memory[start : start + task.out_bytes].tobytes()
        encoded: bytes = answer.SerializeToString()
        self._compute.time_stages(call, time.perf_counter() - began)
        return encoded
