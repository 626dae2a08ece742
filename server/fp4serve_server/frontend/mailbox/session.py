"""One client's mailbox: reads its headers, and hands their calls to the engine.

The host never reads a payload, and checks each header, so whatever a client writes in its mailbox
can spoil only its own results. A call that is refused here is not failed. The client's relay is
told, and sends it the ordinary way, with that way's retries and errors.
"""

import asyncio
import ctypes
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import cast

from grpc import StatusCode

from fp4serve_kernels.runtime import BLOCK
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import mailbox
from fp4serve_proto.wire.framing import Deframer
from fp4serve_proto.wire.mailbox import HEADER_BYTES, MAX_BINDINGS, PART_BITS, SLOTS
from fp4serve_server.engine.express import Order
from fp4serve_server.engine.request import Location, MoeOp
from fp4serve_server.frontend.decode import DecodedRequest
from fp4serve_server.frontend.handler import Call, RequestHandler, encode_failure
from fp4serve_server.frontend.mailbox.binding import Binding
from fp4serve_server.frontend.mailbox.memory import AttachedMemory
from fp4serve_server.frontend.mailbox.poller import Poller
from fp4serve_server.frontend.mailbox.slot import MAX_SEQUENCE, Slot
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.frontend.unix import SocketSession
from fp4serve_server.observability.call_log import Caller, log_call
from fp4serve_server.status import CANCELLED, STALLED, RequestError, Status, status_of

_MAX_BINDINGS_BYTES = _MAX_UNSENT_BYTES = 1 << 20


