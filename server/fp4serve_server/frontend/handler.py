"""The one way in for compute calls, whatever carried them, and the one way out."""

import asyncio
import functools
import math
from time import perf_counter

from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import framing
from fp4serve_proto.wire.memory import padded
from fp4serve_server.calls.buffers import Pool
from fp4serve_server.calls.call import Call
from fp4serve_server.calls.tasks import Form
from fp4serve_server.engine.engine import Worker
from fp4serve_server.frontend.admission import Admission
from fp4serve_server.frontend.payloads import Declared
from fp4serve_server.frontend.validation import Decoder
from fp4serve_server.frontend.values import check_values
from fp4serve_server.limits import Limits
from fp4serve_server.status import EXPIRED, status_of

_MOST_FORMS, _LONGEST_FORM = 4096, 2048


class Compute:
    """A transport gives a `Call` its form, admission and memory, starts it, and answers it."""

    def __init__(
        self, decoder: Decoder, admission: Admission, worker: Worker, pool: Pool, limits: Limits
    ) -> None:
        self.decode, self.cancel, self.limits = decoder.decode, worker.cancel, limits
        self.admission = admission
        self._worker, self._pool = worker, pool
        self.forms: dict[bytes, Form] = {}  # see heads.py. Clear it when any name changes hands

    def form_of(self, start: pb.ComputeRequest, operation: str) -> Form:
        """It clears the head's fields from the message."""
        for name in (*framing.REQUEST_HEADER_FIELDS, "chunk"):
            start.ClearField(name)
        if form := self.forms.get(key := start.SerializeToString()):
            return form
        form = self.decode(getattr(start, operation), Declared(start.payload_bytes, self.limits))
        rows = sum(task.rows for task in form.tasks)
        if form.is_quick and len(key) <= _LONGEST_FORM and rows <= self.limits.batch_rows:
            if len(self.forms) >= _MOST_FORMS:
                self.forms.clear()
            self.forms[key] = form
        return form

    def reserve(self, call: Call) -> memoryview:
        """Memory from the pool, until `release`. Returns that for the payload."""
        form, end = call.form, 0
        results = padded(form.payload_bytes)  # they follow the payload
        call.span = self._pool.take(results + form.results_bytes, call.owner)
        memory, call.payload, call.pinned = call.span
        call.results = call.payload + results
        for task in form.tasks:
            if end < task.out:  # a gap would hold what an earlier call left there
                memory[results + end : results + task.out] = bytes(task.out - end)
            end = task.out + task.rows * task.out_width
        return call.payload_memory()

    def release(self, call: Call) -> None:
        self.admission.release(call)
        if call.span:
            self._pool.give_back(call.span)
            call.span = None

    def start(self, call: Call, payload: memoryview, since: float) -> None:
        """`since` is when the last of its bytes arrived."""
        try:
            call.values = check_values(call.form, payload)
        except Exception as error:
            self.cancel(call, status_of(error))
            return
        call.queued = perf_counter()
        call.decode += call.queued - since
        self._worker.submit(call)
        if call.parts:
            self.watch(call)

    def watch(self, call: Call) -> None:
        """Ends a call that has to wait, if its deadline comes first."""
        if call.deadline < math.inf and not call.timer:
            left = call.deadline - perf_counter()
            call.timer = asyncio.get_running_loop().call_later(left, self.cancel, call, EXPIRED)


def answer(call: Call, session_id: str = "") -> bytes:
    """A ComputeResponse, without its chunk."""
    if not call.failure:
        head = framing.pack_response_header(
            call.operation, call.id, call.stages(), call.batch_requests
        )
        return head + call.form.answer + _naming(call.operation, call.kernels)
    failed = pb.ComputeResponse(id=call.id, failure=call.failure.as_failure())
    failed.failure.request_id = f"{session_id}/{call.id}"
    if call.failure.code is StatusCode.OUT_OF_RANGE:
        failed.results_bytes = call.form.results_bytes
    return failed.SerializeToString()


@functools.lru_cache(maxsize=256)
def _naming(operation: str, kernels: tuple[str, ...]) -> bytes:
    named = pb.ComputeResponse()
    getattr(named, operation).kernels.extend(kernels)
    return named.SerializeToString()
