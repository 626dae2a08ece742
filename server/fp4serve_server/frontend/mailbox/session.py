"""One client's mailbox: reads its headers, and hands their calls to the engine.

The host never reads a payload, and checks each header, so whatever a client writes in its mailbox
can spoil only its own results. A call that is refused here is not failed. The client's relay is
told, and sends it the ordinary way, with that way's retries and errors.
"""

import asyncio
import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import cast

import torch
from grpc import StatusCode

from fp4serve_kernels.runtime import BLOCK
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import codec, mailbox
from fp4serve_proto.wire.framing import Deframer
from fp4serve_proto.wire.mailbox import HEADER_BYTES, MAX_BINDINGS, PART_BITS, SLOTS
from fp4serve_server.engine.request import Buffer, Inputs, Location, MoeOp, Signal
from fp4serve_server.frontend.decode import DecodedRequest
from fp4serve_server.frontend.handler import Call, RequestHandler, encode_failure
from fp4serve_server.frontend.mailbox.memory import AttachedMemory
from fp4serve_server.frontend.mailbox.poller import Poller
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.frontend.payloads import OffsetPayload
from fp4serve_server.frontend.unix import SocketSession
from fp4serve_server.observability.call_log import Caller, log_call
from fp4serve_server.status import CANCELLED, RequestError, Status, status_of

_MAX_BINDINGS_BYTES = _MAX_UNSENT_BYTES = 1 << 20
_MAX_SEQUENCE = (1 << 64 - PART_BITS) - 1


@dataclass(slots=True)
class _Binding:
    message: pb.Bindings.Binding
    signature: bytes
    part: int


@dataclass(slots=True)
class _Slot:
    inputs: Inputs
    reply: int  # This is an address, as the next three are.
    answer: int
    wakes: int
    near_answer: int
    skipped: int = 0  # It is the sequence number of the last call that had no binding here.
    call: Call | None = None  # It is the last one that was started, until it ends.
    answer_value: int = 0  # of that call


