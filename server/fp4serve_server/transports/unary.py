"""The GroupedGemm and Moe calls, whose messages hold their tensors."""

import asyncio
from time import perf_counter

from fp4serve_proto import codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.calls import Call
from fp4serve_server.compute import Compute, answer
from fp4serve_server.decode import Request
from fp4serve_server.errors import RequestError, parse
from fp4serve_server.metrics import Metrics
from fp4serve_server.payloads import Attached
from fp4serve_server.statuses import CANCELLED


class Unary:
    def __init__(self, compute: Compute, metrics: Metrics) -> None:
        self._compute, self._metrics = compute, metrics

    async def grouped_gemm(self, data: bytes) -> bytes:
        return await self._serve(pb.GroupedGemmRequest, data)

    async def moe(self, data: bytes) -> bytes:
        return await self._serve(pb.MoeRequest, data)

    async def _serve(self, kind: type[Request], data: bytes) -> bytes:
        compute, ended = self._compute, asyncio.get_running_loop().create_future()

        def on_end(call: Call) -> None:
            if ended.cancelled():  # only now has the device finished with its memory
                compute.release(call)
            else:
                ended.set_result(None)

        began, payload = perf_counter(), Attached(compute.limits)
        form = compute.decode(parse(kind, data), payload)
        call = Call(form.operation, 0, began, on_end)
        call.form = form
        try:
            payload.write(memory := compute.reserve(call, owner=call))
            compute.start(call, memory, began)
            await ended
            return self._encode(call)
        finally:
            ended.cancel()
            if call.ended:
                compute.release(call)
            else:
                compute.cancel(call, CANCELLED)

    def _encode(self, call: Call) -> bytes:
        if call.failure:
            raise RequestError(call.failure.message, call.failure.code)
        began, memory = perf_counter(), call.results_memory()
        reply = getattr(pb.ComputeResponse.FromString(answer(call)), call.operation)
        for task, result in zip(call.form.tasks, codec.results(reply), strict=True):
            result.out.offset = 0
            result.out.data = memory[task.out :][: task.rows * task.out_width].tobytes()
        encoded: bytes = reply.SerializeToString()
        self._metrics.time_stages(call.operation, (*call.stages(), perf_counter() - began))
        return encoded
