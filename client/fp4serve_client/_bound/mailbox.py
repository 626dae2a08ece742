"""Lends a mailbox's slot to each call, or to each slice of a long one, until it is waited for."""

import threading
import weakref
from dataclasses import dataclass

import torch
from grpc import StatusCode
from torch import Tensor

from fp4serve_client._bound.commands import Bind
from fp4serve_client._bound.cpu import CpuCaller
from fp4serve_client._bound.deadlines import DeadlineWatch, fail
from fp4serve_client._bound.gpu import EAGER_SLOTS, GRAPH_SLOTS, GpuCaller
from fp4serve_client._bound.memory import Capacity, MailboxMemory
from fp4serve_client._messages import Error, errors
from fp4serve_kernels.runtime import StreamState
from fp4serve_proto.wire.mailbox import SLOTS, Shape
from fp4serve_proto.wire.memory import new_result

_GRACE_SECONDS = 1.0  # The relay should have ended the call by then.
_SLOT_WAIT_SECONDS = 1.0
# A kernel reports only a code.
_CAUSES = {
    StatusCode.DEADLINE_EXCEEDED: "a call on the GPU got no answer, or no slot, in time",
    StatusCode.FAILED_PRECONDITION: "the GPU ran a wait() without its send()",
}


@dataclass(eq=False)
class Transfer:
    """One call. Its result is allocated when the first slice is received."""

    shape: torch.Size
    dtype: torch.dtype
    stream: StreamState  # Its last kernel was queued here.
    result: Tensor | None = None


@dataclass(eq=False)
class _Slice:
    transfer: weakref.ref[Transfer]  # Its caller may drop it without waiting.
    first_token: int
    shape: Shape
    hidden: int
    stream: StreamState
    sent: object = None  # It is None while a thread is sending or receiving the slice.