class MailboxSession(SocketSession):
    def __init__(
        self, caller: Caller, memory: AttachedMemory, handler: RequestHandler, poller: Poller
    ) -> None:
        super().__init__(caller, handler)
        self._memory = memory
        self._poller = poller
        self._page = page = mailbox.ControlPage(memory.control)
        self._seen = (ctypes.c_uint64 * SLOTS)()  # These sequence numbers need no second look.
        self.headers: Sequence[tuple[int, int]] = [
            (page.address + HEADER_BYTES * slot, ctypes.addressof(self._seen) + 8 * slot)
            for slot in range(SLOTS)
        ]
        is_on_gpu = memory.location is Location.DEVICE
        self._slots = [
            _Slot(
                Inputs(Buffer(memory.address + memory.areas.request(slot), memory.location)),
                memory.address + memory.areas.reply(slot, memory.lane),
                page.address + mailbox.answer_offset(slot, memory.lane),
                page.address + mailbox.wake_offset(slot),
                memory.address + memory.areas.answer(slot, memory.lane) if is_on_gpu else 0,
            )
            for slot in range(SLOTS)
        ]
        self._bindings: dict[int, _Binding] = {}
        self._deframer = Deframer(_MAX_BINDINGS_BYTES)
        self._pace = handler.engine.lockstep.pace_of(memory.client)
        self._is_disconnected = False
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._deframer.feed(data)[-1:]:
                self._bind(parse(pb.Bindings, message))
        except (RequestError, ValueError) as error:
            status = Status(StatusCode.INVALID_ARGUMENT, str(error))
            log_call(self.caller, "socket", status, 0)
            self._hang_up(status)

    def pause_writing(self) -> None:
        self._hang_up(CANCELLED)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._draining:  # A relay never hangs up, so nothing else may end the GPU's wait.
            self._page.fail(StatusCode.UNAVAILABLE.value[0], "the client's relay has exited")
        self._is_disconnected = True
        self._poller.watch(self, False)
        self._cancel_all(CANCELLED)
        self._close_if_idle()

    def drain(self, status: Status) -> None:
        super().drain(status)
        self._poller.watch(self, False)
        self._close_if_idle()

    def _hang_up(self, status: Status) -> None:
        """Closing the socket gives the lane back, so the device must finish first."""
        self._transport.pause_reading()
        self.drain(status)

    def _bind(self, message: pb.Bindings) -> None:
        for each in message.bindings:
            if not each.part < each.parts <= mailbox.MAX_LANES:
                raise ValueError(f"binding {each.id} is part {each.part} of {each.parts}")
        self._bindings = {
            each.id: _Binding(each, each.SerializeToString(), each.part)
            for each in message.bindings
        }
        for index, slot in enumerate(self._slots):
            if slot.skipped == self._seen[index]:  # That call may now be ours.
                self._seen[index] = slot.skipped = 0
        self._poller.watch(self, bool(self._bindings) and not self._draining)

    def take_calls(self) -> bool:
        found = False
        for index, sequence in enumerate(self._page.sequences):
            if sequence != self._seen[index]:
                found |= self._take(index, self._slots[index], sequence)
        return found

    def _take(self, index: int, slot: _Slot, sequence: int) -> bool:
        arrived = perf_counter()
        page, handler = self._page, self._handler
        answered = page.answers[index][self._memory.lane]
        id = (sequence & _MAX_SEQUENCE) * SLOTS + index
        earlier = self._calls.get(id) or (answered != slot.answer_value and slot.call)
        if earlier:  # Someone else has answered it, and it could yet overwrite this call's reply.
            handler.cancel(earlier, CANCELLED)
            return False
        self._seen[index] = sequence
        mailbox.fence()
        shape = page.shapes[index]
        binding = self._bindings.get(shape % MAX_BINDINGS)
        slot.skipped = 0 if binding else sequence
        if not binding or answered >> PART_BITS == sequence:
            return False

        call = slot.call = self._calls[id] = Call("moe", id, arrived, self, self._on_end)
        output = self._output(slot, binding.part, sequence)
        slot.answer_value = output.signal.value
        try:
            decode = partial(self._decode, binding.message, shape)
            decoded = handler.signatures.get_or_decode((binding.signature, shape), decode)
            call.decoded = decoded
            request_bytes, reply_bytes, _ = self._memory.areas
            if decoded.payload_bytes > request_bytes or decoded.results_bytes > reply_bytes:
                raise RequestError(f"{decoded.spec.ops[0].rows} tokens do not fit the mailbox")
            handler.admit(call, decoded.host_bytes)
            is_alone = self._poller.record_call(self._pace, arrived)
            pace = None if is_alone else self._pace
            call.decode_seconds = perf_counter() - arrived
            spec = decoded.spec
            call.request = handler.engine.submit(spec, slot.inputs, output, call.end, pace=pace)
            call.received_bytes = decoded.payload_bytes
            self._count_quantized(decoded, page.clipped[index])
            if is_alone:
                self._offer_order(index, shape, binding.part, decoded)
        except Exception as error:
            handler.cancel(call, status_of(error))
        return True

    def _decode(self, binding: pb.Bindings.Binding, word: int) -> DecodedRequest:
        try:
            shape = mailbox.Shape.unpack(word)
        except ValueError as error:
            raise RequestError(str(error)) from None
        layout = shape.layout(binding.hidden_size)
        out_dtype = torch.float32 if binding.parts > 1 else shape.result_dtype
        routing = shape.tokens, shape.top_k
        message = pb.MoeRequest(
            layer=binding.layer,
            version=binding.version,
            x=pb.Tensor(shape=(shape.tokens, binding.hidden_size)),
            topk_ids=pb.Tensor(dtype=pb.DTYPE_INT32, shape=routing, offset=layout.ids),
            topk_weights=pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=routing, offset=layout.weights),
            out_dtype=codec.wire_dtype(out_dtype),
        )
        message.x.dtype = pb.DTYPE_NVFP4 if shape.is_packed else codec.wire_dtype(shape.x_dtype)
        message.x.global_scales.extend([binding.input_scale] * shape.is_packed)
        decoded = self._handler.decode(message, OffsetPayload(layout.nbytes, self._handler.limits))
        cast("MoeOp", decoded.spec.ops[0]).is_unchecked = True
        return decoded

    def _offer_order(self, index: int, shape: int, part: int, decoded: DecodedRequest) -> None:
        engine, slot = self._handler.engine, self._slots[index]
        if engine.express and not (engine.thread_is_busy or self._logs_successes):
            key = self.headers[index][0], shape
            output = self._output(slot, part, 0)
            on_done = partial(self._count_express, decoded)
            engine.express.offer(key, decoded.spec, slot.inputs, output, self, on_done)

    def _output(self, slot: _Slot, part: int, sequence: int) -> Buffer:
        value = (sequence & _MAX_SEQUENCE) << PART_BITS | part
        signal = Signal(slot.answer, value, slot.wakes + 4 * part, slot.near_answer)
        return Buffer(slot.reply, self._memory.location, signal)

    def _count_express(
        self, decoded: DecodedRequest, launch_seconds: float, kernel_seconds: float, clipped: int
    ) -> None:
        metrics, sizes = self._handler.metrics, (decoded.payload_bytes, decoded.results_bytes)
        metrics.observe_stages("moe", (0.0, 0.0, launch_seconds, kernel_seconds, 0.0, 0.0))
        metrics.count_call("moe", StatusCode.OK, launch_seconds + kernel_seconds, *sizes)
        self._count_quantized(decoded, clipped)
        if self._draining or self._is_disconnected:
            self._close_if_idle()

    def _is_running_express(self) -> bool:
        express = self._handler.engine.express
        return bool(express and express.running and express.running.owner is self)

    def _count_quantized(self, decoded: DecodedRequest, clipped: int) -> None:
        """The caller has quantised x, and says how many of its blocks were clipped."""
        op = cast("MoeOp", decoded.spec.ops[0])
        if op.format.scale_bytes:
            blocks = op.rows * op.format.k // BLOCK
            counts = (blocks, 0), (min(clipped, blocks), 0)
            self._handler.metrics.layers.count_blocks(op.name, op.layer.experts, *counts)

    def _on_end(self, call: Call) -> None:
        assert call.outcome
        failure, index = call.outcome.failure, call.id % SLOTS
        slot = self._slots[index]
        if failure:
            refusal = pb.ComputeResponse(id=call.id, failure=encode_failure(failure))
            self._send(refusal.SerializeToString())
        elif slot.call is call and not call.outcome.was_signalled:
            self._page.answer(index, self._memory.lane, slot.answer_value)
            self._poller.expect_calls()
        if slot.call is call:
            slot.call = None
        self._close_call(call, failure, 0 if failure else call.decoded.results_bytes, 0.0)
        self._close_if_idle()

    def _seconds_of(self, call: Call) -> float:
        """The GPU has answered a call some time before the host ends it."""
        assert call.outcome
        if call.outcome.was_signalled:
            return sum(call.stage_seconds())
        return super()._seconds_of(call)

    def _close_if_idle(self) -> None:
        if self._calls or self._is_running_express():
            return
        if self._is_disconnected:
            self.closed.set()
        elif self._draining:
            self.abort()
