"""The GroupedGemm and Moe calls, whose messages hold their tensors."""

import asyncio
from time import perf_counter

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import codec
from fp4serve_server.calls.call import Call
from fp4serve_server.frontend.handler import Compute, answer
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.frontend.payloads import Attached
from fp4serve_server.frontend.validation import Request
from fp4serve_server.observability.call_log import Caller
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import CANCELLED, FailedError

_COPIES = 3  # of a payload or of results: as gRPC's bytes, in a message, and in the pool


class Unary:
    def __init__(self, compute: Compute, metrics: Metrics) -> None:
        self._compute, self._metrics = compute, metrics

    async def grouped_gemm(self, data: bytes, caller: Caller) -> bytes:
        return await self._serve(pb.GroupedGemmRequest, data, caller)

    async def moe(self, data: bytes, caller: Caller) -> bytes:
        return await self._serve(pb.MoeRequest, data, caller)

    async def _serve(self, kind: type[Request], data: bytes, caller: Caller) -> bytes:
        compute, ended = self._compute, asyncio.get_running_loop().create_future()

        def on_end(call: Call) -> None:
            if ended.cancelled():  # only now has the device finished with its memory
                compute.release(call)
            else:
                ended.set_result(None)

        def on_reply_gone(_: object) -> None:
            ended.cancel()
            if call.ended:
                compute.release(call)
            else:
                compute.cancel(call, CANCELLED)

        began, payload = perf_counter(), Attached(compute.limits)
        compute.admission.check(_COPIES * len(data), caller.peer)  # a refusal then costs no parse
        form = compute.decode(parse(kind, data), payload)
        call = Call(form.operation, 0, began, on_end)
        call.form, beside_payload = form, max(0, len(data) - form.payload_bytes)
        compute.admission.admit(call, _COPIES * (form.nbytes + beside_payload), caller.peer)
        task = asyncio.current_task()
        assert task
        task.add_done_callback(on_reply_gone)  # gRPC's task goes on to send what this returns
        payload.write(memory := compute.reserve(call))
        compute.start(call, memory, began)
        await ended
        return self._encode(call)

    def _encode(self, call: Call) -> bytes:
        if call.failure:
            raise FailedError(call.failure)
        began, memory = perf_counter(), call.results_memory()
        reply = getattr(pb.ComputeResponse.FromString(answer(call)), call.operation)
        for task, result in zip(call.form.tasks, codec.results(reply), strict=True):
            result.out.offset = 0
            result.out.data = memory[task.out :][: task.rows * task.out_width].tobytes()
        encoded: bytes = reply.SerializeToString()
        self._metrics.time_stages(call.operation, (*call.stages(), perf_counter() - began))
        return encoded