class MailboxSession(SocketSession):
    def __init__(
        self, caller: Caller, memory: AttachedMemory, handler: RequestHandler, poller: Poller
    ) -> None:
        super().__init__(caller, handler)
        self._memory = memory
        self._poller = poller
        self._page = page = mailbox.ControlPage(memory.control)
        self._seen = (ctypes.c_uint64 * SLOTS)()  # These sequence numbers need no second look.
        self._deferred = (ctypes.c_uint64 * SLOTS)()  # These need one once they have arrived.
        seen, deferred = map(ctypes.addressof, (self._seen, self._deferred))
        self.headers: Sequence[tuple[int, int, int]] = [
            (page.address + HEADER_BYTES * slot, seen + 8 * slot, deferred + 8 * slot)
            for slot in range(SLOTS)
        ]
        self._slots = [Slot(memory, index) for index in range(SLOTS)]
        self._bindings: dict[int, Binding] = {}
        self._is_on_host = memory.location is not Location.DEVICE
        self._has_stalled = False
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
        self._bindings = {each.id: Binding(each, self._handler) for each in message.bindings}
        for index, slot in enumerate(self._slots):
            if slot.skipped == self._seen[index]:  # That call may now be ours.
                self._seen[index] = slot.skipped = 0
        self._poller.watch(self, bool(self._bindings) and not self._draining)

    def take_calls(self) -> bool:
        found = False
        for index, sequence in enumerate(self._page.sequences):
            if sequence != self._seen[index]:
                found |= self._take(self._slots[index], sequence)
        return found

    def _take(self, slot: Slot, sequence: int) -> bool:
        arrived = perf_counter()
        page, handler, index = self._page, self._handler, slot.index
        answered = page.answers[index][self._memory.lane]
        id = _call_id(index, sequence)
        earlier = self._calls.get(id) or (answered != slot.answer_value and slot.call)
        if earlier:  # Someone else has answered it, and it could yet overwrite this call's reply.
            handler.cancel(earlier, CANCELLED)
            return False
        is_arriving = self._is_on_host and page.on_host[index] != sequence
        mailbox.fence()
        shape = page.shapes[index]
        binding = self._bindings.get(shape % MAX_BINDINGS)
        slot.skipped = 0 if binding else sequence
        if not binding or answered >> PART_BITS == sequence:
            self._seen[index] = sequence
            return False
        if is_arriving:
            is_alone = handler.engine.lockstep.are_alone([self._pace], arrived)
            is_deferred = self._deferred[index] == sequence
            if is_deferred or not (is_alone and self._can_start_early(slot, binding, shape)):
                self._deferred[index] = sequence
                return False
            if not handler.engine.is_idle():
                return False

        self._seen[index] = sequence
        call = slot.call = self._calls[id] = Call("moe", id, arrived, self, self._on_end)
        try:
            decoded = call.decoded = self._decode(binding, shape)
            output = slot.output(decoded.spec.ops[0], binding.part, sequence, is_arriving)
            slot.answer_value = output.signal.value
            handler.admit(call, decoded.host_bytes)
            call.decode_seconds = perf_counter() - arrived
            spec, pace = decoded.spec, self._pace
            call.request = handler.engine.submit(spec, slot.inputs, output, call.end, pace=pace)
            call.received_bytes = decoded.payload_bytes
            self._count_quantized(decoded, page.clipped[index])
            self._offer_order(slot, shape, binding.part, decoded)
        except Exception as error:
            handler.cancel(call, status_of(error))
        return True

    def _decode(self, binding: Binding, shape: int) -> DecodedRequest:
        decoded = binding.decode(shape)
        request_bytes, reply_bytes, _ = self._memory.areas
        if decoded.payload_bytes > request_bytes or decoded.results_bytes > reply_bytes:
            raise RequestError(f"{decoded.spec.ops[0].rows} tokens do not fit the mailbox")
        return decoded

    def _can_start_early(self, slot: Slot, binding: Binding, shape: int) -> bool:
        try:
            spec = self._decode(binding, shape).spec
        except Exception:  # It will be refused once it has arrived.
            return False
        output = slot.output(spec.ops[0], binding.part)
        return not self._has_stalled and self._handler.engine.can_start_early(spec, output)

    def _offer_order(self, slot: Slot, shape: int, part: int, decoded: DecodedRequest) -> None:
        express, key = self._handler.engine.express, (self.headers[slot.index][0], shape)
        if not express or express.has_order(key) or self._logs_successes:
            return
        output = slot.output(decoded.spec.ops[0], part)
        if not (self._has_stalled and output.pipeline.request_progress):
            on_done = partial(self._count_express, decoded)
            order = Order(self, self._pace, on_done, partial(self._on_express_stall, slot))
            express.offer(key, decoded.spec, slot.inputs, output, order)

    def _count_express(
        self, decoded: DecodedRequest, held: float, launch: float, kernel: float, clipped: int
    ) -> None:
        metrics, sizes = self._handler.metrics, (decoded.payload_bytes, decoded.results_bytes)
        metrics.observe_stages("moe", (0.0, held, launch, kernel, 0.0, 0.0))
        metrics.count_call("moe", StatusCode.OK, held + launch + kernel, *sizes)
        self._count_quantized(decoded, clipped)
        if self._draining or self._is_disconnected:
            self._close_if_idle()

    def _on_express_stall(self, slot: Slot, sequence: int, seconds: float) -> None:
        self._stop_starting_early()
        self._refuse(_call_id(slot.index, sequence), STALLED)
        log_call(self.caller, "moe", STALLED, seconds)
        self._handler.metrics.count_call("moe", STALLED.code, seconds, 0, 0)
        self._close_if_idle()

    def _stop_starting_early(self) -> None:
        """A caller that has kept the GPU waiting in vain could do so again and again."""
        self._has_stalled = True
        if express := self._handler.engine.express:
            express.cancel_orders()

    def _refuse(self, id: int, failure: Status) -> None:
        self._send(pb.ComputeResponse(id=id, failure=encode_failure(failure)).SerializeToString())

    def _is_running_express(self) -> bool:
        express = self._handler.engine.express
        return bool(express and express.is_running_for(self))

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
        if failure is STALLED:
            self._stop_starting_early()
        if failure:
            self._refuse(call.id, failure)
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


def _call_id(slot: int, sequence: int) -> int:
    return (sequence & MAX_SEQUENCE) * SLOTS + slot
