"""The one way in for compute calls, whatever carried them, and the one way out."""

import asyncio
import math
import time
from collections.abc import Sequence

from grpc import StatusCode

from fp4serve_proto import TENSOR_ALIGNMENT, codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.buffers import Pool
from fp4serve_server.calls import Call
from fp4serve_server.decode import decode_gemm, decode_moe
from fp4serve_server.limits import Limits
from fp4serve_server.metrics import Metrics
from fp4serve_server.payloads import Payload
from fp4serve_server.registry import Registry
from fp4serve_server.statuses import EXPIRED, status_of
from fp4serve_server.tasks import LayerTask, Task
from fp4serve_server.worker import Worker

Request = pb.GroupedGemmRequest | pb.MoeRequest


class Compute:
    """A transport makes a `Call`, starts it, and when it has ended, answers and releases it."""

    def __init__(
        self, worker: Worker, registry: Registry, pool: Pool, limits: Limits, metrics: Metrics
    ) -> None:
        self._worker, self._registry, self._metrics = worker, registry, metrics
        self.pool, self.limits, self.cancel = pool, limits, worker.cancel

    def start(self, call: Call, request: Request, payload: Payload, since: float) -> None:
        """`since` is when the last of its bytes arrived."""
        call.payload = payload
        try:
            if isinstance(request, pb.MoeRequest):
                call.tasks = decode_moe(request, payload, self._registry, self.limits)
            else:
                call.tasks = decode_gemm(request, payload, self._registry)
            _place_results(call, payload)
        except Exception as error:
            self.cancel(call, status_of(error))
            return
        call.queued = time.perf_counter()
        call.decode = call.queued - since
        self._worker.submit(call)
        if call.parts:
            self.watch(call)
        if not call.ended:  # the device is at work, so this costs no time
            call.reply = _draft(call)

    def watch(self, call: Call) -> None:
        """Ends a call that has to wait, if its deadline comes first."""
        if call.deadline < math.inf and not call.timer:
            left = call.deadline - time.perf_counter()
            call.timer = asyncio.get_running_loop().call_later(left, self.cancel, call, EXPIRED)

    def answer(self, call: Call) -> pb.ComputeResponse:
        if call.failure:
            failed = pb.ComputeResponse(id=call.id)
            failed.failure.code, failed.failure.message = (
                call.failure.code.value[0],
                call.failure[1],
            )
            if call.failure.code == StatusCode.OUT_OF_RANGE:
                failed.results_bytes = call.results_bytes
            return failed
        reply = call.reply or _draft(call)
        answer = reply.moe if call.operation == "moe" else reply.grouped_gemm
        answer.kernels.extend(call.kernels)
        answer.batch_requests, t = call.batch_requests, answer.timings
        t.decode, t.queue, t.copy_in, t.kernel, t.copy_out = _stages(call)
        return reply

    def time_stages(self, call: Call, encode_seconds: float) -> None:
        if not call.failure:
            seconds = (*_stages(call), encode_seconds)
            self._metrics.later(self._metrics.time_stages, call.operation, seconds)


def _stages(call: Call) -> tuple[float, float, float, float, float]:
    queue = call.finished - call.queued - call.copy_in - call.kernel - call.copy_out
    return call.decode, max(0.0, queue), call.copy_in, call.kernel, call.copy_out


def _place_results(call: Call, payload: Payload) -> None:
    gaps, end = [], 0
    for task in call.tasks:
        if gap := -end % TENSOR_ALIGNMENT:
            gaps.append((end, gap))
        task.out = end + gap
        end = task.out + task.out_bytes
    call.results_bytes = end
    call.results = results = payload.room(end)
    for task in call.tasks:
        task.out += results.address
    for start, gap in gaps:  # which would hold what an earlier call left there
        results.memory[start : start + gap] = bytes(gap)


def _draft(call: Call) -> pb.ComputeResponse:
    """All that is known of the answer before the call has run."""
    reply = pb.ComputeResponse(id=call.id, results_bytes=call.results_bytes)
    tasks: Sequence[Task] = call.tasks
    for task in tasks:
        if isinstance(task, LayerTask):
            reply.moe.activations, result = task.layer.activations, reply.moe.result
        else:
            result = reply.grouped_gemm.results.add()
        result.weights_version, out = task.version, result.out
        out.dtype, out.offset = codec.wire_dtype(task.out_dtype), task.out - call.results.address
        out.shape.extend((task.rows.count, task.n))
    return reply