class Mailbox:
    """Threads may share one."""

    def __init__(self, number: int, device: torch.device, capacity: Capacity, on_gpu: bool) -> None:
        self.number = number
        self.device = device
        self.memory = memory = MailboxMemory(device, capacity, on_gpu)
        self.bindings: dict[int, Bind] = {}
        self.watch = DeadlineWatch(memory.page, self.bindings, _GRACE_SECONDS)
        is_gpu = device.type == "cuda"
        self._caller = GpuCaller(memory, device) if is_gpu else CpuCaller(memory)
        self._eager_slots = EAGER_SLOTS if is_gpu else range(SLOTS)
        self._changed = threading.Condition()
        self._busy: dict[int, _Slice] = {}  # by slot, oldest first
        self._last_streams: list[StreamState | None] = [None] * SLOTS  # Each last received there.
        self._is_closed = False

    def send(
        self, binding: Bind, max_tokens: int, x: Tensor, ids: Tensor, weights: Tensor
    ) -> Transfer:
        layer, stream, tokens = binding.layer, self._caller.stream_state(), x.shape[0]
        # Packed x makes a layer round to bfloat16, so float16 would get other bits that way.
        dtype = torch.uint8 if layer.input_scale and x.dtype is torch.bfloat16 else x.dtype
        shape = Shape(binding.id, max(1, min(max_tokens, tokens)), ids.shape[1], dtype)
        while shape.layout(layer.hidden).nbytes > self.memory.areas.request_bytes:
            shape = shape._replace(tokens=shape.tokens // 2)
        step, part = shape.tokens, [x, ids, weights]
        transfer = Transfer(x.shape, x.dtype, stream)
        for start in range(0, tokens, step):
            if step < tokens:
                part = [each[start : start + step] for each in (x, ids, weights)]
                shape = shape._replace(tokens=min(step, tokens - start))
            piece = _Slice(weakref.ref(transfer), start, shape, layer.hidden, stream)
            slot = self._take_slot(piece)
            try:
                last = self._last_streams[slot]
                if last and stream.capture:  # A graph's branches might otherwise run in any order.
                    self._order_after(last, stream)
                sent = self._caller.send(slot, stream, binding, shape, part)
            except BaseException:
                self._release(slot, stream)
                raise
            self._put_back(piece, sent)
        return transfer

    def wait(self, transfer: Transfer) -> Tensor:
        stream = self._caller.stream_state()
        if self._order_after(transfer.stream, stream):
            stream = self._caller.stream_state()  # It may just have joined a capture.
            if transfer.result is not None:
                transfer.result.record_stream(torch.cuda.current_stream(self.device))
        transfer.stream, result = stream, self._result_of(transfer)
        while True:
            with self._changed:
                own = [slot for slot, it in self._busy.items() if it.transfer() is transfer]
                if not own:
                    return result
                if not (sent := self._claim(own[0])):
                    self._changed.wait()  # Another thread needed the slot, and is receiving it.
                    continue
            self._receive(own[0], sent, stream)

    def error(self) -> Error | None:
        if not (failure := self.memory.page.failure()):
            return None
        error = errors.from_code(*failure)
        return errors.with_message(error, error.message or _CAUSES.get(error.code, "a call failed"))

    def finish_calls(self) -> None:
        """Refuse new calls, and wait for those that have been queued."""
        with self._changed:
            self._is_closed = True
        self._caller.finish_calls()

    def close(self) -> None:
        """Free the memory. Any later replay gives NaN."""
        fail(self.memory.page, errors.closed())
        self._caller.close()

    def _take_slot(self, piece: _Slice) -> int:
        """If none is free, an earlier slice is received ahead of its wait."""
        stream = piece.stream
        slots = GRAPH_SLOTS if stream.capture else self._eager_slots
        while True:
            with self._changed:
                self._check_open()
                held = {slot: it for slot, it in self._busy.items() if slot in slots}
                for slot, it in list(held.items()):
                    if not it.transfer() and it.stream.capture != stream.capture:
                        del held[slot], self._busy[slot]  # Its capture was given up.
                if free := [slot for slot in slots if slot not in held]:
                    # Streams keep to their own slots, so that they do not take turns.
                    slot = min(free, key=lambda slot: self._is_anothers(slot, stream))
                    self._busy[slot] = piece
                    return slot
                ours = [
                    slot for slot, it in held.items() if it.stream == stream or not it.transfer()
                ]
                if not (sent := ours and self._claim(ours[0])):
                    if not self._changed.wait(None if ours else _SLOT_WAIT_SECONDS):
                        raise Error(
                            StatusCode.RESOURCE_EXHAUSTED,
                            f"{len(slots)} calls are in flight on other streams: wait() for one",
                        )
                    continue
            self._order_after(held[ours[0]].stream, stream)
            self._receive(ours[0], sent, stream)

    def _is_anothers(self, slot: int, stream: StreamState) -> bool:
        last = self._last_streams[slot]
        return bool(last and last.capture == stream.capture and last.handle != stream.handle)

    def _order_after(self, earlier: StreamState, current: StreamState) -> bool:
        """Between graphs, the order is that in which they are replayed."""
        if earlier.handle == current.handle:
            return False
        is_needed = earlier.capture == current.capture or (
            not current.capture and self._caller.stream_state(earlier.handle) == earlier
        )
        if is_needed:
            other = torch.cuda.get_stream_from_external(earlier.handle, self.device)
            torch.cuda.current_stream(self.device).wait_stream(other)
        return is_needed

    def _claim(self, slot: int) -> object:
        self._check_open()
        piece = self._busy[slot]
        sent, piece.sent = piece.sent, None
        return sent

    def _put_back(self, piece: _Slice, sent: object) -> None:
        with self._changed:
            piece.sent = sent
            self._changed.notify_all()

    def _receive(self, slot: int, sent: object, stream: StreamState) -> None:
        piece = self._busy[slot]
        start, tokens = piece.first_token, piece.shape.tokens
        try:
            if transfer := piece.transfer():
                result = self._result_of(transfer)
                out = result if tokens == result.shape[0] else result[start : start + tokens]
            else:
                out = torch.empty(
                    tokens, piece.hidden, dtype=piece.shape.result_dtype, device=self.device
                )
            self._caller.receive(slot, stream, sent, out)
            self._check_open()  # Closing turns an unanswered call into NaN.
        except BaseException:  # After Ctrl-C, the call can still be waited for.
            self._put_back(piece, sent)
            raise
        self._release(slot, stream)

    def _result_of(self, transfer: Transfer) -> Tensor:
        with self._changed:
            if transfer.result is None:
                with torch.inference_mode(False):  # A thread in either mode may have to fill it.
                    transfer.result = new_result(transfer.shape, transfer.dtype, self.device)
            return transfer.result

    def _release(self, slot: int, stream: StreamState) -> None:
        with self._changed:
            del self._busy[slot]
            self._last_streams[slot] = stream
            self._changed.notify_all()

    def _check_open(self) -> None:
        if self._is_closed:
            raise errors.closed()
